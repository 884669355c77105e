"""Writes a kernel as text that `parser` reads back."""

from collections.abc import Sequence

from oxide.ir.location import Location
from oxide.ir.nodes import Attributes, Constant, Kernel, Op, Region, Value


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
        self.locations: dict[Location, str] = {}
        self.location_lines: list[str] = []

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
        return "\n".join([*self.lines, "}", *self.location_lines, ""])

    def _declare(self, values: Sequence[Value]) -> str:
        for value in values:
            self.names[value] = f"%{len(self.names)}"
        return ", ".join(f"{self.names[value]}: {value.type}" for value in values)

    def _operand(self, value: Value) -> str:
        if isinstance(value, Constant):
            return f"{value.type}({value.value if value.type.is_float else int(value.value)!r})"
        return self.names.get(value, "%undefined")

    def _location(self, location: Location) -> str:
        if location not in self.locations:
            caller = f" from {self._location(location.caller)}" if location.caller else ""
            name = self.locations[location] = f"#{len(self.locations)}"
            self.location_lines.append(
                f"{name} = {location.file!r}:{location.line}:{location.column}"
                f" in {location.function!r}{caller}{' internal' * location.internal}"
            )
        return self.locations[location]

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
