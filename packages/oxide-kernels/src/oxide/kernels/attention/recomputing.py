"""In kernels: the slow way to attend, for a query whose first result was not finite.

The fast ways multiply a masked value by a weight of 0, which keeps its NaN, and their scores and
sums can overflow. This one reads no masked value, has scores in f64, and keeps a running mean of
the values in place of a sum. It comes last in a kernel, so it costs other queries no registers.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import oxide.lang as ox

COLS = 4
WIDTH = COLS * ox.warp.size
"""The most columns of the result that a warp makes."""


def recompute_rows(
    matrices: Sequence[Any], top: int, rows: int, left: int, rate: Any, causal: bool
) -> None:
    """For a warp that sees what it wrote to `out`: so many `rows` from `top`, from column `left`.

    `matrices` are a head's `q`, `k`, `v` and `out`. `rate` is the scale times log2(e), in the type
    for the weights.
    """
    q, k, v, out = matrices
    cols = [left + n * ox.warp.size + ox.warp.rank for n in range(COLS)]
    # Unless the assembler sees that the lanes agree, it slows the kernel's main loop as well.
    top = ox.warp.broadcast(top, 0)
    for row in range(top, min(top + rows, len(out))):
        written = [out[row, col] if col < out.shape[1] else out.dtype.type(0) for col in cols]
        if ox.warp.all(all(math.isfinite(number) for number in written)):
            continue
        means = _attend(q[row], k[: row + 1] if causal else k, v, cols, rate)
        for col, mean in ox.unroll(zip(cols, means, strict=True)):
            if col < out.shape[1]:
                out[row, col] = out.dtype.type(mean)


def _attend(query: Any, k: Any, v: Any, cols: Sequence[int], rate: Any) -> tuple[Any, ...]:
    """In each step the lanes first take a key each, and then `cols` of those keys' values."""
    real = type(rate)
    peak, whole, means = np.finfo(ox.f64).min, real(0), (ox.f64(0),) * COLS
    for first in range(0, len(k), ox.warp.size):
        score, key = ox.f64(-math.inf), first + ox.warp.rank
        if key < len(k):
            score = ox.f64(0)
            for at in range(len(query)):
                score = ox.fma(ox.f64(query[at]), ox.f64(k[key, at]), score)
            score *= ox.f64(rate)
        if not (seen := ox.warp.ballot(score != -math.inf)):
            continue
        last, peak = peak, np.fmax(peak, ox.warp.reduce(np.fmax, score))
        earlier, weight = whole * math.exp2(real(last - peak)), math.exp2(real(score - peak))
        whole = earlier + ox.warp.reduce(operator.add, weight)
        means, share = tuple(mean * ox.f64(earlier / whole) for mean in means), weight / whole
        for lane in range(min(len(k) - first, ox.warp.size)):
            its, line = ox.f64(ox.warp.broadcast(share, lane)), v[first + lane]
            if seen >> lane & 1:
                values = [ox.f64(line[min(col, len(line) - 1)]) for col in cols]
                means = tuple(map(ox.fma, (its,) * COLS, values, means))
        if ox.warp.all(all(mean != mean for mean in means)):
            break  # No later key can change that.
    return means
