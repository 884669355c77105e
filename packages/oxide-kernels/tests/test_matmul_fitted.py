"""The tilings that `matmul` takes only for large sizes, forced on products of any size."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.matmul import choice, dispatch, hopper, methods
from oxide.kernels.matmul.tilings import Tiling

from .reference import assert_same, integers
from .test_matmul_variants import checked, exact

pytestmark = pytest.mark.needs("wgmma")


@pytest.fixture
def forced(monkeypatch):
    def matmul(tiling, is_transposed, parts, a, b, **options):
        method = partial(methods.by_wgmma, tiling, parts=parts)
        method = partial(methods.transposed, method) if is_transposed else method
        name = f"{tiling.name}, {is_transposed}, {parts}"
        monkeypatch.setattr(dispatch, "methods_for", lambda problem: {name: method})
        return ok.matmul(a, b, variant=name, **options)

    return matmul


def beyond_one_wave(tiling, is_transposed, depth, dtype):
    """Two columns of spans, of which a few are left for the last wave, with ragged edges."""
    spans = tiling.clusters_on(rt.default_device().sm_count) // 2 + 1
    lengths = spans * tiling.span[0] - 21, 2 * tiling.cols - 11
    rows, cols = lengths[::-1] if is_transposed else lengths
    return integers((rows, depth), dtype), integers((cols, depth), dtype, seed=1).T


@pytest.mark.parametrize(
    ("tiling", "is_transposed", "parts", "depth"),
    [
        (Tiling(128, 80, stacked=2), False, 3, 330),
        (Tiling(128, 96, stacked=4), True, 1, 70),
        (Tiling(64, 16), False, 27, 3500),
        # A part of few steps ends while the tile before it is still on its way out.
        (Tiling(128, 160), True, 5, 400),
    ],
    ids=str,
)
def test_whole_tiles_and_then_a_tail(forced, tiling, is_transposed, parts, depth):
    a, b = beyond_one_wave(tiling, is_transposed, depth, ox.f16)
    with checked():
        assert_same(forced(tiling, is_transposed, parts, a, b), exact(a, b, ox.f16))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_epilogue_sees_each_element_once(forced, is_transposed):
    tiling = Tiling(128, 112)
    a, b = beyond_one_wave(tiling, is_transposed, 300, ox.i8)
    visits = np.zeros((len(a), b.shape[1]), np.int32)

    def epilogue(value, row, col):
        ox.atomic.add(visits, (row, col), 1)
        return value + ox.i32(1000 * row - col)

    result = forced(tiling, is_transposed, 2, a, b, epilogue=epilogue)
    rows, cols = np.indices(visits.shape, np.int32)
    assert_same(result, exact(a, b, ox.i32) + 1000 * rows - cols)
    assert (visits == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("number", "tiling"), [*enumerate(choice.FITTED + choice.WIDE[:-2])], ids=str
)
def test_each_tiling_when_the_whole_gpu_is_busy(forced, number, tiling):
    dtypes = [(ox.f16, ox.f16), (ox.i8, ox.i32), (ox.f32, ox.f32), (ox.bf16, ox.bf16)]
    dtype, result = dtypes[number // 2 % 4]
    if tiling.cols <= 128 and number % 3 == 0:
        dtype, result = ox.f8e4m3, ox.bf16
    for is_transposed, parts in (number % 2, 1), (1 - number % 2, 2 + number % 5):
        a, b = beyond_one_wave(tiling, is_transposed, 1104, dtype)
        found = forced(tiling, is_transposed, parts, a, b, precision="tf32")
        assert_same(found, exact(a, b, result))


def default_on_an_h200(rows, depth, cols):
    class Chip(SimpleNamespace):
        __hash__ = object.__hash__

    chip = Chip(sm_count=132, has=lambda feature: True)
    a, b = (rt.view(np.empty((length, depth), ox.bf16)) for length in (rows, cols))
    problem = choice.Problem(chip, a, b.T, 1, np.dtype(ox.f32), False, False)
    return next(iter(choice.methods_for(problem)))


def test_only_a_size_that_fits_badly_gets_an_unusual_kernel():
    assert default_on_an_h200(4096, 4096, 4096).startswith("wgmma-128x256")
    assert default_on_an_h200(16896, 8192, 400).startswith("wgmma-128x208")
    assert default_on_an_h200(2176, 8192, 2048).endswith("-parts")
    assert "transposed" in default_on_an_h200(136, 4096, 16896)
    assert default_on_an_h200(136, 64, 400).removeprefix("wgmma-") in {t.name for t in choice.WIDE}


@pytest.mark.parametrize(("way", "dtype"), [("tma", ox.f16), ("C", ox.f32)])
def test_each_way_out_has_all_the_stages_that_fit_beside_it(way, dtype):
    tiling, a, c = Tiling(64, 64), rt.empty((64, 64), ox.f16), rt.empty((64, 64), dtype)
    compiled = hopper.kernel_for(tiling).compile(a, a, c, None, tiling, "CC", way, target="sm_90a")
    room = 228 * 1024 // tiling.blocks_per_multiprocessor - 1024  # The system has 1 KiB a block.
    assert 0 <= room - compiled.shared_bytes < (tiling.rows + tiling.cols) * tiling.depth_bytes
