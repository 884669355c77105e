"""`oxide profile`: runs a script, and lists each kernel's calls, times and bandwidth."""

import argparse
import json
import os
import sys
import tempfile
import time
from typing import NamedTuple

from oxide.codegen.cli.parsing import Commands, add_parser, add_script_arguments
from oxide.codegen.cli.script import spawn_script, stdout_to_stderr

_DESCRIPTION = """\
Run a script, then list on stderr each kernel's calls, time on the device,
compile time and bandwidth, slowest first. The library's kernels and those in
graphs are listed too. The script's output and exit status are left as they are."""
_EPILOG = """\
What follows the script is the script's.

example:
  oxide profile train.py --steps 100"""

_HEADINGS = "kernel", "device", "calls", "time", "share", "per call", "compile", "GB/s", "source"
_LEFT_ALIGNED = "kernel", "device", "source"
_BANDWIDTH = "GB/s counts each element of each array argument once, whatever the kernel touches."


class _Row(NamedTuple):
    name: str
    source: str
    device: str
    calls: int
    timed_calls: int
    seconds: float
    bytes: int
    compile_seconds: float


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "list a script's kernels with their times and bandwidth"
    parser = add_parser(commands, "profile", summary, _DESCRIPTION, _EPILOG)
    parser.add_argument("--json", action="store_true", help="write the list to stdout, as JSON")
    add_script_arguments(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    """The script gets a process of its own, so that its threads and children are profiled too."""
    from oxide.runtime.profiling import read_totals

    with tempfile.TemporaryDirectory(prefix="oxide-profile-", ignore_cleanup_errors=True) as folder:
        started = time.perf_counter()
        with stdout_to_stderr(options.json):
            status = spawn_script(options, env=os.environ | {"OXIDE_PROFILE": folder})
        elapsed, totals = time.perf_counter() - started, read_totals(folder)
    rows = [
        _Row(*label, int(calls), int(timed), float(seconds), int(nbytes), float(compiling))
        for label, (calls, timed, seconds, nbytes, compiling) in totals.items()
    ]
    rows.sort(key=lambda row: (-row.seconds, -row.compile_seconds))
    if options.json:
        print(json.dumps({"seconds": elapsed, "kernels": [r._asdict() for r in rows]}, indent=2))
    else:
        print(*_report(rows, elapsed), sep="\n", file=sys.stderr)
    return status


def _report(rows: list[_Row], elapsed: float) -> list[str]:
    if not rows:
        return ["oxide: the script compiled and launched no kernel"]
    total, compiling = sum(row.seconds for row in rows), sum(row.compile_seconds for row in rows)
    table = [_HEADINGS, *(_cells(row, total) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = ["<" if heading in _LEFT_ALIGNED else ">" for heading in _HEADINGS]
    lines = ["  ".join(map("{:{}{}}".format, cells, aligns, widths)).rstrip() for cells in table]
    summary = (
        f"The script took {_duration(elapsed)}, its kernels {_duration(total)},"
        f" and compiling them {_duration(compiling)}."
    )
    lines = ["", *lines, "", summary, _BANDWIDTH]
    if untimed := sum(row.calls - row.timed_calls for row in rows):
        lines.append(
            f"Calls with no time: {untimed}. They failed, were captured by another library,"
            " or were cut off by the end of their process."
        )
    return lines


def _cells(row: _Row, total: float) -> tuple[str, ...]:
    time, share, each, bandwidth = "-", "-", "-", "-"
    if row.seconds > 0:
        time, each = _duration(row.seconds), _duration(row.seconds / row.timed_calls)
        share = f"{row.seconds / total:.0%}"
        bandwidth = _figure(row.bytes / row.seconds / 1e9) if row.bytes else "-"
    compiling, source = _duration(row.compile_seconds), row.source or "prebuilt"
    return row.name, row.device, f"{row.calls:,}", time, share, each, compiling, bandwidth, source


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{_figure(seconds * scale)} {unit}"


def _figure(number: float) -> str:
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"
