"""The pattern with which new memory is filled, so that the checker can tell what nothing wrote.

Any write replaces it, whoever makes it. It depends on the address, so a copy of unwritten memory
counts as written. Read as f16, bf16 or f32 it is NaNs that no arithmetic gives.
"""

import ctypes
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.layout import address_of, array_at, c_layout

MAX_BYTES = 1 << 28
"""Larger allocations are neither filled nor searched, since they may be mostly unused."""

_MODULI = 127, 113
PERIOD = 4 * _MODULI[0] * _MODULI[1]
"""The pattern repeats after this many bytes."""

_LOWEST_NAN = 0x7F81
_TOP_BYTE = _LOWEST_NAN >> 8
_LONG_MATCH = 8
"""No data holds this many bytes of the pattern by chance."""
_HALVES = "float16", "bfloat16"


@cache
def two_periods() -> NDArray[np.uint8]:
    """The pattern from address 0, so that one period from any address is a slice of it."""
    words = np.arange(PERIOD // 2)[:, None]
    return (_LOWEST_NAN + words % _MODULI).astype("<u2").view(np.uint8).ravel()


def pattern(address: int, nbytes: int) -> NDArray[np.uint8]:
    """Return what unwritten memory holds from `address` on."""
    period = two_periods()[address % PERIOD :][:PERIOD]
    return period[:nbytes] if nbytes <= PERIOD else np.tile(period, nbytes // PERIOD + 1)[:nbytes]


def fill(address: int, nbytes: int) -> None:
    """Make the host's memory look unwritten."""
    source = address_of(two_periods()) + address % PERIOD
    for done in range(0, nbytes, PERIOD):
        ctypes.memmove(address + done, source, min(nbytes - done, PERIOD))


def unwritten_bytes(
    low: int, high: int, dtypes: Collection[np.dtype[Any]]
) -> NDArray[np.bool_] | None:
    """Say which of the host's bytes in a range are unwritten, or return `None` if none is.

    `dtypes` are those of the numbers there. A match that data could make by chance does not count:
    a short one where other data comes near the pattern, as random bits do, or any among scattered
    writes of narrow numbers, one of which may equal its part of the pattern.
    """
    unit = 2 if all(dtype.name in _HALVES for dtype in dtypes) else 4
    first, count = low + -low % unit, high // unit - -(-low // unit)
    if count <= 0 or high - low > MAX_BYTES:
        return None
    dtype = np.dtype(f"<u{unit}")
    units = array_at(first, c_layout(dtype, (count,)))
    is_near = units.view(np.uint8)[unit - 1 :: unit] == _TOP_BYTE
    if not is_near.any():
        return None
    matches = units == pattern(first, count * unit).view(dtype)
    if (is_near & ~matches).any():
        matches = _in_runs(matches, _LONG_MATCH // unit)
    runs = np.count_nonzero(matches[1:] > matches[:-1]) + int(matches[0])
    is_narrow = any(each.itemsize < unit and each.name not in ("bool", *_HALVES) for each in dtypes)
    if not runs or (is_narrow and runs > 1):
        return None
    mask = np.zeros(high - low, np.bool_)
    mask[first - low :][: count * unit] = matches.repeat(unit)
    return mask


def _in_runs(flags: NDArray[np.bool_], length: int) -> NDArray[np.bool_]:
    """Keep only the flags that are among `length` in a row."""
    kept, count = np.zeros_like(flags), max(len(flags) - length + 1, 0)
    starts = np.logical_and.reduce([flags[at : at + count] for at in range(length)])
    for at in range(length):
        kept[at : at + count] |= starts
    return kept
