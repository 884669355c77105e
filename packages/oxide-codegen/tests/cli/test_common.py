"""What all the commands have in common."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from oxide.codegen import cli
from oxide.codegen.cli import cache, main
from oxide.codegen.console import progress
from oxide.runtime.doctor import checks

COMMANDS = ["doctor", "demo", "inspect", "profile", "build", "debug", "check", "sanitize", "cache"]
DOCS = Path(__file__).parents[4] / "docs"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_a_terminal_and_the_manual_has_every_option(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert text.startswith(f"usage: oxide {command} ")
    assert max(map(len, text.splitlines())) <= 80
    (synopsis,) = re.findall(
        rf"^oxide {command} +(\[.*|--.*|script.*)", (DOCS / "cli.md").read_text("utf-8"), re.M
    )
    options = r"(?<![\w-])--?[a-z]+"
    assert {"-h", *re.findall(options, synopsis)} == set(re.findall(options, text.split("\n\n")[0]))


def test_no_command_lists_them_and_is_an_error(capsys):
    assert main([]) == 2
    out, error = capsys.readouterr()
    assert (out, re.findall(r"^    (\w+)  ", error, re.M)) == ("", COMMANDS)


def test_version_names_the_installed_packages(capsys, monkeypatch):
    monkeypatch.setattr(checks, "_version", {"oxide-runtime": "1.2", "oxide-ir": "1.3"}.get)
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == "oxide-runtime 1.2, oxide-ir 1.3\n"


def test_starting_loads_neither_the_compiler_nor_rich():
    code = "import sys, oxide.codegen.cli; print({'llvmlite', 'rich', 'oxide.ir'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def fail_with(error, monkeypatch):
    def run(options):
        raise error

    monkeypatch.setattr(cache, "run", run)


@pytest.mark.parametrize("error", [ImportError("no rich"), OSError("no LLVM")])
def test_a_broken_installation_points_to_the_doctor(error, capsys, monkeypatch):
    fail_with(error, monkeypatch)
    monkeypatch.setattr(cli, "llvm_problem", lambda: "it does not load")
    assert main(["cache"]) == 1
    assert capsys.readouterr().err == f"oxide: {error}; `oxide doctor` checks the installation\n"


def test_another_failure_is_not_blamed_on_the_installation(monkeypatch):
    fail_with(OSError("something else"), monkeypatch)
    with pytest.raises(OSError, match="something else"):
        main(["cache"])


def test_progress_is_shown_only_on_a_terminal_and_never_on_stdout(terminal, capsys):
    with progress("waiting") as announce:
        announce("working [1]")
    assert capsys.readouterr() == ("", "")
    terminal("stderr")
    with progress("waiting") as announce:
        announce("working [1]")
    out, error = capsys.readouterr()
    assert (out, "working [1]" in error) == ("", True)
