"""The parts of argparse's set-up that the commands share."""

import argparse
import os
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_parser(
    commands: Commands, name: str, summary: str, description: str, epilog: str
) -> argparse.ArgumentParser:
    """Add a command whose help keeps the lines of `description` and `epilog` as they are."""
    return commands.add_parser(
        name,
        help=summary,
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `script` and `arguments`, which takes all that follows it, options included."""
    parser.add_argument("script", type=existing_file, help="the Python file to run")
    rest = parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    rest.required = False  # Or argparse names it among the missing.


def existing_file(path: str) -> str:
    """The `type` of an argument that names a file."""
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path}")
    return path
