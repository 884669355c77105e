"""The kernels that the benchmark of a block's collectives times, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from .benchmarks.block_collectives import BLOCKS, KERNELS

PASSES = 3


@pytest.mark.parametrize("block", [min(BLOCKS), max(BLOCKS)])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("collective", ["reduce", "scan"])
def test_every_pass_is_added_up(collective, dtype, block):
    x = np.random.default_rng(0).integers(-50, 50, (2, block)).astype(dtype)
    out = np.zeros_like(x)
    KERNELS[block].configure(2)(x.ravel(), out.ravel(), PASSES, collective)
    running = sum(x + step for step in range(PASSES)).cumsum(axis=1)
    expected = running if collective == "scan" else running[:, -1:].repeat(block, axis=1)
    assert_array_equal(out, expected)
