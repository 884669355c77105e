"""Kinds of f32 operands, on which the error of a product is compared with that of SGEMM."""

from collections.abc import Callable

import numpy as np

Matrices = tuple[np.ndarray, np.ndarray]
LARGEST = np.finfo(np.float32).max


class Draw:
    """Random operands of an M x K x N product, where K is even."""

    def __init__(self, m: int, k: int, n: int, seed: int = 0) -> None:
        self.shapes, self.chance = ((m, k), (k, n)), np.random.default_rng(seed)

    def each(self, make: Callable[[tuple[int, int]], np.ndarray]) -> Matrices:
        return make(self.shapes[0]), make(self.shapes[1])

    def normal(self, a_scale: float = 1, b_scale: float = 1) -> Matrices:
        a, b = self.each(self.chance.standard_normal)
        return a * a_scale, b * b_scale

    def wide(self, binades: int) -> Matrices:
        """Each element has its own scale."""
        a, b = self.normal()
        scales = self.each(lambda shape: 2 ** self.chance.uniform(-binades / 2, binades / 2, shape))
        return a * scales[0], b * scales[1]

    def scaled_lines(self) -> Matrices:
        a, b = self.normal()
        rows, cols = (2 ** self.chance.uniform(-30, 30, n) for n in (len(a), b.shape[1]))
        return a * rows[:, None], b * cols

    def cancelling(self, distance: int) -> Matrices:
        """Each term almost cancels the one so far along K."""
        a, b = self.normal()
        second = np.flatnonzero(np.arange(len(b)) // distance % 2)
        a[:, second] = -a[:, second - distance]
        b[second] = b[second - distance] * (1 + 1e-4 * b[second])
        return a, b

    def sparse(self, density: float) -> Matrices:
        (a, b), kept = self.normal(), self.each(lambda shape: self.chance.random(shape) < density)
        return a * kept[0], b * kept[1]

    def banded(self, width: int) -> Matrices:
        a, b = self.normal()
        return a, np.triu(np.tril(b), 1 - width)

    def permuted(self) -> Matrices:
        a, b = self.wide(200)
        return a, np.eye(len(b))[:, self.chance.integers(0, len(b), b.shape[1])]

    def integers(self) -> Matrices:
        a, b = self.shapes
        return self.chance.integers(-1000, 1000, a), self.chance.integers(-9, 9, b)

    def largest(self) -> Matrices:
        a, b = self.normal(1, 1e-6)
        return np.clip(a, -1, 1) * float(LARGEST), b

    def non_finite(self) -> Matrices:
        operands = self.normal()
        for x in operands:
            x.flat[self.chance.integers(0, x.size, 12)] = [np.inf, -np.inf, np.nan, 0] * 3
        return operands


KINDS: dict[str, Callable[[Draw], Matrices]] = {
    "Normal": Draw.normal,
    "All positive": lambda draw: draw.each(draw.chance.random),
    "Cancelling neighbours": lambda draw: draw.cancelling(1),
    "Cancelling halves": lambda draw: draw.cancelling(draw.shapes[0][1] // 2),
    "Rows and columns over 60 binades": Draw.scaled_lines,
    "Elements over 16 binades": lambda draw: draw.wide(16),
    "Elements over 40 binades": lambda draw: draw.wide(40),
    "Elements over 80 binades": lambda draw: draw.wide(80),
    "Nine tenths zeros": lambda draw: draw.sparse(0.1),
    "Diagonal": lambda draw: draw.banded(1),
    "Three diagonals": lambda draw: draw.banded(3),
    "Selecting columns": Draw.permuted,
    "Small integers": Draw.integers,
    "Subnormal": lambda draw: draw.normal(1e-39, 1e30),
    "Underflowing products": lambda draw: draw.normal(1e-21, 1e-21),
    "The largest floats": Draw.largest,
    "Infinities and NaNs": Draw.non_finite,
}


def operands(kind: str, m: int, k: int, n: int) -> Matrices:
    a, b = KINDS[kind](Draw(m, k, n))
    return a.astype(np.float32, order="C"), b.astype(np.float32, order="C")


def errors(a: np.ndarray, b: np.ndarray, *results: np.ndarray) -> list[tuple[float, float]]:
    """For each result, the RMS and the maximum of its elements' errors against f64.

    An element's error is relative to its own `abs(a) @ abs(b)`, in units of 2**-24. It is infinite
    if an infinity or a NaN is not where f64 has one.
    """
    a, b, found = a.astype(np.float64), b.astype(np.float64), []
    with np.errstate(invalid="ignore", divide="ignore"):
        exact, unit = a @ b, abs(a) @ abs(b) * 2**-24
        for result in results:
            is_same = (result == exact) | (np.isnan(result) & np.isnan(exact))
            error = np.where(is_same, 0, abs(result - exact) / unit)
            error[np.isnan(error)] = np.inf
            found.append((float(np.sqrt(np.mean(error**2))), float(error.max())))
    return found
