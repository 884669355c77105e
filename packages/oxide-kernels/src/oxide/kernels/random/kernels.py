"""The kernel that fills an array from Philox, and the distributions that it can draw from.

A draw depends only on the seed and its number. Changing any step changes every user's arrays.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number, Vector, store_vector
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import FastUnravel, ceil_div
from oxide.kernels.dispatch.plan import hand_tuned

THREADS = 256
PHILOX_WORDS = 4
"""The 32-bit words that Philox4x32 gives for each value of its counter."""

_WORD_BITS = 32
_COUNTER_BITS = 62
"""A stream has 2**64 words, and so 2**62 counter values."""
_PRECISIONS = {"float8_e5m2": 3, "float8_e4m3fn": 4, "bfloat16": 8, "float16": 11}


class Distribution(Protocol):
    """Turns the generator's words into an element. Its numeric fields are run-time values."""

    @property
    def words(self) -> int:
        """How many one draw takes: 1 or 2."""
        return 1

    def draw(self, generator: ox.random.Philox) -> Number:
        """A number of at least 32 bits, since narrower ones are costly to select between."""

    def finish(self, drawn: Number) -> Number:
        """The number that is cast to the array's dtype."""
        return drawn


@dataclass(frozen=True)
class Uniform(Distribution):
    """Keeps only as many high bits as `dtype` holds, so that nothing rounds up to 1."""

    dtype: DType

    @property
    def words(self) -> int:
        return 2 if self.dtype == np.float64 else 1

    def draw(self, generator: ox.random.Philox) -> Number:
        if self.dtype.name not in _PRECISIONS:
            return generator.uniform(self.dtype)
        dropped = _WORD_BITS - _PRECISIONS[self.dtype.name]
        return ox.f32(generator.bits() >> dropped << dropped) * 2.0**-_WORD_BITS


@dataclass(frozen=True)
class Normal(Distribution):
    def draw(self, generator: ox.random.Philox) -> Number:
        return generator.normal()


@dataclass(frozen=True)
class Bernoulli(Distribution):
    """True for the words up to `threshold`. A `u32` cannot also say "none", so a flag does."""

    threshold: ox.u32
    is_possible: bool

    @staticmethod
    def of(p: float) -> "Bernoulli":
        successes = round(math.ldexp(p, _WORD_BITS))
        return Bernoulli(ox.u32(max(successes - 1, 0)), successes > 0)

    def draw(self, generator: ox.random.Philox) -> Number:
        return generator.bits()

    def finish(self, drawn: Number) -> Number:
        return (drawn <= self.threshold) & self.is_possible


@hand_tuned(block=THREADS)
def fill_random(
    out: ox.Mut,
    positions: FastUnravel | None,
    distribution: Distribution,
    seed: ox.u64,
    first_counter: ox.u64,
    skipped: ox.u32,
    width: ox.Const[int],
) -> None:
    """A grid-stride loop over vectors of `width` elements.

    The first element is draw number `skipped` of those that Philox gives for `first_counter`.
    """
    ox.grid.wait_for_previous()
    per_counter = PHILOX_WORDS // distribution.words
    counters = width // per_counter

    def draws(counter: Number) -> list[Number]:
        # 2**64 draws of n words use up streams 0 to n - 1, and then the sequence repeats.
        stream = (counter >> _COUNTER_BITS) % distribution.words
        generator = ox.random.Philox(seed, stream, counter << 2)
        return [distribution.draw(generator) for _ in ox.unroll(range(per_counter))]

    def store(start: int, drawn: Vector) -> None:
        values = [out.dtype.type(distribution.finish(each)) for each in drawn]
        store_vector(out, start, values, masked=True, positions=positions)

    for vector in ox.grid_stride(ceil_div(out.size, width)):
        counter = first_counter + ox.u64(vector * counters)
        drawn = tuple(each for k in ox.unroll(range(counters)) for each in draws(counter + k))
        if skipped:
            store(vector * width, _window((*drawn, *draws(counter + counters)), skipped, width))
        else:
            store(vector * width, drawn)


def _window(values: Vector, start: Number, count: int) -> Vector:
    """`values[start : start + count]` for a run-time `start` from 1 to 3, kept in registers."""
    if len(values) - count < PHILOX_WORDS or start == 1:
        return values[1 : count + 1]
    return values[2 : count + 2] if start == 2 else values[3 : count + 3]
