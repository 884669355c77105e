"""ok.matmul of f32, on the tensor cores, against cuBLAS's SGEMM."""

import functools
import math

import torch

import oxide.kernels as ok
from drawn_products import LAYOUTS
from harness import Baseline, Case


def matrices(batch: list[int], rows: int, cols: int, order: str) -> torch.Tensor:
    if order == "C":
        return torch.randn(*batch, rows, cols, device="cuda")
    return torch.randn(*batch, cols, rows, device="cuda").mT


def product(layout: str, shape: tuple[int, ...], target: float | None, data: str = "") -> Case:
    """`shape` is any batch, and then M, K and N."""
    *batch, m, k, n = shape
    a, b = matrices(batch, m, k, layout[0]), matrices(batch, k, n, layout[1])
    c, bias = a.new_empty(*batch, m, n), torch.randn(n, device="cuda")
    scale = 1e-35 if data == "tiny numbers" else 1
    a *= scale
    torch.set_float32_matmul_precision("highest")
    ours, theirs = (functools.partial(f, a, b, out=c) for f in (ok.matmul, torch.matmul))
    if data == "a bias":
        ours = functools.partial(ours, epilogue=lambda value, row, col: value + bias[col])
        theirs = functools.partial(torch.addmm, bias, a, b, out=c)

    def expected() -> tuple[torch.Tensor, float]:
        return a.double() @ b.double() + bias * (data == "a bias"), scale * math.sqrt(k) * 2**-15

    name = f"f32 `{LAYOUTS[layout]}`, {' x '.join(map(str, shape))}"
    return Case(
        name=f"{name}, with {data}" if data else name,
        work=2 * math.prod(shape),
        unit="TFLOP/s",
        oxide=ours,
        baselines=[Baseline("cuBLAS", theirs, target)],
        inputs=[a, b],
        out=c,
        expected=expected,
        seconds=0.4,
    )


CASES = [
    *(functools.partial(product, layout, (2048,) * 3, 2.0) for layout in LAYOUTS),
    functools.partial(product, "CC", (4096,) * 3, 2.0),
    functools.partial(product, "FC", (8192,) * 3, 2.0),
    functools.partial(product, "CF", (3001, 2999, 3003), 2.0),
    functools.partial(product, "CC", (4, 2048, 2048, 2048), 2.0),
    functools.partial(product, "CF", (4096,) * 3, 2.0, "a bias"),
    functools.partial(product, "CC", (1000,) * 3, 1.0),
    functools.partial(product, "CC", (64, 4096, 4096), 1.0),
    functools.partial(product, "CC", (2048,) * 3, None, "tiny numbers"),
]
