"""What surrounds each run of the compiler, whether for a launch, a bundle or a tuning."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import evaluator
from oxide.runtime import process_locks
from oxide.runtime.abi import ArraySpec
from oxide.runtime.host import try_view
from oxide.runtime.host_stack import on_deep_stack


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


def translate(*arguments: Any) -> evaluator.Translation:
    """The frontend's `translate`, from a thread with a stack of any size."""
    caller = threading.get_ident()

    def attempt() -> tuple[evaluator.Translation, bool]:
        return evaluator.translate(*arguments), threading.get_ident() == caller

    translation, was_here = on_deep_stack(attempt)
    # Another thread sees other values in a `threading.local`.
    return translation if was_here or translation.guards.hold() else attempt()[0]


def without_frames(error: CompileError) -> CompileError:
    """The compiler's own frames would only bury the message."""
    return CompileError(error.problem, error.hint, error.location)


def array_spec(value: Any) -> ArraySpec | None:
    """Describes an array that a kernel reaches by name; `None` for any other object."""
    described = try_view(value)
    return None if described is None else described.spec
