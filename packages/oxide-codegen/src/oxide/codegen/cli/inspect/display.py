"""Prints the reports of `oxide inspect`: coloured on a terminal, and plain in a pipe.

Each stage's code is listed with the Python lines that its own line markers name.
"""

import linecache
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from rich.syntax import Syntax
from rich.text import Text

from oxide import ir
from oxide.codegen.cli.inspect.report import Line, Report
from oxide.codegen.console import Output


class Origin(NamedTuple):
    """A line of Python. Line 0 is for code that an optimiser has moved or merged."""

    file: str
    line: int


Row = tuple[str, Origin | None]
"""A line of a stage's code, with its origin if a line marker applies to it."""

_IR_LOCATION = re.compile(r" #\d+(?=(?: \([^()]*\))? \{$|$)")
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+) "(.*)"$', re.M)
_PTX_MARK = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_SASS_MARK = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_NO_INSTRUCTION = re.compile(r"\s*(//.*|\S+:\s*(//.*)?|[{}]|)")


def rows(stage: str, code: str) -> Iterator[Row]:
    """The lines of `code` with their origins, leaving out the line markers and file tables."""
    if stage == "ir":
        return _ir_rows(code)
    if stage == "ptx":
        files = dict(_PTX_FILE.findall(code))
        return _marked_rows(_PTX_FILE.sub("", code), _PTX_MARK, files.__getitem__)
    if stage == "sass":
        # The listing's margins would leave no room beside it.
        code = re.sub(r"^ +(/\*\w+\*/) {1,13}", r"\t\1", code, flags=re.M)
        return _marked_rows(code, _SASS_MARK, str)
    return ((line, None) for line in code.splitlines())


def _ir_rows(code: str) -> Iterator[Row]:
    places = (op.location.for_user() for op in ir.parse(code).body.walk() if op.location)
    for line in code.split("\n"):
        if line and not line.startswith("#"):  # The table of locations follows the kernel.
            bare, is_located = _IR_LOCATION.subn("", line)
            yield bare, Origin(*next(places)[:2]) if is_located else None


def _marked_rows(code: str, mark: re.Pattern[str], name: Callable[[str], str]) -> Iterator[Row]:
    """For PTX and SASS, where a marker gives the file and line of the instructions after it."""
    origin = None
    for line in code.strip("\n").split("\n"):
        if found := mark.match(line):
            origin = Origin(_path(name(found[1])), int(found[2]))
        elif _NO_INSTRUCTION.fullmatch(line):
            yield line, None
        else:
            yield line, origin
            origin = None


def _path(name: str) -> str:
    """Undo a line table's URL quoting. A literal `%` is not quoted, so try the raw name first."""
    return name if os.path.exists(name) else unquote(name, errors="surrogateescape")


_CODE_WIDTH = 56
_TAB = 4
# Pygments has no lexer for the IR or SASS, and marks valid LLVM and PTX as errors.
# A later pattern's style replaces an earlier one's.
_STYLES = {
    r"\b\d\w*(\.\d+)?": "blue",
    r"%[\w.]+|\b(U?[RP]\d+|U?RZ|U?PT|SR_[\w.]+)\b": "cyan",
    r"^\s*(/\*\w+\*/)?\s*(@\S+\s+|%[^=]*= )?(?P<word>[A-Za-z][\w.:]*)": "bold",
    r"^\s*\.\w+|\$L\w+|\.L_\w+|\^\d+|^[\w.]+:(?!\S)": "magenta",
    r"'[^']*'|\"[^\"]*\"": "yellow",
    r"/\*.*?\*/|//.*|(^|\s\s); .*": "bright_black",
}


def listing(stage: str, code: str, is_styled: bool) -> Iterator[Text]:
    """A stage's highlighted lines, with each Python line beside its first instruction."""
    previous = None
    for line, origin in rows(stage, code):
        text = Text(line.expandtabs(_TAB).rstrip())
        if is_styled:
            _highlight(text)
        if origin is not None and origin != previous:
            text.pad_right(max(_CODE_WIDTH - len(text), 1))
            text.append_text(_comment(origin, is_styled))
            previous = origin
        yield text


def _comment(origin: Origin, is_styled: bool) -> Text:
    if not origin.line:
        return Text.assemble(("// no single line", "bright_black"))
    source = linecache.getline(origin.file, origin.line).strip()
    place = f"// {os.path.basename(origin.file)}:{origin.line}  "
    text = Text.assemble((place, "green"), _python(source) if is_styled else source)
    text.rstrip()
    return text


def _highlight(text: Text) -> None:
    for pattern, style in _STYLES.items():
        for found in re.finditer(pattern, text.plain):
            text.stylize(style, *found.span(found.lastgroup or 0))


def _python(code: str) -> Text:
    # This theme uses the terminal's own colours, so it suits a light background too.
    text = Syntax("", "python", theme="ansi_dark").highlight(code)
    text.justify = None
    return text


_PLACEMENTS = {
    "in_loop": ("check in a loop", "red"),
    "outside_loops": ("check outside loops", "yellow"),
    "hoisted": ("hoisted out of the loop", "green"),
}
_LABEL_WIDTH = max(len(label) for label, _ in _PLACEMENTS.values())


def show(reports: Sequence[Report]) -> None:
    """Print the stages first and the summaries last, so that those stay on the screen."""
    output = Output()
    is_styled = output.color_system is not None
    stages = [_stage(report, stage, is_styled) for report in reports for stage in report.stages]
    for number, section in enumerate([*stages, *map(_report, reports)]):
        if number:
            output.print()
        for text in section:
            # With no colour, bypass Rich: it is slow on a large kernel's many lines.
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
    yield from _coarsening(report)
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


def _coarsening(report: Report) -> Iterator[Text]:
    if report.tile and report.physical_block:
        tile, block = (" x ".join(map(str, each)) for each in (report.tile, report.physical_block))
        yield Text(f"  Coarsened: a tile of {tile} for each thread, in blocks of {block}")
    elif obstacle := report.not_coarsened:
        yield Text(f"  Not coarsened: {obstacle['reason']}")
        if file := obstacle["file"]:
            text = linecache.getline(file, obstacle["line"]).strip()
            yield Text.assemble("      ", (_place(file, obstacle["line"]), "cyan"), f"  {text}")
    for sentence in report.optimizations:
        yield Text(f"  Optimised: {sentence}")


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
