"""Chooses the vector width and the grid with which an array is filled."""

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, FastUnravel, ceil_div
from oxide.kernels.dispatch.operands import flattened
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.random.kernels import PHILOX_WORDS, THREADS, Distribution, fill_random

MAX_VECTORS = 8
"""For one thread. It computes Philox's round keys once, so more vectors make those cheaper."""
CTAS_PER_SM = 8
"""A thread takes more than one vector only once the grid has this many CTAs for each SM."""


def fill(distribution: Distribution, seed: int, offset: int, plan: Plan, out: rt.ArrayView) -> None:
    """Write the draws from number `offset` on, in C order."""
    out, per_counter = flattened(out), PHILOX_WORDS // distribution.words
    width = max(VECTOR_BYTES // out.dtype.itemsize, per_counter)
    ctas = ceil_div(out.size, width * THREADS)
    ctas = max(min(ctas, plan.device.sm_count * CTAS_PER_SM), ceil_div(ctas, MAX_VECTORS))
    first_counter, skipped = divmod(offset, per_counter)
    plan.launch(
        fill_random.configure(ctas),
        *(out, None if out.ndim == 1 else FastUnravel.of(out.shape), distribution),
        *(ox.u64(seed), ox.u64(first_counter), ox.u32(skipped), width),
    )
