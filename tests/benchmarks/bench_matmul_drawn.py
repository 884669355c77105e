"""ok.matmul against cuBLAS on products drawn at random, to which it was not fitted.

`OXIDE_FUZZ_SEED` draws others.
"""

import functools
import itertools
import math
import os
import random

import torch

import oxide.kernels as ok
from drawn_products import Product, products
from harness import Baseline, Case

COUNT, SEED = 100, 9137
MEAN_TARGETS = {"": {"cuBLAS": 1.15}}
SUBSETS = {"f16 and bf16": ("^b?f16 ", 1.0)}
DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "c128": torch.complex128,
}


def operands(product: Product) -> list[torch.Tensor]:
    """`a`, `b`, and room for the result."""
    dtype, layout, batch, m, k, n = product
    make = functools.partial(
        torch.randn, *[batch] * (batch > 1), dtype=DTYPES[dtype], device="cuda"
    )
    a = make(m, k) if layout[0] == "C" else make(k, m).mT
    b = make(k, n) if layout[1] == "C" else make(n, k).mT
    return [a, b, a.new_empty(*a.shape[:-1], n)]


def case(product: Product, target: float | None = 0.9) -> Case:
    a, b, c = operands(product)
    theirs, eps = torch.mm if c.ndim == 2 else torch.bmm, torch.finfo(c.dtype).eps

    def reference() -> tuple[torch.Tensor, float]:
        wide = torch.float32 if c.itemsize == 2 else torch.promote_types(c.dtype, torch.float64)
        # cuBLAS may round partial sums to the result's dtype. They are about sqrt(K) in size, and
        # one that has the accumulator's precision is rounded up to K times.
        roundings = 1 if c.itemsize == 2 else product.k
        return a.to(wide) @ b.to(wide), 4 * eps * math.sqrt(product.k * roundings)

    return Case(
        name=str(product),
        work=product.nbytes,
        unit="GB/s",
        oxide=lambda: ok.matmul(a, b, out=c),
        baselines=[Baseline("cuBLAS", lambda: theirs(a, b, out=c), target)],
        inputs=[a, b],
        out=c,
        expected=reference,
        rtol=2 * eps,
        seconds=0.05,
        device_only=True,
    )


_chance = random.Random(int(os.environ.get("OXIDE_FUZZ_SEED", SEED)))
CASES = [functools.partial(case, each) for each in itertools.islice(products(_chance), COUNT)]
