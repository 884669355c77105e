"""f32 products on the tensor cores are as accurate as FMAs, on the data of the benchmark."""

import contextlib
import runpy
from pathlib import Path

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.gemm import sm90
from oxide.kernels.matmul import bf16x3, heuristics

DATA = runpy.run_path(str(Path(__file__).parent / "benchmarks/f32_data.py"))
H100 = rt.DeviceInfo("sm_90a", 132)
SPLIT, PLAIN = "bf16x3-128x128", "tiled-64x64"
SHAPE = 24, 128, 40


def on_hopper(test):
    """Each needs a kernel that takes seconds to compile."""
    return pytest.mark.slow(pytest.mark.needs("wgmma")(test))


def checked():
    return contextlib.nullcontext() if rt.default_device().is_gpu else rt.check()


def integers(*shape):
    """Of which most need two pieces, and whose sums are exact."""
    return np.random.default_rng(shape).integers(-400, 400, shape).astype(ox.f32)


def assert_as_accurate(kind, shape, variant):
    a, b = DATA["operands"](kind, *shape)
    ours, plain = DATA["errors"](a, b, *(ok.matmul(a, b, variant=v) for v in (variant, PLAIN)))
    assert np.isfinite(plain[1])
    # Where both round about as often, chance decides which has the larger errors.
    assert ours[0] <= 1.05 * plain[0]
    assert ours[1] <= 1.5 * plain[1]


@on_hopper
@pytest.mark.parametrize("kind", DATA["KINDS"])
def test_no_kind_of_data_has_a_larger_error_than_with_fmas(kind):
    assert_as_accurate(kind, SHAPE, SPLIT)


@pytest.mark.gpu
@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("shape", [(520, 32, 600), (1000, 1000, 1000), (40, 9000, 700)])
@pytest.mark.parametrize("kind", DATA["KINDS"])
def test_nor_with_the_hardware_s_truncation(kind, shape):
    assert_as_accurate(kind, shape, None)


@on_hopper
@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_single_product_is_correctly_rounded(is_swapped):
    a, b = DATA["operands"]("Diagonal", *SHAPE)
    a, b = (b.T.copy(), a.T.copy()) if is_swapped else (a, b)
    exact = a.astype(ox.f64) @ b
    np.testing.assert_array_equal(ok.matmul(a, b, variant=SPLIT), exact.astype(ox.f32))


@on_hopper
def test_zeros_have_the_signs_that_fmas_give():
    a, b = np.full(SHAPE[:2], -0.0, ox.f32), np.ones(SHAPE[1:], ox.f32)
    assert not np.signbit(ok.matmul(a, b, variant=SPLIT)).any()
    underflowed = ok.matmul(a - 1e-30, b * 1e-30, variant=SPLIT)
    assert (np.signbit(underflowed) & (underflowed == 0)).all()


@on_hopper
def test_sums_overflow_only_where_the_products_do():
    """Rounded to bf16, each of these numbers would be larger."""
    a, b = np.zeros(SHAPE[:2], ox.f32), np.zeros(SHAPE[1:], ox.f32)
    a[:, 40], b[40] = np.nextafter(ox.f32(2**64), 0), np.nextafter(ox.f32(2**64), 0)
    a[0, 41], b[41] = 2**64, 2**63
    expected = np.full((len(a), b.shape[1]), a[0, 40] * b[40, 0])
    expected[0] = np.inf
    np.testing.assert_array_equal(ok.matmul(a, b, variant=SPLIT), expected)


@on_hopper
@pytest.mark.parametrize(
    ("variant", "orders", "shape"),
    [
        ("128x128", "FF", (70, 200, 100)),
        ("128x64-transposed", "CF", (50, 33, 131)),
        ("128x32-unaligned-ab", "CC", (21, 67, 19)),
        ("128x32-split2", "FC", (40, 130, 24)),
        ("128x32-parts", "CC", (100, 2500, 16)),
    ],
)
def test_an_epilogue_sees_each_element_once_though_some_took_f64(
    variant, orders, shape, monkeypatch
):
    monkeypatch.setattr(bf16x3, "_MAX_LISTED", 100)
    monkeypatch.setattr(heuristics, "_ranked", heuristics._ranked.__wrapped__)
    m, k, n = shape
    a = np.stack([integers(m, k), integers(m, k)[::-1]]) // (1 + k // 100)
    b = np.asarray(integers(k, n), order=orders[1])
    a = a if orders[0] == "C" else a.mT.copy().mT
    a[1, 3, -1], b[5, 7] = np.inf, np.nan
    visits = np.zeros((m, n), np.int32)

    def epilogue(value, row, col):
        ox.atomic.add(visits, (row, col), 1)
        return value + row

    with checked():
        result = ok.matmul(a, b, epilogue=epilogue, variant=f"bf16x3-{variant}")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result, a.astype(ox.f64) @ b + np.arange(m)[:, None])
    assert (visits == 2).all()


@on_hopper
def test_the_corrections_are_kept_over_a_long_k():
    assert_as_accurate("All positive", (16, 4200, 16), SPLIT)


@on_hopper
def test_a_bundle_takes_any_lengths_and_data(tmp_path):
    def product(a, b):
        return ok.matmul(a, b, variant=SPLIT)

    signature = ox.spec(ox.f32, shape=(range(16, 300), 64)), ox.spec(ox.f32, shape=(64, 40))
    ox.build(tmp_path / "f32.oxk", {product: [signature]}, targets=[rt.default_device().target])
    loaded, b = rt.load(tmp_path / "f32.oxk").product, integers(64, 40)
    for a in integers(17, 64), integers(140, 64) * ox.f32(2**-140):
        result = loaded(rt.asarray(a), rt.asarray(b)).to_numpy()
        np.testing.assert_array_equal(result, a.astype(ox.f64) @ b)


def planned(m, k, n, device=H100, **options):
    a, b = rt.placeholder((m, k), ox.f32), rt.placeholder((k, n), ox.f32)
    return plan_call(device, ok.matmul, a, b, **options)[0]


def takes_the_split(plan):
    return any(launch.kernel.__name__ == sm90.gemm_sm90.__name__ for launch, _ in plan.launches)


def test_it_is_the_default_only_where_it_is_as_accurate_and_faster():
    assert takes_the_split(planned(2048, 2048, 2048))
    assert takes_the_split(planned(64, 4096, 4096))
    assert not takes_the_split(planned(2048, 16, 2048))
    assert not takes_the_split(planned(2048, 2048, 2048, out_dtype=ox.f64))
    assert not takes_the_split(planned(2048, 2048, 2048, rt.device("cpu:sm_90a").info))


def test_scratch_memory_is_at_most_twice_the_operands():
    chance = np.random.default_rng(0)
    for m, k, n in (2 ** chance.uniform(4, 13, (300, 3))).astype(int).tolist():
        plan = planned(m, k, n)
        assert not takes_the_split(plan) or plan.workspace_bytes <= 2 * 4 * k * (m + n)
