"""A traced function's program: decision trees over its lengths, whose leaves allocate and launch.

A program is a table with one JSON list on each line. An entry refers to earlier ones by their line
numbers, so equal parts are stored once and nothing loops. A call visits few of the entries, and
each is parsed and checked when first needed. docs/bundles.md has the format.
"""

import bisect
import json
import math
import operator
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import KernelImage
from oxide.runtime.bundles.container import MAX_BYTES
from oxide.runtime.bundles.images import read_exception, read_image
from oxide.runtime.bundles.values import (
    MAX_AXES,
    Field,
    read_constant,
    read_dtype,
    read_number_type,
)
from oxide.runtime.calls.numbers import converted
from oxide.runtime.errors import BundleError

_UNARY: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("neg", "abs", "invert")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "round": round,
    "index": operator.index,
    "bit_length": int.bit_length,
}
_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor eq ne lt le gt ge"
_GROWING = ("pow", "lshift")
_MOST_BITS = 4096
_BINARY: dict[str, Any] = {
    name: getattr(operator, f"__{name}__") for name in _OPERATORS.split()
} | {
    "gcd": math.gcd,
    "min": min,
    "max": max,
}


def _limited(operation: Callable[[Any, Any], Any], base: Any, exponent: Any) -> Any:
    if type(base) is type(exponent) is int and exponent > _MOST_BITS:
        raise OverflowError(f"an exponent or a shift of {exponent} is too large")
    return operation(base, exponent)


_BINARY |= {name: partial(_limited, _BINARY[name]) for name in _GROWING}

OPERATIONS: Mapping[str, Callable[..., Any]] = _UNARY | _BINARY | {"cast": converted}
"""They are Python's own, so a NumPy scalar keeps its rules."""

EXPRESSIONS = frozenset({"variable", "constant", "table", *OPERATIONS})
RESULTS = EXPRESSIONS | {"region", "group"}
STEPS = ("allocate", "launch", "copy", "call")
_GROUPS = ("tuple", "list", "dict", "object")
_GEOMETRY_NUMBERS = 10

SM_COUNT = 0
"""The variable that counts the multiprocessors."""


class Entry(NamedTuple):
    """One line of a program."""

    kind: str
    fields: tuple[Any, ...]


class Header(NamedTuple):
    """The `function` entry, which is the last."""

    ranges: Sequence[range | None]
    """The values of each variable; `None` for any of its type."""
    leaves: Sequence[Any]
    """For a number argument, its expression. For an array, those of its shape, and its order."""
    is_cooperative: bool
    """Some launch needs all of its blocks to be resident at once."""
    root: int


class Code(NamedTuple):
    """One format of a kernel's code."""

    image: KernelImage
    target: str
    platform: str | None


def case_key(value: Any) -> int | str:
    """What a `switch` calls a value."""
    return int(value) if isinstance(value, int | np.integer | np.bool_) else float(value).hex()


def look_up(edges: Sequence[Sequence[int]], cells: Sequence[int], sizes: Sequence[int]) -> int:
    """The cell of a table. A size takes the first edge that is not below it, or else the last."""
    cell = 0
    for axis, size in zip(edges, sizes, strict=True):
        cell = cell * len(axis) + min(bisect.bisect_left(axis, size), len(axis) - 1)
    return cells[cell]


def inflated(data: bytes) -> bytes:
    """The content of a compressed section. Raises `BundleError`."""
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(data, MAX_BYTES)
    except zlib.error as error:
        raise BundleError(f"a section is damaged: {error}") from None
    if not stream.eof:
        raise BundleError(f"a section is cut short, or holds over {MAX_BYTES:,} bytes")
    return content


class Program:
    """The program of one signature and target. Reading an entry may raise `BundleError`."""

    def __init__(
        self, name: str, target: str, platform: str | None, sections: Mapping[str, bytes]
    ) -> None:
        self.name, self.target, self.platform = name, target, platform
        self.sections = sections
        self._entries: dict[int, Entry] = {}

    @cached_property
    def _lines(self) -> list[bytes]:
        return inflated(self.sections[self.name]).split(b"\n")

    @cached_property
    def header(self) -> Header:
        return Header(*self.get(len(self._lines) - 1, ("function",)).fields)

    def get(self, line: int, kinds: Collection[str]) -> Entry:
        """The entry on a line, which must be of one of these kinds."""
        if (entry := self._entries.get(line)) is None:
            entry = self._entries[line] = self._read(line)
        if entry.kind not in kinds:
            raise BundleError(f"{self.name}[{line}] cannot be a {entry.kind} where it is used")
        return entry

    def check(self) -> None:
        """Read every entry."""
        for line in range(len(self._lines)):
            self._read(line)

    def _read(self, line: int) -> Entry:
        try:
            field = Field(json.loads(self._lines[line]), key=f"{self.name}[{line}]")
        except (ValueError, RecursionError) as error:
            raise BundleError(f"{self.name}[{line}] is not JSON: {error}") from None
        kind = field.items(1)[0].text()
        if kind in _UNARY or kind in _BINARY:
            operands = field.row(2 if kind in _UNARY else 3)[1:]
            return Entry(kind, tuple(each.integer(0, line - 1) for each in operands))
        readers = self._readers(line).get(kind)
        if readers is None:
            raise field.error("is of no known kind")
        parts = field.row(1 + len(readers))[1:]
        entry = Entry(kind, tuple(read(part) for read, part in zip(readers, parts, strict=True)))
        field.require(_is_consistent(entry), "has fields that do not agree")
        return entry

    def _readers(self, line: int) -> Mapping[str, tuple[Callable[[Field], Any], ...]]:
        """For each kind, how to read its fields."""

        def earlier(field: Field) -> int:
            return field.integer(0, line - 1)

        def each(read: Callable[[Field], Any], *counts: int) -> Callable[[Field], tuple[Any, ...]]:
            return lambda field: tuple(map(read, field.items(*counts)))

        def cases(field: Field) -> dict[int | str, int]:
            rows = (item.row(2) for item in field.items())
            return {_key(key): earlier(node) for key, node in rows}

        def leaf(field: Field) -> Any:
            if type(field.value) is int:
                return earlier(field)
            shape, order = axes(field.row(2)[0]), each(Field.integer)(field.row(2)[1])
            field.require(sorted(order) == [*range(len(shape))], "must order each axis once")
            return shape, order

        def text(field: Field) -> Any:
            if type(field.value) is str:
                return field.value
            expression, spec = field.row(2)
            return earlier(expression), spec.text()

        several, axes = each(earlier), each(earlier, 0, MAX_AXES)
        return {
            "variable": (Field.integer,),
            "constant": (read_constant,),
            "cast": (lambda field: read_number_type(field, real=True).cls, earlier),
            "table": (several, each(each(_any_integer, 1)), each(Field.integer)),
            "layout": (read_dtype, axes, axes),
            "region": (_any_integer, earlier, earlier),
            "group": (lambda f: f.choice(_GROUPS), each(Field.text, 2, 2), several, several),
            "code": (each(self._read_code, 1), several),
            "allocate": (earlier, Field.flag),
            "launch": (earlier, each(earlier, _GEOMETRY_NUMBERS, _GEOMETRY_NUMBERS), several),
            "copy": (earlier, earlier),
            "call": (earlier, each(_any_integer)),
            "body": (several, earlier),
            "raise": (read_exception, each(text)),
            "switch": (earlier, cases),
            "function": (each(_read_range, 1), each(leaf), Field.flag, earlier),
        }

    def _read_code(self, field: Field) -> Code:
        section = field["code"]
        section.require(section.text() in self.sections, "must name a section")
        code = inflated(self.sections[section.text()])
        image = read_image(field, field["name"].text(), code)
        field.require((image.format == "object") == bool(self.platform), "must suit its target")
        return Code(image, self.target, self.platform)


def _is_consistent(entry: Entry) -> bool:
    match entry:
        case "table", (sizes, edges, cells):
            return len(sizes) == len(edges) and math.prod(map(len, edges)) == len(cells)
        case "layout", (_, shape, strides):
            return len(shape) == len(strides)
        case "group", (form, _, labels, parts):
            return len(labels) == (0 if form in ("tuple", "list") else len(parts))
        case "function", (ranges, *_):
            return ranges[SM_COUNT] is not None
    return True


def _any_integer(field: Field) -> int:
    return field.integer(-(2**127), 2**127)


def _key(field: Field) -> int | str:
    return field.text() if type(field.value) is str else _any_integer(field)


def _read_range(field: Field) -> range | None:
    if field.value is None:
        return None
    start, stop, step = field.row(3)
    values = range(_any_integer(start), _any_integer(stop), step.integer(1, 2**127))
    field.require(values, "must not be empty")
    return values


class Evaluator:
    """The values of a program's expressions in one call.

    `leaves` gives the place among the call's leaves of each variable that is a number argument.

    Attributes:
        numbers: The expressions that have been evaluated and depend on those.
    """

    def __init__(
        self, program: Program, variables: Mapping[int, Any], leaves: Mapping[int, int]
    ) -> None:
        self.program, self._variables, self._leaves = program, variables, leaves
        self._values: dict[int, Any] = {}
        self.numbers: set[int] = set()

    def value(self, line: int) -> Any:
        if line not in self._values:
            kind, fields = entry = self.program.get(line, EXPRESSIONS)
            if kind in ("constant", "variable"):
                value = fields[0] if kind == "constant" else self._variables[fields[0]]
                is_number = kind == "variable" and fields[0] in self._leaves
            else:
                operation, operands = _operation(entry)
                value = operation(*map(self.value, operands))
                is_number = not self.numbers.isdisjoint(operands)
            self._values[line] = value
            if is_number:
                self.numbers.add(line)
        return self._values[line]

    def function(self, line: int) -> Callable[[Sequence[Any]], Any]:
        """The expression as a function of the leaves of any call that differs only in numbers."""
        value, entry = self.value(line), self.program.get(line, EXPRESSIONS)
        if line not in self.numbers:
            return lambda leaves: value
        if entry.kind == "variable":
            return operator.itemgetter(self._leaves[entry.fields[0]])
        operation, operands = _operation(entry)
        parts = [*map(self.function, operands)]
        return lambda leaves: operation(*[part(leaves) for part in parts])


def _operation(entry: Entry) -> tuple[Callable[..., Any], Sequence[int]]:
    """A function, and the lines of its operands."""
    match entry:
        case "table", (sizes, edges, cells):
            return lambda *values: look_up(edges, cells, values), sizes
        case "cast", (cls, operand):
            return partial(converted, cls), [operand]
    return OPERATIONS[entry.kind], entry.fields
