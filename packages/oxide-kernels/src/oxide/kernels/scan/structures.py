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

    def numbers(self, value: Any) -> tuple[Any, ...]:
        """Raises `CompileError` for a value that is made up in another way."""
        if self.kind is None and not isinstance(value, tuple):
            return (value,)
        if self.names and isinstance(value, self.kind):
            value = tuple(getattr(value, name) for name in self.names)
        if self.kind is None or not isinstance(value, tuple) or len(value) != len(self.parts):
            raise ox.CompileError("`op` and `transform` must give the structure of `identity`")
        pairs = zip(self.parts, value, strict=True)
        return tuple(number for part, item in pairs for number in part.numbers(item))

    def build(self, numbers: Sequence[Any]) -> Any:
        return numbers[0] if self.kind is None else self._take(list(numbers))

    def _take(self, numbers: list[Any]) -> Any:
        items = [part._take(numbers) if part.kind else numbers.pop(0) for part in self.parts]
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
