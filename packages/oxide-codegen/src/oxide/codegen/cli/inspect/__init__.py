"""`oxide inspect`: runs a script, and reports what each of its kernels costs on a GPU."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from oxide.codegen.cli.script import add_script_arguments, run_script
from oxide.runtime.abi import ARCHITECTURES

_DESCRIPTION = """\
Run a script, and report on each variant of each kernel that it launches or
compiles: the checks that remain and any implicit f64, by source line, with
registers, spills, and local and shared memory. No GPU is needed."""
_EPILOG = """\
Options go before the script; what follows it is the script's.

examples:
  oxide inspect train.py --steps 1
  oxide inspect --kernel blur --target sm_80 --json filters.py

exit status:
  0  every kernel was reported
  1  the script failed, no kernel was found, or one does not compile for the target
  2  the command line is wrong"""


def add_command(commands: Any) -> None:
    """Add `inspect` to argparse's subcommands."""
    parser = commands.add_parser(
        "inspect",
        help="list the checks, implicit f64 and registers of a script's kernels",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="NAME",
        help="report only on the kernels of this name; may be repeated",
    )
    parser.add_argument(
        "--target",
        choices=list(ARCHITECTURES),
        metavar="CHIP",
        help=f"one of {', '.join(ARCHITECTURES)}; by default the default device's",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and send the script's output to stderr"
    )
    add_script_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Print the report, even if the script fails part of the way. Returns the exit status."""
    # These load the compiler, which `oxide --help` need not wait for.
    from oxide.codegen.cli.inspect.recording import Recording
    from oxide.codegen.cli.inspect.report import report_on
    from oxide.codegen.cli.inspect.text import show

    output = _stdout_to_stderr() if options.json else contextlib.nullcontext()
    with Recording(options.target, options.kernel) as recording, output:
        status = run_script(options.script, options.arguments)
    reports = [report_on(variant) for variant in recording.variants]
    if options.json:
        print(json.dumps({"kernels": list(map(dataclasses.asdict, reports))}, indent=2))
    else:
        show(reports)

    problems = [f"the script ended with status {status}"] if status else []
    if not recording.names:
        problems.append("the script launched and compiled no kernel")
    elif missing := sorted(set(options.kernel) - recording.names):
        found = ", ".join(sorted(recording.names))
        problems.append(f"no kernel is named {' or '.join(missing)}; the script has {found}")
    problems += [f"{r.name} does not compile for {r.target}" for r in reports if r.error]
    for problem in dict.fromkeys(problems):
        print(f"oxide: {problem}", file=sys.stderr)
    return 1 if problems else 0


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Native code and child processes write to the descriptor, so that moves too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
