"""Giving an exception of any class a text of our choice, which survives pickling."""

import copyreg
from functools import partial
from typing import Any

from oxide.runtime.abi.image import has_own_methods


def showing(error: BaseException, text: str) -> BaseException:
    """`error`, changed as little as it takes for `str` to give `text`."""
    kind = type(error)
    if kind.__str__ is BaseException.__str__ and [*map(type, error.args)] in ([], [str]):
        object.__setattr__(error, "args", (text,))
        if has_own_methods(kind) and kind.__reduce__ is BaseException.__reduce__:
            # Unpickling would pass those to a constructor that expects something else.
            copyreg.dispatch_table.setdefault(kind, partial(_reduced, kind, None))
        return error
    # Python looks for `__str__` on the class alone. Pickling would not find this one by its name.
    members = {
        "__str__": lambda self: text,
        "__reduce__": lambda self: _reduced(kind, text, self),
        "__reduce_ex__": lambda self, protocol: _reduced(kind, text, self),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__slots__": (),
    }
    object.__setattr__(error, "__class__", type(kind.__name__, (kind,), members))
    return error


def unconstructed(kind: type[BaseException]) -> BaseException:
    """An instance of a class that cannot be called."""
    error: BaseException = _builtin_base(kind).__new__(kind)
    return error


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _reduced(kind: type, text: str | None, error: BaseException) -> tuple[Any, ...]:
    state: Any = object.__getstate__(error)
    fields, slots = state if isinstance(state, tuple) else (state, {})
    args = _builtin_base(kind).__reduce__(error)[1]
    return _rebuilt, (kind, text, args, (fields or {}) | slots)


def _rebuilt(
    kind: type, text: str | None, args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    """Unpickles a fault without its class's constructor, which has run once already."""
    base = _builtin_base(kind)
    error: BaseException = base.__new__(kind, *args)
    base.__init__(error, *args)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error if text is None else showing(error, text)
