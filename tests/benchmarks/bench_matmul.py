"""ok.matmul against cuBLAS."""

import functools
import math
from collections.abc import Callable

import torch

import oxide.kernels as ok
from harness import Baseline, Case


def by_library(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> None:
    ok.matmul(a, b, out=c)


def square_bf16(
    n: int, transposed: bool, matmul: Callable = by_library, whose: str = "", target: float = 0.98
) -> Case:
    a, b = (torch.randn(n, n, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    if transposed:
        b = b.T
    c = torch.empty_like(a)
    torch.set_float32_matmul_precision("highest")  # Keeps tf32 out of the reference.
    return Case(
        name=f"{whose} bf16 `{'a @ b.T' if transposed else 'a @ b'}`, {n} cubed".strip(),
        work=2 * n**3,
        unit="TFLOP/s",
        oxide=lambda: matmul(a, b, c),
        baselines=[Baseline("cuBLAS", lambda: torch.mm(a, b, out=c), target)],
        out=c,
        expected=a.float() @ b.float(),
        # One bf16 step, and room for cuBLAS to round partial sums, whose size is about sqrt(n).
        rtol=2**-7,
        atol=math.sqrt(n) * 2**-5,
    )


CASES = [
    functools.partial(square_bf16, n, transposed)
    for n in (2048, 4096, 8192)
    for transposed in (False, True)
]
