"""The epilogue that gives the results of `mma.sync` wide stores."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.epilogues import (
    DirectEpilogue,
    Epilogue,
    PredicatedEpilogue,
    op_at,
    store_element,
)
from oxide.kernels.gemm.layouts import aligned_order, nearest_order
from oxide.kernels.gemm.schedulers import Batch

_QUAD, _SUBTILE = 4, 8
"""The lanes that share a row of an accumulator, and the columns of which each has a pair."""


class ShuffledEpilogue(DirectEpilogue):
    """Stores up to 16 bytes at a time, where a thread's own pairs would fill only part of a sector.

    Adjacent lanes transpose the pairs of adjacent subtiles by shuffles, which needs neither shared
    memory nor a barrier. The accumulator's width is a multiple of 32.
    """

    def store(self, batch: Batch, m: int, n: int) -> None:
        c, (rows, cols) = self.matrix(batch), self.elements.shape
        # An op may not see what lies outside C.
        if self.op is not None and not (0 <= m <= len(c) - rows and 0 <= n <= c.shape[1] - cols):
            PredicatedEpilogue.store(self, batch, m, n)
            return
        op, down, across = op_at(self.op, self.c, batch), rows // _SUBTILE, cols // _SUBTILE
        # One instruction rounds two f32s and packs them.
        dtype = self.elements.dtype if c.dtype in HALVES and op is None else c.dtype
        results = np.empty((across, down, 2), dtype)
        for number, (row, col, value) in enumerate(self.elements):
            result = value if op is None else op(value, m + row, n + col)
            results.reshape(-1)[number] = dtype.type(result)
        pair, width = _pair_type(c), self._subtiles_at_once(c, across)
        for number in _register_range(down * across // width):
            i, j = divmod(number * width, across)
            pairs = [pair(results[j + at, i, 0], results[j + at, i, 1]) for at in range(width)]
            self._store_subtiles(c, pairs, m + i * _SUBTILE, n + j * _SUBTILE)

    def _subtiles_at_once(self, c: ox.Mut, across: int) -> int:
        return min(VECTOR_BYTES // (2 * c.itemsize), _QUAD)

    def _store_subtiles(self, c: ox.Mut, pairs: list[Any], m: int, n: int) -> None:
        """Store adjacent subtiles from (`m`, `n`), given this thread's pair of each."""
        lanes, (line, lane) = len(pairs), divmod(ox.warp.rank, _QUAD)
        vector = _transposed(pairs, 1)
        row, col = m + line, n + lane % lanes * _SUBTILE + lane // lanes * 2 * lanes
        if 0 <= row < len(c) and col >= 0:
            if c.dtype in HALVES:
                _pair_type(c).store_vector(c[row], col, vector, clip=True)
            else:
                ox.store_vector(c[row], col, [x for each in vector for x in each], clip=True)


class UnalignedShuffledEpilogue(ShuffledEpilogue):
    """Stores elements. The quads transpose among themselves, so that a store covers a whole row."""

    def _subtiles_at_once(self, c: ox.Mut, across: int) -> int:
        return min(across & -across, _SUBTILE)

    def _store_subtiles(self, c: ox.Mut, pairs: list[Any], m: int, n: int) -> None:
        quads, (line, lane) = len(pairs), divmod(ox.warp.rank, _QUAD)
        row, col = m + line // quads * quads, n + line % quads * _SUBTILE + 2 * lane
        for lower, pair in ox.unroll(enumerate(_transposed(pairs, _QUAD))):
            for further, element in ox.unroll(enumerate(pair)):
                store_element(c, None, element, row + lower, col + further)


def warp_epilogue(c: rt.ArrayView) -> type[Epilogue]:
    """The best for a `WarpAccumulator`."""
    if 2 * c.dtype.itemsize >= VECTOR_BYTES or nearest_order(c) == "F":
        return DirectEpilogue
    return ShuffledEpilogue if aligned_order(c) == "C" else UnalignedShuffledEpilogue


def _pair_type(c: ox.Mut) -> Any:
    return _as_tuple if c.dtype not in HALVES else ox.f16x2 if c.dtype == ox.f16 else ox.bf16x2


def _as_tuple(*elements: Any) -> tuple[Any, ...]:
    return elements


def _register_range(count: int) -> Iterable[int]:
    """Unrolled on a GPU, which cannot index registers; a loop on the CPU, to compile faster."""
    return ox.unroll(range(count)) if ox.target.is_gpu else range(count)


def _transposed(items: list[Any], apart: int) -> list[Any]:
    """Among as many lanes as there are items, so far `apart`: this lane's item of each of them."""
    for bit in ox.unroll([1 << level for level in range(len(items).bit_length() - 1)]):
        is_upper = ox.warp.rank & bit * apart != 0
        for low in ox.unroll([i for i in range(len(items)) if not i & bit]):
            first, second = items[low], items[low + bit]
            got = ox.warp.shuffle_xor(first if is_upper else second, bit * apart)
            items[low], items[low + bit] = got if is_upper else first, second if is_upper else got
    return items
