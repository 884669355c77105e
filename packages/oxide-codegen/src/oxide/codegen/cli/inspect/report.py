"""Records a script's kernels, and builds a `Report` on each, which is also `--json`'s schema."""

import linecache
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Self

from oxide import ir
from oxide.codegen.cli.inspect.machine_code import Resources, ToolError, disassemble, measure
from oxide.codegen.errors import CompileError
from oxide.codegen.jit.dispatcher import Kernel, observers
from oxide.codegen.jit.specialization import Specialization, format_node
from oxide.codegen.target import Target
from oxide.ir.analysis import remaining_checks
from oxide.runtime import default_device


class Variant(NamedTuple):
    """A kernel with one signature, and what came of compiling it for the target."""

    name: str
    code: CodeType
    arguments: dict[str, str]
    target: str
    outcome: Specialization | CompileError


class Recording:
    """Within a `with` block, records the kernels called one of `wanted`, or all if it is empty."""

    def __init__(self, target: str | None, wanted: Collection[str]) -> None:
        self._target, self._wanted = target, wanted
        self._variants: dict[object, Variant] = {}
        self.names: set[str] = set()
        """The names of all kernels that were compiled, wanted or not."""

    @property
    def variants(self) -> list[Variant]:
        """In the order of their first use."""
        return list(self._variants.values())

    def __enter__(self) -> Self:
        observers.append(self._observe)
        return self

    def __exit__(self, *exception: object) -> None:
        observers.remove(self._observe)

    def _observe(self, kernel: Kernel, signature: Any, compiled: Specialization) -> None:
        self.names.add(kernel.name)
        if self._wanted and kernel.name not in self._wanted:
            return
        # Asked only now, so that the script can choose its device first.
        target = self._target or default_device().arch
        outcome: Specialization | CompileError = compiled
        if compiled.target != target:
            # Compile now: by the script's end, the globals that the kernel reads may have changed.
            try:
                outcome = kernel._compile(signature, Target.named(target), compiled._example)
            except CompileError as error:
                outcome = error
        arguments = {a.name: format_node(a.node) for a in kernel._parameters.arguments(signature)}
        variant = Variant(kernel.name, kernel._function.__code__, arguments, target, outcome)
        text = outcome.ir if isinstance(outcome, Specialization) else str(outcome)
        self._variants.setdefault((text, *arguments.items()), variant)


@dataclass(frozen=True)
class Check:
    """A run-time check that remains in the compiled code."""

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
    """The number types that were promoted to f64 on this line."""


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
    tile: tuple[int, int, int] | None = None
    """The kernel's threads that one GPU thread runs, if the code is coarsened."""
    physical_block: tuple[int, int, int] | None = None
    not_coarsened: dict[str, Any] | None = None
    """The `reason`, and the `file` and `line` that prevent it, which may be `None`."""
    optimizations: tuple[str, ...] = ()
    resources: Resources | None = None
    resources_unknown: str | None = None
    lines: list[Line] = field(default_factory=list)
    stages: dict[str, str] = field(default_factory=dict)
    """The text of each stage that was asked for, in the compiler's order."""
    sass_unknown: str | None = None


def report_on(variant: Variant, stages: Sequence[str]) -> Report:
    """Analyse and assemble a variant, and keep the text of `stages`."""
    name, code, arguments, target, outcome = variant
    report = Report(name, code.co_filename, code.co_firstlineno, arguments, target)
    if isinstance(outcome, CompileError):
        report.error = str(outcome)
        return report
    report.shared_bytes = outcome.shared_bytes
    report.tile, report.physical_block = outcome.tile, outcome.physical_block
    report.not_coarsened = outcome._obstacle and outcome._obstacle._asdict()
    report.optimizations = outcome.optimizations
    report.lines = _lines(ir.parse(outcome.ir), report)
    try:
        report.resources = measure(outcome)
    except ToolError as error:
        report.resources_unknown = str(error)
    report.stages = {stage: getattr(outcome, stage) for stage in stages if stage != "sass"}
    if "sass" in stages:
        try:
            report.stages["sass"] = disassemble(outcome)
        except ToolError as error:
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
        # In the IR, trailing `'`s tell apart classes of one name, and `{}` is a run-time value.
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
