"""Hands partials from one CTA to others within a launch, through status words in global memory.

Each atomic 64-bit word of a tile's status holds 32 bits of the partial and a nonzero flag. A reader
that sees the flag in every word has the whole partial, so neither side needs a fence.
"""

from collections.abc import Callable, Sequence

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.monoid import Monoid, Partial
from oxide.kernels.collective.tiles import Number

_WORD_BYTES, _WORD_BITS = 4, 32


def count_words(monoid: Monoid) -> int:
    """The words in one status, which is also the registers that a partial takes."""
    return sum(max(field.itemsize // _WORD_BYTES, 1) for field in monoid.identity)


def clear(statuses: ox.Mut) -> None:
    """Zero the statuses, and wait until all are. Every thread of the grid calls this."""
    for status in ox.grid.stride(len(statuses)):
        statuses[status].fill(0)
    ox.grid.sync()


def publish(status: ox.Mut, partial: Partial, flag: int) -> None:
    for at, word in ox.unroll(enumerate([word for field in partial for word in _words(field)])):
        ox.atomic.store(status, at, flag << _WORD_BITS | int(word))


def wait_for(
    statuses: Sequence[ox.Mut], monoid: Monoid, flag: int, vote: Callable[[bool], bool] = bool
) -> list[Partial]:
    """Spin until all the statuses have been published with `flag`, and give their partials.

    A warp that passes `ox.warp.all` as `vote` leaves the loop together.
    """
    # Indexed ahead of the loop, so that no bounds check comes between the loads and stalls them.
    cells = [[status[at, ...] for at in range(count_words(monoid))] for status in statuses]
    while True:
        found = [[ox.atomic.load(cell, ()) for cell in row] for row in cells]
        stale = ox.u32(0)
        for word in ox.unroll([word for row in found for word in row]):
            stale |= ox.u32(word >> _WORD_BITS) ^ ox.u32(flag)
        if vote(bool(stale == 0)):
            return [_partial([ox.u32(word) for word in row], monoid) for row in found]


def _words(field: Number) -> list[Number]:
    if isinstance(field, np.complexfloating):
        return _words(field.real) + _words(field.imag)
    if field.itemsize < _WORD_BYTES:
        return [ox.u32(field)]
    if field.itemsize == _WORD_BYTES:
        return [field.view(ox.u32)]
    return [ox.u32(field.view(ox.u64)), ox.u32(field.view(ox.u64) >> _WORD_BITS)]


def _partial(words: list[Number], monoid: Monoid) -> Partial:
    return tuple([_field(words, like) for like in monoid.identity])


def _field(words: list[Number], like: Number) -> Number:
    """Takes its words from the start of the list."""
    if isinstance(like, np.complexfloating):
        return type(like)(_field(words, like.real), _field(words, like.imag))
    bits = words.pop(0)
    if like.itemsize > _WORD_BYTES:
        bits = ox.u64(words.pop(0)) << _WORD_BITS | ox.u64(bits)
    dtype = np.dtype(type(like))
    return dtype.type(bits) if like.itemsize < _WORD_BYTES else bits.view(dtype)
