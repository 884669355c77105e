"""Turns a heuristic into a table of its choices on a grid of sizes, for `rt.symbolic.tabulate`."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide.codegen.aot.exploring import Explorer
from oxide.codegen.aot.expressions import Expression
from oxide.runtime.bundles.program import SM_COUNT
from oxide.runtime.symbolic import SIGNIFICANT_BITS, rounded

_LEAST_CELLS = 256


class Tabulating(NamedTuple):
    """How finely heuristics are tabulated."""

    cells: int
    sm_counts: Sequence[int]
    """The counts of multiprocessors that are worth a row each."""
    choices: int | None = None
    """The most that are kept, since each may be a kernel to compile."""


def make_table(
    explorer: Explorer,
    choose: Callable[..., Any],
    sizes: Sequence[Expression],
    key: Callable[[Any], Hashable] | None,
    fineness: Tabulating,
) -> tuple[Expression, list[Any]]:
    """The choices for the current case, and the expression of a position among them."""
    axes = [*dict.fromkeys(size for size in sizes if size.op != "constant")]
    edges = _edges(explorer, axes, fineness)
    choices: dict[Hashable, Any] = {}
    names = []
    for cell in itertools.product(*edges):
        at = dict(zip(axes, cell, strict=True))
        choice = choose(*(at[size] if size in at else rounded(size.detail) for size in sizes))
        names.append(key(choice) if key else choice)
        choices.setdefault(names[-1], choice)
    kept = {name: at for at, (name, _) in enumerate(Counter(names).most_common(fineness.choices))}
    # A cell whose choice is dropped takes that of the cell before.
    cells = itertools.accumulate(names, lambda last, name: kept.get(name, last), initial=0)
    table = explorer.expressions.constant(0)
    if len(kept) > 1:
        table = explorer.expressions.table(axes, edges, tuple(cells)[1:])
    return table, [choices[name] for name in kept]


def _edges(
    explorer: Explorer, axes: Sequence[Expression], fineness: Tabulating
) -> tuple[tuple[int, ...], ...]:
    """The sizes along each axis: all that the heuristic can get, if there are cells enough."""
    path, found = explorer.current(), []
    for axis in axes:
        values, is_complete = path.case.domain.values(axis, path.point)
        low, high = int(values[0]), int(values[-1])
        if _counts_multiprocessors(axis):
            found.append([n for n in fineness.sm_counts if low <= n <= high] or [high])
        elif is_complete or axis.op == "gcd":
            found.append(_roundings(values))
        else:
            found.append(_all_roundings(low, high))

    def coarsened(bits: int) -> Iterator[tuple[int, ...]]:
        for axis, sizes in zip(axes, found, strict=True):
            if not _counts_multiprocessors(axis):
                # The largest of the sizes that round alike stands for them.
                sizes = [*{rounded(size, max(bits, 1)): size for size in sizes}.values()]
                sizes = sizes[:: -(2 ** max(1 - bits, 0))][::-1]
            yield tuple(sizes)

    for bits in range(SIGNIFICANT_BITS, -SIGNIFICANT_BITS, -1):
        edges = tuple(coarsened(bits))
        if math.prod(map(len, edges)) <= max(fineness.cells, _LEAST_CELLS):
            break
    return edges


def _counts_multiprocessors(axis: Expression) -> bool:
    return axis.op == "variable" and axis.detail == SM_COUNT


def _roundings(values: Any) -> list[int]:
    """The distinct values that these sorted ones round to."""
    found, at = [], 0
    while at < len(values):
        found.append(rounded(int(values[at])))
        at = int(np.searchsorted(values, found[-1], "right"))
    return found


def _all_roundings(low: int, high: int) -> list[int]:
    found = [rounded(max(low, 0))]
    while found[-1] < high:
        found.append(rounded(found[-1] + 1))
    return found
