"""ox.block.reduce and ox.block.scan against CUB's block primitives.

Each thread loads one number and needs the result of every pass, so memory has no part in the time.
"""

import functools
from pathlib import Path

import torch

import nvcc
from block_collectives import BLOCKS, KERNELS
from harness import Baseline, Case

CUDA_SOURCE = Path(__file__).with_name("block_collectives.cu")
TARGET = 0.95
THREADS = 2**22
PASSES = 128
"""So few that every sum stays below 2^24, and is exact in an f32."""

ALGORITHMS = {
    "reduce": ("WARP_REDUCTIONS", "RAKING", "RAKING_COMMUTATIVE_ONLY"),
    "scan": ("RAKING", "RAKING_MEMOIZE", "WARP_SCANS"),
}
"""Those of CUB's that give the same bits on every run."""


def case(collective: str, dtype: str, block: int) -> Case:
    x = torch.randint(-50, 50, (THREADS,), device="cuda").to(getattr(torch, dtype))
    out, grid = torch.empty_like(x), THREADS // block
    # What a thread contributes over all the passes.
    terms = (PASSES * x.double() + PASSES * (PASSES - 1) // 2).reshape(grid, block)
    expected = terms.cumsum(1) if collective == "scan" else terms.sum(1, True).expand_as(terms)
    launch = KERNELS[block].configure(grid)

    def rival(algorithm: str) -> Baseline:
        name = f"{collective}_{algorithm}_{dtype}_{block}"
        call = nvcc.bind(CUDA_SOURCE, name, (grid,), (block,), (x, out, PASSES))
        return Baseline(f"CUB {algorithm}", call, TARGET)

    return Case(
        name=f"block.{collective} of {dtype}, {block} threads",
        work=THREADS * PASSES,
        unit="G steps/s",
        oxide=lambda: launch(x, out, PASSES, collective),
        baselines=[rival(algorithm) for algorithm in ALGORITHMS[collective]],
        inputs=[x],
        out=out,
        expected=expected,
        atol=0.0,
    )


CASES = [
    functools.partial(case, collective, dtype, block)
    for collective in ALGORITHMS
    for dtype in ("float32", "int32")
    for block in BLOCKS
]
