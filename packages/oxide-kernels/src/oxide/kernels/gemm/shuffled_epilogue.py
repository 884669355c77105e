"""The epilogue for 16-bit results of `mma.sync`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.gemm.epilogues import DirectEpilogue, PredicatedEpilogue, op_at
from oxide.kernels.gemm.schedulers import Batch

_QUAD, _SUBTILE = 4, 8
"""The lanes that share a row of an accumulator, and the columns of which each has a pair."""


class ShuffledEpilogue(DirectEpilogue):
    """Stores 16 bytes at a time. A thread's own pairs would fill only half of each sector.

    The lanes of a quad transpose the pairs of four subtiles by shuffles, which needs neither shared
    memory nor a barrier. The accumulator's width is a multiple of 32.
    """

    def store(self, batch: Batch, m: int, n: int) -> None:
        c, (rows, cols) = self.matrix(batch), self.elements.shape
        # An op may not see what lies outside C.
        if self.op is not None and not (0 <= m <= len(c) - rows and 0 <= n <= c.shape[1] - cols):
            PredicatedEpilogue.store(self, batch, m, n)
            return
        op = op_at(self.op, self.c, batch)
        pair: Any = ox.f16x2 if c.dtype == ox.f16 else ox.bf16x2
        words = np.empty((rows // _SUBTILE, cols // _SUBTILE), ox.u32)
        results = np.empty(2 * words.size, self.elements.dtype if op is None else c.dtype)
        for number, (row, col, value) in enumerate(self.elements):
            results[number] = value if op is None else op(value, m + row, n + col)
        for number in _register_range(words.size):
            j, i = divmod(number, len(words))
            words[i, j] = pair(results[2 * number], results[2 * number + 1]).bits
        line, lane = divmod(ox.warp.rank, _QUAD)
        for number in _register_range(words.size // _QUAD):
            i, j = divmod(number * _QUAD, words.shape[1])
            vector = _transposed([words[i, j + each] for each in range(_QUAD)], lane)
            row, col = m + i * _SUBTILE + line, n + (j + lane) * _SUBTILE
            if 0 <= row < len(c) and col >= 0:
                pair.store_vector(c[row], col, [pair(bits=word) for word in vector], clip=True)


def _register_range(count: int) -> Iterable[int]:
    """Unrolled on a GPU, which cannot index registers; a loop on the CPU, to compile faster."""
    return ox.unroll(range(count)) if ox.target.is_gpu else range(count)


def _transposed(words: list[ox.u32], lane: int) -> list[ox.u32]:
    """Word `lane` of each lane of the quad."""
    for bit in ox.unroll((1, 2)):
        is_upper = lane & bit != 0
        for low in ox.unroll([i for i in range(_QUAD) if not i & bit]):
            first, second = words[low], words[low + bit]
            got = ox.warp.shuffle_xor(first if is_upper else second, bit)
            words[low], words[low + bit] = got if is_upper else first, second if is_upper else got
    return words
