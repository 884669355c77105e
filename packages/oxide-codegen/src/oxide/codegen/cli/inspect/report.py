"""What `oxide inspect` finds in a compiled kernel. These classes are also its JSON."""

import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from oxide import ir
from oxide.codegen.cli.inspect.recording import Variant
from oxide.codegen.cli.inspect.resources import Resources, ResourcesUnknownError, measure
from oxide.codegen.cli.inspect.sass import SassUnknownError, disassemble
from oxide.codegen.errors import CompileError
from oxide.ir.analysis import remaining_checks


@dataclass(frozen=True)
class Check:
    """Something that can raise."""

    exception: str
    what: str
    placement: str
    """The name of a `Placement`, in lower case."""
    column: int


@dataclass
class Line:
    """A source line with something to report."""

    file: str
    line: int
    text: str
    checks: list[Check] = field(default_factory=list)
    implicit_f64: list[str] = field(default_factory=list)
    """The kinds of number that its f64 arithmetic came from."""


@dataclass
class Report:
    """One variant of a kernel."""

    name: str
    file: str
    line: int
    arguments: dict[str, str]
    target: str
    error: str | None = None
    """Why it does not compile for the target, in which case nothing more is known."""
    shared_bytes: int | None = None
    resources: Resources | None = None
    resources_unknown: str | None = None
    lines: list[Line] = field(default_factory=list)
    stages: dict[str, str] = field(default_factory=dict)
    """The text of those that were asked for, in the compiler's order."""
    sass_unknown: str | None = None


def report_on(variant: Variant, stages: Sequence[str]) -> Report:
    """Analyse and assemble a variant, and keep the text of `stages`."""
    name, code, arguments, target, outcome = variant
    report = Report(name, code.co_filename, code.co_firstlineno, arguments, target)
    if isinstance(outcome, CompileError):
        report.error = str(outcome)
        return report
    report.shared_bytes = outcome.shared_bytes
    report.lines = _lines(ir.parse(outcome.ir), report)
    try:
        report.resources = measure(outcome)
    except ResourcesUnknownError as error:
        report.resources_unknown = str(error)
    report.stages = {stage: getattr(outcome, stage) for stage in stages if stage != "sass"}
    if "sass" in stages:
        try:
            report.stages["sass"] = disassemble(outcome)
        except SassUnknownError as error:
            report.sass_unknown = str(error)
    return report


def _lines(kernel: ir.Kernel, report: Report) -> list[Line]:
    """In source order, with the kernel's own file first."""
    lines: dict[tuple[str, int], Line] = {}
    heading = ir.Location(report.file, report.line, 0, report.name)

    def line_of(op: ir.Op) -> Line:
        file, number, *_ = (op.location or heading).for_user()
        text = linecache.getline(file, number).strip()
        return lines.setdefault((file, number), Line(file, number, text))

    for op, placement in remaining_checks(kernel).items():
        place = (op.location or heading).for_user()
        check = Check(*_describe(op, place), placement.name.lower(), place.column)
        line_of(op).checks.append(check)
    for op in kernel.body.walk():
        cause = op.attributes.get("implicit_f64")
        if cause and cause not in line_of(op).implicit_f64:
            line_of(op).implicit_f64.append(cause)
    return sorted(lines.values(), key=lambda at: (at.file != report.file, at.file, at.line))


def _describe(op: ir.Op, place: ir.Location) -> tuple[str, str]:
    if op.name != "index":
        # Primes tell apart the classes that share a name, and fields stand for run-time values.
        message = re.sub(r"(\{)\{|(\})\}|\{[^}]*\}", _unescape, op.attributes["message"])
        return op.attributes["exception"].rstrip("'"), message
    # The parser counts columns in bytes of UTF-8.
    rest = linecache.getline(place.file, place.line).encode()[place.column :]
    array = re.match(
        r"([\w.]+)\[[^][]*(\[[^][]*\][^][]*)*\](?![\[.])", rest.decode(errors="ignore")
    )
    what = f"index into {array[1]}" if array else "index"
    axis = op.attributes["axis"]
    return "IndexError", what if axis is None else f"{what}, axis {axis}"


def _unescape(found: re.Match[str]) -> str:
    return found[1] or found[2] or "..."
