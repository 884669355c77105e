"""The `oxide` command.

Each command's module has `add_command` and `run`. It imports the compiler and rich only when it
runs, so that `--help` is quick and `oxide doctor` works where they are broken.
"""

import argparse
import sys
from collections.abc import Sequence

from oxide.codegen.cli import build, cache, check, debug, demo, doctor, inspect, profile, sanitize
from oxide.runtime import OxideError
from oxide.runtime.doctor.checks import llvm_problem, oxide_versions
from oxide.runtime.doctor.report import run_command

_COMMANDS = (doctor, demo, inspect, profile, build, debug, check, sanitize, cache)
_EPILOG = "Start with `oxide doctor`. `oxide COMMAND --help` explains a command."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    return run_command(lambda: _run(arguments))


def _run(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="oxide", description="CUDA kernels in safe Python.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="store_true", help="show the packages' versions")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in _COMMANDS:
        command.add_command(commands).set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    if options.version:
        print(oxide_versions())
        return 0
    if "run" not in options:
        parser.print_help(sys.stderr)
        return 2
    try:
        return int(options.run(options))
    except OxideError as error:
        print(f"oxide: {error}", file=sys.stderr)
    except (ImportError, OSError) as error:
        # An LLVM whose library does not load raises a bare `OSError`.
        if isinstance(error, OSError) and (error.errno or not llvm_problem()):
            raise
        print(f"oxide: {error}; `oxide doctor` checks the installation", file=sys.stderr)
    return 1


__all__ = ["main"]
