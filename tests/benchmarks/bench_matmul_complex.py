"""ok.matmul against cuBLAS's CGEMM and ZGEMM, on products that arithmetic bounds."""

from dataclasses import replace
from functools import partial

import bench_matmul_drawn
from drawn_products import LAYOUTS, Product
from harness import Case

SIZES = [(layout, (2048, 2048, 2048)) for layout in LAYOUTS]
SIZES += [("CC", (1000, 1000, 1000)), ("CC", (128, 4096, 4096))]


def case(product: Product) -> Case:
    work = 8 * product.m * product.k * product.n
    return replace(bench_matmul_drawn.case(product, 1.0), work=work, unit="TFLOP/s")


CASES = [
    partial(case, Product(dtype, layout, 1, *lengths))
    for dtype in ("c64", "c128")
    for layout, lengths in SIZES
]
