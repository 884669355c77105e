"""Products that are bound by memory, against a copy of as many bytes and against cuBLAS."""

import dataclasses
import functools
import itertools
import os
import random

import bench_matmul_drawn as drawn
from drawn_products import ITEMSIZES, Product, products
from harness import Case, copy_baseline

CHOSEN = [
    Product("f32", "CC", 1, 16, 10**6, 16),
    Product("f32", "CC", 1, 10**6, 16, 16),
    Product("f32", "CC", 100_000, 4, 4, 4),
    Product("bf16", "CC", 4096, 32, 32, 32),
]
COUNT, MIN_BYTES = 16, 2**25
"""With fewer bytes, a launch's latency would count as much as the bandwidth."""
MAX_INTENSITY = {2: 16, 4: 4, 8: 2, 16: 0.5}
"""Multiply-adds for each byte, by the element's size."""


def is_bound_by_memory(product: Product) -> bool:
    _, _, batch, m, k, n = product
    limit = MAX_INTENSITY[ITEMSIZES[product.dtype]] * product.nbytes
    return product.nbytes >= MIN_BYTES and batch * m * k * n <= limit


def case(product: Product) -> Case:
    made = drawn.case(product, target=None)
    baselines = [copy_baseline(product.nbytes, 0.8), *made.baselines]
    return dataclasses.replace(made, baselines=baselines)


_chance = random.Random(int(os.environ.get("OXIDE_FUZZ_SEED", drawn.SEED)) + 1)
_drawn = itertools.islice(filter(is_bound_by_memory, products(_chance)), COUNT)
CASES = [functools.partial(case, each) for each in (*CHOSEN, *_drawn)]
