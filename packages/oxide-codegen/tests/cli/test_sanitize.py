import json
import sys

import pytest

from oxide.codegen.cli import main
from oxide.codegen.ptx import tools

STAND_IN = f"""#!{sys.executable}
import json, os, subprocess, sys
start = sys.argv.index({sys.executable!r})
with open(__file__ + ".json", "w") as record:
    json.dump(sys.argv[1:start], record)
status = subprocess.call(sys.argv[start:])
if os.environ.get("FIND_ERRORS"):
    status = int(sys.argv[sys.argv.index("--error-exitcode") + 1])
sys.exit(status)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "main.py").write_text("import sys; print(sys.argv[2:]); sys.exit(int(sys.argv[1]))")
    return str(tmp_path / "main.py")


@pytest.fixture
def no_sanitizer(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setattr(tools.importlib.util, "find_spec", lambda name: None)


@pytest.fixture
def options(tmp_path, no_sanitizer):
    """Installs a stand-in, and gives a function that reads the options it was run with."""
    stand_in = tmp_path / "bin" / "compute-sanitizer"
    stand_in.parent.mkdir()
    stand_in.write_text(STAND_IN)
    stand_in.chmod(0o755)
    return lambda: " ".join(json.loads(stand_in.with_suffix(".json").read_text()))


@pytest.mark.parametrize("status", [0, 7])
def test_the_script_runs_under_memcheck(options, script, capfd, status):
    assert main(["sanitize", script, str(status), "--tool", "a b"]) == status
    assert capfd.readouterr().out == "['--tool', 'a b']\n"
    assert options() == "--tool memcheck --error-exitcode 1 --report-api-errors no"


def test_an_error_fails_the_command(options, script, monkeypatch):
    monkeypatch.setenv("FIND_ERRORS", "1")
    assert main(["sanitize", script, "0"]) == 1


def test_other_tools_and_options(options, script):
    given = ["--tool=racecheck", "--option=report-api-errors=all", "--option=xml"]
    assert main(["sanitize", *given, script, "0"]) == 0
    assert options() == "--tool racecheck --error-exitcode 1 --report-api-errors all --xml"


def test_a_missing_sanitizer_is_explained(no_sanitizer, script, capfd):
    assert main(["sanitize", script, "0"]) == 1
    out, error = capfd.readouterr()
    assert out == ""
    assert "pip install nvidia-cuda-sanitizer-api" in error


OVERRUN = """import numpy as np, oxide.lang as ox, sys
@ox.kernel(checks=False)
def poke(x, at):
    x[at] = 1
poke[1, 1](np.zeros(4), int(sys.argv[1]))
"""


@pytest.mark.gpu
def test_the_real_sanitizer_names_the_python_line(tmp_path, capfd):
    if not tools.find_tools("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    script = tmp_path / "overrun.py"
    script.write_text(OVERRUN)
    assert main(["sanitize", str(script), "3"]) == 0
    assert main(["sanitize", str(script), str(1 << 30)]) == 1
    assert "overrun.py:4" in capfd.readouterr().out
