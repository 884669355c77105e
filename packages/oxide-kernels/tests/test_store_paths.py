"""The sm90 kernel's epilogues, for results of any alignment and order."""

from functools import partial

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.gemm import sm90
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import TmaStoreEpilogue
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import PersistentScheduler
from oxide.kernels.gemm.sector_epilogue import SectorEpilogue, SweepScheduler
from oxide.kernels.gemm.staged_epilogue import UnalignedStagedEpilogue

from .reference import H100, assert_same, integers
from .test_matmul_variants import checked, exact

pytestmark = pytest.mark.needs("wgmma")


def framed(shape, dtype, start, gap):
    """Memory full of 77s, and a view of it from `start`, with a `gap` after each row."""
    *outer, cols = shape
    memory = rt.full(np.prod(outer) * (cols + gap) + 64, 77, dtype)
    return memory, lambda flat: flat[start : start - 64].reshape(*outer, -1)[..., :cols]


def assert_only_written(memory, view, expected):
    found = memory.to_numpy()
    assert_same(view(found), expected)
    view(found)[...] = 77
    assert (found == 77).all()


# Runs that end midway, a row within one sector, and rows that end near the end of a subtile.
CASES = [(261, 2, 2, 5), (3, 1, 0, 1), (65, 7, 4, 2), (127, 15, 0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tile_n", "cases"),
    [
        (ox.bf16, 128, CASES),
        (ox.f32, 72, CASES[:1]),
    ],
)
def test_sectors_carry_over_between_tiles_and_stay_inside_their_rows(dtype, tile_n, cases):
    config, loader = GemmConfig(64, tile_n), partial(TmaLoader, "CF")
    for cols, start, gap, ctas in cases:
        a, b = integers((2, 67, 8), ox.f16), integers((2, cols, 8), ox.f16, seed=1).swapaxes(1, 2)
        memory, view = framed((2, 67, cols), dtype, start, gap)
        with checked():
            launch = sm90.kernel_for(config).configure(ctas)
            launch(a, b, view(memory), config, loader, SweepScheduler, SectorEpilogue)
        assert_only_written(memory, view, exact(a, b, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operand", "dtype"), [(ox.bf16, ox.bf16), (ox.f16, ox.f32), (ox.i8, ox.i32), (ox.i8, ox.f16)]
)
@pytest.mark.parametrize("epilogue", [None, lambda value, row, col: value])
def test_each_layout_of_the_result_when_the_whole_gpu_is_busy(operand, dtype, epilogue):
    for k, cols, start, gap in (32, 2001, 3, 0), (32, 2008, 0, 0), (640, 777, 0, 2), (32, 45, 0, 0):
        a, b = integers((3001, k), operand), integers((cols, k), operand, seed=1).T
        for flip in np.asarray, np.transpose:
            expected = flip(exact(a, b, dtype))
            memory, view = framed(expected.shape, dtype, start, gap)
            out = view(memory) if flip is np.asarray else view(memory).T
            ok.matmul(a, b, out=out, epilogue=epilogue, variant="wgmma-128x128")
            assert_only_written(memory, view, expected)


@pytest.mark.parametrize(
    ("k", "cols", "epilogue", "expected"),
    [
        (64, 7001, None, (SweepScheduler, SectorEpilogue)),
        (64, 7000, None, (SweepScheduler, SectorEpilogue)),
        (4096, 7001, None, (PersistentScheduler, SectorEpilogue)),
        (4096, 7000, None, (PersistentScheduler, TmaStoreEpilogue)),
        (64, 7040, None, (PersistentScheduler, TmaStoreEpilogue)),
        (64, 7001, lambda value, row, col: value, (PersistentScheduler, UnalignedStagedEpilogue)),
    ],
)
def test_rows_that_split_sectors_are_swept_if_k_is_short(k, cols, epilogue, expected):
    a, b = rt.placeholder((20001, k), ox.bf16), rt.placeholder((cols, k), ox.bf16)
    plan, _ = plan_call(H100, ok.matmul, a, b.T, epilogue=epilogue, variant="wgmma-128x256")
    assert plan.launches[-1].args[5:7] == expected
