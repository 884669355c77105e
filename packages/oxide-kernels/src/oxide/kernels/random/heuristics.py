"""Chooses the vector width and the grid with which an array is filled."""

from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, FastUnravel, ceil_div, maximum, minimum
from oxide.kernels.dispatch.operands import flattened
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.random.kernels import PHILOX_WORDS, THREADS, Distribution, fill_random

MAX_VECTORS = 8
"""For one thread. It computes Philox's round keys once, so more vectors make those cheaper."""
CTAS_PER_SM = 8
"""A thread takes more than one vector only once the grid has this many CTAs for each SM."""


def numbers_for(seed: int, offset: int) -> tuple[ox.u64 | ox.u32, ...]:
    """The seed; then the first counter and the draws to skip, for draws of one word and of two."""
    by_one, by_two = divmod(offset, PHILOX_WORDS), divmod(offset, PHILOX_WORDS // 2)
    classes: tuple[Any, ...] = ox.u64, ox.u64, ox.u32, ox.u64, ox.u32
    return tuple(map(rt.symbolic.cast, classes, (seed, *by_one, *by_two)))


def fill(distribution: Distribution, plan: Plan, out: rt.ArrayView) -> None:
    """Write the draws in C order, from where the plan's numbers say: those of `numbers_for`."""
    out, per_counter = flattened(out), PHILOX_WORDS // distribution.words
    width = max(VECTOR_BYTES // out.dtype.itemsize, per_counter)
    ctas = ceil_div(out.size, width * THREADS)
    ctas = maximum(minimum(ctas, plan.device.sm_count * CTAS_PER_SM), ceil_div(ctas, MAX_VECTORS))
    seed, *starts = plan.numbers
    first_counter, skipped = starts[:2] if distribution.words == 1 else starts[2:]
    plan.launch(
        fill_random.configure(ctas),
        *(out, None if out.ndim == 1 else FastUnravel.of(out.shape), distribution),
        *(seed, first_counter, skipped, width),
    )
