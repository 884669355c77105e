"""Runs a user's script in this process or in another, for the commands that watch one."""

import argparse
import os
import runpy
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `script` and `arguments`, which takes all that follows it, options included."""
    parser.add_argument("script", type=existing_file, help="the Python file to run")
    rest = parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    rest.required = False  # Or argparse names it among the missing.


def run_script(path: str, arguments: Sequence[str]) -> int:
    """Do what `python path arguments` does, tracebacks included, and return its exit status."""
    saved = sys.argv, sys.path[:]
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # Kernels are compiled from their source, which must be found even after a change of directory.
    absolute = os.path.abspath(path)
    try:
        runpy.run_path(absolute, run_name="__main__")
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != absolute:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        sys.argv, sys.path[:] = saved
    return 0


def spawn_script(
    options: argparse.Namespace, wrapper: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> int:
    """Run the script in a new process, under any `wrapper` command, and return its exit status."""
    command = [*wrapper, sys.executable, options.script, *options.arguments]
    status = subprocess.call(command, env=env)
    return status if status >= 0 else 128 - status  # As a shell reports a signal.


def existing_file(path: str) -> str:
    """The `type` of an argument that names a file."""
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path}")
    return path
