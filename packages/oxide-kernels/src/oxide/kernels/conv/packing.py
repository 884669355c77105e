"""Brings arrays to and from the tensor cores' layout: dense, aligned, and with channels last."""

import contextlib
import math
from collections.abc import Iterator

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import Unraveller, round_up
from oxide.kernels.dispatch.operands import reshaped
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.matmul.arranging import SIDE, copy_tiles, nearest_order, swapped
from oxide.kernels.matmul.warps import tiles_in

CHUNK = 8
"""The halves in 16 bytes, to which TMA and the widest copies are aligned."""
_MOST_GROWTH = 4 / 3
"""Of an array whose channels are padded for the sake of a wider copy."""


def vector_for(channels: int) -> int:
    """How many channels one copy takes. A pixel is padded with zeros to a multiple of that."""
    return next((n for n in (CHUNK, 4) if round_up(channels, n) <= _MOST_GROWTH * channels), 2)


def packed_images(plan: Plan, x: rt.ArrayView) -> rt.ArrayView:
    """The images, or a copy of them."""
    channels = round_up(x.shape[-1], vector_for(x.shape[-1]))
    if channels == x.shape[-1] and _is_packed(x):
        return x
    packed = plan.workspace((*x.shape[:-1], channels), x.dtype)
    _pack(plan, x, packed)
    return packed


def packed_filters(plan: Plan, w: rt.ArrayView) -> rt.ArrayView:
    """Likewise, with each filter aligned by itself."""
    shape = *w.shape[:-1], round_up(w.shape[-1], vector_for(w.shape[-1]))
    depth = math.prod(shape[1:])
    if shape == w.shape and depth % CHUNK == 0 and _is_packed(w):
        return w
    packed = plan.workspace((len(w), round_up(depth, CHUNK)), w.dtype)[:, :depth].reshape(shape)
    _pack(plan, w, packed)
    return packed


@contextlib.contextmanager
def packed_result(plan: Plan, y: rt.ArrayView) -> Iterator[rt.ArrayView]:
    """`y`, or memory with whole chunks of channels that is afterwards copied to it."""
    if y.shape[-1] % CHUNK == 0 and _is_packed(y):
        yield y
        return
    packed = plan.workspace((*y.shape[:-1], round_up(y.shape[-1], CHUNK)), y.dtype)
    yield packed
    if not _copy_by_tiles(plan, packed[..., : y.shape[-1]], y):
        plan.copy(packed[..., : y.shape[-1]], y)


def _is_packed(x: rt.ArrayView) -> bool:
    flat = reshaped(x, x.size)
    return flat is not None and flat.strides == (x.dtype.itemsize,) and flat.spec.aligned


def _pack(plan: Plan, source: rt.ArrayView, target: rt.ArrayView) -> None:
    if source.shape != target.shape or not _copy_by_tiles(plan, source, target):
        vector = vector_for(source.shape[-1])
        places = Unraveller.of((*target.shape[:-1], target.shape[-1] // vector))
        plan.launch(pad_channels.over(places.size), source, target, places, vector)


def _copy_by_tiles(plan: Plan, source: rt.ArrayView, target: rt.ArrayView) -> bool:
    """Transpose each image, as a matrix of pixels by channels, or say that this does not suit."""
    shape = len(source), source.shape[1] * source.shape[2], source.shape[3]
    read, written = reshaped(source, *shape), reshaped(target, *shape)
    if read is None or written is None or min(shape[1:]) < SIDE // 4:
        return False
    if nearest_order(written) == "F":
        read, written = swapped(read), swapped(written)
    launch = copy_tiles.configure(len(read) * tiles_in(read.shape, (SIDE, SIDE)))
    plan.launch(launch, read, written, nearest_order(read) == "F")
    return True


@ox.kernel(block=256, negative_indices=False)
def pad_channels(
    source: ox.Array, target: ox.Mut, places: Unraveller, vector: ox.Const[int]
) -> None:
    """Each thread writes one vector, with zeros for the channels that `source` lacks."""
    ox.grid.wait_for_previous()
    if (position := ox.index()) < places.size:
        image, row, col, number = places.indices(position)
        values = ox.load_vector(source[image, row, col], number * vector, vector, fill=0)
        ox.store_vector(target[image, row, col], number * vector, values)
