"""Reading JSON that nobody vouches for."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from oxide.runtime.errors import BundleError

T = TypeVar("T")

_MAX_DEPTH = 100
_MAX_COUNT = 2**31 - 1


class Field:
    """A value in the manifest. Each way to read it raises `BundleError` if it is something else."""

    __slots__ = ("_depth", "_key", "_parent", "value")

    def __init__(self, value: Any, parent: "Field | None" = None, key: str | int = "") -> None:
        self.value, self._parent, self._key = value, parent, key
        self._depth: int = 0 if parent is None else parent._depth + 1
        if self._depth > _MAX_DEPTH:
            raise self.error("is nested too deeply")

    def error(self, problem: str) -> BundleError:
        """An error that says where in the manifest this is."""
        path, field = "", self
        while field._parent is not None:
            path = (f".{field._key}" if isinstance(field._key, str) else f"[{field._key}]") + path
            field = field._parent
        return BundleError(f"manifest{path} {problem}")

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.error(problem)

    def __getitem__(self, key: str) -> "Field":
        if type(self.value) is not dict or key not in self.value:
            raise self.error(f"must be an object with {key!r}")
        return Field(self.value[key], self, key)

    def items(self, least: int = 0, most: int = _MAX_COUNT) -> list["Field"]:
        self.require(type(self.value) in (list, tuple), "must be a list")
        if not least <= len(self.value) <= most:
            raise self.error(f"has {len(self.value)} items; the limit is {least} to {most}")
        return [Field(item, self, at) for at, item in enumerate(self.value)]

    def row(self, length: int) -> list["Field"]:
        return self.items(length, length)

    def integer(self, least: int = 0, most: int = _MAX_COUNT) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.error(f"must be an integer from {least} to {most}")
        return self.value

    def flag(self) -> bool:
        self.require(type(self.value) is bool, "must be true or false")
        return bool(self.value)

    def text(self) -> str:
        self.require(type(self.value) is str, "must be a string")
        return str(self.value)

    def choice(self, options: Collection[str]) -> Any:
        if self.text() not in options:
            raise self.error(f"must be one of {', '.join(options)}")
        return self.value

    def optional(self, read: Callable[["Field"], T]) -> T | None:
        return None if self.value is None else read(self)
