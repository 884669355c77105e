"""Plans `segmented_reduce`: the shape of a warp's tile, and the CTAs. Constants affect only speed.

The reductions along axes are planned in `collective/heuristics.py`.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

import oxide.runtime as rt
from oxide.kernels.collective.monoid import Monoid
from oxide.kernels.dispatch.indexing import ceil_div, maximum, minimum
from oxide.kernels.dispatch.plan import Plan, Variant
from oxide.kernels.reduction.segmented import (
    RESIDENT_CTAS,
    WARPS,
    Stretch,
    TileShape,
    join_stretches,
    reduce_segments,
)

LANE_BYTES = 64
"""The most that a lane has of one input in a tile. Its loads coalesce less with more."""
LANE_PARTIAL_BYTES = 128
"""The most that those elements take as partials, in registers and in shared memory."""
MOST_DEPTH = 16
OFFSET_LOADS = 2
TILES_AHEAD = 1
OFFSETS_AHEAD = 256
"""As `TileShape` has them."""

ONE_LAUNCH_TILES = 4
"""One CTA takes the whole call, and there is no second launch, if that leaves a warp this many."""
FEWEST_TILES = 2
"""For each warp, until one wave of CTAs fills the device."""
LONG_SHARE_TILES = 16
"""More waves even out the shares' times, but are used only if each search is worth this many."""
MOST_WAVES = 4

_REGISTER_BYTES = 4


def segmented_variants(monoid: Monoid, count: int) -> dict[str, Variant]:
    """For `count` inputs, which the offsets and the results follow."""

    def variant(allows_vectors: bool, plan: Plan, *views: rt.ArrayView) -> None:
        _by_merge_path(
            plan, monoid, views[:count], views[count], views[count + 1 :], allows_vectors
        )

    return {"blocked": partial(variant, True), "striped": partial(variant, False)}


def _by_merge_path(
    plan: Plan,
    monoid: Monoid,
    inputs: Sequence[rt.ArrayView],
    offsets: rt.ArrayView,
    results: Sequence[rt.ArrayView],
    allows_vectors: bool,
) -> None:
    has_vectors = allows_vectors and all(x.spec.aligned and x.spec.unit_axis == 0 for x in inputs)
    depth = _depth(monoid, inputs)
    shape = TileShape(depth, has_vectors, OFFSET_LOADS, TILES_AHEAD, OFFSETS_AHEAD)
    # On the path, a segment's end counts for as many elements as move the same bytes.
    weight = ceil_div(_itemsizes([offsets, *results]), _itemsizes(inputs))
    ctas = _ctas(plan.device, ceil_div(inputs[0].size + weight * results[0].size, shape.length))
    fields = Stretch(monoid).identity if ctas > 1 else ()
    stretches = tuple(plan.workspace((ctas,), np.dtype(type(field))) for field in fields)
    launch = reduce_segments.configure(ctas)
    plan.launch(launch, monoid, inputs, offsets, results, stretches, weight, shape)
    if stretches:
        plan.launch(join_stretches.configure(1), monoid, stretches, results)


def _itemsizes(arrays: Sequence[rt.ArrayView]) -> int:
    return sum(x.dtype.itemsize for x in arrays)


def _depth(monoid: Monoid, inputs: Sequence[rt.ArrayView]) -> int:
    held = sum(max(field.itemsize, _REGISTER_BYTES) for field in monoid.identity)
    widest = max(x.dtype.itemsize for x in inputs)
    fit = min(LANE_BYTES // widest, LANE_PARTIAL_BYTES // max(held, _itemsizes(inputs)), MOST_DEPTH)
    return 1 << max(fit, 1).bit_length() - 1


def _ctas(device: rt.DeviceInfo, tiles: int) -> int:
    if tiles <= WARPS * ONE_LAUNCH_TILES:
        return 1
    wave = RESIDENT_CTAS * device.sm_count
    waves = maximum(minimum(tiles // (wave * WARPS * LONG_SHARE_TILES), MOST_WAVES), 1)
    return minimum(ceil_div(tiles, WARPS * FEWEST_TILES), waves * wave)
