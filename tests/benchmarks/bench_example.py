"""The manual's short matmul, `docs/examples/hopper_matmul.py`, against cuBLAS."""

import functools
import importlib
import sys
from pathlib import Path

from bench_matmul import product

sys.path.append(str(Path(__file__).parents[2] / "docs/examples"))
matmul = importlib.import_module("hopper_matmul").matmul

CASES = [
    functools.partial(product, (4096,) * 3, False, target=0.9, matmul=matmul, whose="the example's")
]
