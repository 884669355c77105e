"""`oxide build`."""

import json
import sys

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.codegen.cli import main

SOURCE = """
import oxide.lang as ox
from neighbour_of_ops import FACTOR

@ox.kernel
def scale(x):
    x[0] *= FACTOR

KERNELS = {scale: [(ox.spec(ox.f64),)]}
BROKEN = {scale: [(None,)]}

if __name__ == "__main__":
    raise SystemExit("the file is imported, not run")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/ops.py").write_text(SOURCE)
    (tmp_path / "source/neighbour_of_ops.py").write_text("FACTOR = 3")
    (tmp_path / "source/wrong.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("neighbour_of_ops", None)


@pytest.mark.parametrize(("options", "output"), [([], "ops.oxk"), (["-o", "a.oxk"], "a.oxk")])
def test_it_writes_a_bundle(options, output, capsys):
    assert main(["build", "source/ops.py", "--target", "sm_75", "--target", "cpu", *options]) == 0
    assert capsys.readouterr().out.startswith(f"{output}: scale for sm_75, cpu; ")
    x = np.ones(1)
    rt.load(output).scale[1, 1](x)
    assert x[0] == 3


def test_json_is_alone_on_stdout_whatever_the_file_does(tmp_path, capsys):
    (tmp_path / "source/ops.py").write_text(f"{SOURCE}import os; os.chdir('source'); print('hi')")
    assert main(["build", "source/ops.py", "--target", "cpu", "--target", "cpu", "--json"]) == 0
    out, error = capsys.readouterr()
    bundle = tmp_path / "ops.oxk"
    facts = {"output": str(bundle), "size": bundle.stat().st_size, "kernels": ["scale"]}
    assert (json.loads(out), error) == (facts | {"targets": ["cpu"]}, "hi\n")


def test_an_unknown_target_is_a_wrong_command_line(capsys):
    with pytest.raises(SystemExit) as end:
        main(["build", "source/ops.py", "--target", "sm_90"])
    out, error = capsys.readouterr()
    assert (end.value.code, out) == (2, "")  # The file, which prints, has not run.
    assert "sm_90a" in error
    assert "cpu:sm_80" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("source/wrong.py", "oxide: source/wrong.py cannot be imported"),
        ("source/ops.py --kernels OPS", "oxide: source/ops.py has no OPS"),
        ("source/ops.py --kernels FACTOR", "oxide: expected a dict"),
        ("source/ops.py --kernels BROKEN", "while building scale for cpu:sm_90a"),
        ("source/ops.py -o missing/ops.oxk", "cannot write missing/ops.oxk: there is no folder"),
        ("source/ops.py -o source", "oxide: source is a folder"),
        ("source/ops.py -o source/ops.py", "the bundle would replace source/ops.py"),
    ],
)
def test_it_says_what_is_wrong(arguments, message, capsys, tmp_path):
    assert main(["build", *arguments.split(), "--target", "cpu"]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
