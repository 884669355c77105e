import oxide.kernels as ok
import oxide.runtime as rt
from oxide.codegen.cli import main


def test_the_demo_names_the_device_and_checks_four_kernels(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert rt.default_device().name in output
    assert output.count("matches NumPy") == 4


def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(ok, "sum", lambda x: 0.0)
    assert main(["demo"]) == 1
    assert capsys.readouterr().out.count("DIFFERS") == 1


def test_an_unknown_device_is_one_line(capsys):
    assert main(["demo", "--device", "tpu"]) == 1
    assert capsys.readouterr().err.startswith("oxide: ")
