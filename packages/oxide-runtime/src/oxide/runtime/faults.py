"""Turning what failing threads leave behind into Python exceptions."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import FaultSite
from oxide.runtime.abi.image import ReportedArgument, has_own_methods
from oxide.runtime.errors import DeadlockError
from oxide.runtime.exception_text import showing, unconstructed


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
