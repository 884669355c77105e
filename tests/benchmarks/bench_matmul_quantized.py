"""ok.matmul of quantised operands, against cuBLAS on the same numbers in bf16."""

import functools
import math

import torch

import oxide.kernels as ok
import oxide.lang as ox
from harness import Baseline, Case

CODES = {"int4": "int4", "i8": ox.i8, "fp8": ox.f8e4m3}
ATOL = 2**-6
"""Times the square root of K. It admits the baseline, whose operands are rounded to bf16."""


def quantized(rows: int, k: int, code: str, block: int) -> ok.Quantized:
    x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
    return ok.quantize(x, CODES[code], block=block)


def case(name: str, x, q: ok.Quantized, target: float | None) -> Case:
    (m, k), n, is_plain = x.shape, q.shape[0], isinstance(x, torch.Tensor)
    a = x if is_plain else ok.dequantize(x, dtype=ox.bf16)
    b, c = ok.dequantize(q, dtype=ox.bf16), a.new_empty(m, n)

    def expected() -> tuple[torch.Tensor, float]:
        left = x if is_plain else ok.dequantize(x)
        return left.double() @ ok.dequantize(q).double().T, math.sqrt(k) * ATOL

    return Case(
        name=f"{name}, {m} x {k} x {n}",
        work=2 * m * k * n,
        unit="TFLOP/s",
        oxide=lambda: ok.matmul(x, q.T, out=c),
        baselines=[Baseline("bf16 cuBLAS", lambda: torch.mm(a, b.T, out=c), target)],
        inputs=[q.values, q.scales, *([x] if is_plain else [x.values, x.scales])],
        out=c,
        expected=expected,
        rtol=2**-7,
        device_only=True,
    )


def weights(m: int, k: int, n: int, code: str, block: int, target: float | None = None) -> Case:
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    return case(f"{code} weights, block {block}", x, quantized(n, k, code, block), target)


def both(m: int, k: int, n: int) -> Case:
    x, q = quantized(m, k, "fp8", 128), quantized(n, k, "fp8", 128)
    return case("fp8 on both sides, block 128", x, q, None)


CASES = [
    *(
        functools.partial(weights, m, 4096, 28672, "int4", 128, target)
        for m, target in ((1, 3.0), (16, 3.0), (64, None), (256, None), (2048, 0.85))
    ),
    functools.partial(weights, 8, 14336, 4096, "int4", 128),
    functools.partial(weights, 8, 4096, 28672, "int4", 32),
    functools.partial(weights, 8, 4096, 28672, "i8", 4096),
    functools.partial(weights, 2048, 4096, 28672, "fp8", 128),
    functools.partial(both, 4096, 7168, 16384),
    functools.partial(both, 32, 7168, 16384),
]
