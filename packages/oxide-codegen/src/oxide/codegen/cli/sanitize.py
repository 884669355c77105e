"""`oxide sanitize`: runs a script under NVIDIA's compute-sanitizer."""

import argparse

from oxide.codegen.cli.parsing import Commands, add_parser, add_script_arguments
from oxide.codegen.cli.script import spawn_script
from oxide.runtime import OxideError

_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
_DESCRIPTION = """\
Run a script on the GPU under compute-sanitizer, which reports errors at their
Python lines. The exit status is 1 if it finds any, and else the script's."""
_EPILOG = """\
Options go before the script; what follows it is the script's.

examples:
  oxide sanitize train.py --steps 1
  oxide sanitize --tool racecheck --option print-limit=5 filters.py"""


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "run a script under NVIDIA's compute-sanitizer"
    parser = add_parser(commands, "sanitize", summary, _DESCRIPTION, _EPILOG)
    parser.add_argument("--tool", choices=_TOOLS, default=_TOOLS[0], help="by default memcheck")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="one of compute-sanitizer's own, such as leak-check=full; may be repeated",
    )
    add_script_arguments(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    """Returns the exit status. Raises `OxideError` if the sanitizer cannot be run."""
    from oxide.codegen.ptx.tools import find_tools

    found = find_tools("compute-sanitizer")
    if not found:
        raise OxideError(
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
        raise OxideError(f"cannot run {found[0]}: {error.strerror}") from None
