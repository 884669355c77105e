"""Layout guards: tests that a call's arrays match an earlier call's, with no `ArrayView` built."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Matcher = Callable[..., bool]
"""Takes arrays of the earlier arrays' types. Returns True only if each also has the same dtype,
shape, strides and device, and no lazy negation or conjugation."""


class LayoutGuard(NamedTuple):
    """How a fast path tests one library's arrays and reads their addresses."""

    address: str
    """The Python source that gives an array's address when appended to its name."""
    matcher: Callable[[Sequence[Any]], Matcher]
    """Builds the test from the earlier arrays, which it must not keep alive."""
    has_current_stream: bool
    refusals: tuple[str, ...] = ()
    """Python conditions on `library`, the arrays' storage, under which no fast path may run."""
    has_gradient: str = ""
    """A Python condition on an array, `{}`, under which autograd may be tracking it."""


def comparing(read: Callable[[Any], Any]) -> Callable[[Sequence[Any]], Matcher]:
    """Return a `LayoutGuard.matcher` that compares what `read` returns for each array."""

    def matcher(arrays: Sequence[Any]) -> Matcher:
        known = [*map(read, arrays)]
        return lambda *others: [*map(read, others)] == known

    return matcher
