"""`oxide sanitize`: a script, under NVIDIA's compute-sanitizer."""

import argparse
import sys
from typing import Any

from oxide.codegen.cli.script import add_script_arguments, spawn_script

_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
_DESCRIPTION = """\
Run a script on the GPU under compute-sanitizer, which reports errors at their
Python lines. The exit status is 1 if it finds any, and else the script's."""


def add_command(commands: Any) -> None:
    """Add `sanitize` to argparse's subcommands."""
    summary = "run a script under NVIDIA's compute-sanitizer"
    parser = commands.add_parser("sanitize", help=summary, description=_DESCRIPTION)
    parser.add_argument("--tool", choices=_TOOLS, default=_TOOLS[0], help="by default memcheck")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="one of compute-sanitizer's own, such as leak-check=full; may be repeated",
    )
    add_script_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    # This loads the compiler, which `oxide --help` need not wait for.
    from oxide.codegen.ptx.tools import find_tools

    found = find_tools("compute-sanitizer")
    if not found:
        return _fail(
            "compute-sanitizer is not on PATH, nor under CUDA_HOME. It comes with the CUDA toolkit,"
            " or `pip install nvidia-cuda-sanitizer-api`. `oxide check` needs neither it nor a GPU."
        )
    # Oxide expects some driver calls to fail, and raises an exception for any other that does.
    settings = {"tool": options.tool, "error-exitcode": "1", "report-api-errors": "no"}
    settings |= dict(option.lstrip("-").partition("=")[::2] for option in options.option)
    words = [word for name, value in settings.items() for word in (f"--{name}", value) if word]
    try:
        return spawn_script(options, [found[0], *words])
    except OSError as error:
        return _fail(f"cannot run {found[0]}: {error.strerror}")


def _fail(problem: str) -> int:
    print(f"oxide: {problem}", file=sys.stderr)
    return 1
