"""`oxide debug`: runs a script with its kernels in the Python interpreter."""

import argparse
import os

from oxide.codegen.cli.parsing import Commands, add_parser, add_script_arguments
from oxide.codegen.cli.script import spawn_script

_DESCRIPTION = """\
Run a script with its kernels in the Python interpreter, one thread at a time.
breakpoint() works in a kernel, and a fault has a traceback into the thread that
failed. Library calls still run compiled. No GPU is needed."""
_EPILOG = """\
What follows the script is the script's.

example:
  oxide debug heat.py --size 32"""


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "run a script's kernels in the Python interpreter"
    parser = add_parser(commands, "debug", summary, _DESCRIPTION, _EPILOG)
    add_script_arguments(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    """The script gets a process of its own, so that this holds for its threads and children too."""
    return spawn_script(options, env=os.environ | {"OXIDE_DEBUG": "1"})
