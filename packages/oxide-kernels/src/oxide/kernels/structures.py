"""Takes nested tuples and dataclasses apart into their numbers, on the host or in a kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import oxide.lang as ox


class Structure(NamedTuple):
    """How a value is made up. It has no numbers, so to a kernel it is part of the signature."""

    kind: Any = None
    """The value's class, or `None` for a number."""
    parts: tuple["Structure", ...] = ()
    names: tuple[str, ...] = ()
    """Those of the parts, in a dataclass."""

    def fits(self, value: Any) -> bool:
        if self.names:
            return isinstance(value, self.kind)
        if self.kind is None or not isinstance(value, tuple | list):
            return self.kind is None and not isinstance(value, tuple | list)
        return len(value) == len(self.parts)

    def items(self, value: Any) -> Any:
        return [getattr(value, name) for name in self.names] if self.names else value

    def numbers(self, value: Any) -> tuple[Any, ...]:
        """Raises `CompileError` for a value that is made up in another way."""
        if not self.fits(value):
            raise ox.CompileError("`op` and `transform` must give the structure of `identity`")
        if self.kind is None:
            return (value,)
        pairs = zip(self.parts, self.items(value), strict=True)
        return tuple(number for part, item in pairs for number in part.numbers(item))

    @property
    def size(self) -> int:
        return 1 if self.kind is None else sum(part.size for part in self.parts)

    def build(self, numbers: Sequence[Any]) -> Any:
        if self.kind is None:
            return numbers[0]
        sizes = [part.size for part in self.parts]
        items = [part.build(numbers[sum(sizes[:n]) :]) for n, part in enumerate(self.parts)]
        if self.names:
            return self.kind(**dict(zip(self.names, items, strict=True)))
        return tuple(items) if self.kind is tuple else self.kind(*items)


def structure_of(value: Any) -> Structure:
    if isinstance(value, tuple):
        return Structure(type(value), tuple(map(structure_of, value)))
    if dataclasses.is_dataclass(value):
        names = tuple(field.name for field in dataclasses.fields(value))
        parts = tuple(structure_of(getattr(value, name)) for name in names)
        return Structure(type(value), parts, names)
    return Structure()
