"""Turning what failing threads leave behind into Python exceptions."""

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
    place = (
        f"kernel {kernel}, {site.file}:{site.line} in {site.function}, "
        f"block {tuple(record['block'].tolist())}, thread {tuple(record['thread'].tolist())}"
    )
    kind, message = site.exception or DeadlockError, site.message.format(*values)
    if site.arguments is not None:
        given = [(keyword, _filled(part, values)) for keyword, part in site.arguments]
        args = [value for keyword, value in given if keyword is None]
        with contextlib.suppress(Exception):
            error = kind(*args, **{keyword: value for keyword, value in given if keyword})
            return showing(error, _with_place(str(error), place))
    elif not has_own_methods(kind):
        with contextlib.suppress(TypeError):
            return kind(_with_place(message, place))
    # Even if the class cannot be called, it must be the one that is raised.
    return showing(unconstructed(kind), _with_place(message, place))


def _with_place(message: str, place: str) -> str:
    return f"{message} ({place})" if message else place


def _filled(argument: Any, values: Sequence[Any]) -> Any:
    if type(argument) is tuple:
        return tuple(_filled(item, values) for item in argument)
    if not isinstance(argument, ReportedArgument):
        return argument
    numbers = [values[position] for position in argument.positions]
    if argument.template is not None:
        return argument.template.format(*numbers)
    return numbers[0].item() if argument.is_python else numbers[0]


def report_at_exit(error: BaseException, heading: str = "") -> None:
    """Print an error that it is too late to raise."""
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
