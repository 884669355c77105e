"""The variants of `conv2d`, and the copies to and from the dense NHWC that tensor cores need."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.conv import direct, implicit_gemm
from oxide.kernels.conv.direct import DirectConfig, DirectIndex
from oxide.kernels.conv.implicit_gemm import BoxConfig, GatherConfig, GatherIndex
from oxide.kernels.conv.pixels import vector_width
from oxide.kernels.conv.problem import Convolution, ConvVariant
from oxide.kernels.conv.simt import PixelEpilogue, VectorLoader, VectorPixelEpilogue
from oxide.kernels.dispatch.indexing import FastDivmod, FastUnravel, ceil_div, maximum, round_up
from oxide.kernels.dispatch.operands import reshaped
from oxide.kernels.dispatch.plan import Plan, Variant, hand_tuned
from oxide.kernels.gemm import simt, sm80, sm90
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import WARP_M, DirectEpilogue, InPlaceTmaStoreEpilogue
from oxide.kernels.gemm.layouts import COPY_TILE, copy_matrices, nearest_order, transposed
from oxide.kernels.gemm.loaders.strided import SIMT_VECTOR
from oxide.kernels.gemm.schedulers import RowMajorScheduler, persistent_grid, tiles_per_matrix

MAX_VECTOR = 8
"""The 16-bit elements in 16 bytes, which is TMA's alignment and the widest `cp.async`."""
_MAX_GROWTH = 4 / 3
"""How much an array may grow when its channels are padded for the sake of a wider copy."""


def count_box_tiles(config: BoxConfig, output: tuple[int, ...]) -> int:
    m = math.prod(config.boxes(output)) * config.box
    return tiles_per_matrix((m, output[3]), config.cluster_tile)


def run_sm90(config: BoxConfig, plan: Plan, conv: Convolution) -> None:
    x, w = _packed_images(plan, conv.x), _packed_filters(plan, conv.w)
    boxes, tiles = FastUnravel.of(config.boxes(conv.y.shape)), count_box_tiles(config, conv.y.shape)
    launch = sm90.kernel_for(config).configure(persistent_grid(tiles, config, plan.device.sm_count))
    loader = partial(implicit_gemm.BoxLoader, conv.window, boxes)
    components = loader, row_major(config, conv, tiles), implicit_gemm.BoxEpilogue, (boxes,)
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
        plan.launch(launch, *arrays, config, mma, loader, row_major(config, conv), epilogue)


def run_simt(config: GemmConfig, plan: Plan, conv: Convolution) -> None:
    x, w, y, window = conv
    if w.size and w.spec.unit_axis != 3 and w.shape[3] >= SIMT_VECTOR:
        w = _dense(plan, w)  # Or a warp's load would touch a cache line for each lane.
    # With no channels K is 0, but no divisor may be.
    shape = *w.shape[1:3], ceil_div(w.shape[3], SIMT_VECTOR)
    taps = FastUnravel.of((*shape[:2], maximum(shape[2], 1)))._replace(size=math.prod(shape))
    pixels = FastUnravel.of(y.shape[:3])
    loader = partial(VectorLoader, window, pixels, taps, ox.u32 if conv.is_narrow else ox.u64)
    epilogue = VectorPixelEpilogue if vector_width(y, SIMT_VECTOR) > 1 else PixelEpilogue
    launch = simt.gemm_simt.configure(tiles_per_matrix(conv.mn, config.cluster_tile))
    plan.launch(launch, x, w, y, config, loader, row_major(config, conv), epilogue, (pixels,))


def run_transposed(variant: ConvVariant, plan: Plan, conv: Convolution) -> None:
    """Exchange the rows and the columns."""
    x, w, y = (each.transpose(0, 2, 1, 3) for each in conv[:3])
    variant(plan, Convolution(x, w, y, conv.window.transposed))


def run_direct(config: DirectConfig, spacing: int, plan: Plan, conv: Convolution) -> None:
    """`config.slide` must suit `spacing` and the window, unless a step has one row of taps."""
    x, w, y, window = conv
    (images, rows, cols, filters), (_, tap_rows, tap_cols, channels) = y.shape, w.shape
    strips = FastUnravel.of((images, ceil_div(rows, config.pixels * spacing), spacing, cols))
    groups = ceil_div(filters, config.cta_filters)
    ctas = FastUnravel.of((ceil_div(strips.size * config.lanes, direct.THREADS), groups))
    steps = ceil_div(channels, config.channel_lanes), ceil_div(tap_rows, config.taps), tap_cols
    index = DirectIndex(window, spacing, ctas, strips, FastUnravel.of(steps))
    is_ragged, width = bool(tap_rows % config.taps), vector_width(y, config.vector)
    config = replace(config, is_ragged=is_ragged, store_width=width)
    plan.launch(direct.conv_direct.configure(ctas.size), x, w, y, index, config)


def row_major(
    config: GemmConfig, conv: Convolution, total: int | None = None
) -> partial[RowMajorScheduler]:
    return partial(RowMajorScheduler, FastDivmod.of(ceil_div(len(conv.w), config.n)), total)


def run_matmul(matmul: Variant, is_nchw: bool, plan: Plan, conv: Convolution) -> None:
    """A 1x1 convolution with no stride and no padding is a plain product."""
    x, w, y, _ = conv
    images, c = as_matrices(x, is_nchw), as_matrices(y, is_nchw)
    if images is None:
        run_matmul(matmul, is_nchw, plan, conv._replace(x=_dense(plan, x)))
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
    copy_pixels(plan, packed[..., : y.shape[-1]], y)


def copy_pixels(plan: Plan, source: rt.ArrayView, target: rt.ArrayView) -> None:
    if not _copy_as_matrices(plan, source, target):
        plan.copy(source, target)


def _dense(plan: Plan, x: rt.ArrayView) -> rt.ArrayView:
    dense = plan.workspace(x.shape, x.dtype)
    plan.copy(x, dense)
    return dense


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
