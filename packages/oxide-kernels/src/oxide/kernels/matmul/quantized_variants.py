"""How each kernel is launched for a quantised product.

The tensor-core kernels mostly compute `c.T = w @ x.T`: the weights are then the operand that an MMA
takes from registers, and a narrow tile fits a few rows of `x`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import FastDivmod, maximum, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import epilogues, simt, sm80
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.direct import reduce_splits
from oxide.kernels.gemm.epilogues import EpilogueOp
from oxide.kernels.gemm.layouts import Order, aligned_operand, aligned_order
from oxide.kernels.gemm.loaders.dequantizing import DequantizingLoader, Encoding
from oxide.kernels.gemm.loaders.scaled import (
    SCALES_PER_VECTOR,
    InterleavingLoader,
    ScaleCopyingLoader,
    ScaledConfig,
    ScaledCpAsyncLoader,
    ScaledTmaLoader,
    Scales,
)
from oxide.kernels.gemm.scaled_mainloops import ScaledMainloop, ScaledWarpMainloop, ScaledWarpMma
from oxide.kernels.gemm.schedulers import SwizzledScheduler, count_tiles
from oxide.kernels.matmul.problem import Gemm
from oxide.kernels.matmul.sm90 import launch_sm90
from oxide.kernels.quantizing.api import format_of


class Factor(NamedTuple):
    """An operand whose last axis is K: a plain array, or the parts of a `Quantized`."""

    values: rt.ArrayView
    scales: rt.ArrayView | None = None
    dtype: DType | None = None
    block: int | None = None
    """`None` if no scale changes along K."""

    @property
    def block_scales(self) -> Scales | None:
        """Its scales, if they change along K."""
        return None if self.block is None else Scales(self.scales, FastDivmod.of(self.block))

    @property
    def line_scales(self) -> rt.ArrayView | None:
        """The one scale of each row, if that is all that it has."""
        if self.scales is None or self.block is not None:
            return None
        return self.scales.broadcast_to((self.values.shape[0], 1))[:, 0]


class Product(NamedTuple):
    """`c = op(x @ w.T)`, of matrices."""

    x: Factor
    w: Factor
    k: int
    c: rt.ArrayView
    op: EpilogueOp
    accumulator: DType


ProductVariant = Callable[[Plan, Product], None]


def run_transposed(variant: ProductVariant, plan: Plan, product: Product) -> None:
    x, w, k, c, op, accumulator = product
    swapped = None if op is None else lambda value, row, col, at: op(value, col, row, at)
    variant(plan, Product(w, x, k, c.T, swapped, accumulator))


def run_sm90(config: ScaledConfig, dtype: DType, plan: Plan, product: Product) -> None:
    """`dtype` is that in which the tensor cores take `w`, which is their B operand."""
    x, w, _, c, _, accumulator = product
    gemm = Gemm(*_mma_operands(plan, product, dtype), c, _scaling_op(product), accumulator, False)
    is_ready = config.by_line and x.scales is not None and aligned_order(x.scales) == "C"
    if x.block is not None and not is_ready and config.may_copy_scales:
        # The warps that copy scales cannot also interleave B for wgmma.
        config = replace(config, by_line=False, interleaves=config.interleaves and config.warps > 0)
        loader: type[ScaledTmaLoader] = ScaleCopyingLoader
        scales = x.block_scales, w.block_scales
    else:
        loader = InterleavingLoader if config.interleaves and not config.warps else ScaledTmaLoader
        scales = _tma_scales(plan, x, "C" if config.by_line else "F"), _tma_scales(plan, w, "F")
    mainloop = ScaledWarpMainloop if config.warps else ScaledMainloop
    launch_sm90(config, 1, plan, gemm, partial(loader, scales), mainloop)


def run_sm80(
    config: ScaledConfig, stages: int, splits: int, dtype: DType, plan: Plan, product: Product
) -> None:
    a, b = _mma_operands(plan, product, dtype)
    scales = product.x.block_scales, product.w.block_scales
    components = partial(ScaledCpAsyncLoader, scales), SwizzledScheduler, epilogues.DirectEpilogue

    def launch(c: rt.ArrayView, op: EpilogueOp) -> None:
        kernel = sm80.kernel_for(config.warps).configure(count_tiles(c, config.cluster_tile))
        plan.launch(kernel, a, b, c, config, ScaledWarpMma, *components, (op,), stages)

    _in_slices(plan, launch, splits, product._replace(op=_scaling_op(product)))


def run_simt(config: GemmConfig, splits: int, plan: Plan, product: Product) -> None:
    x, w, k, _, _, accumulator = product

    def encoding(factor: Factor) -> Encoding | None:
        if factor.dtype is None or (scales := factor.scales) is None:
            return None
        if factor.block is None:
            scales = scales.broadcast_to((factor.values.shape[0], 1 if k else 0))
        block = FastDivmod.of(maximum(k, 1) if factor.block is None else factor.block)
        return Encoding(format_of(factor.dtype), Scales(scales, block))

    loader = partial(DequantizingLoader, (encoding(x), encoding(w)), k, accumulator)
    components = loader, SwizzledScheduler, epilogues.PredicatedEpilogue

    def launch(c: rt.ArrayView, op: EpilogueOp) -> None:
        kernel = simt.gemm_simt.configure(count_tiles(c, config.cluster_tile))
        plan.launch(kernel, x.values, w.values.T, c, config, *components, (op,))

    _in_slices(plan, launch, splits, product)


def _in_slices(
    plan: Plan, launch: Callable[[rt.ArrayView, EpilogueOp], None], splits: int, product: Product
) -> None:
    """Split-K through a workspace, for the loaders that take a batch of C as slices of K."""
    c, op = product.c, product.op
    if splits == 1:
        launch(c, op)
        return
    partials = plan.workspace((splits, *c.shape), product.accumulator)
    launch(partials, None)
    reduce_splits(plan, partials, c, op)


def _mma_operands(plan: Plan, product: Product, dtype: DType) -> tuple[rt.ArrayView, rt.ArrayView]:
    """The codes of A as they are, and those of B in `dtype`. Both are K-major and aligned."""
    (x, w, k), lines = product[:3], product.w.values
    if w.dtype is not None and (format := format_of(w.dtype)).codes_per_byte > 1:
        pitch = round_up(k, LINE_BYTES // dtype.itemsize)
        unpacked = plan.workspace((lines.shape[0], pitch), dtype)[:, : 2 * lines.shape[1]]
        plan.map(
            lambda byte: format.decode((byte,)), [lines], [unpacked[:, ::2], unpacked[:, 1::2]]
        )
        lines = unpacked[:, :k]
    a, _ = aligned_operand(plan, x.values, x.values.dtype, "C")
    return a, aligned_operand(plan, lines.T, dtype, "F")[0]


def _tma_scales(plan: Plan, factor: Factor, order: Order) -> Scales | None:
    scales, values = factor.block_scales, factor.scales
    if scales is None or values is None:
        return None
    if order == "F" and values.shape[0] == 1:  # A length of 1 cannot be made the contiguous axis.
        values = values.broadcast_to((SCALES_PER_VECTOR, values.shape[1]))
    return scales._replace(values=aligned_operand(plan, values, values.dtype, order)[0])


def _scaling_op(product: Product) -> EpilogueOp:
    """Scales that do not change along K are left to the epilogue."""
    rows, cols = product.x.line_scales, product.w.line_scales
    return product.op if rows is None and cols is None else partial(_scaled, rows, cols, product.op)


def _scaled(
    rows: ox.Array | None,
    cols: ox.Array | None,
    op: EpilogueOp,
    value: Any,
    row: int,
    col: int,
    batch: int,
) -> Any:
    value *= (ox.f32(1) if rows is None else rows[row]) * (ox.f32(1) if cols is None else cols[col])
    return value if op is None else op(value, row, col, batch)
