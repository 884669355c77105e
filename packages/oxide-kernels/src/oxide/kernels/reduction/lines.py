"""Sums along some axes: a group of lanes adds up each element of the result."""

import operator
from typing import Any

import oxide.lang as ox
from oxide.kernels.indexing import element, unravel

THREADS = 256
RUN = 256
"""Terms that a lane adds up before it adds them to its total, which limits rounding error."""


@ox.kernel(block=THREADS, negative_indices=False)
def sum_lines(x: ox.Array, out: ox.Mut, accumulator: ox.Const[Any], lanes: ox.Const[int]) -> None:
    """The leading axes of `x` are those of `out`, and the others are summed."""
    group = ox.warp.tile(lanes)
    if group.index() >= out.size:
        return
    at = unravel(group.index(), out.shape)
    line = x[(*at, ...)]
    total = accumulator.type(0)
    for first in range(group.rank, line.size, lanes * RUN):
        positions = range(first, min(first + lanes * RUN, line.size), lanes)
        terms = (accumulator.type(out.dtype.type(element(line, i))) for i in positions)
        total += sum(terms, accumulator.type(0))
    total = group.reduce(operator.add, total)
    if group.rank == 0:
        out[at] = out.dtype.type(total)
