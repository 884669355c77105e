"""The IR's text form: a printer, and a parser that reads its output back.

The text is the disk cache's key, what `oxide inspect` shows, and how tests write their input.
"""

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import (
    Attributes,
    Constant,
    InvalidIRError,
    Kernel,
    Location,
    Op,
    Parameter,
    Region,
    Value,
)
from oxide.ir.types import TYPES, Type


def to_text(kernel: Kernel, *, locations: bool = True) -> str:
    """The kernel's text form. Equal kernels give equal text."""
    return _Printer(kernel, locations).text()


def _attributes(attributes: Attributes) -> str:
    pairs = ", ".join(f"{key}={value!r}" for key, value in attributes.items())
    return f" [{pairs}]" if pairs else ""


class _Printer:
    def __init__(self, kernel: Kernel, locations: bool) -> None:
        self.kernel = kernel
        self.with_locations = locations
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.labels: dict[Op, str] = {}
        self.targets = {op.target for op in kernel.body.walk()}
        self.locations: dict[str, str] = {}
        """The name of each location, by its text."""
        self.names_by_id: dict[int, str] = {}
        """The same by its `id`, since hashing a location would hash all of its callers."""

    def text(self) -> str:
        kernel = self.kernel
        parameters = ", ".join(
            self._declare([parameter]) + _attributes(parameter.attributes)
            for parameter in kernel.parameters
        )
        self.lines.append(
            f"kernel {kernel.name!r}({parameters}){_attributes(kernel.attributes)} {{"
        )
        self._region(kernel.body, "  ")
        locations = [f"{name} = {text}" for text, name in self.locations.items()]
        return "\n".join([*self.lines, "}", *locations, ""])

    def _declare(self, values: Sequence[Value]) -> str:
        for value in values:
            self.names[value] = f"%{len(self.names)}"
        return ", ".join(f"{self.names[value]}: {value.type}" for value in values)

    def _operand(self, value: Value) -> str:
        if isinstance(value, Constant):
            return f"{value.type}({value.value if value.type.is_float else int(value.value)!r})"
        return self.names.get(value, "%undefined")

    def _location(self, location: Location) -> str:
        if (name := self.names_by_id.get(id(location))) is None:
            caller = f" from {self._location(location.caller)}" if location.caller else ""
            text = (
                f"{location.file!r}:{location.line}:{location.column}"
                f" in {location.function!r}{caller}{' internal' * location.internal}"
            )
            name = self.locations.setdefault(text, f"#{len(self.locations)}")
            self.names_by_id[id(location)] = name
        return name

    def _region(self, region: Region, indent: str) -> None:
        for op in region.ops:
            line = indent + (f"{self._declare(op.results)} = " if op.results else "") + op.name
            if op in self.targets:
                self.labels[op] = f"^{len(self.labels)}"
                line += f" {self.labels[op]}"
            if op.target is not None:
                line += f" {self.labels.get(op.target, '^undefined')}"
            if op.operands:
                line += " " + ", ".join(map(self._operand, op.operands))
            line += _attributes(op.attributes)
            if op.location is not None and self.with_locations:
                line += f" {self._location(op.location)}"
            for nested in op.regions:
                arguments = f" ({self._declare(nested.arguments)})" if nested.arguments else ""
                self.lines.append(f"{line}{arguments} {{")
                self._region(nested, indent + "  ")
                line = indent + "}"
            self.lines.append(line)


T = TypeVar("T")

_TOKEN = re.compile(
    r"""'(?:[^'\\\n]|\\.)*' | "(?:[^"\\\n]|\\.)*" | //.* | [%^\#]?[-+\w.]+ | \n | \S""", re.VERBOSE
)


def parse(text: str) -> Kernel:
    """Build a kernel from its text form, or raise `InvalidIRError` with the line at fault.

    Values and labels may have any names, and `//` starts a comment. Types are not verified.
    """
    return _Parser(text).kernel()


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = [token for token in _TOKEN.findall(text) if not token.startswith("//")]
        self.position = 0
        self.values: dict[str, Value] = {}
        self.labels: dict[str, Op] = {}
        self.located: list[tuple[Op, str]] = []

    def kernel(self) -> Kernel:
        self._skip_lines()
        self._expect("kernel")
        kernel = Kernel(self._literal())
        self._expect("(")
        kernel.parameters = self._sequence(self._parameter, ")")
        kernel.attributes = self._attributes()
        kernel.body = self._region()
        locations: dict[str, Location] = {}
        while self._skip_lines():
            name = self._next()
            locations[name] = self._location(locations)
        for op, name in self.located:
            op.location = self._look_up(locations, name)
        return kernel

    def _location(self, known: dict[str, Location]) -> Location:
        fields = []
        for separator in ("=", ":", ":", "in"):
            self._expect(separator)
            fields.append(self._literal())
        file, line, column, function = fields
        caller = self._look_up(known, self._next()) if self._accept("from") else None
        return Location(file, line, column, function, caller, self._accept("internal"))

    def _parameter(self) -> Parameter:
        name, type = self._declaration()
        parameter = self.values[name] = Parameter(type, self._attributes())
        return parameter

    def _declaration(self) -> tuple[str, Type]:
        name = self._next()
        if not name.startswith("%") or name in self.values:
            self._fail(f"expected a new value's name, found {name!r}")
        self._expect(":")
        return name, self._look_up(TYPES, self._next())

    def _definition(self) -> Value:
        name, type = self._declaration()
        value = self.values[name] = Value(type)
        return value

    def _region(self) -> Region:
        region = Region(self._sequence(self._definition, ")") if self._accept("(") else [])
        self._expect("{")
        while self._skip_lines() != "}":
            region.ops.append(self._op())
        self._expect("}")
        return region

    def _op(self) -> Op:
        results = self._sequence(self._definition, "=") if self._peek().startswith("%") else []
        op = Op(self._next(), [], results, {})
        definition = self._look_up(DEFINITIONS, op.name)
        if self._peek().startswith("^"):
            if definition.jumps_to:
                op.target = self._look_up(self.labels, self._next())
            else:
                self.labels[self._next()] = op
        if self._peek().startswith("%") or self._peek() in TYPES:
            op.operands.append(self._operand())
            while self._accept(","):
                op.operands.append(self._operand())
        op.attributes = self._attributes()
        if self._peek().startswith("#"):
            self.located.append((op, self._next()))
        op.regions = [self._region() for _ in range(definition.regions)]
        return op

    def _operand(self) -> Value:
        if self._peek().startswith("%"):
            return self._look_up(self.values, self._next())
        type = self._look_up(TYPES, self._next())
        self._expect("(")
        constant = Constant(type, self._convert(float if type.is_float else int))
        self._expect(")")
        return constant

    def _attributes(self) -> Attributes:
        return dict(self._sequence(self._attribute, "]")) if self._accept("[") else {}

    def _attribute(self) -> tuple[str, Any]:
        key = self._next()
        self._expect("=")
        return key, self._literal()

    def _literal(self) -> Any:
        if self._accept("("):
            return tuple(self._sequence(self._literal, ")"))
        return self._convert(ast.literal_eval)

    def _convert(self, convert: Callable[[str], T]) -> T:
        token = self._next()
        try:
            return convert(token)
        except (ValueError, SyntaxError):
            self._fail(f"expected a literal, found {token!r}")

    def _sequence(self, item: Callable[[], T], end: str) -> list[T]:
        items = []
        while not self._accept(end):
            items.append(item())
            if self._peek() != end:
                self._expect(",")
        return items

    def _look_up(self, table: dict[str, T], name: str) -> T:
        if name not in table:
            self._fail(f"{name!r} is not defined")
        return table[name]

    def _peek(self) -> str:
        return self.tokens[self.position] if self.position < len(self.tokens) else ""

    def _next(self) -> str:
        token = self._peek()
        if not token:
            self._fail("the text ends too soon")
        self.position += 1
        return token

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        self.position += found
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            self._fail(f"expected {token!r}, found {self._peek()!r}")

    def _skip_lines(self) -> str:
        while self._accept("\n"):
            pass
        return self._peek()

    def _fail(self, problem: str) -> NoReturn:
        line = self.tokens[: self.position].count("\n") + 1
        raise InvalidIRError(f"line {line}: {problem}")
