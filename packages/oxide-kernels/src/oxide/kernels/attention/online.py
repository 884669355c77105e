"""In kernels: a softmax over scores that arrive a tile at a time, in an accumulator."""

import math
import operator
from typing import Any

import ml_dtypes
import numpy as np

import oxide.lang as ox

LOG2_E = math.log2(math.e)
LOWEST = np.finfo(ox.f32).min
"""Stands for the peak of no scores, since -inf less -inf would be NaN."""
_LARGEST = {half: float(ml_dtypes.finfo(half).max) for half in (ox.f16, ox.bf16)}  # type: ignore[no-untyped-call]
_LARGEST_FUSED = 2.0**16
"""Beyond this, the rounding of a scaled peak would show in the weights."""


class OnlineSoftmax:
    """For each of a thread's rows, the highest score so far, and its share of the weights' sum.

    A weight is `2 ** (rate * (score - peak))`, for a positive `rate`.
    """

    def __init__(self, scores: Any, rate: Any) -> None:
        self.scores, self.rate = scores, rate
        rows = len(scores.fold_rows(lambda first, second: first))
        self.peaks, self.sums = (LOWEST,) * rows, (ox.f32(0),) * rows

    def mask(self, top: int, left: int, keys: int, causal: bool) -> None:
        """Hide the keys that do not exist or, if `causal`, come after the query.

        The tile's first score is that of query `top` with key `left`.
        """
        # Counted from the tile's corner, these fit 32 bits.
        size = max(self.scores.shape)
        end, diagonal = (min(max(at - left, -size), size) for at in (keys, top))

        def masked(score: Any, row: int, col: int) -> Any:
            limit = min(end, diagonal + row + 1) if causal else end
            return score if col < limit else ox.f32(-math.inf)

        self.scores.update(masked)

    def weigh(self) -> tuple[Any, ...]:
        """Turn the scores into weights. Give each row's factor for all its earlier weights."""
        scores, rate = self.scores, self.rate
        highest = scores.join_rows(np.fmax, scores.fold_rows(np.fmax))
        peaks = tuple(map(np.fmax, self.peaks, highest))
        factors = tuple(
            math.exp2((old - new) * rate) for old, new in zip(self.peaks, peaks, strict=True)
        )
        offsets = tuple(peak * rate for peak in peaks)
        if max(map(abs, offsets)) > _LARGEST_FUSED:
            scores.update_rows(operator.sub, peaks)
            offsets = (ox.f32(0),) * len(peaks)
        scores.update_rows(lambda score, offset: math.exp2(ox.fma(score, rate, -offset)), offsets)
        sums = tuple(map(ox.fma, self.sums, factors, scores.fold_rows(operator.add)))
        self.peaks, self.sums = peaks, sums
        return factors

    def normalise(self, total: Any, dtype: Any) -> bool:
        """Divide the weighted values by their weights, and say whether all are sure to fit `dtype`.

        A row with no weight becomes NaN, since its scores may only have overflowed.
        """
        sums = total.join_rows(operator.add, self.sums)
        total.update_rows(operator.mul, [1 / each for each in sums])
        sizes = total.fold_rows(lambda first, second: abs(first) + abs(second))
        return bool(sum(sizes) <= _LARGEST[dtype.type])
