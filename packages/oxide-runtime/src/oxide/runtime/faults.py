"""Turning what failing threads leave behind into Python exceptions."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import FaultSite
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
    message = site.message.format(*values)
    text = f"{message} ({place})" if message else place
    kind = site.exception or DeadlockError
    try:
        return kind(text)
    except Exception:
        # A user's class may take other arguments, and must still be the class that is raised.
        error = kind.__new__(kind)
        error.args = (text,)
        return error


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
