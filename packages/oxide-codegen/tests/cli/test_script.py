import signal
import sys

import pytest

from oxide.codegen.cli import main
from oxide.codegen.cli.script import run_script


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments):
        (tmp_path / "main.py").write_text(source)
        return run_script(str(tmp_path / "main.py"), arguments)

    return run


def test_a_script_is_main_with_its_arguments_and_neighbours(run, tmp_path, capsys):
    (tmp_path / "next_door.py").write_text("VALUE = 7")
    before = sys.argv[:], sys.path[:]
    assert run("import sys, next_door; print(__name__, sys.argv[1:], next_door.VALUE)", "-x") == 0
    assert capsys.readouterr().out == "__main__ ['-x'] 7\n"
    assert (sys.argv, sys.path) == before


@pytest.mark.parametrize(("code", "status"), [("", 0), ("0", 0), ("3", 3), ("'no input'", 1)])
def test_the_status_is_pythons(run, code, status):
    assert run(f"raise SystemExit({code})") == status


def test_a_child_that_a_signal_ends_has_a_shells_status(tmp_path):
    script = tmp_path / "main.py"
    script.write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert main(["check", str(script)]) == 128 + signal.SIGTERM


@pytest.mark.parametrize(("source", "name"), [("1 / 0", "ZeroDivisionError"), ("(", "SyntaxError")])
def test_a_traceback_starts_in_the_script(run, capsys, source, name):
    assert run(source) == 1
    error = capsys.readouterr().err
    assert name in error
    assert error.count('File "') == error.count("main.py") == 1
