"""The online softmax, and the fallback for rows whose result is not finite."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.attention.schedulers import Head
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.gemm.schedulers import MmaAccumulator

Real = Any
"""An f32 or an f64."""

LOG2_E = math.log2(math.e)
_LOWEST = np.finfo(ox.f32).min
"""The running maximum starts here, since -inf minus -inf would be NaN."""
_LARGEST = {"float16": (2 - 2.0**-10) * 2.0**15, "bfloat16": (2 - 2.0**-7) * 2.0**127}
_LARGEST_FUSED = 2.0**16
"""Beyond this, the rounding of a scaled maximum would show in the weights."""

LANE_COLS = 4
WARP_COLS = LANE_COLS * ox.warp.size
"""The most columns of the result that a warp computes without tensor cores."""


class OnlineSoftmax:
    """For each of a thread's rows: the running maximum, and this thread's part of the running sum.

    A weight is `2 ** (scale_log2 * (score - maximum))`, with `scale_log2 = scale * log2(e) > 0`.
    """

    def __init__(self, scores: MmaAccumulator, scale_log2: ox.f32) -> None:
        self.scores, self.scale_log2 = scores, scale_log2
        rows = len(scores.fold_rows(lambda first, second: first))
        self.maxima, self.sums = (_LOWEST,) * rows, (ox.f32(0),) * rows

    def mask(self, first_query: int, first_key: int, keys: int, causal: bool) -> None:
        """Hide the keys that do not exist or, if `causal`, come after the query.

        The tile's first score is that of query `first_query` with key `first_key`.
        """
        # Counted from the tile's corner, these fit 32 bits.
        size = max(self.scores.shape)
        end, diagonal = (min(max(at - first_key, -size), size) for at in (keys, first_query))

        def masked(score: ox.f32, row: int, col: int) -> ox.f32:
            limit = min(end, diagonal + row + 1) if causal else end
            return score if col < limit else ox.f32(-math.inf)

        self.scores.update(masked)

    def update(self) -> tuple[float, ...]:
        """Turn a tile's scores into weights, and return the factors that rescale earlier tiles."""
        scores, scale = self.scores, self.scale_log2
        highest = scores.join_rows(np.fmax, scores.fold_rows(np.fmax))
        maxima = tuple(map(np.fmax, self.maxima, highest))
        rescale = tuple(
            math.exp2((old - new) * scale) for old, new in zip(self.maxima, maxima, strict=True)
        )
        offsets = tuple(maximum * scale for maximum in maxima)
        if max(map(abs, offsets)) > _LARGEST_FUSED:
            scores.update_rows(operator.sub, maxima)
            offsets = (ox.f32(0),) * len(maxima)
        scores.update_rows(lambda score, offset: math.exp2(ox.fma(score, scale, -offset)), offsets)
        sums = tuple(map(ox.fma, self.sums, rescale, scores.fold_rows(operator.add)))
        self.maxima, self.sums = maxima, sums
        return rescale

    def normalise(self, acc: MmaAccumulator, dtype: DType) -> bool:
        """Divide `acc` by each row's sum, and return whether all results are finite in `dtype`.

        A row whose sum is 0 becomes NaN and is recomputed, since its scores may have overflowed.
        """
        sums = acc.join_rows(operator.add, self.sums)
        acc.update_rows(operator.mul, [1 / each for each in sums])
        sizes = acc.fold_rows(lambda first, second: abs(first) + abs(second))
        return bool(sum(sizes) <= _LARGEST[dtype.name])


def recompute_rows(
    head: Head, first_row: int, rows: int, first_col: int, scale_log2: Real, causal: bool
) -> None:
    """The fallback, in which a warp recomputes those of its `rows` whose result is not finite.

    The fast paths multiply a masked value by a weight of 0, which keeps its NaN, and their scores
    and sums can overflow. This reads no masked value, has scores in f64, and keeps a running mean
    of the values in place of a sum. It comes last in a kernel, so it costs the mainloop no
    registers. The warp must be able to see its own stores. Weights have the type of `scale_log2`.
    """
    q, k, v, out = head
    cols = [first_col + n * ox.warp.size + ox.warp.rank for n in range(LANE_COLS)]
    # Unless ptxas sees that this is warp-uniform, it also generates a slower mainloop.
    first_row = ox.warp.broadcast(first_row, 0)
    for row in range(first_row, min(first_row + rows, len(out))):
        written = [out[row, col] if col < out.shape[1] else out.dtype.type(0) for col in cols]
        if ox.warp.all(all(math.isfinite(number) for number in written)):
            continue
        means = _attend(q[row], k[: row + 1] if causal else k, v, cols, scale_log2)
        for col, mean in ox.unroll(zip(cols, means, strict=True)):
            if col < out.shape[1]:
                out[row, col] = out.dtype.type(mean)


def _attend(
    query: ox.Array, k: ox.Array, v: ox.Array, cols: Sequence[int], scale_log2: Real
) -> tuple[ox.f64, ...]:
    """In each step the lanes first take a key each, and then `cols` of those keys' values."""
    real = type(scale_log2)
    maximum, total, means = np.finfo(ox.f64).min, real(0), (ox.f64(0),) * LANE_COLS
    for first in range(0, len(k), ox.warp.size):
        score, key = ox.f64(-math.inf), first + ox.warp.rank
        if key < len(k):
            score = ox.f64(0)
            for at in range(len(query)):
                score = ox.fma(ox.f64(query[at]), ox.f64(k[key, at]), score)
            score *= ox.f64(scale_log2)
        if not (seen := ox.warp.ballot(score != -math.inf)):
            continue
        last, maximum = maximum, np.fmax(maximum, ox.warp.reduce(np.fmax, score))
        earlier, weight = total * math.exp2(real(last - maximum)), math.exp2(real(score - maximum))
        total = earlier + ox.warp.reduce(operator.add, weight)
        means, share = tuple(mean * ox.f64(earlier / total) for mean in means), weight / total
        for lane in range(min(len(k) - first, ox.warp.size)):
            broadcast, line = ox.f64(ox.warp.broadcast(share, lane)), v[first + lane]
            if seen >> lane & 1:
                values = [ox.f64(line[min(col, len(line) - 1)]) for col in cols]
                means = tuple(map(ox.fma, (broadcast,) * LANE_COLS, values, means))
        if ox.warp.all(all(mean != mean for mean in means)):
            break  # No later key can change that.
    return means
