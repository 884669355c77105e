"""The inverse of the normal distribution function, to the same bits everywhere.

Each step is an `fma`, a conversion or an operation on bits, so no library, option or assembler has
a choice to make. Changing a step or a coefficient changes every user's numbers.

With `v = 2p - 1` and `w = -log2(1 - v * v)`, the quantile of `p` is `v` times a smooth function of
`w`. The polynomials are minimax fits, with the highest power first.
"""

from typing import Any

from oxide.lang.dtypes import f32, i32, u32
from oxide.lang.maths import fma

# fmt: off
# log2(m) - (m - 1) - 17.5, for m in [1, 2].
_LOGARITHM = (-0.02569132, 0.2751515, -1.2669308, 3.2865584, -5.342027, 5.1129885, -19.540047)
# Of 15.5 - w, for w in [0, 31]. Two shorter ones would save no more than their branch costs.
_RATIO = (
    8.166548e-20, 7.5870634e-19, -7.6493236e-17, -9.585155e-16, 2.1094876e-14, 3.3457628e-13,
    -9.617122e-13, -1.2480076e-11, 3.4244718e-10, 1.5341477e-09, -7.6370135e-08, -2.427612e-06,
    -6.96933e-05, -0.0023443385, -0.15036161, 4.400758,
)
# fmt: on

_SIGN, _ONE = u32(1 << 31), f32(1).view(u32)


def normal_quantile(word: u32) -> f32:
    """The quantile of `(word + 0.5) / 2**32`."""
    # As a signed number, a word is its distance from the nearer end, which the tails need exactly.
    # The scale makes this 2**-94 * (1 - |v|), so that the top two bits of its exponent are clear.
    distance = abs(fma(f32(i32(word)), 2.0**-125, 2.0**-126))
    v = fma(distance, -(2.0**94), 1.0)
    bits = fma(distance, v, distance).view(u32)
    # Read as an integer, a float is its exponent plus `m - 1`, where `m` is its significand.
    z = fma(f32(bits), 2.0**-23, _polynomial(_LOGARITHM, (bits | _ONE).view(f32)))
    size = fma(v, _polynomial(_RATIO, z), 0.0)
    return (size.view(u32) | ~word & _SIGN).view(f32)  # type: ignore[no-any-return]


def _polynomial(coefficients: tuple[float, ...], x: f32) -> Any:
    total = f32(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, f32(coefficient))
    return total
