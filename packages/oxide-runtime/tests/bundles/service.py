"""Runs a bundle where Oxide's compiler cannot be imported."""

import importlib.util
from pathlib import Path

import numpy as np

import oxide.runtime as rt

for name in ("oxide.ir", "oxide.codegen", "oxide.lang", "oxide.kernels"):
    assert importlib.util.find_spec(name) is None, f"{name} is installed"

ops = rt.load(Path(__file__).with_name("version_1.oxk"))
x, y = np.arange(4, dtype=np.float32), np.ones(4, np.float32)
ops.saxpy.over(len(y))(2.0, x, y)
assert y.tolist() == [1, 3, 5, 7], y
print(f"saxpy ran on {rt.default_device()}")
