"""`oxide check`: runs a script with every launch under the race checker."""

import argparse
import os

from oxide.codegen.cli.parsing import Commands, add_parser, add_script_arguments
from oxide.codegen.cli.script import spawn_script

_DESCRIPTION = """\
Run a script with every launch on the CPU device, under the race checker. A race
raises RaceError in the script, whose exit status is this command's. If there is
none, only the script's own output appears. No GPU is needed."""
_EPILOG = """\
What follows the script is the script's.

example:
  oxide check train.py --steps 1"""


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "run a script under the race checker"
    parser = add_parser(commands, "check", summary, _DESCRIPTION, _EPILOG)
    add_script_arguments(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    """The script gets a process of its own, so that its threads and children are checked too."""
    return spawn_script(options, env=os.environ | {"OXIDE_CHECK": "1"})
