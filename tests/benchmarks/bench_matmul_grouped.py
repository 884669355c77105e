"""ok.grouped_matmul of bf16 against PyTorch's, on drawn layers of mixtures of experts."""

import functools
import itertools
import math
import os
import random

import torch

import oxide.kernels as ok
from harness import DEVICE, Baseline, Case

SEED = 9137
MEAN_ROWS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
"""Of a group, from decoding to training. There is a case for each."""
WIDTHS = (768, 1024, 1408, 1536, 2048, 2816, 4096, 7168)
MAX_BYTES = 2**30


def draw(chance: random.Random, mean_rows: int) -> tuple[list[int], int, int, bool]:
    """The groups' sizes, K, N, and whether the weights are K-major.

    Each row goes to a group by uneven odds, so that the largest has several times the mean.
    """
    while True:
        groups, k, n = 2 ** chance.randint(3, 7), *chance.choices(WIDTHS, k=2)
        if 2 * groups * (k * n + mean_rows * (k + n)) <= MAX_BYTES:
            break
    odds = [chance.gammavariate(2, 1) for _ in range(groups)]
    routed = chance.choices(range(groups), odds, k=groups * mean_rows)
    return [routed.count(group) for group in range(groups)], k, n, chance.random() < 0.5


def case(sizes: list[int], k: int, n: int, is_k_major: bool) -> Case:
    bounds, groups = [0, *itertools.accumulate(sizes)], len(sizes)
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
    a, b = randn(bounds[-1], k), randn(groups, n, k).mT if is_k_major else randn(groups, k, n)
    offsets, c = torch.tensor(bounds, dtype=torch.int32, device=DEVICE), a.new_empty(len(a), n)
    theirs = functools.partial(torch._grouped_mm, a, b, offs=offsets[1:].clone())

    def expected() -> tuple[torch.Tensor, float]:
        products = [rows.float() @ w.float() for rows, w in zip(a.split(sizes), b, strict=True)]
        return torch.cat(products), math.sqrt(k) * 2**-12

    return Case(
        name=f"`a @ b{'.mT' * is_k_major}`, {groups} groups, {len(a)} x {k} x {n}",
        work=2 * len(a) * k * n,
        unit="TFLOP/s",
        oxide=functools.partial(ok.grouped_matmul, a, b, offsets, out=c),
        baselines=[Baseline("PyTorch", theirs, 1.05, allocates=True)],
        inputs=[a, b],
        out=c,
        expected=expected,
        rtol=2**-7,
        device_only=True,
    )


_chance = random.Random(int(os.environ.get("OXIDE_FUZZ_SEED", SEED)))
CASES = [functools.partial(case, *draw(_chance, rows)) for rows in MEAN_ROWS]
