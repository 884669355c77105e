"""How Philox's words become numbers. Changing a step changes every user's arrays."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch.dtypes import DType

_WORD_BITS = 32
_PRECISIONS = {
    np.dtype(ox.f8e5m2): 3,
    np.dtype(ox.f8e4m3): 4,
    np.dtype(ox.bf16): 8,
    np.dtype(ox.f16): 11,
}


class Distribution(Protocol):
    """How an element comes from the generator. Its numbers are run-time values."""

    @property
    def words(self) -> int:
        """That each draw takes: 1 or 2."""

    def draw(self, generator: ox.random.Philox) -> Any:
        """A number that fills its registers, since narrower ones are costly to move about."""

    def finish(self, drawn: Any) -> Any:
        """The number that is cast to the array's dtype."""


@dataclass(frozen=True)
class Uniform:
    """As many high bits as `dtype` holds, so that nothing rounds up to 1."""

    dtype: DType

    @property
    def words(self) -> int:
        return 2 if self.dtype == np.float64 else 1

    def draw(self, generator: ox.random.Philox) -> Any:
        if self.dtype not in _PRECISIONS:
            return generator.uniform(self.dtype)
        dropped = _WORD_BITS - _PRECISIONS[self.dtype]
        return ox.f32(generator.bits() >> dropped << dropped) * 2.0**-_WORD_BITS

    def finish(self, drawn: Any) -> Any:
        return drawn


@dataclass(frozen=True)
class Normal:
    @property
    def words(self) -> int:
        return 1

    def draw(self, generator: ox.random.Philox) -> Any:
        return generator.normal()

    def finish(self, drawn: Any) -> Any:
        return drawn


@dataclass(frozen=True)
class Bernoulli:
    """The words up to `last` succeed, unless none do: that is one case more than a u32 has."""

    last: Any
    is_possible: bool

    @staticmethod
    def of(p: float) -> "Bernoulli":
        successes = round(math.ldexp(p, _WORD_BITS))
        return Bernoulli(ox.u32(max(successes - 1, 0)), successes > 0)

    @property
    def words(self) -> int:
        return 1

    def draw(self, generator: ox.random.Philox) -> Any:
        return generator.bits()

    def finish(self, drawn: Any) -> Any:
        return (drawn <= self.last) & self.is_possible
