"""The stages that `oxide inspect` lists, and the Python lines beside them."""

import json
import re
import sys

import pytest

from oxide.codegen.cli import main
from oxide.codegen.cli.inspect import machine_code
from oxide.codegen.ptx.tools import find_tools

needs_sass = pytest.mark.skipif(
    not (find_tools("ptxas") and find_tools("nvdisasm")), reason="needs ptxas and nvdisasm"
)

SCRIPT = """\
import runpy
import oxide.lang as ox
root = runpy.run_path("racine_é.py")["root"]
@ox.kernel
def roots(x, out):
    for i in range(len(x)):
        out[i] = root(x[i])
roots.compile(ox.spec(ox.f32), ox.spec(ox.f32))
"""
HELPER = "import math\ndef root(v):\n    return math.sqrt(v)\n"


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Runs the command with some options, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.py").write_text(SCRIPT, "utf-8")
    (tmp_path / "racine_é.py").write_text(HELPER)
    return lambda *options: (main(["inspect", *options, "main.py"]), *capsys.readouterr())


def stages(text):
    return re.findall(r"^==== (\w+) for sm_\w+: roots\(", text, re.M)


@needs_sass
def test_every_stage_is_listed_and_then_the_report(inspect):
    status, out, error = inspect()
    assert (status, error, stages(out)) == (0, "", ["IR", "LLVM", "PTX", "SASS"])
    assert out.index("Each thread:") > out.index("==== SASS")


def test_stages_are_chosen_and_keep_the_compilers_order(inspect):
    assert stages(inspect("--stage", "ptx", "--stage", "ir")[1]) == ["IR", "PTX"]
    assert inspect("--stage", "none")[1].startswith("roots(")


@pytest.mark.parametrize(
    ("stage", "root"),
    [("ir", "sqrt"), ("ptx", "sqrt"), pytest.param("sass", "MUFU", marks=needs_sass)],
)
def test_an_instruction_is_under_its_python_line(inspect, stage, root):
    out = inspect("--stage", stage)[1]
    assert "  // main.py:7  out[i] = root(x[i])\n" in out
    beside = None
    for line in out.splitlines():
        code, _, comment = line.partition(" // ")
        beside = comment if ".py:" in comment else beside
        if root in code:
            break
    assert (root in code, beside) == (True, "racine_é.py:3  return math.sqrt(v)")
    assert not re.search(r"\.loc\s|\.file\s|//##| #\d", out)


def test_json_has_the_compilers_own_text(inspect):
    (kernel,) = json.loads(inspect("--json", "--stage", "ptx")[1])["kernels"]
    assert list(kernel["stages"]) == ["ptx"]
    assert ".loc" in kernel["stages"]["ptx"]


def test_a_terminal_gets_the_same_text_in_colour(inspect, terminal):
    options = "--stage", "ir", "--stage", "llvm", "--stage", "ptx"
    plain = inspect(*options)[1]
    terminal("stdout")
    styled = inspect(*options)[1]
    assert "\x1b[1msqrt" in styled
    assert "\x1b[94mreturn" in styled
    assert re.sub(r"\x1b\[[\d;]*m", "", styled) == plain


@pytest.mark.parametrize(
    ("found", "reason"),
    [([], "there is no nvdisasm"), pytest.param([sys.executable], "failed", marks=needs_sass)],
)
def test_missing_sass_fails_only_if_it_was_asked_for(inspect, monkeypatch, found, reason):
    monkeypatch.setattr(machine_code, "find_tools", lambda name: found)
    status, out, _ = inspect()
    assert (status, stages(out)) == (0, ["IR", "LLVM", "PTX"])
    assert re.search(f"No SASS: .*{reason}", out)
    status, _, error = inspect("--stage", "sass")
    assert status == 1
    assert "pip install -U nvidia-cuda-nvcc nvidia-cuda-nvdisasm" in error
