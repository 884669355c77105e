"""ok.sum against CUB."""

import math

import torch

import cub
import oxide.kernels as ok
from harness import Baseline, Case


def flat_f32() -> Case:
    # With a mean of zero the total stays small, so a few lost elements show above the rounding.
    x = torch.randn(2**28, device="cuda")
    total = torch.empty((), device="cuda")
    return Case(
        name="f32 sum of 2^28",
        work=x.nbytes,
        unit="GB/s",
        oxide=lambda: ok.sum(x, out=total),
        baselines=[Baseline("CUB", cub.bind("sum_f32", x, total), target=0.99)],
        out=total,
        expected=x.sum(dtype=torch.float64),
        atol=math.sqrt(x.numel()) * 2**-14,
    )


CASES = [flat_f32]
