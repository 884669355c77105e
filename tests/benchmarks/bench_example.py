"""Each step of `docs/matmul-steps.md` against cuBLAS, on one problem."""

import functools
import importlib
import sys
from pathlib import Path

from bench_matmul import product

sys.path.append(str(Path(__file__).parents[2] / "docs/examples"))

TARGETS = {"naive": None, "tiled": None, "patch": None, "warp": None, "hopper": 0.9}

CASES = [
    functools.partial(
        product,
        (4096,) * 3,
        False,
        target=target,
        matmul=importlib.import_module(f"{step}_matmul").matmul,
        whose=f"`{step}_matmul.py`,",
    )
    for step, target in TARGETS.items()
]
