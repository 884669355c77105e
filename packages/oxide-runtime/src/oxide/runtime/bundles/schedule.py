"""Follows a program for one call's lengths, to the allocations and launches that it comes to."""

from collections import namedtuple
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import ArrayParam
from oxide.runtime.abi.signature import is_named_tuple
from oxide.runtime.bundles.images import imported_class
from oxide.runtime.bundles.program import EXPRESSIONS, RESULTS, STEPS, Code, Evaluator, case_key
from oxide.runtime.calls.numbers import in_range
from oxide.runtime.commands import Geometry
from oxide.runtime.errors import BundleError, LaunchError
from oxide.runtime.launching.geometry import geometry_of
from oxide.runtime.layout import Layout, Shape, c_layout, layout_of, transposed

_BYTE = np.dtype(np.uint8)


def dense_layout(dtype: np.dtype[Any], shape: Shape, order: Shape) -> Layout:
    """One with no gaps, whose axes lie in memory in this order, from the outermost."""
    stored = c_layout(dtype, tuple(shape[axis] for axis in order))
    return transposed(stored, inverse(order))


def order_of(layout: Layout) -> Shape:
    """The axes, from the one with the longest stride. Those of length 1 keep their places."""
    moving = [axis for axis, length in enumerate(layout.shape) if length > 1]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(layout.strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(layout.shape)))


def inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


class FunctionError(Exception):
    """Its argument is what the traced function raises for the call."""


@dataclass(eq=False, slots=True)
class Buffer:
    """An argument, a stored array or an allocation."""

    layout: Layout
    zeroed: bool = False
    is_written: bool = False
    first_use: int = -1
    last_use: int = -1
    """The positions of those steps."""


class Region(NamedTuple):
    """A view of a buffer."""

    buffer: Buffer
    offset: int
    layout: Layout


class Number(NamedTuple):
    """One that depends on number arguments, and so may change while the schedule stays."""

    position: int
    """Among the schedule's `numbers`."""


class Step(NamedTuple):
    """A launch, or with no `kernel` a copy to its first operand from its second."""

    kernel: Any
    """What `choose` has given."""
    geometry: Geometry | None
    operands: Sequence[Any]


class Group(NamedTuple):
    """A result with others inside."""

    make: Callable[[list[Any]], Any]
    parts: Sequence[Any]


class Schedule:
    """The work of one call. Making it raises `FunctionError` where the traced function raises.

    `choose` takes the formats of a kernel's code, and gives an object with that kernel's `params`.

    Attributes:
        stored: By their positions in the bundle, the stored arrays that it reads.
        guards: The values of expressions of number arguments, which another call must share.
        numbers: The expressions of the `Number`s.
        result: A `Region`, a `Number`, a constant, or a `Group` of them.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        root: int,
        arguments: Sequence[Layout],
        stored_sizes: Sequence[int],
        choose: Callable[[Sequence[Code]], Any],
    ) -> None:
        self._evaluator, self._get = evaluator, evaluator.program.get
        self._stored_sizes, self._choose = stored_sizes, choose
        self.arguments = [Buffer(layout) for layout in arguments]
        self.stored: dict[int, Buffer] = {}
        self.allocations: list[Buffer] = []
        self.steps: list[Step] = []
        self.guards: dict[int, int | str] = {}
        self.numbers: list[int] = []
        frame = list(self.arguments)
        self.result = self._result(self._run(root, frame, STEPS), frame)

    def _value(self, line: int) -> Any:
        value = self._evaluator.value(line)
        if line in self._evaluator.numbers:
            self.guards[line] = case_key(value)
        return value

    def _decide(self, line: int, leaf: str) -> tuple[Any, ...]:
        """Follow a decision tree to its leaf, and give the fields of that."""
        kinds = "switch", "raise", leaf
        while (entry := self._get(line, kinds)).kind == "switch":
            expression, cases = entry.fields
            if (key := case_key(self._value(expression))) not in cases:
                raise LaunchError(
                    "the bundle has no plan for these lengths and numbers, since its build could "
                    "only sample their ranges; add a signature that has exactly these"
                )
            line = cases[key]
        if entry.kind == "raise":
            (cls, _), parts = entry.fields
            # A class's own constructor may take anything.
            error = cls.__new__(cls)
            texts = (p if type(p) is str else format(self._value(p[0]), p[1]) for p in parts)
            error.args = ("".join(texts),)
            raise FunctionError(error)
        return entry.fields

    def _run(self, line: int, frame: list[Buffer], allowed: Collection[str]) -> int:
        """Append the steps of a body, and give the line of its result."""
        steps, result = self._decide(line, "body")
        for step in steps:
            match self._get(step, allowed):
                case "allocate", (layout, zeroed):
                    found = self._layout(layout)
                    frame.append(Buffer(c_layout(found.dtype, found.shape), zeroed))
                    self.allocations.append(frame[-1])
                case "copy", (target, source):
                    self._get(source, EXPRESSIONS | {"region"})
                    operands = self._region(target, frame), self._result(source, frame)
                    self._add(Step(None, None, operands), [0])
                case "launch", (code, geometry, operands):
                    self._launch(code, geometry, operands, frame)
                case "call", (body, arrays):
                    inner = [self._buffer(each, frame) for each in arrays]
                    made = self._get(self._run(body, inner, STEPS[:-1]), ("group",)).fields[-1]
                    frame += [self._region(each, inner).buffer for each in made]
        return int(result)

    def _launch(
        self, code: int, geometry: Sequence[int], lines: Sequence[int], frame: list[Buffer]
    ) -> None:
        formats, named = self._decide(code, "code")
        kernel, lines = self._choose(formats), (*lines, *named)
        params = kernel.params
        operands = [
            self._region(line, frame) if type(param) is ArrayParam else self._number(line)
            for param, line in zip(params, lines, strict=True)
        ]
        *extents, shared_bytes = map(self._value, geometry)
        grid, block, cluster = (tuple(extents[at : at + 3]) for at in (0, 3, 6))
        written = [at for at, p in enumerate(params) if type(p) is ArrayParam and p.written]
        self._add(Step(kernel, geometry_of(grid, block, cluster, shared_bytes), operands), written)

    def _add(self, step: Step, written: Sequence[int]) -> None:
        for at, operand in enumerate(step.operands):
            if type(operand) is Region:
                operand.buffer.is_written |= at in written
                self._use(operand.buffer)
        self.steps.append(step)

    def _use(self, buffer: Buffer) -> None:
        buffer.last_use = len(self.steps)
        if buffer.first_use < 0:
            buffer.first_use = buffer.last_use

    def _number(self, line: int) -> Any:
        value = self._evaluator.value(line)
        if line not in self._evaluator.numbers:
            return in_range(value)
        if line not in self.numbers:
            self.numbers.append(line)
        return Number(self.numbers.index(line))

    def _buffer(self, array: int, frame: Sequence[Buffer]) -> Buffer:
        if array >= 0:
            return frame[array]
        if ~array not in self.stored:
            self.stored[~array] = Buffer(c_layout(_BYTE, (self._stored_sizes[~array],)))
        return self.stored[~array]

    def _layout(self, line: int) -> Layout:
        dtype, shape, strides = self._get(line, ("layout",)).fields
        return layout_of(dtype, tuple(map(self._value, shape)), tuple(map(self._value, strides)))

    def _region(self, line: int, frame: Sequence[Buffer]) -> Region:
        array, offset, layout = self._get(line, ("region",)).fields
        region = Region(self._buffer(array, frame), self._value(offset), self._layout(layout))
        low, high = region.offset + region.layout.low, region.offset + region.layout.high
        if region.layout.size and not 0 <= low <= high <= region.buffer.layout.nbytes:
            raise BundleError(f"{self._evaluator.program.name}[{line}] lies outside its array")
        return region

    def _result(self, line: int, frame: Sequence[Buffer]) -> Any:
        kind, fields = self._get(line, RESULTS)
        if kind in EXPRESSIONS:
            return fields[0] if kind == "constant" else self._number(line)
        if kind == "region":
            region = self._region(line, frame)
            self._use(region.buffer)
            return region
        form, (module, name), labels, parts = fields
        keys = tuple(self._get(label, ("constant",)).fields[0] for label in labels)
        return Group(_maker(form, module, name, keys), [self._result(p, frame) for p in parts])


def _maker(form: str, module: str, name: str, labels: Any) -> Callable[[list[Any]], Any]:
    if form != "object":
        makers = {"tuple": tuple, "list": list, "dict": lambda p: dict(zip(labels, p, strict=True))}
        return makers[form]  # type: ignore[return-value]
    cls: Any = imported_class(module, name)
    if cls is not None and is_dataclass(cls):

        def make(parts: list[Any]) -> Any:
            instance = object.__new__(cls)
            for label, part in zip(labels, parts, strict=True):
                object.__setattr__(instance, label, part)
            return instance

        return make
    if cls is None or not is_named_tuple(cls) or cls._fields != labels:
        cls = _stand_in(name.rpartition(".")[2], labels)
    return cls._make  # type: ignore[no-any-return]


@cache
def _stand_in(name: str, labels: tuple[str, ...]) -> Any:
    return namedtuple(name, labels, rename=True)
