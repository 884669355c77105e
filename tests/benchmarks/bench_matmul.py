"""ok.matmul against cuBLAS."""

import functools
import math

import torch

import oxide.kernels as ok
from harness import Baseline, Case


def square_bf16(n: int, transposed: bool) -> Case:
    a, b = (torch.randn(n, n, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    if transposed:
        b = b.T
    c = torch.empty_like(a)
    torch.set_float32_matmul_precision("highest")  # Keeps tf32 out of the reference.
    return Case(
        name=f"bf16 `{'a @ b.T' if transposed else 'a @ b'}`, {n} cubed",
        work=2 * n**3,
        unit="TFLOP/s",
        oxide=lambda: ok.matmul(a, b, out=c),
        baselines=[Baseline("cuBLAS", lambda: torch.mm(a, b, out=c), target=0.98)],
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
