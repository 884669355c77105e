"""The `mma.sync` kernel on the chips that have no wgmma: its results, and that it fits them."""

import contextlib
import itertools

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import T4, assert_same, integers

LAYOUTS = ["".join(orders) for orders in itertools.product("CF", repeat=2)]
slow = pytest.mark.slow


def operands(shape, dtype, orders, device):
    """Aligned views of larger matrices, so that none is copied, and a read beyond one shows."""
    *batch, m, k, n = shape
    views = []
    for seed, ((rows, cols), order) in enumerate(zip(((m, k), (k, n)), orders, strict=True)):
        padded = [length // 16 * 16 + 16 for length in (rows, cols)]
        memory = integers((*batch, *padded), dtype, seed=seed)
        if np.dtype(dtype).kind not in "iu":
            memory[..., rows:, :] = memory[..., cols:] = np.nan
        if order == "F":
            axes = *range(len(batch)), -1, -2
            views.append(rt.asarray(memory.transpose(axes).copy(), device=device).transpose(axes))
        else:
            views.append(rt.asarray(memory, device=device))
        views[-1] = views[-1][..., :rows, :cols]
    return views


def check(variant, dtype, orders, shape, device, **options):
    a, b = operands(shape, dtype, orders, device)
    with contextlib.nullcontext() if device.is_gpu else rt.check():
        result = ok.matmul(a, b, variant=variant, precision="tf32", **options).to_numpy()
    exact = a.to_numpy().astype(ox.f64) @ b.to_numpy().astype(ox.f64)
    assert_same(result, exact.astype(np.int64).astype(result.dtype))


@pytest.mark.parametrize(
    ("chip", "variant", "dtype", "orders", "shape"),
    [
        pytest.param("sm_75", "mma-64x64", ox.f16, "CC", (33, 75, 43), marks=slow),
        pytest.param("sm_80", "mma-32x64-parts", ox.f16, "CC", (9, 1603, 24), marks=slow),
        pytest.param("sm_75", "mma-64x128", ox.i8, "CF", (20, 208, 70), marks=slow),
        pytest.param("sm_86", "mma-128x128", ox.bf16, "FF", (72, 136, 72), marks=slow),
        pytest.param("sm_80", "mma-64x64", ox.f16, "FC", (2, 35, 270, 37), marks=slow),
    ],
)
def test_each_chips_pipeline_is_right_and_free_of_races(chip, variant, dtype, orders, shape):
    check(variant, dtype, orders, shape, rt.device(f"cpu:{chip}"))


def variants_here(dtype, shape):
    a, b = np.zeros(shape[:-1], dtype), np.zeros((*shape[:-3], *shape[-2:]), dtype)
    names = [n for n in ok.variants(ok.matmul, a, b, precision="tf32") if n.startswith("mma-")]
    if not names:
        pytest.skip(f"this chip's tensor cores do not take {np.dtype(dtype)}")
    return names


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(520, 1040, 784), (2, 301, 1203, 267)], ids=["whole", "ragged"])
@pytest.mark.parametrize(
    ("dtype", "orders"),
    [
        *((ox.f16, orders) for orders in LAYOUTS),
        *((dtype, "CF") for dtype in (ox.bf16, ox.i8, ox.u8, ox.f32, ox.f64)),
        (ox.f64, "FC"),
    ],
)
def test_every_variant(dtype, orders, shape):
    for variant in variants_here(dtype, shape):
        check(variant, dtype, orders, shape, rt.default_device())


@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [
        *((dtype, "gemm_sm80") for dtype in (ox.f16, ox.i8, ox.u8, ox.f8e4m3)),
        *((dtype, "gemm_simt") for dtype in (ox.bf16, ox.f64)),
    ],
)
def test_a_t4_uses_its_tensor_cores_for_the_dtypes_that_they_take(dtype, kernel):
    a = rt.placeholder((2048, 2048), dtype)
    plan, _ = plan_call(T4, ok.matmul, a, a)
    assert plan.launches[-1].launch.kernel.__name__ == kernel


@slow
@pytest.mark.parametrize("dtype", [ox.bf16, ox.f8e4m3, ox.i16, np.bool_])
def test_an_epilogues_results_of_any_width_reach_their_places(dtype):
    device = rt.default_device() if rt.default_device().is_gpu else rt.device("cpu:sm_80")
    a, b = operands((40, 16, 44), ox.f16, "CF", device)

    def epilogue(value, row, col):
        return (int(value) + row + 2 * col) % 7

    result = ok.matmul(a, b, out_dtype=dtype, epilogue=epilogue, variant="mma-64x64").to_numpy()
    sums = a.to_numpy().astype(int) @ b.to_numpy().astype(int)
    assert_same(result, ((sums + np.arange(40)[:, None] + 2 * np.arange(44)) % 7).astype(dtype))
