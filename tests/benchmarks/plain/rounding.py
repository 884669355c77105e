"""How far a correct f32 kernel may be from the exact result. Takes NumPy's or PyTorch's arrays."""

import math

UNIT = 2.0**-24
F64_UNIT = 2.0**-53


def sum_error(terms: int, magnitude, unit: float = UNIT):
    """For a sum of `terms` numbers, in any order, whose absolute values add up to `magnitude`.

    The additions' errors are a random walk, and this is over ten of its standard deviations. The
    constant part covers the few roundings that went into each term.
    """
    return (4 * math.sqrt(terms) + 32) * unit * magnitude


def escape_counts(cx, cy, limit: int):
    """The least and the most steps that an f32 Mandelbrot loop can count at these f64 points.

    Near the set's boundary the orbit is chaotic, and the count depends on which operations fuse.
    So this follows the orbit in f64, with a bound on an f32 orbit's distance from it. The two
    counts are equal wherever rounding cannot change the answer. The points must be exact in f32.
    """
    size = (cx * cx + cy * cy) ** 0.5
    x = y = distance = least = most = size * 0
    surely_running = maybe_running = size >= 0
    for _ in range(limit):
        radius = (x * x + y * y) ** 0.5
        # An orbit or a bound that has overflowed decides nothing.
        surely_out = (radius - distance > 2 + 4 * UNIT) & (radius < math.inf)
        surely_running = surely_running & (radius + distance < 2 - 4 * UNIT)
        maybe_running = maybe_running & ~surely_out
        least, most = least + surely_running, most + maybe_running
        rounding = 4 * UNIT * ((radius + distance) ** 2 + size)
        distance = (2 * radius + distance) * distance + rounding
        x, y = x * x - y * y + cx, 2 * x * y + cy
    return least, most
