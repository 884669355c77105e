"""Shows the reports of `oxide inspect` to a person: coloured on a terminal, plain in a pipe."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from oxide.codegen.cli.console import Output
from oxide.codegen.cli.inspect.listing import listing
from oxide.codegen.cli.inspect.report import Line, Report

_PLACEMENTS = {
    "in_loop": ("check in a loop", "red"),
    "outside_loops": ("check outside loops", "yellow"),
    "hoisted": ("hoisted out of the loop", "green"),
}
_LABEL_WIDTH = max(len(label) for label, _ in _PLACEMENTS.values())


def show(reports: Sequence[Report]) -> None:
    """Print the stages and then the reports, which so stay on the screen."""
    output = Output()
    is_styled = output.color_system is not None
    stages = [_stage(report, stage, is_styled) for report in reports for stage in report.stages]
    for number, section in enumerate([*stages, *map(_report, reports)]):
        if number:
            output.print()
        for text in section:
            # Rich takes far longer over a line, and a large kernel has tens of thousands.
            if is_styled:
                output.print(text)
            else:
                print(text.plain)


def _stage(report: Report, stage: str, is_styled: bool) -> Iterator[Text]:
    title = f"{stage.upper()} for {report.target}"
    yield Text.assemble((f"==== {title}:", "bold reverse"), " ", _heading(report))
    yield from listing(stage, report.stages[stage], is_styled)


def _heading(report: Report) -> Text:
    arguments = ", ".join(f"{name}: {kind}" for name, kind in report.arguments.items())
    return Text.assemble((report.name, "bold"), f"({arguments})")


def _report(report: Report) -> Iterator[Text]:
    yield _heading(report)
    yield Text(f"  {_place(report.file, report.line)}, compiled for {report.target}")
    if report.error:
        yield Text(textwrap.indent(report.error, "  "), "red")
        return
    yield Text(f"  Each thread: {_resources(report)}")
    yield Text(f"  Each block: {report.shared_bytes:,} bytes of shared memory")
    counts = Counter(check.placement for line in report.lines for check in line.checks)
    yield Text(
        f"  Checks: {counts['in_loop']} in loops, {counts['outside_loops']} outside loops,"
        f" {counts['hoisted']} hoisted"
    )
    wide = sum(bool(line.implicit_f64) for line in report.lines)
    yield Text(f"  Implicit f64: {_count(wide, 'line') if wide else 'none'}")
    if report.sass_unknown:
        yield Text(f"  No SASS: {report.sass_unknown}")
    if report.lines:
        yield Text()
    for line in report.lines:
        yield from _line(line)


def _resources(report: Report) -> str:
    used = report.resources
    if used is None:
        return f"registers, spills and local memory are unknown: {report.resources_unknown}"
    if used.spill_store_bytes is None:
        spills = "any spills included" if used.local_bytes else "no spills"
    elif used.spill_store_bytes or used.spill_load_bytes:
        spills = f"spills store {used.spill_store_bytes:,} bytes and load {used.spill_load_bytes:,}"
    else:
        spills = "no spills"
    local = f"{used.local_bytes:,} bytes of local memory"
    return f"{_count(used.registers, 'register')}, {local}, {spills} (from {used.measured_by})"


def _line(line: Line) -> Iterator[Text]:
    yield Text.assemble("  ", (_place(line.file, line.line), "cyan"), f"  {line.text}")
    for placement, (label, style) in _PLACEMENTS.items():
        checks = sorted(line.checks, key=lambda check: check.column)
        found = Counter((c.exception, c.what) for c in checks if c.placement == placement)
        for (exception, what), times in found.items():
            text = f"{exception}: {what}" if what else exception
            yield _finding(label, style, text if times == 1 else f"{text} ({times} times)")
    for cause in line.implicit_f64:
        yield _finding("implicit f64", "magenta", f"from {cause}")


def _finding(label: str, style: str, text: str) -> Text:
    return Text.assemble("      ", (label.ljust(_LABEL_WIDTH), style), "  ", text)


def _place(file: str, line: int) -> str:
    path, here = Path(file), Path.cwd()
    return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
