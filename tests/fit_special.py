"""Derives the polynomials of the special functions, and rewrites the module that holds them.

Run `python tests/fit_special.py`, with mpmath installed. Each polynomial interpolates its function
at Chebyshev nodes, which is close to minimax, and has the lowest degree whose error is under a
quarter of the float type's epsilon.

The f64 inverse of erf gives `Philox.normal`'s f64 draws, so changing it changes users' numbers.
"""

import functools
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

from oxide.codegen.frontend import library

mp.mp.dps = 80
SAMPLES = 64
NEAR_J, NEAR_I, NEAR_DIGAMMA, CENTRAL, TAIL = 5, 8, 6, 5, 20

HEADER = f'''"""The special functions' polynomials. `tests/fit_special.py` writes this file."""

from oxide.codegen.frontend.library.special.polynomials import Fit

NEAR_J, NEAR_I, NEAR_DIGAMMA, CENTRAL, TAIL = {NEAR_J}, {NEAR_I}, {NEAR_DIGAMMA}, {CENTRAL}, {TAIL}
"""Where J and Y, I, digamma and the inverse of erf change from one approximation to the next."""

# fmt: off
'''


class Problem(NamedTuple):
    name: str
    meaning: str
    function: Callable
    low: float
    high: float
    scale: float | None = None
    """What the error is relative to, for a function that has zeros."""
    is_centred: bool = True
    """Whether the powers are those of the distance from the middle. A series of positive terms
    is better left alone."""


def erfinv_ratio(w):
    """`erfinv(v) / v`, where `w = -log(1 - v * v)`."""
    v = mp.sqrt(-mp.expm1(-w))
    log_tail = -w - mp.log1p(v)
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) - log_tail, mp.sqrt(w) * 0.9) / v


def scaled_erfcx(q):
    x = 3 * (1 + q) / (1 - q)
    return (x + 3) * mp.erfc(x) * mp.exp(x * x)


def bessel_problems(n):
    def near(function):
        return lambda square: function(mp.sqrt(square)) / mp.sqrt(square) ** n

    def regular_y(x):
        return mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)

    def hankel(reciprocal):
        x = 1 / reciprocal
        wave = mp.mpc(mp.besselj(n, x), mp.bessely(n, x))
        return wave * mp.sqrt(x / 2) * mp.expj((2 * n + 1) * mp.pi / 4 - x)

    j, i = functools.partial(mp.besselj, n), functools.partial(mp.besseli, n)
    of_square = f"{' / x' * n}, of x * x"
    regular = f"(Y{n}(x) - 2 / pi * (log(x) * J{n}(x){' - 1 / x' * n}))"
    far = "sqrt(pi), of 1 / x"
    return [
        Problem(f"J{n}_NEAR", f"J{n}(x){of_square}", near(j), 0, NEAR_J**2, 0.4 / 4**n),
        Problem(f"Y{n}_NEAR", regular + of_square, near(regular_y), 0, NEAR_J**2, 0.4 / 4**n),
        Problem(f"P{n}", f"Hankel's P{n}(x) / {far}", lambda r: hankel(r).real, 0, 1 / NEAR_J),
        Problem(f"Q{n}", f"Hankel's Q{n}(x) / {far}", lambda r: hankel(r).imag, 0, 1 / NEAR_J, 0.5),
        Problem(f"I{n}_NEAR", f"I{n}(x){of_square}", near(i), 0, NEAR_I**2, is_centred=False),
        Problem(
            f"I{n}_FAR",
            f"I{n}(x) * sqrt(x) / exp(x), of 1 / x",
            lambda r: i(1 / r) / mp.sqrt(r) * mp.exp(-1 / r),
            0,
            1 / NEAR_I,
        ),
    ]


def digamma_ratio(x):
    return mp.digamma(x) * x / (x - mp.findroot(mp.digamma, 1.5))


PROBLEMS = [
    Problem("ERFINV_CENTRAL", "erfinv(v) / v, of w = -log(1 - v * v)", erfinv_ratio, 0, CENTRAL),
    *(
        Problem(
            name,
            f"erfinv(v) / v / sqrt(w), of w ** -0.25, for w in [{low}, {high}]",
            lambda u: erfinv_ratio(u**-4) * u * u,
            high**-0.25,
            low**-0.25,
        )
        for name, low, high in (("ERFINV_TAIL", CENTRAL, TAIL), ("ERFINV_FAR_TAIL", TAIL, 750))
    ),
    Problem("ERFCX", "erfcx(x) * (x + 3), of (x - 3) / (x + 3), for x >= 0", scaled_erfcx, -1, 1),
    *bessel_problems(0),
    *bessel_problems(1),
    Problem(
        "DIGAMMA_NEAR", "digamma(x) * x / (x - its root), for x in [1, 2]", digamma_ratio, 1, 2
    ),
    Problem(
        "DIGAMMA_FAR",
        "(log(x) - digamma(x)) * x, of 1 / x",
        lambda r: (-mp.log(r) - mp.digamma(1 / r)) / r,
        0,
        1 / NEAR_DIGAMMA,
    ),
]


def fit(problem, centre, dtype):
    """The coefficients, from the highest power."""
    function = functools.cache(lambda offset: problem.function(centre + offset))
    low, high = mp.mpf(problem.low) - centre, mp.mpf(problem.high) - centre

    def nodes(count):
        angles = [mp.pi * (k + 0.5) / count for k in range(count)]
        return [(low + high + (high - low) * mp.cos(angle)) / 2 for angle in angles]

    for count in range(2, 40):
        powers = [[at**power for power in range(count)] for at in nodes(count)]
        found = [*mp.lu_solve(powers, [*map(function, nodes(count))])]
        error = max(
            abs(mp.polyval(found, at, asc=True) - function(at)) / abs(problem.scale or function(at))
            for at in nodes(SAMPLES)
        )
        if error < float(np.finfo(dtype).eps) / 4:
            return [str(dtype(float(one))) for one in reversed(found)]
    raise ArithmeticError(f"no polynomial fits {problem.name}")


def written(problem):
    # A multiple of a power of two, so that both types hold it.
    centre = round((problem.low + problem.high) * 32) / 64 * problem.is_centred
    lines = [f"# {problem.meaning}.", f"{problem.name} = Fit(", f"    {centre},"]
    for dtype in (np.float32, np.float64):
        numbers = f"({', '.join(fit(problem, centre, dtype))}),"
        lines += textwrap.wrap(
            numbers, 100, initial_indent=" " * 4, subsequent_indent=" " * 5, break_on_hyphens=False
        )
    return "\n".join([*lines, ")\n"])


if __name__ == "__main__":
    text = HEADER + "".join(map(written, PROBLEMS)) + "# fmt: on\n"
    (Path(library.__file__).parent / "special" / "fits.py").write_text(text)
