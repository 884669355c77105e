"""What surrounds each run of the compiler, whether for a launch, a bundle or a tuning."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.runtime import process_locks
from oxide.runtime.abi import ArraySpec
from oxide.runtime.host import try_view


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Holds the compiler's lock, and stops the collector: few of the many objects form cycles."""
    with process_locks.compiler:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def without_frames(error: CompileError) -> CompileError:
    """The compiler's own frames would only bury the message."""
    return CompileError(error.problem, error.hint, error.location)


def array_spec(value: Any) -> ArraySpec | None:
    """Describes an array that a kernel reaches by name; `None` for any other object."""
    described = try_view(value)
    return None if described is None else described.spec
