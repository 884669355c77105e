"""`oxide check`: a script, with every launch under the race checker."""

import argparse
import os
from typing import Any

from oxide.codegen.cli.script import add_script_arguments, spawn_script

_DESCRIPTION = """\
Run a script with every launch on the CPU device, under the race checker. A race
raises RaceError in the script, whose exit status is this command's. No GPU is needed."""


def add_command(commands: Any) -> None:
    """Add `check` to argparse's subcommands."""
    summary = "run a script under the race checker"
    add_script_arguments(commands.add_parser("check", help=summary, description=_DESCRIPTION))


def run(options: argparse.Namespace) -> int:
    """The script gets a process of its own, so that its threads and children are checked too."""
    return spawn_script(options, env=os.environ | {"OXIDE_CHECK": "1"})
