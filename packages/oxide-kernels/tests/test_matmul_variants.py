"""Every variant of `matmul` against NumPy, over shapes, dtypes and layouts."""

import contextlib
import os

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

from .reference import assert_same, integers

pytestmark = pytest.mark.slow

TRIALS = int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "9"))
SHARDS = 4


def exact(a, b, dtype):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(dtype)


def checked():
    """A GPU runs the real thing."""
    return contextlib.nullcontext() if rt.default_device().is_gpu else rt.check()


def variants_of(rows, k, cols):
    a, b = np.zeros((rows, k), ox.bf16), np.zeros((k, cols), ox.bf16)
    return dict.fromkeys(ok.variants(ok.matmul, a, b), (rows, k, cols))


VARIANTS = variants_of(3, 600, 72) | variants_of(72, 300, 3) | variants_of(136, 72, 200)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "-parts" not in name])
def test_each_variant_with_ragged_edges(variant):
    rows, k, cols = VARIANTS[variant]
    a, b = integers((rows, k), ox.bf16), integers((k, cols), ox.bf16, seed=1)
    with checked():
        assert_same(ok.matmul(a, b, variant=variant), exact(a, b, ox.bf16))


@pytest.mark.parametrize(
    ("variant", "dtype", "shape"),
    [
        pytest.param("wgmma-128x64", ox.bf16, (70, 40, 72), marks=pytest.mark.needs("wgmma")),
        pytest.param("wgmma-64x64-split2", ox.i8, (70, 300, 72), marks=pytest.mark.needs("wgmma")),
        pytest.param(
            "wgmma-64x16-transposed", ox.f16, (9, 40, 72), marks=pytest.mark.needs("wgmma")
        ),
        pytest.param("wgmma-64x128-parts", ox.f16, (9, 600, 75), marks=pytest.mark.needs("wgmma")),
        pytest.param("mma-64x64", ox.f64, (70, 40, 72), marks=pytest.mark.needs("async_copy")),
        pytest.param("tma-128x128", ox.f64, (130, 120, 72), marks=pytest.mark.needs("wgmma")),
        pytest.param("tma-128x64", ox.f64, (70, 40, 72), marks=pytest.mark.needs("wgmma")),
        ("tiled-64x64-parts", ox.f32, (5, 1100, 7)),
        ("thin", ox.u8, (1, 70, 9)),
        ("thin-transposed", ox.f32, (9, 70, 1)),
        ("direct", ox.i16, (5, 300, 7)),
        ("short-4x4", ox.f16, (9, 7, 10)),
        ("short-1x4", ox.f64, (3, 8, 12)),
        ("skinny-warps-16x8", ox.f32, (19, 2000, 3)),
    ],
)
def test_the_epilogue_sees_each_element_of_a_batch_once(variant, dtype, shape):
    rows, k, cols = shape
    a, b = integers((2, rows, k), dtype), integers((k, cols), dtype, seed=1)
    bias, visits = np.arange(cols, dtype=np.int16), np.zeros((rows, cols), np.int32)

    def epilogue(value, row, col):
        ox.atomic.add(visits, (row, col), 1)
        return max(ox.f64(value), 0) + bias[col] - row

    with checked():
        result = ok.matmul(a, b, out_dtype=ox.f16, epilogue=epilogue, variant=variant)
    sums = exact(a, b, ox.f64)
    assert_same(result, (np.maximum(sums, 0) + bias - np.arange(rows)[:, None]).astype(ox.f16))
    assert (visits == 2).all()


@pytest.mark.gpu
@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    "variant", [name for name in VARIANTS if name.startswith("wgmma") and "-parts" not in name]
)
def test_each_variant_when_the_whole_gpu_is_busy(variant):
    for rows, k, cols in (1025, 1024, 2051), (48, 2048, 8193), (8193, 2048, 48):
        a, b = integers((rows, k), ox.f16), integers((cols, k), ox.f16, seed=1).T
        there = rt.asarray(a), rt.asarray(b)
        if variant in ok.variants(ok.matmul, *there):
            expected = (a.astype(ox.f32) @ b.astype(ox.f32)).astype(ox.f16)
            assert_same(ok.matmul(*there, variant=variant).to_numpy(), expected)
            return
    pytest.fail("it is offered for none of these shapes")


@pytest.mark.needs("wgmma")
def test_fp8_with_odd_and_even_numbers_of_k_tiles():
    for k in (112, 240, 368, 496, 624):
        a, b = integers((130, k), ox.f8e4m3), integers((72, k), ox.f8e4m3, seed=1).T
        assert_same(ok.matmul(a, b, variant="wgmma-128x128"), exact(a, b, ox.bf16))


@pytest.mark.gpu
@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("variant", ["tma-128x64", "tma-128x128"])
def test_no_stage_is_refilled_under_a_load_that_is_still_in_flight(variant):
    """With no fence before a pipeline's arrival, most runs of the first had some wrong elements."""
    a, b = integers((4096, 4096), ox.f64), integers((4096, 4096), ox.f64, seed=1)
    there, expected = (rt.asarray(a), rt.asarray(b)), a @ b
    for _ in range(5):
        assert np.array_equal(ok.matmul(*there, variant=variant).to_numpy(), expected)


def laid_out(random, x):
    """A device array with the same values, and random strides and alignment."""
    order = random.permutation(x.ndim) if random.integers(2) else np.arange(x.ndim)
    steps, skip = random.choice([1, 1, 1, 1, -1, 2], x.ndim), int(random.integers(4) == 0)
    memory = rt.zeros([x.shape[n] * abs(steps[n]) + skip for n in order], x.dtype)
    view = memory.transpose(np.argsort(order))[(slice(skip, None),) * x.ndim]
    view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view


DTYPES = [ox.bf16, ox.f16, ox.f8e4m3, ox.i8, ox.u8, ox.f32, ox.f32, ox.f64, ox.i64]


@pytest.mark.timeout(0)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_products(shard):
    for trial in range(shard, TRIALS, SHARDS):
        random = np.random.default_rng(trial)
        rows, cols = random.choice([1, 2, 4, 17, 64, 80, 130], 2)
        k, dtype = (
            random.choice([1, 7, 64, 200, 1100 if rows * cols < 1000 else 130]),
            DTYPES[trial % len(DTYPES)],
        )
        batch = random.choice([1, 2, 3], random.choice([0, 0, 1, 2]))
        of_a, of_b = ([n if random.integers(3) else 1 for n in batch] for _ in range(2))
        a = integers((*of_a, rows, k), dtype, trial)
        b = integers((*of_b[random.integers(2) :], k, cols), dtype, trial + 1)
        natural = {ox.f8e4m3: ox.bf16, ox.i8: ox.i32}.get(dtype, dtype)
        expected = exact(a, b, natural)
        arrays, options = [laid_out(random, x) for x in (a, b)], {}
        options["precision"] = random.choice(["highest", "tf32"]).item()
        names = ok.variants(ok.matmul, *arrays, **options)
        name = names[random.integers(len(names)) if trial % 3 else 0]
        out = laid_out(random, np.ones_like(expected))
        with checked():
            ok.matmul(*arrays, out=out, variant=name, **options)
        np.testing.assert_array_equal(out, expected, f"trial {trial}, {name}")
