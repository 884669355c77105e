"""A product as the heuristics see it, and as a variant gets it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, ceil_div, count_subarrays
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.epilogues import EpilogueOp
from oxide.kernels.gemm.layouts import (
    Order,
    aligned_order,
    contiguous_order,
    line_alignment,
    nearest_order,
)

_LAYER_UNIT, _MIN_LAYER_LENGTH = 128, 1024
_TMA_MAX_AXES = 5
_MAX_SKINNY = 2**30
"""The skinny and short-K kernels count lengths and tiles in 32 bits."""


class Gemm(NamedTuple):
    """`c = op(a @ b)`. The three have the same number of axes, which is at least two."""

    a: rt.ArrayView
    b: rt.ArrayView
    c: rt.ArrayView
    op: EpilogueOp
    accumulator: dtypes.DType
    fp8_as_f16: bool
    """The tensor cores are to take fp8 operands as f16."""


GemmVariant = Callable[[Plan, Gemm], None]


class Estimate(NamedTuple):
    """A variant that can compute a product, and how long it should take in nanoseconds."""

    time: float
    name: str
    variant: GemmVariant


class Operand(NamedTuple):
    """What the cost models know of A or B."""

    dtype: DType
    order: Order
    matrices: int
    alignment: int
    """Of its lines, as the tensor cores would load them."""
    is_aligned: bool = True
    """Whether the tensor cores can load it without a copy, if they take its dtype and order."""
    is_contiguous: bool = True
    """Along its rows or its columns."""


class Problem(NamedTuple):
    """A product. Its flags say which kernels can compute it; its sizes, which is fastest."""

    device: rt.DeviceInfo
    a: Operand
    b: Operand
    mnk: tuple[int, int, int]
    batch: int
    """The number of matrices in the result."""
    accumulator: DType
    fp8_as_f16: bool
    suits_tensor_cores: bool
    suits_sm90: bool
    suits_tma: bool
    suits_gemv: tuple[bool, bool]
    """As it is, and transposed."""
    suits_split_k: bool
    suits_skinny: bool
    suits_bf16x3: bool
    is_gpu: bool
    """As the device says, whose equality leaves that out."""
    is_fused: bool = False
    """Whether it has an epilogue function."""

    @staticmethod
    def of(
        device: rt.DeviceInfo,
        a: rt.ArrayView,
        b: rt.ArrayView,
        batch: int,
        accumulator: DType,
        tf32: bool = False,
        fp8_as_f16: bool = False,
    ) -> "Problem":
        """For operands with the same number of axes, of which only the layouts are read."""
        m, n, k = a.shape[-2], b.shape[-1], a.shape[-1]
        has_mma = _suits_tensor_cores(a, b, accumulator, tf32)
        fits_tma = a.ndim <= _TMA_MAX_AXES and all(n < TMA_MAX_LENGTH for n in a.shape + b.shape)
        operands = [
            Operand(
                x.dtype,
                nearest_order(x),
                count_subarrays(x, -2),
                line_alignment(x),
                aligned_order(x) is not None,
                contiguous_order(x) is not None,
            )
            for x in (a, b)
        ]
        suits_tma = fits_tma and device.has("wgmma") and bool(a.size and b.size)
        is_gemv = k > 0 and m == 1
        return Problem(
            *(device, operands[0], operands[1], (m, n, k), batch, accumulator, fp8_as_f16),
            suits_tensor_cores=has_mma,
            suits_sm90=has_mma and fits_tma and device.has("wgmma"),
            suits_tma=suits_tma,
            suits_gemv=(is_gemv, not is_gemv and k > 0 and n == 1),
            suits_split_k=a.ndim < _TMA_MAX_AXES,
            suits_skinny=all(0 < n < _MAX_SKINNY for n in (m, n, k, batch * m * ceil_div(n, 4))),
            suits_bf16x3=suits_tma and not has_mma and _suits_bf16x3(a, b, accumulator),
            is_gpu=device.is_gpu,
        )

    @property
    def dtype(self) -> DType:
        """The dtype in which the tensor cores would take A."""
        return np.dtype(ox.f16) if self.fp8_as_f16 else self.a.dtype

    @property
    def has_weights(self) -> bool:
        """Whether B looks like a model's weights: one matrix, with long and round sides."""
        is_round = all(n >= _MIN_LAYER_LENGTH and n % _LAYER_UNIT == 0 for n in self.mnk[1:])
        return is_round and self.batch == 1

    @property
    def is_layer(self) -> bool:
        """Whether those have 16 bits."""
        return self.has_weights and self.dtype.itemsize == 2

    @property
    def elements(self) -> tuple[int, int]:
        """Of A and of B."""
        m, n, k = self.mnk
        return self.a.matrices * m * k, self.b.matrices * k * n

    @property
    def transposed(self) -> "Problem":
        (m, n, k), other = self.mnk, {"C": "F", "F": "C"}
        b, a = (x._replace(order=other[x.order]) for x in (self.a, self.b))  # type: ignore[arg-type]
        return self._replace(a=a, b=b, mnk=(n, m, k))


def _suits_bf16x3(a: rt.ArrayView, b: rt.ArrayView, accumulator: DType) -> bool:
    """With a shorter K, FMAs are almost exact. With shorter lines, a copy is mostly padding."""
    if not a.dtype == b.dtype == accumulator == ox.f32:
        return False
    return a.shape[-1] >= 32 and a.shape[-2] >= 16 and b.shape[-1] >= 16


def _suits_tensor_cores(a: rt.ArrayView, b: rt.ArrayView, accumulator: DType, tf32: bool) -> bool:
    left, right = a.dtype, b.dtype
    # A K of 1 cannot be made the contiguous axis.
    if not a.size or not b.size or a.shape[-1] == 1:
        return False
    if accumulator.itemsize > max(left.itemsize, 4):
        return False
    if left in dtypes.FP8 and right in dtypes.FP8:
        return True
    return left == right and (left in dtypes.HALVES or left in (ox.i8, ox.u8, ox.f64) or tf32)
