"""Matrix products drawn at random, over dtypes, layouts, batches and sizes."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

ITEMSIZES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8, "c64": 8, "c128": 16}
SHARES = {"f16": 5, "bf16": 5, "f32": 6, "f64": 2, "c64": 1, "c128": 1}
LAYOUTS = {"CC": "a @ b", "CF": "a @ b.T", "FC": "a.T @ b", "FF": "a.T @ b.T"}
"""By the orders of `a` and `b`."""
LENGTHS = 2, 10**6
ALIGNMENT = 8
MAX_BYTES, MAX_PRODUCTS = 2**29, 2**37
"""More would only take longer."""


class Product(NamedTuple):
    dtype: str
    layout: str
    batch: int
    m: int
    k: int
    n: int

    @property
    def nbytes(self) -> int:
        _, _, batch, m, k, n = self
        return batch * (m * k + k * n + m * n) * ITEMSIZES[self.dtype]

    def __str__(self) -> str:
        lengths = self[2 if self.batch > 1 else 3 :]
        return f"{self.dtype} `{LAYOUTS[self.layout]}`, {' x '.join(map(str, lengths))}"


def products(chance: random.Random) -> Iterator[Product]:
    """Each length is uniform in its logarithm. Half of the products have a batch.

    Half also have their lengths rounded to multiples of 8, as most programs' are: with others,
    cuBLAS falls back to older kernels, and is easier to beat.
    """
    while True:
        (dtype,) = chance.choices([*SHARES], [*SHARES.values()])
        layout, is_batched = chance.choice([*LAYOUTS]), chance.random() < 0.5
        unit = chance.choice([1, ALIGNMENT])
        while True:
            batch, *lengths = (2 ** chance.uniform(*map(math.log2, LENGTHS)) for _ in range(4))
            lengths = [round(n / unit) * unit if n > unit else round(n) for n in lengths]
            product = Product(dtype, layout, round(batch) if is_batched else 1, *lengths)
            if product.nbytes <= MAX_BYTES and math.prod(product[2:]) <= MAX_PRODUCTS:
                yield product
                break
