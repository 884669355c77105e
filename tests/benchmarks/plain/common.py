"""What a problem is, how its arrays are made, and the helpers that the problems share."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import oxide.lang as ox

from .rounding import sum_error

THREADS = 256
BLOCKS = {1: (THREADS,), 2: (32, 8), 3: (32, 4, 2)}
"""For each rank, the C++'s block where Oxide's launch is `over`."""
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}

Geometry = tuple[tuple[int, ...], tuple[int, ...]]


class Arrays:
    """Makes NumPy arrays. A misaligned one starts 1, 3 or 5 elements into its buffer."""

    xp: Any = np
    sm_count = 132

    def __init__(self, misaligned: bool = False) -> None:
        self._offsets = itertools.cycle((1, 3, 5) if misaligned else (0,))
        self._rng = np.random.default_rng(0)

    def buffer(self, count: int, dtype: str):
        return np.zeros(count, dtype)

    def arange(self, count: int):
        return np.arange(count)

    def cast(self, x, dtype: str):
        return x.astype(dtype)

    def draw(self, shape: tuple[int, ...], normal: bool):
        return (self._rng.standard_normal if normal else self._rng.random)(shape, np.float32)

    def zeros(self, *shape: int, dtype: str = "float32"):
        offset = next(self._offsets)
        return self.buffer(offset + math.prod(shape), dtype)[offset:].reshape(shape)

    def placed(self, values, dtype: str = "float32"):
        """A copy, of that dtype."""
        array = self.zeros(*values.shape, dtype=dtype)
        array[...] = values
        return array

    def uniform(self, *shape: int, dtype: str = "float32"):
        return self.placed(self.draw(shape, False), dtype)

    def normal(self, *shape: int, dtype: str = "float32"):
        return self.placed(self.draw(shape, True), dtype)

    def integers(self, stop: int, *shape: int, dtype: str = "uint8"):
        """In `range(stop)`, for a `stop` of at most 2^24."""
        return self.placed((self.draw(shape, False) * stop).clip(0, stop - 1), dtype)

    def wide(self, x):
        return self.cast(x, "float64")


@dataclass
class Problem:
    """A launch. The C++ kernel takes `arguments`, and then `lengths`."""

    kernel: ox.Kernel
    arguments: Sequence[Any]
    lengths: Sequence[int]
    size: str
    reference: Callable[[], tuple[Any, Any]]  # Gives `out`'s values, and the error allowed in each.
    over: tuple[int, ...] = ()  # Oxide's launch. With none, it is `kernel[geometry]`.
    geometry: Geometry = ((), ())  # The C++'s launch.
    out: Any = None  # All that the kernel writes. By default it is the last argument.
    initial: Any = None  # What `out` must start as, unless the kernel overwrites all of it.
    work: float = 0  # In `unit`s. By default, the arrays' bytes.
    unit: str = "GB/s"
    elementwise: bool = False  # It should run at the speed of a copy.
    transposed: bool = False
    repeatable: bool = True  # False where float atomics make the bits vary.

    def __post_init__(self) -> None:
        self.work = self.work or sum(array.nbytes for array in self.arrays)
        if self.over:
            self.geometry = covering(self.over[::-1], BLOCKS[len(self.over)])
        if self.out is None:
            self.out = self.arguments[-1]
        if self.initial is not None:
            self.out[...] = self.initial

    @property
    def arrays(self) -> list:
        return [argument for argument in self.arguments if hasattr(argument, "nbytes")]

    def run(self, **options) -> None:
        """Launch the kernel, with these options of `ox.kernel` in place of the defaults."""
        kernel = _with_options(self.kernel, **options) if options else self.kernel
        (kernel.over(self.over) if self.over else kernel[self.geometry])(*self.arguments)


@functools.cache
def _with_options(kernel: ox.Kernel, **options) -> ox.Kernel:
    return ox.kernel(**options)(kernel.__wrapped__)


def covering(threads: tuple[int, ...], block: tuple[int, ...]) -> Geometry:
    return tuple(-(-n // size) for n, size in zip(threads, block, strict=True)), block


def vector(kernel: ox.Kernel, n: int, arguments: Sequence, reference: Callable, **more) -> Problem:
    return Problem(kernel, arguments, (n,), f"{n:,} elements", reference, **{"over": (n,)} | more)


def square(kernel: ox.Kernel, n: int, arguments: Sequence, reference: Callable, **more) -> Problem:
    details = {"lengths": (n, n), "size": f"{n:,} squared", "over": (n, n)} | more
    return Problem(kernel, arguments, reference=reference, **details)


def linear(make: Arrays, terms: int, function: Callable, *inputs) -> Callable:
    """The reference of a sum of products of the inputs."""

    def reference():
        magnitude = function(*map(abs, inputs))
        return function(*map(make.wide, inputs)), sum_error(terms, magnitude)

    return reference
