"""Llama-3-8B's projections at drawn numbers of tokens: what the few tiles for layers lose.

The peer is the variant that the cost model would take if every tile were free to compile.
"""

import dataclasses
import functools
import random

import numpy as np
import torch

import oxide.runtime as rt
from bench_matmul import product
from harness import Baseline, Case
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.matmul.problem import Gemm, Problem
from oxide.kernels.matmul.sm90 import rare_options

PROJECTIONS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
"""K and N of the fused QKV, the output, the fused gate and up, and the down projection."""
COUNT = 10
PEER = "any tile"
MEAN_TARGETS = {"": {PEER: 0.98}}


def layer(m: int, k: int, n: int) -> Case:
    case = product((m, k, n), transposed=True)
    (a, b), device = case.inputs, rt.default_device().info
    problem = Problem.of(device, rt.view(a), rt.view(b), 1, np.dtype(np.float32))
    (best,) = rare_options(problem, 1)

    def plan_best(*arguments) -> Candidates:
        def compute(plan: Plan, *arrays: rt.ArrayView) -> None:
            best.variant(plan, Gemm(*arrays, None, problem.accumulator, False))

        return Candidates([((m, n), problem.dtype)], {best.name: compute})

    peer = Baseline(
        PEER, functools.partial(call, plan_best, {"a": a, "b": b}, case.out, None), None
    )
    theirs = Baseline("cuBLAS", functools.partial(torch.mm, a, b, out=case.out), None)
    return dataclasses.replace(case, baselines=[peer, theirs], seconds=0.1, device_only=True)


_chance = random.Random(0)
# Half are uniform in the number of tokens, and half in its logarithm.
CASES = [
    functools.partial(
        layer, _chance.randint(1, 4096) if at % 2 else round(4096 ** _chance.random()), *shape
    )
    for shape in PROJECTIONS
    for at in range(COUNT)
]
