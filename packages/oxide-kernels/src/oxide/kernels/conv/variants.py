"""The variants of `conv2d`, and the copies to and from the dense NHWC that tensor cores need."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.conv import direct, implicit_gemm
from oxide.kernels.conv.direct import DirectConfig, DirectIndex
from oxide.kernels.conv.implicit_gemm import BoxConfig, GatherConfig, GatherIndex, Window
from oxide.kernels.dispatch.indexing import FastDivmod, FastUnravel, ceil_div, round_up
from oxide.kernels.dispatch.operands import reshaped
from oxide.kernels.dispatch.plan import Plan, Variant, hand_tuned
from oxide.kernels.gemm import simt, sm80, sm90
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import WARP_M, DirectEpilogue, InPlaceTmaStoreEpilogue
from oxide.kernels.gemm.layouts import COPY_TILE, copy_matrices, nearest_order, transposed
from oxide.kernels.gemm.schedulers import RowMajorScheduler, persistent_grid, tiles_per_matrix

MAX_VECTOR = 8
"""The 16-bit elements in 16 bytes, which is TMA's alignment and the widest `cp.async`."""
_MAX_GROWTH = 4 / 3
"""How much an array may grow when its channels are padded for the sake of a wider copy."""


class Convolution(NamedTuple):
    """`y` is `x` convolved with the filters `w`. Each has four axes, with the channels last."""

    x: rt.ArrayView
    w: rt.ArrayView
    y: rt.ArrayView
    window: Window

    @property
    def mn(self) -> tuple[int, int]:
        """The GEMM's M and N: the output's pixels and its channels."""
        return math.prod(self.y.shape[:3]), self.y.shape[3]


ConvVariant = Callable[[Plan, Convolution], None]


def count_box_tiles(config: BoxConfig, output: tuple[int, ...]) -> int:
    m = math.prod(config.boxes(output)) * config.box
    return tiles_per_matrix((m, output[3]), config.cluster_tile)


def run_sm90(config: BoxConfig, plan: Plan, conv: Convolution) -> None:
    x, w = _packed_images(plan, conv.x), _packed_filters(plan, conv.w)
    boxes, tiles = FastUnravel.of(config.boxes(conv.y.shape)), count_box_tiles(config, conv.y.shape)
    launch = sm90.kernel_for(config).configure(persistent_grid(tiles, config, plan.device.sm_count))
    loader = partial(implicit_gemm.BoxLoader, conv.window, boxes)
    components = loader, _scheduler(config, conv, tiles), implicit_gemm.BoxEpilogue, (boxes,)
    axes = *config.box_last(0, 1, 2), 3
    with _packed_output(plan, conv.y) as y:
        arrays = x.transpose(axes), w.transpose(1, 2, 3, 0), y.transpose(axes)
        plan.launch(launch, *arrays, config, *components)


def run_sm80(config: GatherConfig, plan: Plan, conv: Convolution) -> None:
    x, w = _packed_images(plan, conv.x), _packed_filters(plan, conv.w)
    vectors = x.shape[3] // config.vector
    pixels, taps = FastUnravel.of(conv.y.shape[:3]), FastUnravel.of((*w.shape[1:3], vectors))
    index = GatherIndex(conv.window, (x.shape[1], x.shape[2], vectors), pixels, taps)
    loader, has_wgmma = partial(implicit_gemm.GatherLoader, index), plan.device.has("wgmma")
    mma = sm80.WarpgroupMma if has_wgmma else sm80.WarpMma
    epilogue = InPlaceTmaStoreEpilogue if has_wgmma else DirectEpilogue
    ctas_per_sm = 2 if min(config.m, config.n) > 64 else 3  # As many as shared memory allows.
    kernel = sm80.kernel_for(config.m // WARP_M, ctas_per_sm)
    launch = kernel.configure(tiles_per_matrix(conv.mn, config.cluster_tile))
    with _packed_output(plan, conv.y) as y:
        arrays = x.reshape(-1), w.reshape(len(w), -1).T, y.reshape(-1, y.shape[3])
        plan.launch(launch, *arrays, config, mma, loader, _scheduler(config, conv), epilogue)


def run_simt(plan: Plan, conv: Convolution) -> None:
    (x, w, y, window), config = conv, GemmConfig(64, 64)
    # With no channels K is 0, but no divisor may be.
    taps = FastUnravel.of((*w.shape[1:3], max(w.shape[3], 1)))._replace(size=w[0].size)
    pixels = FastUnravel.of(y.shape[:3])
    loader = partial(implicit_gemm.ElementLoader, window, pixels, taps)
    components = loader, _scheduler(config, conv), implicit_gemm.PixelEpilogue, (pixels,)
    launch = simt.gemm_simt.configure(tiles_per_matrix(conv.mn, config.cluster_tile))
    plan.launch(launch, x, w, y, config, *components)


def run_direct(config: DirectConfig, spacing: int, plan: Plan, conv: Convolution) -> None:
    """`config.slide` must suit `spacing` and the window, unless a step has one row of taps."""
    x, w, y, window = conv
    (images, rows, cols, filters), (_, tap_rows, tap_cols, channels) = y.shape, w.shape
    strips = FastUnravel.of((images, ceil_div(rows, config.pixels * spacing), spacing, cols))
    groups = ceil_div(filters, config.cta_filters)
    ctas = FastUnravel.of((ceil_div(strips.size * config.lanes, direct.THREADS), groups))
    steps = ceil_div(channels, config.channel_lanes), ceil_div(tap_rows, config.taps), tap_cols
    index = DirectIndex(window, spacing, ctas, strips, FastUnravel.of(steps))
    has_vectors = bool(y.spec.unit_axis == 3 and y.spec.aligned and filters % config.vector == 0)
    config = replace(config, is_ragged=bool(tap_rows % config.taps), stores_vectors=has_vectors)
    plan.launch(direct.conv_direct.configure(ctas.size), x, w, y, index, config)


def _scheduler(
    config: GemmConfig, conv: Convolution, total: int | None = None
) -> partial[RowMajorScheduler]:
    return partial(RowMajorScheduler, FastDivmod.of(ceil_div(len(conv.w), config.n)), total)


def run_matmul(matmul: Variant, is_nchw: bool, plan: Plan, conv: Convolution) -> None:
    """A 1x1 convolution with no stride and no padding is a plain product."""
    x, w, y, _ = conv
    images, c = as_matrices(x, is_nchw), as_matrices(y, is_nchw)
    if images is None:
        dense = plan.workspace(x.shape, x.dtype)
        plan.copy(x, dense)
        run_matmul(matmul, is_nchw, plan, conv._replace(x=dense))
    elif c is None:
        dense = plan.workspace(y.shape, y.dtype)
        run_matmul(matmul, is_nchw, plan, conv._replace(y=dense))
        plan.copy(dense, y)
    else:
        matmul(plan, *matmul_operands(images, w, is_nchw), c)


def as_matrices(x: rt.ArrayView, is_nchw: bool) -> rt.ArrayView | None:
    """Channels x pixels for each image if `is_nchw`, else all pixels x channels, with no copy."""
    images, rows, cols, channels = x.shape
    if not is_nchw:
        return reshaped(x, images * rows * cols, channels)
    pixels = reshaped(x, images, rows * cols, channels)
    return None if pixels is None else transposed(pixels)


def matmul_operands(
    images: rt.ArrayView, w: rt.ArrayView, is_nchw: bool
) -> tuple[rt.ArrayView, rt.ArrayView]:
    return (w[:, 0, 0], images) if is_nchw else (images, w[:, 0, 0].T)


def vector_for(channels: int) -> int:
    """How many channels one copy takes. A pixel is padded with zeros to a multiple of that."""
    return next((n for n in (MAX_VECTOR, 4) if round_up(channels, n) <= _MAX_GROWTH * channels), 2)


def _packed_images(plan: Plan, x: rt.ArrayView) -> rt.ArrayView:
    """`x`, or a copy of it, as dense and aligned NHWC with whole vectors of channels."""
    channels = round_up(x.shape[-1], vector_for(x.shape[-1]))
    if channels == x.shape[-1] and _is_packed(x):
        return x
    return _pack(plan, x, plan.workspace((*x.shape[:-1], channels), x.dtype))


def _packed_filters(plan: Plan, w: rt.ArrayView) -> rt.ArrayView:
    """Likewise, and each filter is aligned by itself."""
    shape = *w.shape[:-1], round_up(w.shape[-1], vector_for(w.shape[-1]))
    k = math.prod(shape[1:])
    if shape == w.shape and k % MAX_VECTOR == 0 and _is_packed(w):
        return w
    rows = plan.workspace((len(w), round_up(k, MAX_VECTOR)), w.dtype)
    return _pack(plan, w, rows[:, :k].reshape(shape))


@contextlib.contextmanager
def _packed_output(plan: Plan, y: rt.ArrayView) -> Iterator[rt.ArrayView]:
    """`y`, or a workspace with whole vectors of channels that is afterwards copied to it."""
    if y.shape[-1] % MAX_VECTOR == 0 and _is_packed(y):
        yield y
        return
    packed = plan.workspace((*y.shape[:-1], round_up(y.shape[-1], MAX_VECTOR)), y.dtype)
    yield packed
    if not _copy_as_matrices(plan, packed[..., : y.shape[-1]], y):
        plan.copy(packed[..., : y.shape[-1]], y)


def _is_packed(x: rt.ArrayView) -> bool:
    flat = reshaped(x, x.size)
    return flat is not None and flat.strides == (x.dtype.itemsize,) and flat.spec.aligned


def _pack(plan: Plan, source: rt.ArrayView, target: rt.ArrayView) -> rt.ArrayView:
    if source.shape != target.shape or not _copy_as_matrices(plan, source, target):
        width = vector_for(source.shape[-1])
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
