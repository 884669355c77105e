"""Hands values to other threads: through shared memory in a block, and a board between blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.scan.rules import Value

_WORD_BYTES, _WORD_BITS = 4, 32


class Slots:
    """Shared memory for values like `model`, with an array for each field."""

    def __init__(self, shape: int | tuple[int, ...], model: Value) -> None:
        self.arrays = [ox.shared(shape, type(field)) for field in model]

    def __getitem__(self, at: Any) -> Value:
        return tuple(array[at] for array in self.arrays)

    def __setitem__(self, at: Any, value: Value) -> None:
        for array, field in ox.unroll(zip(self.arrays, value, strict=True)):
            array[at] = field


def count_words(model: Value) -> int:
    """The length of a board's entry for such a value."""
    return sum(2 if field.itemsize > _WORD_BYTES else 1 for field in model)


def clear(board: ox.Mut) -> None:
    """For the whole grid: make a board of any contents ready for use."""
    for entry in ox.grid.stride(len(board)):
        board[entry].fill(0)
    ox.grid.sync()


def publish(entry: ox.Mut, value: Value, stamp: int) -> None:
    """Each word carries the nonzero stamp with 32 bits of the value, and so needs no fence."""
    for at, word in ox.unroll(enumerate([word for field in value for word in _split(field)])):
        ox.atomic.store(entry, at, stamp << _WORD_BITS | int(word))


def wait_for(entries: Sequence[Any], model: Value, stamp: int, agree: Any = bool) -> list[Value]:
    """The values in some entries of a board, once all have been published with `stamp`.

    A warp that passes its `all` as `agree` leaves together.
    """
    # Indexed ahead of the loop, so that no bounds check comes between the loads and stalls them.
    cells = [[entry[at, ...] for at in range(count_words(model))] for entry in entries]
    while True:
        found = [[ox.atomic.load(cell, ()) for cell in row] for row in cells]
        stale = ox.u32(0)
        for word in ox.unroll([word for row in found for word in row]):
            stale |= ox.u32(word >> _WORD_BITS) ^ ox.u32(stamp)
        if agree(stale == 0):
            return [_join([ox.u32(word) for word in row], model) for row in found]


def _split(field: Any) -> list[Any]:
    if field.itemsize < _WORD_BYTES:
        return [ox.u32(field)]
    if field.itemsize == _WORD_BYTES:
        return [field.view(ox.u32)]
    return [ox.u32(field.view(ox.u64)), ox.u32(field.view(ox.u64) >> _WORD_BITS)]


def _join(words: list[Any], model: Value) -> Value:
    fields = []
    for like in ox.unroll(model):
        bits = words.pop(0)
        if like.itemsize > _WORD_BYTES:
            bits = ox.u64(words.pop(0)) << _WORD_BITS | ox.u64(bits)
        dtype = np.dtype(type(like))
        fields.append(dtype.type(bits) if like.itemsize < _WORD_BYTES else bits.view(dtype))
    return tuple(fields)
