"""Tables in the GPU's constant memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.sequences import RUN_TIME, as_host
from oxide.codegen.frontend.intrinsics import handles, substitute
from oxide.codegen.frontend.kinds import type_of_dtype
from oxide.codegen.frontend.primitives.memory import constant_array
from oxide.runtime.abi import from_torch


@dataclass(frozen=True, init=False, repr=False)
class ConstantTable:
    """A copy of `values` that never changes, and is compiled into the kernels that use it.

    It is indexed as an array is, on the host too, and `table[:]` is one. It is fastest when the
    lanes of a warp read the same element. Raises `TypeError` unless the elements are numbers, and
    `ValueError` if there are none or no axes. A kernel whose tables take over 64 KiB in all is a
    `CompileError`.
    """

    # Neither is ever a run-time value, even where the table is a kernel's argument.
    _data: bytes
    _layout: np.dtype[Any]

    def __init__(self, values: ArrayLike, dtype: DTypeLike | None = None) -> None:
        array = np.asarray(values, from_torch(dtype))
        if not array.ndim or not array.size:
            raise ValueError(f"a table needs an axis and an element, and has shape {array.shape}")
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        if not _holds_numbers(array.dtype):
            raise TypeError(f"a table holds numbers that kernels know, not {array.dtype}")
        object.__setattr__(self, "_data", array.tobytes())
        object.__setattr__(self, "_layout", np.dtype((array.dtype, array.shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._layout.base

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return _as_array(self._data, self._layout)[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<ConstantTable of {self.shape} {self.dtype}>"


def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_holds_numbers(dtype[name].base) for name in dtype.names)
    return type_of_dtype(dtype) is not None or dtype in (np.complex64, np.complex128)


def _as_array(data: bytes, layout: np.dtype[Any]) -> Any:
    return np.frombuffer(data, layout.base).reshape(layout.shape)


substitute(_as_array, constant_array)


@handles(ConstantTable)
def _make_in_kernel(cx: Context, values: Any, dtype: Any = None) -> Any:
    if as_host(cx, values) is RUN_TIME:
        raise cx.error(
            "in a kernel, a table is made only of constant numbers, in tuples or lists",
            "make the `ox.ConstantTable` of an array before the launch",
        )
    return cx.call_on_host(ConstantTable, values, dtype)
