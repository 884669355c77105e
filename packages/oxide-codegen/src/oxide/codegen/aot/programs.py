"""Writes a trace as a bundle's program. `oxide.runtime.bundles.program` reads it."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from typing import Any

from oxide.codegen.aot.compiling import Formats
from oxide.codegen.aot.exploring import Case, refuse
from oxide.codegen.aot.expressions import Expression
from oxide.codegen.aot.signatures import ArrayForm
from oxide.codegen.aot.tracer import Allocate, Body, Copy, Region, Step, TracedLaunch, TracedLayout
from oxide.codegen.aot.traces import Group, Raised, Trace, reporting_refusals
from oxide.codegen.jit.specialization import Specialization
from oxide.codegen.target import Target
from oxide.runtime import view
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.bundles.images import write_exception, write_image
from oxide.runtime.bundles.program import Program
from oxide.runtime.bundles.values import write_constant, write_dtype
from oxide.runtime.calls.numbers import number_type


def write_program(trace: Trace, name: str, target: Target, formats: Formats) -> Program:
    """Raises `CompileError` if the function writes an array that it reaches by name."""
    writer = _Writer(trace, formats)
    with reporting_refusals():
        writer.function()
    sections = writer.sections | {name: zlib.compress("\n".join(writer.lines).encode())}
    return Program(name, target.name, None if target.is_gpu else host_platform(), sections)


class _Writer:
    def __init__(self, trace: Trace, formats: Formats) -> None:
        self._trace, self._formats = trace, formats
        self.lines: dict[str, int] = {}
        self.sections: dict[str, bytes] = {}
        self._known: dict[Any, int] = {}
        """The line of each expression, layout, region, case and build that has been written."""
        self._written: dict[Case, set[int]] = {}
        self._is_cooperative = False

    def _add(self, *entry: Any) -> int:
        return self.lines.setdefault(json.dumps(entry, separators=(",", ":")), len(self.lines))

    def _all(self, parts: Iterable[Any]) -> list[int]:
        return [*map(self._line, parts)]

    def _line(self, part: Any) -> int:
        if part not in self._known:
            for each in part.walk() if isinstance(part, Case) else [part]:
                if each not in self._known:
                    self._known[each] = self._write(each)
        return self._known[part]

    def _write(self, part: Any) -> int:
        match part:
            case Expression():
                return self._expression(part)
            case TracedLayout(dtype, shape, strides):
                return self._add("layout", write_dtype(dtype), self._all(shape), self._all(strides))
            case Region(array, offset, layout):
                return self._add("region", array, self._line(offset), self._line(layout))
            case Group(form, cls, labels, parts):
                name = cls.__module__, cls.__qualname__
                return self._add("group", form, name, self._all(labels), self._all(parts))
            case Specialization():
                return self._code(part)
        return self._case(part)

    def _expression(self, expression: Expression) -> int:
        op, detail, operands = expression.op, expression.detail, self._all(expression.operands)
        if op in ("variable", "constant"):
            return self._add(op, detail if op == "variable" else write_constant(detail))
        if op == "table":
            return self._add(op, operands, *detail)
        number = number_type(detail) if op == "cast" else None
        return self._add(op, *([number.name] if number else []), *operands)

    def _case(self, case: Case) -> int:
        if case.expression is not None:
            parts = [(key, self._line(part)) for key, part in case.parts.items()]
            if case.is_exhaustive and len({line for _, line in parts}) == 1:
                return parts[0][1]
            return self._add("switch", self._line(case.expression), parts)
        match case.outcome:
            case Raised(error, message):
                text = [p if isinstance(p, str) else (self._line(p[0]), p[1]) for p in message]
                return self._add("raise", write_exception(type(error)), text)
            case Body(steps, result):
                if type(result) is tuple:  # A subroutine's.
                    result = Group("tuple", tuple, (), result)
                return self._add("body", [*map(self._step, steps)], self._line(result))
        return self._line(case.outcome)

    def _step(self, step: Step) -> int:
        if any(array < 0 for array in self._written_by(step)):
            hint = "pass it as an argument, or allocate it with `rt.empty`"
            location = getattr(step, "location", None)
            refuse("write an array that it reaches by name", hint, location)
        if isinstance(step, Allocate):
            return self._add("allocate", self._line(step.layout), step.zeroed)
        if isinstance(step, Copy):
            return self._add("copy", self._line(step.target), self._line(step.source))
        if isinstance(step, TracedLaunch):
            numbers = self._all(step.extents), self._all(step.operands)
            return self._add("launch", self._line(step.builds), *numbers)
        return self._add("call", self._line(step.tree), step.arrays)

    def _written_by(self, step: Step) -> set[int]:
        if isinstance(step, Allocate | Copy):
            return {step.target.array} if isinstance(step, Copy) else set()
        if isinstance(step, TracedLaunch):
            assert step.builds is not None
            params = next(step.builds.leaves()).outcome._image.params
            pairs = zip(params, step.operands, strict=False)
            return {x.array for param, x in pairs if isinstance(x, Region) and param.written}
        if step.tree not in self._written:
            inner = (each for case in step.tree.leaves() for each in case.outcome.steps)
            self._written[step.tree] = set().union(*map(self._written_by, inner))
        return {step.arrays[at] for at in self._written[step.tree] if 0 <= at < len(step.arrays)}

    def _code(self, build: Specialization) -> int:
        formats = []
        for image in self._formats(build._image, build._target):
            section = f"code/{hashlib.sha256(image.code).hexdigest()[:32]}.{image.format}"
            self.sections[section] = zlib.compress(image.code)
            formats.append({"name": image.name, "code": section} | write_image(image))
            self._is_cooperative |= image.contract.cooperative
        named = [self._trace.tracer.stored_region(view(x)) for x in build._selection.named_arrays]
        return self._add("code", formats, self._all(named))

    def function(self) -> None:
        trace = self._trace
        root = self._line(trace.tree)
        ranges = [
            each and (each.start, each.stop, each.step)
            for each in trace.explorer.expressions.ranges
        ]
        leaves = [
            (self._all(leaf.shape), leaf.order) if isinstance(leaf, ArrayForm) else self._line(leaf)
            for leaf in trace.leaves
        ]
        self._add("function", ranges, leaves, self._is_cooperative, root)
