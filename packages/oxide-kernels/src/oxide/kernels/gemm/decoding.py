"""Converts a tile of 4-bit or 8-bit codes to an A fragment of f16 or bf16, exactly.

A tile of u8 holds int4 codes, two to a byte. Conversion instructions are too slow for a mainloop,
so a code's bits are moved into a 16-bit float and then rescaled, two codes at a time.
"""

from collections.abc import Sequence

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import FP8, DType
from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.gemm.config import LINE_BYTES

Pair = ox.f16x2 | ox.bf16x2

QUAD = 4
"""So many adjacent lanes share a row of a fragment or an accumulator."""
ROW_PITCH = ox.warp.size // QUAD
"""A thread's rows are so far apart."""
CHUNK_K = 2 * VECTOR_BYTES
"""The int4 codes in a chunk of a tile, and the least that is decoded at once."""

_BYTES, _NIBBLES, _CROSSED_NIBBLES = (0xFF, 0xFF), (0x0F, 0xF0), (0xF0, 0x0F)
"""Masks for the low and the high half of a word, each of which picks one code."""
_SIGN_FILL = 8
"""In a selector of `ox.byte_perm`: fill the byte with the sign of the one that is selected."""


def code_bits(storage: DType) -> int:
    return 4 if storage == ox.u8 else 8 * storage.itemsize


def decoded_divisor(storage: DType, dtype: DType) -> float:
    """The power of two by which `decode` divides the codes."""
    return 1.0 if storage in FP8 else _integer_divisor(dtype)


def decode(codes: ox.Tile, rows: list[int], k: range, dtype: DType) -> list[list[Pair]]:
    """This thread's pairs in each of its `rows`, over the columns `k`, for `Fragment.of_pairs`.

    Each lane needs a part of every 8 codes, so a whole quad reads the same chunks.
    """
    per_chunk = 8 * VECTOR_BYTES // code_bits(codes.dtype)
    chunks = range(k.start // per_chunk, k.stop // per_chunk)
    return [
        [pair for n in chunks for pair in _pairs(codes.load_chunk(row, n), codes.dtype, dtype)]
        for row in rows
    ]


def decode_interleaved(words: Sequence[Sequence[ox.u32]], dtype: DType) -> list[list[Pair]]:
    """`decode` for the words of a fragment of int4, in another order along K, which B must match.

    Each lane has one whole word of a chunk, which takes a quarter of the loads and no permutes.
    Masks then pick its codes in the pairs (0, 5), (1, 4), (2, 7) and (3, 6).
    """
    masks = _NIBBLES, _CROSSED_NIBBLES
    return [
        [
            _integers(word >> shift, mask, dtype)
            for word in row
            for shift in (0, 8)
            for mask in masks
        ]
        for row in words
    ]


def read_interleaved(b: ox.Tile, k: int) -> ox.Fragment:
    """A warp's fragment of 32 rows of B from `k`, in the order of `decode_interleaved`."""
    return _interleaved(b.band(k // CHUNK_K, CHUNK_K).T, 0).T


def interleave(b: ox.Tile) -> None:
    """A warp reorders each 32 rows of B in place, for a wgmma to read in that order.

    It goes band by band, since all bands have the same offsets, which then take few registers.
    """
    (k, n), panel, height = b.shape, LINE_BYTES // b.dtype.itemsize, 2 * ROW_PITCH
    for down, across in ox.unroll([(i, j) for i in range(k // panel) for j in range(n // height)]):
        lines = b.band(down, panel).T.band(across, height)
        for first in ox.unroll(range(0, panel, CHUNK_K)):
            fragment = _interleaved(lines, first)
            ox.warp.sync()
            fragment.store(lines, (0, first))


def _interleaved(lines: ox.Tile, first: int) -> ox.Fragment:
    """32 elements of each line. A lane reads 8 that are adjacent, and pairs them as the codes."""
    (line, lane), pair = divmod(ox.warp.rank, QUAD), _pair_type(lines.dtype)
    number, selectors = first // CHUNK_K * QUAD + lane, (0x7610, 0x5432)
    bands = range(lines.shape[0] // ROW_PITCH)
    chunks = [lines.band(band, ROW_PITCH).load_chunk(line, number) for band in bands]
    return ox.Fragment.of_pairs(
        [
            [pair(bits=ox.byte_perm(chunk[i], chunk[i + 2], s)) for i in (0, 1) for s in selectors]
            for chunk in chunks
        ]
    )


def _pair_type(dtype: DType) -> type[Pair]:
    return ox.f16x2 if dtype == ox.f16 else ox.bf16x2


def _pairs(words: tuple[ox.u32, ...], storage: DType, dtype: DType) -> list[Pair]:
    lane = ox.u32(ox.warp.rank % QUAD)
    if storage == ox.u8:
        bytes_ = [ox.byte_perm(word, word, lane * 0x1111) for word in words]
        return [_integers(each, _NIBBLES, dtype) for each in bytes_]
    # Each half gets a code in its low byte. Above it is its sign, or for e5m2 the code again.
    is_e5m2 = storage.name == "float8_e5m2"
    selector = lane * 0x2222 + (0x1100 + 0x1010 * _SIGN_FILL * (not is_e5m2))
    halves = [ox.byte_perm(words[at], words[at + 1], selector) for at in (0, 2)]
    if storage == ox.i8:
        return [_integers(each, _BYTES, dtype) for each in halves]
    return [_e5m2(each, dtype) if is_e5m2 else _e4m3(each, dtype) for each in halves]


def _integers(bits: ox.u32, masks: tuple[int, int], dtype: DType) -> Pair:
    """A float whose bits are under 256 is proportional to them, in bf16 too, being subnormal or in
    the first binade. Flipping a code's sign bit adds a bias, which the FMA takes off again."""
    pair, largest = _pair_type(dtype), 2.0 ** (15 if dtype == ox.f16 else 127)
    signs, units = [mask & ~(mask >> 1) for mask in masks], [mask & -mask for mask in masks]
    biased = bits & ox.u32(masks[0] | masks[1] << 16) ^ _in_register(
        ox.u32(signs[0] | signs[1] << 16)
    )
    factor = _in_register(pair(largest / units[0], largest / units[1]).bits)
    bias = signs[0] // units[0] / _integer_divisor(dtype)
    return pair(bits=biased).fma(pair(bits=factor), -bias)


def _integer_divisor(dtype: DType) -> float:
    """The least subnormal times the largest power of two is one over this."""
    return 512.0 if dtype == ox.f16 else 64.0


def _e4m3(bits: ox.u32, dtype: DType) -> Pair:
    """The exponent and the mantissa are moved into place, and a product corrects the bias."""
    value: Pair
    if dtype == ox.f16:
        value, probe = ox.f16x2(bits=bits << 7 & ox.u32(0xBF80_BF80)) * 2.0**8, 141.0
    else:
        value, probe = ox.bf16x2(bits=bits << 4 & ox.u32(0x87F0_87F0)) * 2.0**120, 141.0 * 2.0**112
    # The NaN code has become 480. Only that overflows here, and infinity times 0 is NaN.
    return (value * probe).fma(0.0, value)


def _e5m2(bits: ox.u32, dtype: DType) -> Pair:
    """It is the high byte of an f16."""
    value = ox.f16x2(bits=bits & ox.u32(0xFF00_FF00))
    return value if dtype == ox.f16 else ox.bf16x2(*value.to_f32())


def _in_register(constant: ox.u32) -> ox.u32:
    """An instruction takes one immediate, and ptxas spends another instruction on each use of a
    second. This hides a constant from it: either selector gives the same bytes."""
    return ox.byte_perm(constant, constant, 0x3210 + ox.u32(ox.warp.rank % 2) * 0x4444)
