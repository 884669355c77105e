"""In kernels: products of floats that are right in any order, for reductions and scans.

Plain multiplication is not. A partial product can overflow or underflow although the whole does
not, and a tree over numbers near 1 rounds every pair the same way, so its errors add up. Here a
partial product is `(high + low) * 2**exponent`: a mantissa in twice the precision, and an i64.
`high` alone holds the sign, and a zero, an infinity or a NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import oxide.lang as ox
from oxide.kernels.collective.exponents import exponent_of, joined, split, two_to_the
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype
from oxide.kernels.structures import Structure
from oxide.kernels.user_operators import Numbers


@dataclass(frozen=True)
class FloatProduct:
    """Multiplies each element, or `transform` of it, once that is cast to `term`."""

    identity: Numbers
    term: DType
    transform: Callable[[Any], Any] | None
    element: Structure

    @classmethod
    def of(cls, term: DType, transform: Any = None, element: Structure | None = None) -> Any:
        real = accumulator_dtype(term).type
        return cls((real(1), real(0), ox.i64(0)), term, transform, element or Structure())

    def factor(self, numbers: Numbers) -> tuple[Any, Any]:
        """The mantissa and the exponent for one number of each input."""
        element = self.element.build(numbers)
        operand = element if self.transform is None else self.transform(element)
        return split(type(self.identity[0])(self.term.type(operand)))

    def lift(self, numbers: Numbers) -> Numbers:
        mantissa, exponent = self.factor(numbers)
        return mantissa, type(mantissa)(0), ox.i64(exponent)

    def combine(self, earlier: Numbers, later: Numbers) -> Numbers:
        (a, a_low, a_exponent), (b, b_low, b_exponent) = earlier, later
        real, cross = type(a), ox.fma(a, b_low, a_low * b)
        # Beside an infinity this is not finite, and a 0.0 would take the sign from a -0.0.
        cross = cross if (cross != 0) & (abs(cross) < math.inf) else real(-0.0)
        high = ox.fma(a, b, cross)
        low = ox.fma(a, b, -high) + cross
        shift = exponent_of(high)
        scale = two_to_the(-shift, real)
        return high * scale, low * scale, a_exponent + b_exponent + ox.i64(shift)

    def finish(self, state: Numbers) -> Numbers:
        return (joined(state[0], state[2]),)
