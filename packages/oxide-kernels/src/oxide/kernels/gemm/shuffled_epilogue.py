"""The epilogue that gives the results of `mma.sync` wide stores."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import HALVES
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.epilogues import DirectEpilogue, Epilogue, PredicatedEpilogue, op_at
from oxide.kernels.gemm.layouts import aligned_order, nearest_order
from oxide.kernels.gemm.schedulers import Batch

_QUAD, _SUBTILE = 4, 8
"""The lanes that share a row of an accumulator, and the columns of which each has a pair."""


class ShuffledEpilogue(DirectEpilogue):
    """Stores up to 16 bytes at a time, where a thread's own pairs would fill only part of a sector.

    Adjacent lanes transpose the pairs of adjacent subtiles by shuffles, which needs neither shared
    memory nor a barrier. The accumulator's width is a multiple of 32.
    """

    max_lanes = _QUAD
    """The lanes that exchange their pairs."""

    def store(self, batch: Batch, m: int, n: int) -> None:
        c, (rows, cols) = self.matrix(batch), self.elements.shape
        # An op may not see what lies outside C.
        if self.op is not None and not (0 <= m <= len(c) - rows and 0 <= n <= c.shape[1] - cols):
            PredicatedEpilogue.store(self, batch, m, n)
            return
        op, down, across = op_at(self.op, self.c, batch), rows // _SUBTILE, cols // _SUBTILE
        # One instruction rounds two f32s and packs them.
        packs = c.dtype in HALVES
        results = np.empty(
            (across, down, 2), self.elements.dtype if packs and op is None else c.dtype
        )
        for number, (row, col, value) in enumerate(self.elements):
            result = value if op is None else op(value, m + row, n + col)
            results.reshape(-1)[number] = results.dtype.type(result)
        pair: Any = (ox.f16x2 if c.dtype == ox.f16 else ox.bf16x2) if packs else _as_tuple
        lanes = min(VECTOR_BYTES // (2 * c.itemsize), self.max_lanes)
        line, lane = divmod(ox.warp.rank, _QUAD)
        for number in _register_range(down * across // lanes):
            i, j = divmod(number * lanes, across)
            pairs = [pair(results[j + at, i, 0], results[j + at, i, 1]) for at in range(lanes)]
            vector = _transposed(pairs, lane)
            row = m + i * _SUBTILE + line
            col = n + (j + lane % lanes) * _SUBTILE + lane // lanes * 2 * lanes
            if 0 <= row < len(c) and col >= 0:
                if packs:
                    pair.store_vector(c[row], col, vector, clip=True)
                else:
                    ox.store_vector(c[row], col, [x for each in vector for x in each], clip=True)


class PairEpilogue(ShuffledEpilogue):
    """For unaligned rows, which are stored by elements: those of a quad then stay adjacent."""

    max_lanes = 1


def warp_epilogue(c: rt.ArrayView) -> type[Epilogue]:
    """The best for a `WarpAccumulator`."""
    if 2 * c.dtype.itemsize >= VECTOR_BYTES or nearest_order(c) == "F":
        return DirectEpilogue
    return ShuffledEpilogue if aligned_order(c) == "C" else PairEpilogue


def _as_tuple(*elements: Any) -> tuple[Any, ...]:
    return elements


def _register_range(count: int) -> Iterable[int]:
    """Unrolled on a GPU, which cannot index registers; a loop on the CPU, to compile faster."""
    return ox.unroll(range(count)) if ox.target.is_gpu else range(count)


def _transposed(items: list[Any], lane: int) -> list[Any]:
    """Among as many lanes as there are items: this lane's item of each of them."""
    for bit in ox.unroll((1, 2)[: len(items) // 2]):
        is_upper = lane & bit != 0
        for low in ox.unroll([i for i in range(len(items)) if not i & bit]):
            first, second = items[low], items[low + bit]
            got = ox.warp.shuffle_xor(first if is_upper else second, bit)
            items[low], items[low + bit] = got if is_upper else first, second if is_upper else got
    return items
