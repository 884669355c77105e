"""Reductions of a whole array against CUB, and along an axis against a copy and PyTorch."""

import math
from functools import partial

import torch

import cub
import oxide.kernels as ok
from harness import Baseline, Case

SIZE = 2**28
WIDTHS = (4, 5, 16, 33, 100, 256, 1001, 4096, 65_537, 2**20)


def rounding(length: int) -> float:
    """With a mean of zero a total stays small, so a few lost elements show above this."""
    return math.sqrt(length) * 2**-14


def flat(name: str) -> Case:
    x = torch.randn(SIZE, device="cuda")
    out = torch.empty((), device="cuda", dtype=torch.int64 if name == "argmax" else x.dtype)
    function = getattr(ok, name)
    return Case(
        name=f"f32 {name} of 2^28",
        work=x.nbytes,
        unit="GB/s",
        oxide=lambda: function(x, out=out),
        baselines=[Baseline("CUB", cub.bind(f"{name}_f32", x, out), target=1.0)],
        inputs=[x],
        out=out,
        expected=x.sum(dtype=torch.float64) if name == "sum" else getattr(x, name)().double(),
        atol=rounding(SIZE) if name == "sum" else 0.0,
    )


def along(axis: int, width: int) -> Case:
    x = torch.randn(SIZE // width, width, device="cuda")
    lines = x.shape[1 - axis]
    # The copy reads and writes as many bytes as the sum does, and the sum's result is its start.
    source = x.view(-1)[: (x.numel() + lines) // 2]
    destination = torch.empty_like(source)
    out = destination[:lines]
    return Case(
        name=f"f32 sum of 2^28 along axis {axis}, {width} wide",
        work=x.nbytes + out.nbytes,
        unit="GB/s",
        oxide=lambda: ok.sum(x, axis, out=out),
        baselines=[
            Baseline("device copy", lambda: destination.copy_(source), 0.8, source[:lines]),
            Baseline("PyTorch", lambda: torch.sum(x, axis, out=out), target=None),
        ],
        inputs=[x],
        out=out,
        expected=x.sum(axis, dtype=torch.float64),
        atol=rounding(x.shape[axis]),
    )


CASES = [
    *(partial(flat, name) for name in ("sum", "max", "argmax")),
    *(partial(along, axis, width) for axis in (1, 0) for width in WIDTHS),
]
