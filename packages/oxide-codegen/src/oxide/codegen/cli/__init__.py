"""The `oxide` command."""

import argparse
import sys
from collections.abc import Sequence

from oxide.codegen.cli import build, cache, check, inspect, sanitize
from oxide.runtime import OxideError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="oxide", description="CUDA kernels in safe Python.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run four kernels, and check each against NumPy")
    demo.add_argument("--device", help="such as cuda:0 or cpu; by default the first GPU, else cpu")
    inspect.add_command(commands)
    build.add_command(commands)
    check.add_command(commands)
    sanitize.add_command(commands)
    cache.add_command(commands)
    options = parser.parse_args(arguments)

    try:
        if options.command == "inspect":
            return inspect.run(options)
        if options.command == "build":
            return build.run(options)
        if options.command == "check":
            return check.run(options)
        if options.command == "sanitize":
            return sanitize.run(options)
        if options.command == "cache":
            return cache.run(options)
        from oxide.codegen.cli.demo import run

        return run(options.device)
    except OxideError as error:
        print(f"oxide: {error}", file=sys.stderr)
        return 1


__all__ = ["main"]
