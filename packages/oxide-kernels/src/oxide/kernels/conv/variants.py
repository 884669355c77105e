"""The variants of `conv2d`, each of which launches a kernel."""

import math
from dataclasses import replace
from functools import partial

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.conv import direct, implicit_gemm, packing
from oxide.kernels.conv.direct import DirectConfig, DirectIndex
from oxide.kernels.conv.implicit_gemm import BoxConfig, GatherConfig, GatherIndex
from oxide.kernels.conv.pixels import vector_width
from oxide.kernels.conv.problem import Convolution, ConvVariant
from oxide.kernels.conv.simt import PixelEpilogue, VectorLoader, VectorPixelEpilogue
from oxide.kernels.dispatch.dtypes import accumulator_dtype
from oxide.kernels.dispatch.indexing import FastDivmod, FastUnravel, ceil_div, maximum
from oxide.kernels.dispatch.operands import reshaped
from oxide.kernels.dispatch.plan import Plan, Variant
from oxide.kernels.gemm import simt, sm80, sm90
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.direct import reduce_splits
from oxide.kernels.gemm.epilogues import WARP_M, DirectEpilogue, InPlaceTmaStoreEpilogue
from oxide.kernels.gemm.layouts import transposed
from oxide.kernels.gemm.loaders.strided import SIMT_VECTOR
from oxide.kernels.gemm.schedulers import RowMajorScheduler, persistent_grid, tiles_per_matrix


def count_box_tiles(config: BoxConfig, output: tuple[int, ...]) -> int:
    m = math.prod(config.boxes(output)) * config.box
    return tiles_per_matrix((m, output[3]), config.cluster_tile)


def run_sm90(config: BoxConfig, plan: Plan, conv: Convolution) -> None:
    x, w = _packed_operands(plan, conv)
    boxes, tiles = FastUnravel.of(config.boxes(conv.y.shape)), count_box_tiles(config, conv.y.shape)
    launch = sm90.kernel_for(config).configure(persistent_grid(tiles, config, plan.device.sm_count))
    loader = partial(implicit_gemm.BoxLoader, conv.window, boxes)
    components = loader, _scheduler(config, conv, tiles), implicit_gemm.BoxEpilogue, (boxes,)
    axes = *config.box_last(0, 1, 2), 3
    with packing.packed_output(plan, conv.y) as y:
        arrays = x.transpose(axes), w.transpose(1, 2, 3, 0), y.transpose(axes)
        plan.launch(launch, *arrays, config, *components)


def run_sm80(config: GatherConfig, plan: Plan, conv: Convolution) -> None:
    x, w = _packed_operands(plan, conv)
    taps = *w.shape[1:3], x.shape[3] // config.vector
    index = GatherIndex.of(x, taps, conv.y.shape, conv.window, config.vector)
    loader, has_wgmma = partial(implicit_gemm.GatherLoader, index), plan.device.has("wgmma")
    mma = sm80.WarpgroupMma if has_wgmma else sm80.WarpMma
    epilogue = InPlaceTmaStoreEpilogue if has_wgmma else DirectEpilogue
    ctas_per_sm = min(plan.device.max_shared_bytes // (sm80.STAGES * config.stage_bytes), 3)
    kernel = sm80.kernel_for(config.m // WARP_M, ctas_per_sm)
    launch = kernel.configure(tiles_per_matrix(conv.mn, config.cluster_tile))
    with packing.packed_output(plan, conv.y) as y:
        arrays = x.reshape(-1), w.reshape(len(w), -1).T, y.reshape(-1, y.shape[3])
        plan.launch(launch, *arrays, config, mma, loader, _scheduler(config, conv), epilogue)


def run_simt(config: GemmConfig, plan: Plan, conv: Convolution) -> None:
    x, w, y, window = conv
    if w.size and w.spec.unit_axis != 3 and w.shape[3] >= SIMT_VECTOR:
        w = packing.dense(plan, w)  # Or a warp's load would touch a cache line for each lane.
    # With no channels K is 0, but no divisor may be.
    shape = *w.shape[1:3], ceil_div(w.shape[3], SIMT_VECTOR)
    taps = FastUnravel.of((*shape[:2], maximum(shape[2], 1)))._replace(size=math.prod(shape))
    pixels = FastUnravel.of(y.shape[:3])
    loader = partial(VectorLoader, window, pixels, taps, ox.u32 if conv.is_narrow else ox.u64)
    epilogue = VectorPixelEpilogue if vector_width(y, SIMT_VECTOR) > 1 else PixelEpilogue
    launch = simt.gemm_simt.configure(tiles_per_matrix(conv.mn, config.cluster_tile))
    plan.launch(launch, x, w, y, config, loader, _scheduler(config, conv), epilogue, (pixels,))


def run_transposed(variant: ConvVariant, plan: Plan, conv: Convolution) -> None:
    """Exchange the rows and the columns."""
    x, w, y = (each.transpose(0, 2, 1, 3) for each in conv[:3])
    variant(plan, Convolution(x, w, y, conv.window.transposed))


def run_direct(
    config: DirectConfig, spacing: int, splits: int, plan: Plan, conv: Convolution
) -> None:
    """`config.slide` must suit `spacing` and the window, unless a step has one row of taps."""
    x, w, y, window = conv
    (images, rows, cols, filters), (_, tap_rows, tap_cols, channels) = y.shape, w.shape
    if splits > 1:
        # In the order of the result's memory, so that both kernels' accesses coalesce.
        axes = (0, 1, 2, 3) if y.spec.unit_axis == 3 else (0, 3, 1, 2)
        partials = plan.workspace((splits, *y.transpose(axes).shape), accumulator_dtype(y.dtype))
        y = partials.reshape(splits * images, *partials.shape[2:]).transpose(
            [*map(axes.index, range(4))]
        )
    strips = FastUnravel.of((images, ceil_div(rows, config.pixels * spacing), spacing, cols))
    groups = ceil_div(filters, config.cta_filters)
    ctas = FastUnravel.of((ceil_div(strips.size * config.lanes, direct.THREADS), splits, groups))
    rounds = ceil_div(channels, splits * config.channel_lanes)
    steps = FastUnravel.of((rounds, ceil_div(tap_rows, config.taps), tap_cols))
    index = DirectIndex(window, spacing, ctas, rounds * config.channel_lanes, strips, steps)
    is_ragged, width = bool(tap_rows % config.taps), vector_width(y, config.vector)
    config = replace(config, is_ragged=is_ragged, store_width=width)
    plan.launch(direct.conv_direct.configure(ctas.size), x, w, y, index, config)
    if splits > 1:
        reduce_splits(plan, partials, conv.y.transpose(axes), None)


def _packed_operands(plan: Plan, conv: Convolution) -> tuple[rt.ArrayView, rt.ArrayView]:
    vector = packing.vector_for(conv.x.shape[3])
    return packing.packed_images(plan, conv.x, vector), packing.packed_filters(plan, conv.w, vector)


def _scheduler(
    config: GemmConfig, conv: Convolution, total: int | None = None
) -> partial[RowMajorScheduler]:
    return partial(RowMajorScheduler, FastDivmod.of(ceil_div(len(conv.w), config.n)), total)


def run_matmul(matmul: Variant, is_nchw: bool, plan: Plan, conv: Convolution) -> None:
    """A 1x1 convolution with no stride and no padding is a plain product."""
    x, w, y, _ = conv
    images, c = as_matrices(x, is_nchw), as_matrices(y, is_nchw)
    if images is None:
        run_matmul(matmul, is_nchw, plan, conv._replace(x=packing.dense(plan, x)))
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
