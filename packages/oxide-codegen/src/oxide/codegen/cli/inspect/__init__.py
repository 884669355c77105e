"""`oxide inspect`: runs a script, and shows what each of its kernels becomes on a GPU."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from oxide.codegen.cli.parsing import Commands, add_parser, add_script_arguments
from oxide.codegen.cli.script import run_script, stdout_to_stderr
from oxide.runtime.abi import ARCHITECTURES
from oxide.runtime.doctor.report import INTERRUPTED

if TYPE_CHECKING:
    from oxide.codegen.cli.inspect.report import Report, Variant

_STAGES = ("ir", "llvm", "ptx", "sass")
_OPTIONS = ("--kernel", "--stage", "--target", "--json")
_DESCRIPTION = """\
Run a script, and show each variant of each kernel that it launches or compiles:
its IR, LLVM, PTX and SASS, and then a report of its registers, spills and
memory, and of the checks and implicit f64 on each line. No GPU is needed."""
_EPILOG = """\
Options go before the script; what follows it is the script's. Ctrl-C stops the
script, and shows what it has compiled so far.

examples:
  oxide inspect --stage none train.py --steps 1
  oxide inspect --kernel blur --stage ptx --target sm_80 filters.py

exit status:
  0  every kernel was reported
  1  the script failed, no kernel was found, one does not compile for the
     target, or a stage that was asked for cannot be made
  2  the command line is wrong"""


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "show the code, checks and registers of a script's kernels"
    parser = add_parser(commands, "inspect", summary, _DESCRIPTION, _EPILOG)
    parser.add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="NAME",
        help="show only the kernels of this name; may be repeated",
    )
    parser.add_argument(
        "--stage",
        action="append",
        default=[],
        choices=[*_STAGES, "none"],
        metavar="STAGE",
        help=f"show only this one of {', '.join(_STAGES)}, or none; may be repeated",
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
    return parser


def run(options: argparse.Namespace) -> int:
    """Print the report, even if the script fails part of the way. Returns the exit status."""
    from oxide.codegen.cli.inspect.display import show
    from oxide.codegen.cli.inspect.report import Recording

    with Recording(options.target, options.kernel) as recording, stdout_to_stderr(options.json):
        status = run_script(options.script, options.arguments)
    reports = _reports(recording.variants, [s for s in _STAGES if s in (options.stage or _STAGES)])
    if options.json:
        print(json.dumps({"kernels": list(map(dataclasses.asdict, reports))}, indent=2))
    else:
        show(reports)
    sys.stdout.flush()

    problems = _problems(options, status, recording.names, reports)
    notes = [
        f"{word} went to the script; inspect's own options go before the script's name"
        for word in options.arguments
        if word.partition("=")[0] in _OPTIONS
    ]
    for message in dict.fromkeys([*notes, *problems]):
        print(f"oxide: {message}", file=sys.stderr)
    return INTERRUPTED if status == INTERRUPTED else 1 if problems else 0


def _reports(variants: Sequence["Variant"], stages: Sequence[str]) -> list["Report"]:
    from oxide.codegen.cli.inspect.report import report_on
    from oxide.codegen.console import progress

    reports = []
    with progress("assembling") as announce:
        for number, variant in enumerate(variants, 1):
            announce(f"assembling {variant.name}, {number} of {len(variants)}")
            reports.append(report_on(variant, stages))
    return reports


def _problems(
    options: argparse.Namespace, status: int, names: Collection[str], reports: Sequence["Report"]
) -> list[str]:
    problems = []
    if status == INTERRUPTED:
        problems.append("the script was interrupted")
    elif status:
        problems.append(f"the script ended with status {status}")
    elif not names:
        problems.append("the script compiled no kernel, and launched none from source")
    if names and (missing := sorted(set(options.kernel).difference(names))):
        found = ", ".join(sorted(names))
        problems.append(f"no kernel is named {' or '.join(missing)}; the script has {found}")
    problems += [f"{r.name} does not compile for {r.target}" for r in reports if r.error]
    if "sass" in options.stage:
        problems += [f"no SASS: {r.sass_unknown}" for r in reports if r.sass_unknown]
    return problems
