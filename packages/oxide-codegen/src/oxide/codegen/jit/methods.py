"""A kernel as a method: its launches pass the object that it was read from as `self`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from oxide.runtime import untraced

_TAKE_ARGUMENTS = frozenset({"bind", "compile", "prepare", "tune"})
_MAKE_LAUNCHES = frozenset({"apart_from", "checking_named", "configure", "over"})


@untraced
class Bound:
    """A kernel, or a launch of one, together with its first argument.

    It has the attributes of `__func__`, as a bound method does.
    """

    __slots__ = ("__func__", "__self__")

    def __init__(self, function: Any, owner: object) -> None:
        self.__func__, self.__self__ = function, owner

    def over(self, /, *args: Any, **kwargs: Any) -> "Bound":
        """As `__getattr__` would give it, but quicker."""
        return Bound(self.__func__.over(*args, **kwargs), self.__self__)

    def __getitem__(self, key: Any) -> "Bound":
        return Bound(self.__func__[key], self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__func__, name)
        if name in _MAKE_LAUNCHES:
            return partial(self._launch, found)
        return partial(found, self.__self__) if name in _TAKE_ARGUMENTS else found

    def _launch(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Bound":
        return Bound(make(*args, **kwargs), self.__self__)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bound, (self.__func__, self.__self__)

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Bound) and other.__func__ is self.__func__
        return is_alike and other.__self__ is self.__self__  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((id(self.__func__), id(self.__self__)))

    def __repr__(self) -> str:
        return f"<{self.__func__!r}, bound to {self.__self__!r}>"
