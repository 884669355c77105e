"""ok.random against PyTorch's generators, which are also Philox but give other numbers."""

import math
from collections.abc import Callable
from functools import partial

import torch

import oxide.kernels as ok
from harness import Baseline, Case

SIZE = 2**28
SEED = 2024
P = 0.3
LOW = 2**32 - 1


def philox_words(count: int, offset: int = 0) -> torch.Tensor:
    """As f64s. Products wrap in i64, which loses no bit."""
    a = torch.arange((offset + count + 3) // 4, device="cuda")
    b = c = d = torch.zeros_like(a)
    for turn in range(10):
        key0, key1 = (SEED + turn * 0x9E3779B9) & LOW, (turn * 0xBB67AE85) & LOW
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32 & LOW) ^ b ^ key0, q & LOW, (p >> 32 & LOW) ^ d ^ key1, p & LOW
    return torch.stack([a, b, c, d], 1).view(-1)[offset : offset + count].double()


def _case(
    name: str,
    dtype: torch.dtype,
    ours: Callable[..., object],
    theirs: Callable[[torch.Tensor], object],
    expected: torch.Tensor,
    atol: float = 0.0,
    target: float | None = 1.0,
) -> Case:
    out, other, zeros = (torch.zeros(SIZE, dtype=dtype, device="cuda") for _ in range(3))
    return Case(
        name=name,
        work=out.nbytes,
        unit="GB/s",
        oxide=lambda: ours(seed=SEED, out=out),
        # Its numbers cannot be foretold, so it writes them elsewhere.
        baselines=[Baseline("PyTorch", lambda: theirs(other), target, expected=zeros.float())],
        inputs=[],
        out=out,
        expected=expected,
        atol=atol,
        initial=zeros,
    )


def uniform(name: str, dtype: torch.dtype, precision: int, offset: int = 0) -> Case:
    return _case(
        f"{name} uniform of 2^28" + (f", from offset {offset}" if offset else ""),
        dtype,
        partial(ok.random.uniform, offset=offset),
        torch.Tensor.uniform_,
        (philox_words(SIZE, offset) * 2.0 ** (precision - 32)).floor() * 2.0**-precision,
        target=None if offset else 1.0,
    )


def normal() -> Case:
    expected = math.sqrt(2) * torch.erfinv((philox_words(SIZE) + 0.5) * 2.0**-31 - 1)
    name = "f32 normal of 2^28"
    return _case(name, torch.float32, ok.random.normal, torch.Tensor.normal_, expected, 4e-6)


def bernoulli(name: str, dtype: torch.dtype) -> Case:
    return _case(
        f"{name} bernoulli of 2^28",
        dtype,
        partial(ok.random.bernoulli, p=P),
        lambda other: other.bernoulli_(P),
        (philox_words(SIZE) < round(P * 2**32)).float(),
    )


CASES = [
    partial(uniform, "f32", torch.float32, 24),
    partial(uniform, "bf16", torch.bfloat16, 8),
    partial(uniform, "f32", torch.float32, 24, offset=1),
    normal,
    partial(bernoulli, "bool", torch.bool),
    partial(bernoulli, "f32", torch.float32),
]
