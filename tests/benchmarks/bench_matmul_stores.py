"""Products with a short K, whose stores decide the time, for rows of each alignment."""

import dataclasses
import functools

import bench_matmul_drawn as drawn
from drawn_products import Product
from harness import Case, copy_baseline

PRODUCTS = [
    *(Product("bf16", "CF", 1, 20001, 72, n) for n in (7001, 7000, 7040)),
    Product("bf16", "CF", 1, 20001, 32, 7001),
    Product("f16", "CF", 1, 200_001, 64, 501),
    Product("f16", "CF", 1, 301, 128, 100_001),
]


def case(product: Product) -> Case:
    made = drawn.case(product, target=None)
    baselines = [copy_baseline(product.nbytes, 0.8), *made.baselines]
    return dataclasses.replace(made, baselines=baselines)


CASES = [functools.partial(case, each) for each in PRODUCTS]
