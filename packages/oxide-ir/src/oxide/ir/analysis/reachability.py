"""Which values a graph over values leads to."""

from collections.abc import Iterable, Mapping, Sequence

from oxide.ir.nodes import Value


def reachable(start: Iterable[Value], edges: Mapping[Value, Sequence[Value]]) -> set[Value]:
    """`start`, and every value that some path of `edges` leads to from there."""
    seen: set[Value] = set()
    pending = list(start)
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            pending += edges.get(value, ())
    return seen
