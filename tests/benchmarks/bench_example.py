"""The manual's short matmul, `docs/examples/hopper_matmul.py`, against cuBLAS."""

import functools
import importlib
import sys
from pathlib import Path

from bench_matmul import square_bf16

sys.path.append(str(Path(__file__).parents[2] / "docs/examples"))
matmul = importlib.import_module("hopper_matmul").matmul

CASES = [functools.partial(square_bf16, 4096, False, matmul, "the example's", 0.9)]
