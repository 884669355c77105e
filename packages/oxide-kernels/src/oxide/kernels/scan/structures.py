"""Takes nested tuples and dataclasses apart into their numbers, on the host or in a kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Structure(NamedTuple):
    """How a value is made up. It has no numbers, so to a kernel it is part of the signature."""

    kind: Any = None
    """The value's class, or `None` for a number."""
    parts: tuple["Structure", ...] = ()
    names: tuple[str, ...] = ()
    """Those of the parts, in a dataclass."""

    def fits(self, value: Any) -> bool:
        if self.kind is None:
            return isinstance(value, int | float | np.generic)
        is_alike = isinstance(value, self.kind if self.names else tuple)
        if not is_alike or len(self._items(value)) != len(self.parts):
            return False
        return all(
            part.fits(item) for part, item in zip(self.parts, self._items(value), strict=True)
        )

    def numbers(self, value: Any) -> tuple[Any, ...]:
        if self.kind is None:
            return (value,)
        pairs = zip(self.parts, self._items(value), strict=True)
        return tuple(number for part, item in pairs for number in part.numbers(item))

    def build(self, numbers: Sequence[Any]) -> Any:
        return self._take(list(numbers))

    def _items(self, value: Any) -> Any:
        return [getattr(value, name) for name in self.names] if self.names else value

    def _take(self, numbers: list[Any]) -> Any:
        if self.kind is None:
            return numbers.pop(0)
        items = [part._take(numbers) for part in self.parts]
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
