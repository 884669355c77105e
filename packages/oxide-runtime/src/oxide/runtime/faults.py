"""Turning a kernel's fault record into a Python exception.

The exception has the class that the kernel raised, which may be the user's, with a constructor and
a `__str__` of its own. Its text also gives the kernel, line and thread, and survives pickling.
"""

import contextlib
import copyreg
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oxide.runtime.abi import FaultSite
from oxide.runtime.abi.image import ReportedArgument, has_own_methods
from oxide.runtime.errors import DeadlockError


def fault_exception(kernel: str, sites: Sequence[FaultSite], record: Any) -> BaseException:
    """Build the exception that a filled `fault_record.RECORD` stands for."""
    site = sites[int(record["site"])]
    values = [
        np.frombuffer(word.tobytes(), dtype, count=1)[0]
        for word, dtype in zip(record["values"], site.values, strict=False)
    ]
    place = place_of(kernel, site, record["block"].tolist(), record["thread"].tolist())
    kind, message = site.exception or DeadlockError, site.message.format(*values)
    if site.arguments is not None:
        given = [(keyword, _fill_in(part, values)) for keyword, part in site.arguments]
        args = [value for keyword, value in given if keyword is None]
        with contextlib.suppress(Exception):
            error = kind(*args, **{keyword: value for keyword, value in given if keyword})
            return with_place(error, place)
    elif not has_own_methods(kind):
        with contextlib.suppress(TypeError):
            return kind(_with_place(message, place))
    # The constructor failed or cannot be called, but `except` must still match the class.
    return _with_text(_without_init(kind), _with_place(message, place))


def place_of(kernel: str, site: FaultSite, block: Sequence[int], thread: Sequence[int]) -> str:
    """Say where a thread failed."""
    return (
        f"kernel {kernel}, {site.file}:{site.line} in {site.function}, "
        f"block {tuple(block)}, thread {tuple(thread)}"
    )


def with_place(error: BaseException, place: str) -> BaseException:
    """Add `place` to the text of `error`, and return that same object."""
    text = _with_place(str(error), place)
    if has_own_methods(type(error)):
        return _with_text(error, text)
    error.args = (text,)
    return error


def _with_place(message: str, place: str) -> str:
    return f"{message} ({place})" if message else place


def _fill_in(argument: Any, values: Sequence[Any]) -> Any:
    if type(argument) is tuple:
        return tuple(_fill_in(item, values) for item in argument)
    if not isinstance(argument, ReportedArgument):
        return argument
    numbers = [values[position] for position in argument.positions]
    if argument.template is not None:
        return argument.template.format(*numbers)
    return numbers[0].item() if argument.is_python else numbers[0]


def report_at_exit(error: BaseException, heading: str = "") -> None:
    """Print an error to stderr, when the interpreter is exiting and it cannot be raised."""
    import traceback

    heading = heading or "a kernel failed, and nothing waited for it"
    sys.stderr.write(f"oxide: {heading}:\n{''.join(traceback.format_exception_only(error))}")


def deadlock_error(
    kernel: str, sites: Sequence[FaultSite], waiting: Iterable[int]
) -> DeadlockError:
    """Build the error that lists how many threads are stuck at each site."""
    lines = [
        f"  {site.file}:{site.line} in {site.function}: {count} thread{'s' * (count != 1)}"
        for site, count in zip(sites, waiting, strict=False)
        if count
    ]
    return DeadlockError("\n".join([f"threads of kernel {kernel} wait for ever", *lines]))


def _with_text(error: BaseException, text: str) -> BaseException:
    """Return `error`, changed as little as possible so that `str(error)` is `text`."""
    kind = type(error)
    if kind.__str__ is BaseException.__str__ and [*map(type, error.args)] in ([], [str]):
        object.__setattr__(error, "args", (text,))
        if has_own_methods(kind) and kind.__reduce__ is BaseException.__reduce__:
            # By default, unpickling would pass the new `args` to a constructor that expects others.
            copyreg.dispatch_table.setdefault(kind, partial(_reduce, kind, None))
        return error
    # `__str__` is looked up on the class, so make a subclass. Pickle cannot import that by name.
    members = {
        "__str__": lambda self: text,
        "__reduce__": lambda self: _reduce(kind, text, self),
        "__reduce_ex__": lambda self, protocol: _reduce(kind, text, self),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__slots__": (),
    }
    object.__setattr__(error, "__class__", type(kind.__name__, (kind,), members))
    return error


def _without_init(kind: type[BaseException]) -> BaseException:
    """Make an instance without calling the class's own `__new__` or `__init__`."""
    error: BaseException = _builtin_base(kind).__new__(kind)
    return error


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _reduce(kind: type, text: str | None, error: BaseException) -> tuple[Any, ...]:
    state: Any = object.__getstate__(error)
    fields, slots = state if isinstance(state, tuple) else (state, {})
    args = _builtin_base(kind).__reduce__(error)[1]
    return _unpickle, (kind, text, args, (fields or {}) | slots)


def _unpickle(
    kind: type, text: str | None, args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    """Rebuild an exception without running its constructor a second time."""
    base = _builtin_base(kind)
    error: BaseException = base.__new__(kind, *args)
    base.__init__(error, *args)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error if text is None else _with_text(error, text)
