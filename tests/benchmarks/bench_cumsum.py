"""ok.cumsum against CUB, and against a copy, which moves the same bytes."""

import math

import torch

import cub
import oxide.kernels as ok
from harness import Baseline, Case


def flat_f32() -> Case:
    x = torch.randn(2**28, device="cuda")
    y = torch.empty_like(x)
    return Case(
        name="f32 cumsum of 2^28",
        work=x.nbytes + y.nbytes,
        unit="GB/s",
        oxide=lambda: ok.cumsum(x, out=y),
        baselines=[
            Baseline("CUB", cub.bind("inclusive_sum_f32", x, y), target=1.15),
            Baseline("device copy", lambda: y.copy_(x), target=0.93, expected=x),
        ],
        out=y,
        expected=x.cumsum(0, dtype=torch.float64),
        # The running total is about sqrt(n), and may be rounded once for every tile.
        atol=math.sqrt(x.numel()) * 2**-13,
    )


CASES = [flat_f32]
