"""Chooses quantisation's variants and each thread's share, and collapses axes where strides allow.

The constants here decide only the speed: every choice gives the same bits.
"""

from functools import partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.heuristics import device_reduce
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    FastDivmod,
    FastUnravel,
    Shape,
    ceil_div,
    coalesced_shape,
    maximum,
    minimum,
    next_power_of_2,
)
from oxide.kernels.dispatch.plan import Plan, Variant
from oxide.kernels.quantizing import kernels
from oxide.kernels.quantizing.formats import AbsmaxScale, Format
from oxide.kernels.quantizing.kernels import THREADS, ThreadTile

WIDTH = 16
"""The elements of a vector that is quantised: a power of two, at least 2."""
VECTORS = 2
"""The vectors that a thread has in flight."""
MAX_VECTORS = 4
"""The same, where that keeps a long block in registers. A block that is longer is read twice."""
MIN_GROUP_SIZE = 2
"""The fewest threads for a block that has a vector for each, so that their stores fill a sector."""
DECODE_VECTORS = 4
"""The loads of codes that a thread has in flight. Each gives one 16-byte store."""


class Operands(NamedTuple):
    """The numbers and their quantised form, in the order that the kernels take them."""

    x: rt.ArrayView
    scales: rt.ArrayView
    values: rt.ArrayView


def quantize_variants(format: Format, block: int | None, shape: Shape) -> dict[str, Variant]:
    """One pass needs a block that fits in a CTA's registers, and shares no byte with the next."""
    variants: dict[str, Variant] = {}
    if block is not None:
        has_own_bytes = block >= shape[-1] or block % format.codes_per_byte == 0
        if has_own_bytes and minimum(block, shape[-1]) <= THREADS * MAX_VECTORS * WIDTH:
            variants["one_pass"] = partial(_one_pass, format, block)
    variants["two_passes"] = partial(_two_passes, format, block)
    return variants


def dequantize_variants(format: Format, block: int | None) -> dict[str, Variant]:
    def elementwise(
        plan: Plan, values: rt.ArrayView, scales: rt.ArrayView, x: rt.ArrayView
    ) -> None:
        width, operands = min(VECTOR_BYTES // x.dtype.itemsize, WIDTH), Operands(x, scales, values)
        _elementwise(plan, kernels.decode_elements, format, block, operands, width, DECODE_VECTORS)

    return {"elementwise": elementwise}


def _one_pass(format: Format, block: int, plan: Plan, *views: rt.ArrayView) -> None:
    x, scales, values = operands = Operands(*views)
    length = x.shape[-1]
    block = minimum(block, length)
    is_whole_blocks = length % block == 0
    if is_whole_blocks:  # Each block then becomes a row of its own.
        operands = Operands(x.reshape(*scales.shape, -1), scales, values.reshape(*scales.shape, -1))
    operands = _collapsed(operands, operands.x.ndim - 1)

    width = maximum(minimum(WIDTH, next_power_of_2(block)), format.codes_per_byte)
    vectors = ceil_div(block, width)
    group_size = maximum(ceil_div(vectors, VECTORS), minimum(vectors, MIN_GROUP_SIZE))
    group_size = minimum(next_power_of_2(group_size), THREADS)
    masked = length % width != 0 or block % width != 0
    plan.launch(
        kernels.quantize_blocks.configure(ceil_div(scales.size * group_size, THREADS)),
        *(*operands, FastUnravel.of(operands.scales.shape), None if is_whole_blocks else block),
        *(format, group_size, ThreadTile(width, ceil_div(vectors, group_size), masked)),
    )


def _two_passes(format: Format, block: int | None, plan: Plan, *views: rt.ArrayView) -> None:
    """A device-wide reduction finds the scales, and `x` is then read again."""
    x, scales, _ = operands = Operands(*views)
    if block is None:
        _find_scales(plan, format, x, None, scales)
    else:
        whole = x.shape[-1] // block
        if whole:
            blocks = x[..., : whole * block].reshape(*x.shape[:-1], whole, block)
            _find_scales(plan, format, blocks, -1, scales[..., :whole])
        if whole < scales.shape[-1]:
            _find_scales(plan, format, x[..., whole * block :], -1, scales[..., whole])
    if x.size:
        _elementwise(plan, kernels.encode_elements, format, block, operands, WIDTH, VECTORS)


def _find_scales(
    plan: Plan, format: Format, x: rt.ArrayView, axis: int | None, scales: rt.ArrayView
) -> None:
    axes = tuple(range(x.ndim)) if axis is None else (axis % x.ndim,)
    device_reduce(plan, AbsmaxScale((ox.u32(0),), format), x, axes, scales)


def _elementwise(
    plan: Plan,
    kernel: ox.Kernel,
    format: Format,
    block: int | None,
    operands: Operands,
    width: int,
    vectors: int,
) -> None:
    x, scales, values = operands
    if not x.ndim:
        x, values = x[None], values[None]
    length = x.shape[-1]
    operands = _collapsed(Operands(x, scales, values), x.ndim - 1)
    # Rows can be joined only where no byte and no block would span two of them.
    can_join = length % format.codes_per_byte == 0 and (block is None or length % block == 0)
    if can_join and all(len(coalesced_shape([a], range(a.ndim))) <= 1 for a in operands):
        operands = Operands(*(a.reshape(-1) if a.ndim else a for a in operands))
    elif block is not None and block >= length:
        operands, block = operands._replace(scales=operands.scales[..., 0]), None

    *rows, length = operands.x.shape
    straddles = block is not None and block % width != 0
    tile = ThreadTile(width, 1 if straddles else vectors, length % width != 0)
    positions = FastUnravel.of((*rows, ceil_div(length, width)))
    plan.launch(
        kernel.configure(ceil_div(positions.size, THREADS * tile.vectors)),
        *(*operands, positions, None if block is None else FastDivmod.of(block)),
        *(format, tile, straddles),
    )


def _collapsed(operands: Operands, axes: int) -> Operands:
    """With the first `axes` axes merged into as few as possible. A 0-d scale stays as it is."""
    lengths = coalesced_shape([a for a in operands if a.ndim], range(axes)) or (1,)
    return Operands(*(a.reshape(*lengths, *a.shape[axes:]) if a.ndim else a for a in operands))
