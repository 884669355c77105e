"""ok.matmul against cuBLAS on products that fit the usual tiles badly.

Their tiles are too few for the SMs or leave a small last wave, or their lines are not aligned.
"""

import functools

from bench_matmul_drawn import case
from drawn_products import Product

MEDIAN_TARGETS = {"cuBLAS": 1.0}
PRODUCTS = [
    Product("bf16", "CC", 1, 248, 4232, 9552),
    Product("bf16", "CF", 1, 605, 4096, 4096),
    Product("bf16", "CF", 1, 368, 14336, 4096),
    Product("bf16", "CF", 1, 67, 4096, 4096),
    Product("bf16", "CF", 1, 2053, 4096, 4096),
    Product("bf16", "CC", 1, 3000, 3000, 3000),
    Product("bf16", "FC", 1, 768, 8192, 768),
    Product("bf16", "CF", 1, 333, 4096, 11008),
    Product("bf16", "CC", 1, 512, 32768, 512),
    Product("f16", "CC", 1, 102, 30002, 5002),
    Product("f16", "CC", 200, 150, 250, 350),
    Product("f64", "CC", 1, 88, 43424, 80),
]
CASES = [functools.partial(case, each) for each in PRODUCTS]
