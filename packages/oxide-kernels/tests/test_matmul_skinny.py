"""The kernels for products that are bound by memory or by latency, on any tiling and alignment."""

import math
from functools import partial

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.matmul import api, skinny, variants
from oxide.kernels.matmul.skinny_model import SkinnyConfig

from .reference import A100, T4, assert_same, integers
from .test_matmul_variants import checked


def placed(random, x, order, device):
    """`x` on a device, at a drawn offset, and sometimes with gaps between its lines."""
    lines = x if order == "C" else x.swapaxes(-1, -2)
    shape = *lines.shape[:-1], lines.shape[-1] + int(random.choice([0, 0, 3]))
    skipped = int(random.choice([1, 3]))
    memory = rt.zeros(math.prod(shape) + skipped, x.dtype, device)
    view = memory[skipped:].reshape(shape)[..., : lines.shape[-1]]
    view[...] = np.ascontiguousarray(lines)
    return view if order == "C" else view.transpose(0, 2, 1)


def numbers(shape, dtype, seed):
    real = integers(shape, dtype, seed)
    return real + 1j * integers(shape, dtype, seed + 1) if real.dtype.kind == "c" else real


def fuzz(monkeypatch, dtype, which, orders, lengths, trials, device=None):
    """One micro-tile, whose kernel is compiled once, on drawn shapes with drawn limits."""
    random, wide = np.random.default_rng(0), ox.c128 if np.dtype(dtype).kind == "c" else ox.f64
    for trial in range(trials):
        batch, (m, k, n) = int(random.choice([2, 5])), random.choice(lengths, 3).tolist()
        a, b = numbers((batch, m, k), dtype, trial), numbers((batch, k, n), dtype, trial + 2)
        b = b[:1] if trial % 3 == 0 else b
        limits, tiles_per_sm = (2 ** random.integers(0, 9, 4)).tolist(), trial % 2 * 40

        def forced(problem, limits=limits, tiles_per_sm=tiles_per_sm):
            micros = skinny.micro_tiles(problem)
            micro = micros[min(which, len(micros) - 1)]
            least = 1, micro.m, micro.n, micro.k
            config = SkinnyConfig(micro, tuple(map(max, limits, least)), tiles_per_sm)
            run = partial(skinny.run_skinny, config)
            return {"forced": partial(variants.run_transposed, run) if orders[2] == "F" else run}

        monkeypatch.setattr(api, "rank_variants", forced)
        added = np.arange(m)[:, None] - 2 * np.arange(n)
        expected = (a.astype(wide) @ b.astype(wide) + added).astype(
            ox.f32 if wide is ox.f64 else wide
        )
        arrays = [placed(random, *each, device) for each in zip((a, b), orders, strict=False)]
        out = placed(random, np.ones_like(expected), "C", device)
        with checked():
            ok.matmul(*arrays, out=out, epilogue=lambda v, row, col: v + (row - 2 * col))
        np.testing.assert_array_equal(out.to_numpy(), expected, f"trial {trial}", strict=True)


SMALL = [2, 3, 8, 17, 35]


@pytest.mark.slow
def test_fmas_on_drawn_tilings(monkeypatch):
    fuzz(monkeypatch, ox.f32, 0, "CFC", SMALL, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "which", "orders", "chip"),
    [
        (ox.bf16, 2, "FCC", "sm_90a"),
        (ox.f16, 1, "CCF", "sm_75"),
        (ox.c64, 1, "FFC", "sm_80"),
        (ox.i8, 1, "CFF", "sm_86"),
    ],
)
def test_tensor_cores_on_drawn_tilings(monkeypatch, dtype, which, orders, chip):
    fuzz(monkeypatch, dtype, which, orders, SMALL, 4, f"cpu:{chip}")


@pytest.mark.gpu
@pytest.mark.parametrize("which", range(5))
@pytest.mark.parametrize(
    ("number", "dtype"), [*enumerate([ox.bf16, ox.f8e4m3, ox.i8, ox.f32, ox.f64, ox.c64, ox.c128])]
)
def test_every_micro_tile_on_a_gpu(monkeypatch, number, dtype, which):
    orders = "".join("CF"[number + which >> bit & 1] for bit in range(3))
    fuzz(monkeypatch, dtype, which, orders, [*SMALL, 44, 130, 701], 40)


@pytest.mark.parametrize("variant", ["direct", "skinny-warps-16x8"])
def test_what_lies_beside_the_operands_changes_nothing(variant):
    memory = rt.asarray(np.full((2, 20, 12), np.nan, ox.f16))
    a, b = integers((19, 5), ox.f16), integers((5, 3), ox.f16, seed=1)
    a[2, 4], b[4] = np.inf, 1
    left, right = memory[0, 1:, 3:8], memory[1, 1:6, 1:4]
    left[...], right[...] = a, b
    assert_same(ok.matmul(left, right, variant=variant).to_numpy(), a @ b)


@pytest.mark.parametrize("device", [A100, T4], ids=lambda device: device.arch)
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [((), 10**6 + 1, 15, 13), ((), 15, 10**6 + 1, 13), ((10**5,), 4, 4, 4)],
)
def test_an_operand_that_is_read_once_is_never_copied(device, batch, m, k, n):
    for dtype in ox.f16, ox.f32:
        a, b = rt.placeholder((*batch, m, k), dtype), rt.placeholder((*batch, k, n), dtype)
        plan, _ = plan_call(device, ok.matmul, a, b)
        assert plan.workspace_bytes < a.size * a.dtype.itemsize // 8


def test_limits_that_do_not_fit_the_arrays_are_halved():
    """Gaps between short lines take several times the shared memory that the model assumes."""
    a, b = rt.placeholder((10**6, 5), ox.f16)[:, :2], rt.placeholder((2, 2), ox.f16)
    for name in plan_call(T4, ok.variants, ok.matmul, a, b)[1]:
        if name.startswith("skinny"):
            launch, _ = plan_call(T4, ok.matmul, a, b, variant=name)[0].launches[0]
            assert 0 < launch._geometry.shared_bytes < T4.max_shared_bytes
