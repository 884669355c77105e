"""Plans compactions and gathers, and chooses the memory for a compaction's result.

The constants decide only speed and memory. Any that keep to the stated limits give right results.

A result needs its memory before a single pass has counted it. Counting first would read the input
twice, and room for every element may be far more than is needed. So a sample of a large input
gives a capacity that is almost surely enough, and little more. If it is not, the pass is repeated.
"""

import math
from collections.abc import Sequence

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.chained_scan import SCAN_WARPS, STAGES, TileShape
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    FastUnravel,
    ceil_div,
    coalesced_shape,
)
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.selection import compaction, gather, search
from oxide.kernels.selection.compaction import FLAG_STAGES, MAX_FLAGS, SAMPLE_THREADS, Criterion

# The capacity
MIN_SAMPLED_BYTES = 32 * 2**20
"""Where room for every element is less than this, a sample is not worth its wait."""
SAMPLE_CTAS = 128
MARGIN = 4
"""The standard deviations of the estimate that are added to it."""

# compact
MAX_WIDTH = 8
"""The elements in a thread's vector: a power of two."""
MAX_LOADS = 4
"""The vectors that a thread has in a tile: at most 7."""
STORES = 5
"""The results that a lane loads from shared memory at once."""

# run_lengths
RUN_THREADS_PER_SM = 2048

# gather
GATHER_LOADS = 4
GATHER_THREADS_PER_SM = 2048
"""With no more vectors than this, a thread takes only one."""

_SPARE_BYTES = 2048
"""Shared memory for barriers, the warps' counts and alignment."""
_FLAG_BYTES, _OFFSET_BYTES = 4, 2


def sample_ctas(size: int) -> int:
    return min(ceil_div(size, SAMPLE_THREADS), SAMPLE_CTAS)


def capacity(size: int, hits: int, samples: int) -> int:
    """An upper bound on the kept among `size` elements: the Wilson score interval's."""
    spread = MARGIN * math.sqrt(hits * (samples - hits) / samples + MARGIN**2 / 4)
    return min(size, math.ceil(size * (hits + MARGIN**2 / 2 + spread) / (samples + MARGIN**2)))


def launch_sample(plan: Plan, criterion: Criterion, x: rt.ArrayView, hits: rt.ArrayView) -> None:
    plan.launch(compaction.sample.configure(len(hits)), criterion, _merged(x), hits)


def launch_compaction(
    plan: Plan,
    criterion: Criterion,
    x: rt.ArrayView,
    outputs: Sequence[rt.ArrayView],
    count: rt.ArrayView,
) -> None:
    x, ctas = _merged(x), plan.device.sm_count
    shape = _tile_shape(x, plan.device)
    tiles = ceil_div(x.size, shape.length)
    plan.launch(
        compaction.compact.configure(min(tiles, ctas)),
        *(criterion, x, tuple(outputs), count, plan.workspace((tiles, 1), ox.i64)),
        *(shape, ceil_div(ctas, ox.warp.size), STORES),
    )


def launch_run_lengths(
    plan: Plan, x: rt.ArrayView, runs: rt.ArrayView, count: rt.ArrayView
) -> None:
    threads = min(x.size, RUN_THREADS_PER_SM * plan.device.sm_count)
    plan.launch(search.run_lengths.over(threads), x, runs, count)


def _tile_shape(x: rt.ArrayView, device: rt.DeviceInfo) -> TileShape:
    """The largest tiles that fit in shared memory."""
    size, threads = x.dtype.itemsize, SCAN_WARPS * ox.warp.size
    room = (device.max_shared_bytes - _SPARE_BYTES) // threads - FLAG_STAGES * _FLAG_BYTES
    each = min(room // (STAGES * size + _OFFSET_BYTES), MAX_FLAGS)
    if x.ndim > 1:  # The code finds each element by divisions.
        return TileShape(min(each, MAX_LOADS), 1, False)
    width = 1 << min(MAX_WIDTH, VECTOR_BYTES // size, each).bit_length() - 1
    suits_tma = x.spec.unit_axis == 0 and x.spec.aligned
    return TileShape(min(MAX_LOADS, each // width), width, device.has("tma") and suits_tma)


def launch_gather(
    plan: Plan, x: rt.ArrayView, indices: rt.ArrayView, out: rt.ArrayView, axis: int | None
) -> None:
    """Each axis costs a division, so those before `axis`, the indices' and the rest are merged."""
    width = 1
    if axis is None:
        x, merged = _merged(x), coalesced_shape([indices, out], range(out.ndim))
        indices, out = indices.reshape(merged), out.reshape(merged)
    else:
        end = axis + indices.ndim
        # Views of the result's shape, which are broadcast along the axes that they lack.
        spread = [
            x[(*[slice(None)] * axis, 0, *[None] * indices.ndim, ...)],
            indices[(..., *[None] * (out.ndim - end))],
        ]
        views = [out, *(each.broadcast_to(out.shape) for each in spread)]
        groups = range(axis), range(axis, end), range(end, out.ndim)
        outer, middle, inner = (coalesced_shape(views, axes) for axes in groups)
        x, indices = x.reshape(*outer, x.shape[axis], *inner), indices.reshape(middle)
        out, axis = out.reshape((*outer, *middle, *inner)), len(outer)
        lanes = VECTOR_BYTES // x.dtype.itemsize if x.dtype.fields is None else 1
        have_vectors = all(a.spec.aligned and a.spec.unit_axis == a.ndim - 1 for a in (x, out))
        if inner and have_vectors and inner[-1] % lanes == 0:
            width = lanes
    vectors = FastUnravel.of((*out.shape[:-1], out.shape[-1] // width) if out.ndim else ())
    loads = GATHER_LOADS if vectors.size > GATHER_THREADS_PER_SM * plan.device.sm_count else 1
    launch = gather.gather.over(ceil_div(vectors.size, loads))
    plan.launch(launch, x, indices, out, vectors, gather.GatherShape(axis, loads, width))


def _merged(x: rt.ArrayView) -> rt.ArrayView:
    """The same elements in C order, with as few axes as a view can have, but at least one."""
    return x.reshape(coalesced_shape([x], range(x.ndim)) or (1,))
