"""The copies to and from the dense NHWC that tensor cores need."""

import contextlib
import math
from collections.abc import Iterator

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, FastUnravel, round_up
from oxide.kernels.dispatch.operands import reshaped
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.gemm.layouts import COPY_TILE, copy_matrices, nearest_order, transposed

MAX_VECTOR = 8
"""The 16-bit elements in 16 bytes, which is TMA's alignment and the widest `cp.async`."""
_MAX_GROWTH = 4 / 3
"""How much an array may grow when its channels are padded for the sake of a wider copy."""


def vector_for(channels: int) -> int:
    """How many channels one copy takes. A pixel is padded with zeros to a multiple of that."""
    return next((n for n in (MAX_VECTOR, 4) if round_up(channels, n) <= _MAX_GROWTH * channels), 2)


def packed_images(plan: Plan, x: rt.ArrayView, vector: int) -> rt.ArrayView:
    """`x`, or a copy of it, as dense and aligned NHWC with whole vectors of channels."""
    channels = round_up(x.shape[-1], vector)
    if channels == x.shape[-1] and _is_packed(x):
        return x
    return _pack(plan, x, plan.workspace((*x.shape[:-1], channels), x.dtype), vector)


def packed_filters(plan: Plan, w: rt.ArrayView, vector: int) -> rt.ArrayView:
    """Likewise, and each filter is aligned by itself."""
    shape = *w.shape[:-1], round_up(w.shape[-1], vector)
    k, unit = math.prod(shape[1:]), VECTOR_BYTES // w.dtype.itemsize
    if shape == w.shape and k % unit == 0 and _is_packed(w):
        return w
    rows = plan.workspace((len(w), round_up(k, unit)), w.dtype)
    return _pack(plan, w, rows[:, :k].reshape(shape), vector)


@contextlib.contextmanager
def packed_output(plan: Plan, y: rt.ArrayView) -> Iterator[rt.ArrayView]:
    """`y`, or a workspace with whole vectors of channels that is afterwards copied to it."""
    if y.shape[-1] % MAX_VECTOR == 0 and _is_packed(y):
        yield y
        return
    packed = plan.workspace((*y.shape[:-1], round_up(y.shape[-1], MAX_VECTOR)), y.dtype)
    yield packed
    if not _copy_as_matrices(plan, packed[..., : y.shape[-1]], y):
        plan.copy(packed[..., : y.shape[-1]], y)


def dense(plan: Plan, x: rt.ArrayView) -> rt.ArrayView:
    copy = plan.workspace(x.shape, x.dtype)
    plan.copy(x, copy)
    return copy


def is_dense(x: rt.ArrayView) -> bool:
    flat = reshaped(x, x.size)
    return flat is not None and flat.strides == (x.dtype.itemsize,)


def _is_packed(x: rt.ArrayView) -> bool:
    return is_dense(x) and x.reshape(-1).spec.aligned


def _pack(plan: Plan, source: rt.ArrayView, target: rt.ArrayView, width: int) -> rt.ArrayView:
    if source.shape != target.shape or not _copy_as_matrices(plan, source, target):
        vectors = FastUnravel.of((*target.shape[:-1], target.shape[-1] // width))
        plan.launch(pad_channels.over(vectors.size), source, target, vectors, width)
    return target


def _copy_as_matrices(plan: Plan, source: rt.ArrayView, target: rt.ArrayView) -> bool:
    """Copy each image as a matrix of pixels x channels. False if the tiled copy does not suit."""
    shape = len(source), source.shape[1] * source.shape[2], source.shape[3]
    read, written = reshaped(source, *shape), reshaped(target, *shape)
    if read is None or written is None or min(shape[1:]) < COPY_TILE // 4:
        return False
    if nearest_order(written) == "F":
        read, written = transposed(read), transposed(written)
    copy_matrices(plan, read, written)
    return True


@hand_tuned(block=256)
def pad_channels(
    source: ox.Array, target: ox.Mut, vectors: FastUnravel, width: ox.Const[int]
) -> None:
    """Each thread writes one vector, with zeros for the channels that `source` lacks."""
    ox.grid.wait_for_previous()
    if (position := ox.index()) < vectors.size:
        image, row, col, vector = vectors.indices(position)
        values = ox.load_vector(source[image, row, col], vector * width, width, fill=0)
        ox.store_vector(target[image, row, col], vector * width, values)
