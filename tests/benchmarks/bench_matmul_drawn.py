"""ok.matmul against cuBLAS on shapes drawn at random, to which its choice of kernel was not fitted.

`OXIDE_FUZZ_SEED` draws others.
"""

import functools
import math
import os
import random
from collections.abc import Iterator

from bench_matmul import MEDIAN_TARGETS, NAMES, product

__all__ = ["CASES", "MEDIAN_TARGETS"]

COUNT = 24
LENGTHS = 16, 32_768
ALIGNMENT = 8
"""With rows that are not whole vectors, cuBLAS is too easy to beat."""
PRODUCTS = 2**33, 2**39
"""With fewer multiplications the host's time would be measured, and more only take longer."""


def shapes(chance: random.Random) -> Iterator[tuple[int, ...]]:
    """Each length is uniform in its logarithm."""
    while True:
        lengths = [2 ** chance.uniform(*map(math.log2, LENGTHS)) for _ in range(3)]
        shape = tuple(round(length / ALIGNMENT) * ALIGNMENT for length in lengths)
        if PRODUCTS[0] <= math.prod(shape) <= PRODUCTS[1]:
            yield shape


_chance = random.Random(int(os.environ.get("OXIDE_FUZZ_SEED", "0")))
CASES = [
    functools.partial(product, shape, _chance.random() < 0.5, _chance.choice([*NAMES]))
    for _, shape in zip(range(COUNT), shapes(_chance), strict=False)
]
