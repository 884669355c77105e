"""`Quantized`, and the rules for the shapes of its codes and scales.

Users' pickles of a `Quantized` name this module, so the class must stay importable from here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import Shape, ceil_div
from oxide.kernels.dispatch.operands import Encoded
from oxide.kernels.quantizing.formats import code_dtype, format_of


@rt.untraced
@dataclass(frozen=True, eq=False, init=False)
class Quantized(Encoded):
    """Codes and their scales: an element stands for its code times its block's scale.

    `quantize` makes one. To make one from stored arrays, call the class. Packed codes then need
    `dtype="int4"`, and also `shape` if the last axis is odd.

    Attributes:
        values: The codes. Those of int4 are u8s, with the earlier of two in the low half.
        scales: An f32 for each block, with the blocks along the last axis. 0-d with no `block`.
        dtype: Of a code.
        shape: Of the array that this stands for.
        block: The elements in a block, or `None` if the whole tensor is one.

    Raises:
        TypeError: An array has the wrong dtype, or `block` is not an integer.
        ValueError: The shapes do not agree, or `block` is not positive.
    """

    values: Any
    scales: Any
    dtype: DType
    shape: Shape
    block: int | None

    def __init__(
        self,
        values: Any,
        scales: Any,
        *,
        dtype: Any = None,
        shape: Sequence[int] | None = None,
        block: int | None = None,
    ) -> None:
        codes, factors = _view(values), _view(scales)
        dtype, block = code_dtype(codes.dtype if dtype is None else dtype), block_length(block)
        format = format_of(dtype)
        if shape is None:
            shape = (*codes.shape[:-1], *[n * format.codes_per_byte for n in codes.shape[-1:]])
        shape = tuple(map(rt.symbolic.index, shape))
        if any(length < 0 for length in shape):
            raise ValueError(f"`shape` must have no negative length, but is {shape}")
        for name, view, its_dtype, its_shape in (
            ("values", codes, format.storage, values_shape(shape, dtype)),
            ("scales", factors, np.dtype(np.float32), scales_shape(shape, block)),
        ):
            if view.dtype != its_dtype:
                raise TypeError(f"`{name}` must hold {its_dtype} for {dtype}, not {view.dtype}")
            if view.shape != its_shape:
                raise ValueError(
                    f"`{name}` must have shape {its_shape}, not {view.shape}, "
                    f"for {dtype} of shape {shape} with block={block}"
                )
        vars(self).update(values=values, scales=scales, dtype=dtype, shape=shape, block=block)

    @property
    def T(self) -> "TransposedQuantized":
        """The transpose of a matrix, for `matmul(x, q.T)`. Nothing is copied.

        Raises `ValueError` unless there are two axes.
        """
        if len(self.shape) != 2:
            raise ValueError(
                f"`.T` needs a Quantized of shape (n, k), not {self.shape}: quantise each matrix"
                " by itself, or make a Quantized of a slice of `values` and `scales`"
            )
        return TransposedQuantized(self)


class TransposedQuantized(Encoded):
    """A matrix whose blocks run down its columns. Only `matmul` takes one.

    Attributes:
        T: The `Quantized` that it is the transpose of.
    """

    def __init__(self, matrix: Quantized) -> None:
        self.T = matrix

    @property
    def shape(self) -> Shape:
        return self.T.shape[::-1]

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def unchecked(values: Any, scales: Any, dtype: DType, shape: Shape, block: int | None) -> Quantized:
    """Skips the validation, which takes longer than a small `quantize` itself."""
    record = object.__new__(Quantized)
    vars(record).update(values=values, scales=scales, dtype=dtype, shape=shape, block=block)
    return record


def block_length(block: Any) -> int | None:
    if block is None:
        return None
    if isinstance(block, bool) or not isinstance(block, int | np.integer):
        raise TypeError(f"`block` must be an integer or None, not {type(block).__name__}")
    if block < 1:
        raise ValueError(f"`block` must be at least 1, not {block}")
    return int(block)


def values_shape(shape: Shape, dtype: DType) -> Shape:
    return (*shape[:-1], *[ceil_div(n, format_of(dtype).codes_per_byte) for n in shape[-1:]])


def scales_shape(shape: Shape, block: int | None) -> Shape:
    if block is None:
        return ()
    if not shape:
        raise ValueError("`block` needs an array with at least one axis")
    return (*shape[:-1], ceil_div(shape[-1], block))


def _view(array: Any) -> rt.ArrayView:
    return rt.placeholder((), array.dtype) if isinstance(array, np.generic) else rt.view(array)
