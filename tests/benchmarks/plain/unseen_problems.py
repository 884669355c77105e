"""The problems of the kernels that the compiler was not tuned on."""

import itertools
import math

from . import oxide_kernels as kernels
from .common import ROUNDING, Arrays, Problem, linear, square, vector
from .oxide_kernels import BETA, CX, CY, RADIUS, RHO, SIGMA, WEIGHTS
from .rounding import F64_UNIT, sum_error


def alpha_blend(make: Arrays, n: int) -> Problem:
    """An RGBA image over an RGB one."""

    def reference():  # Rounding to nearest has no ties, since 255 is odd.
        alpha, below = make.wide(overlay[:, :, 3:]) / 255, make.wide(background)
        return make.cast(below + alpha * (overlay[:, :, :3] - below) + 0.5, "int16"), 0

    n = math.isqrt(n)
    overlay, background = make.integers(256, n, n, 4), make.integers(256, n, n, 3)
    arguments = overlay, background, make.zeros(n, n, 3, dtype="uint8")
    return square(kernels.alpha_blend, n, arguments, reference, elementwise=True)


def demosaic(make: Arrays, n: int) -> Problem:
    """RGB from an RGGB Bayer mosaic, but for the border."""

    def around(x):
        x = x[:-2] + x[1:-1] + x[2:]
        return x[:, :-2] + x[:, 1:-1] + x[:, 2:]

    def reference():  # A colour that a pixel lacks is the mean of the neighbours that have it.
        parity, x = make.arange(n) % 2, make.cast(raw, "int16")
        expected = make.zeros(n, n, 3, dtype="int16")
        for colour in range(3):
            has = make.cast(parity[:, None] + parity == colour, "int16")
            mean = around(x * has) // around(has)
            expected[1:-1, 1:-1, colour] = make.xp.where(has[1:-1, 1:-1] > 0, x[1:-1, 1:-1], mean)
        return expected, 0

    n = math.isqrt(n)
    raw, (rgb, zeros) = (
        make.integers(256, n, n),
        (make.zeros(n, n, 3, dtype="uint8") for _ in range(2)),
    )
    return square(kernels.demosaic, n, (raw, rgb), reference, initial=zeros)


def bilateral(make: Arrays, n: int, sigma_space: float = 1.5, sigma_value: float = 0.1) -> Problem:
    def overlap(shift):
        return slice(max(shift, 0), n + min(shift, 0))

    def reference():
        x = make.wide(image)
        total, weights, spread = (make.xp.zeros_like(x) for _ in range(3))
        for i, j in itertools.product(range(-RADIUS, RADIUS + 1), repeat=2):
            here, value = (overlap(-i), overlap(-j)), x[overlap(i), overlap(j)]
            power = (math.hypot(i, j) / sigma_space) ** 2 + ((value - x[here]) / sigma_value) ** 2
            weight = make.xp.exp(-power / 2)
            total[here] += weight * value
            weights[here] += weight
            # A weight's relative error grows with its exponent. It moves the mean in proportion to
            # the value's distance from it, which is under 1.
            spread[here] += weight * power / 2
        return total / weights, sum_error((2 * RADIUS + 1) ** 2, (total + spread) / weights)

    n = math.isqrt(n)
    image = make.uniform(n, n)
    arguments = sigma_space, sigma_value, image, make.zeros(n, n)
    return square(kernels.bilateral, n, arguments, reference)


def decibels(make: Arrays, n: int) -> Problem:
    def reference():
        size = (make.wide(spectrum.real) ** 2 + make.wide(spectrum.imag) ** 2) ** 0.5
        level = 20 * make.xp.log10(size + 1e-10)
        # The logarithm turns the size's relative error into an absolute one.
        return level, sum_error(1, abs(level) + 20 / math.log(10))

    spectrum = make.placed(make.draw((n,), True) + 1j * make.draw((n,), True), "complex64")
    return vector(kernels.decibels, n, (spectrum, make.zeros(n)), reference, elementwise=True)


def beamform(make: Arrays, n: int, beams: int = 32, microphones: int = 16) -> Problem:
    """Delay and sum, of 16-bit audio."""

    def steered(signals, gains):
        times = make.arange(samples)
        return sum((gains[m] * signals[m])[times + delays[:, m, None]] for m in range(microphones))

    samples, longest = n // beams, 48
    signals = make.placed(3000 * make.draw((microphones, samples + longest), True), "int16")
    delays = make.integers(longest + 1, beams, microphones, dtype="int32")
    gains = make.uniform(microphones)
    return Problem(
        kernels.beamform,
        (signals, delays, gains, make.zeros(beams, samples)),
        (beams, samples, *signals.shape),
        f"{beams} beams of {samples:,}",
        linear(make, microphones, steered, signals, gains),
        (beams, samples),
        work=beams * samples * microphones,
        unit="G steps/s",
    )


def gray_scott(make: Arrays, n: int) -> Problem:
    """A step of reaction and diffusion, on a torus."""

    def diffused(x, rate):
        around = sum(make.xp.roll(x, shift, axis) for shift in (-1, 1) for axis in (0, 1))
        return (1 - 4 * rate) * x + rate * around

    def reference():
        a, b = make.wide(u), make.wide(v)
        new_a = diffused(a, du) - a * b**2 + feed - feed * a
        new_b = diffused(b, dv) + a * b**2 - (feed + kill) * b
        # The values are in [0, 1), so the terms of either sum add up to less than 4.
        return make.xp.stack((new_a, new_b)), sum_error(10, 4.0)

    n = math.isqrt(n)
    du, dv, feed, kill = numbers = 0.16, 0.08, 0.035, 0.065
    u, v, out = make.uniform(n, n), make.uniform(n, n), make.zeros(2, n, n)
    return square(kernels.gray_scott, n, (*numbers, u, v, *out), reference, out=out)


def lattice_boltzmann(make: Arrays, n: int, omega: float = 1.7) -> Problem:
    """A D2Q9 step, which streams and then collides, on a torus. Each cell is nine of `n`."""

    def reference():
        streamed = [make.xp.roll(cells[:, :, k], (CY[k], CX[k]), (0, 1)) for k in range(9)]
        f = make.wide(make.xp.stack(streamed, 2))
        density = f.sum(2)[:, :, None]
        ux, uy = ((f * c).sum(2)[:, :, None] / density for c in (cx, cy))
        along, at_rest = cx * ux + cy * uy, weights * density
        balanced = at_rest * (1 + 3 * along + 4.5 * along**2 - 1.5 * (ux**2 + uy**2))
        # The absolute values of a velocity's terms add up to at most 1/2, so the series' to 9.25.
        return (1 - omega) * f + omega * balanced, sum_error(9, f + omega * (9.25 * at_rest + f))

    n = math.isqrt(n // 9)
    cx, cy, weights = (make.zeros(9, dtype="float64") for _ in range(3))
    for k in range(9):
        cx[k], cy[k], weights[k] = CX[k], CY[k], WEIGHTS[k]
    cells = make.placed(weights * (0.8 + 0.4 * make.draw((n, n, 9), False)))
    return square(kernels.lattice_boltzmann, n, (omega, cells, make.zeros(n, n, 9)), reference)


def lorenz(make: Arrays, n: int) -> Problem:
    """A Runge-Kutta step of each of `n` Lorenz systems, in f64."""

    def stepped(start, sign):
        slope = total = 0
        for ahead, share in ((0, 1 / 6), (1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)):
            x, y, z = (start + ahead * dt * slope).T
            rates = SIGMA * (y + sign * x), RHO * x + sign * (x * z + y), x * y + sign * BETA * z
            slope = make.xp.stack(rates, 1)
            total = total + share * slope
        return start + dt * total

    def reference():  # It rounds as much as the kernel does, which doubles the error.
        return stepped(initial, -1), 2 * sum_error(5, stepped(abs(initial), 1), F64_UNIT)

    dt = 2.0**-7  # The C++ takes it as an f32, and it loses nothing by that.
    initial, state = 10 * make.normal(n, 3, dtype="float64"), make.zeros(n, 3, dtype="float64")
    details = {"initial": initial, "work": 2 * state.nbytes, "elementwise": True}
    return vector(kernels.lorenz, n, (dt, state), reference, **details)


def batch_norm(make: Arrays, n: int, channels: int = 64, eps: float = 1e-5) -> Problem:
    """Inference on f16 activations in NCHW, with each image's pixels in one axis."""

    def reference():
        scale = (make.wide(gamma) * (make.wide(variance) + eps) ** -0.5)[:, None]
        scaled = (make.wide(x) - mean[:, None]) * scale
        expected = scaled + beta[:, None]
        error = sum_error(2, abs(scaled) + abs(beta[:, None]))
        # The constant is half of f16's least step.
        return expected, error + abs(expected) * ROUNDING["float16"] + 2.0**-25

    pixels = min(56, math.isqrt(n // (2 * channels))) ** 2
    shape = round(n / (channels * pixels)), channels, pixels
    x, out = make.normal(*shape, dtype="float16"), make.zeros(*shape, dtype="float16")
    mean, gamma, beta = (make.normal(channels) for _ in range(3))
    variance = make.placed(0.5 + make.draw((channels,), False))
    arguments = eps, x, mean, variance, gamma, beta, out
    size = f"{shape[0]} images of {channels} by {pixels:,}"
    return Problem(kernels.batch_norm, arguments, shape, size, reference, shape, elementwise=True)


def rotary(make: Arrays, n: int, width: int = 128) -> Problem:
    """The rotary position encoding of bf16 queries, which pairs the two halves of each head."""

    def reference():
        a, b = make.wide(x[:, :, :half]), make.wide(x[:, :, half:])
        c, s = cos[:, None, :half], sin[:, None, :half]
        expected = make.xp.concatenate((a * c - b * s, b * c + a * s), 2)
        magnitude = make.xp.concatenate((abs(a * c) + abs(b * s), abs(b * c) + abs(a * s)), 2)
        return expected, sum_error(2, magnitude) + abs(expected) * ROUNDING["bfloat16"]

    heads, half = min(32, math.isqrt(n // width)), width // 2
    tokens = n // (heads * width)
    shape = tokens, heads, width
    angles = make.arange(tokens)[:, None] * 1e4 ** (-make.wide(make.arange(width) % half) / half)
    cos, sin = make.placed(make.xp.cos(angles)), make.placed(make.xp.sin(angles))
    x, out = make.normal(*shape, dtype="bfloat16"), make.zeros(*shape, dtype="bfloat16")
    arguments, size = (x, cos, sin, out), f"{tokens:,} tokens of {heads} by {width}"
    return Problem(kernels.rotary, arguments, shape, size, reference, shape, elementwise=True)


UNSEEN_PROBLEMS = (
    *(alpha_blend, demosaic, bilateral),
    *(decibels, beamform),
    *(gray_scott, lattice_boltzmann, lorenz),
    *(batch_norm, rotary),
)
