"""Running sums along one axis: a group of lanes walks each line."""

import operator
from typing import Any

import oxide.lang as ox
from oxide.kernels.indexing import count_parts, part

THREADS = 256


@ox.kernel(block=THREADS, negative_indices=False)
def scan_lines(x: ox.Array, out: ox.Mut, accumulator: ox.Const[Any], lanes: ox.Const[int]) -> None:
    """Scans the last axis."""
    group, leading = ox.warp.tile(lanes), x.ndim - 1
    if group.index() >= count_parts(x, leading):
        return
    source, result = part(x, group.index(), leading), part(out, group.index(), leading)
    carry = zero = accumulator.type(-0.0)
    for first in range(0, len(source), lanes):
        at = first + group.rank
        value = accumulator.type(out.dtype.type(source[at])) if at < len(source) else zero
        running = carry + group.scan(operator.add, value)
        if at < len(source):
            result[at] = out.dtype.type(running)
        carry = group.broadcast(running, lanes - 1)
