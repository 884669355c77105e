"""ok.matmul of the other dtypes against cuBLAS, and with an epilogue against torch.compile."""

import functools
import math

import torch

import oxide.kernels as ok
import oxide.lang as ox
from bench_matmul import operands
from harness import Baseline, Case

SIDE = 4096


def case(name: str, a, b, c, ours, theirs, target: float, rtol: float, atol: float) -> Case:
    return Case(
        name=f"{name}, {SIDE} cubed",
        work=2 * SIDE**3,
        unit="TFLOP/s",
        oxide=ours,
        baselines=[Baseline("cuBLAS", theirs, target)],
        inputs=[a, b],
        out=c,
        expected=a.double() @ b.double(),
        rtol=rtol,
        atol=atol,
        seconds=0.4,
    )


def floats(name: str) -> Case:
    is_cut = name == "tf32"
    a, b, c = operands((SIDE,) * 3, is_cut, torch.float64 if name == "f64" else torch.float32)
    torch.set_float32_matmul_precision("high" if is_cut else "highest")
    ours = functools.partial(ok.matmul, a, b, out=c, precision="tf32" if is_cut else "highest")
    atol = math.sqrt(SIDE) * {"tf32": 2**-7, "f32": 2**-15, "f64": 2**-44}[name]
    theirs, name = functools.partial(torch.mm, a, b, out=c), f"{name} `a @ b{'.T' * is_cut}`"
    return case(name, a, b, c, ours, theirs, 0.95 if is_cut else 0.9, 0, atol)


def fp8() -> Case:
    """cuBLAS takes only this layout, and by default also adds its partial sums in f32."""
    a, b, c = operands((SIDE,) * 3, True, torch.bfloat16)
    a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    theirs = functools.partial(torch._scaled_mm, a, b, one, one, out_dtype=c.dtype, out=c)
    ours = functools.partial(ok.matmul, a, b, out=c)
    return case("fp8 `a @ b.T`", a, b, c, ours, theirs, 0.95, 2**-7, math.sqrt(SIDE) * 2**-8)


def i8() -> Case:
    a, b = (
        torch.randint(-128, 128, (SIDE, SIDE), dtype=torch.int8, device="cuda") for _ in range(2)
    )
    b, c = b.T, a.new_empty(SIDE, SIDE, dtype=torch.int32)
    ours, theirs = (functools.partial(f, a, b, out=c) for f in (ok.matmul, torch._int_mm))
    return case("i8 `a @ b.T`", a, b, c, ours, theirs, 0.95, 0, 0)


def fused() -> Case:
    a, b, c = operands((SIDE,) * 3, True, torch.bfloat16)
    bias, residual = torch.randn_like(c[0]), torch.randn_like(c)

    def epilogue(value, row, col):
        return max(value + ox.f32(bias[col]), 0) + ox.f32(residual[row, col])

    @torch.compile
    def compiled(a, b, bias, residual, c):
        c.copy_(torch.relu(a @ b + bias) + residual)

    plain = a.float() @ b.float()
    return Case(
        name=f"bf16 with bias, ReLU and residual, {SIDE} cubed",
        work=2 * SIDE**3,
        unit="TFLOP/s",
        oxide=lambda: ok.matmul(a, b, out=c, epilogue=epilogue),
        baselines=[
            Baseline("our plain matmul", lambda: ok.matmul(a, b, out=c), 0.95, expected=plain),
            Baseline("torch.compile", lambda: compiled(a, b, bias, residual, c), 1.0),
        ],
        inputs=[a, b, bias, residual],
        out=c,
        expected=torch.relu(plain + bias) + residual,
        rtol=2**-7,
        atol=math.sqrt(SIDE) * 2**-5,
        seconds=0.4,
    )


CASES = [fp8, i8, *(functools.partial(floats, name) for name in ("tf32", "f32", "f64")), fused]
