"""`ok.topk` against a stable sort by NumPy, with every variant forced."""

import operator

import ml_dtypes
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.top_k import heuristics

from .reference import H100, T4, assert_same

slow = pytest.mark.slow
FLOATS = [ox.f8e4m3, ox.f8e5m2, ox.bf16, ox.f16, ox.f32, ox.f64]
DTYPES = [np.bool_, ox.u8, ox.i8, ox.u16, ox.i16, ox.u32, ox.i32, ox.u64, ox.i64, *FLOATS]
KINDS = ("bits", "uniform", "ascending", "descending", "few", "skewed", "special", "worst", "equal")


def drawn(kind, shape, dtype, seed=0):
    """`bits` has NaNs of any payload, and `special` and `worst` the ends of the dtype's range."""
    chance, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return chance.random(shape) < {"skewed": 0.01, "equal": 0, "worst": 0.99}.get(kind, 0.5)
    if kind == "bits":
        return chance.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if kind in ("special", "worst"):
        if dtype.kind in "iu":
            ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
        else:
            info = ml_dtypes.finfo(dtype)
            lowest = info.min if dtype == ox.f8e4m3 else -np.inf
            ends = [lowest, np.nan, -np.nan, 0.0, -0.0, info.smallest_subnormal, -lowest]
            ends = np.array(ends).astype(dtype)
        # Whole rows of the worst value tie with what pads them.
        return (
            chance.choice(ends[:2], (*shape[:-1], 1)).repeat(shape[-1], -1)
            if kind == "worst"
            else chance.choice(ends, shape)
        )
    numbers = chance.random(shape)
    numbers = {
        "uniform": numbers,
        "ascending": np.sort(numbers),
        "descending": -np.sort(-numbers),
        "few": np.floor(numbers * 3) / 3,
        "skewed": numbers**16,
        "equal": numbers * 0,
    }[kind]
    return (numbers * 120).astype(dtype)


def best_first(x, axis, largest):
    ranks = np.unique(x if x.dtype.kind in "biu" else x.astype(float), return_inverse=True)[1]
    return np.argsort((-ranks if largest else ranks).reshape(x.shape), axis, kind="stable")


def check(x, k, axis=-1, largest=True, variants=None):
    with np.errstate(invalid="ignore"):
        expected = best_first(x, axis, largest).take(range(k), axis)
    bits = f"u{x.itemsize}"
    for variant in ok.variants(ok.topk, x, k, axis):
        if variants is None or variant in variants:
            values, indices = ok.topk(x, k, axis, largest=largest, variant=variant)
            np.testing.assert_array_equal(indices, expected, f"{variant}, k={k}", strict=True)
            assert values.dtype == x.dtype
            assert_same(values.view(bits), np.take_along_axis(x, expected, axis).view(bits))


def every_kind(rows, length, dtype):
    return np.concatenate([drawn(kind, (rows, length), dtype, length) for kind in KINDS])


def test_ties_nans_and_zeros():
    x = np.array([0.0, 3, np.nan, -0.0, 3, -np.inf, -np.nan, 0.0], ox.f32)
    assert ok.topk(x, 7)[1].tolist() == [2, 6, 1, 4, 0, 3, 7]
    values, indices = ok.topk(x, 8, largest=False)
    assert indices.tolist() == [5, 0, 3, 7, 1, 4, 2, 6]
    assert np.signbit(values[:4]).tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [
        pytest.param(dtype, largest, marks=() if dtype is ox.f32 and largest else slow)
        for n, dtype in enumerate(DTYPES)
        for largest in ((True, False) if dtype in (ox.f8e4m3, ox.f32, ox.f64) else (n % 3 == 1,))
    ],
)
def test_every_dtype(dtype, largest):
    x = every_kind(3, 501, dtype)
    for k in 17, 23:
        check(x, k, -1, largest, ["rounds", "chunks"])
    if dtype is ox.f32:
        check(x, 23, -1, largest, ["radix", "sort"])
        check(x, 200, -1, largest, ["radix"])


@slow
@pytest.mark.parametrize("length", [1, 7, 64, 130, 1025])
def test_any_k_of_any_length(length):
    x = every_kind(2, length + 1, ox.f32)[:, 1:]
    for k in {1, min(length, 5), length // 17, length // 6, length // 3, length - 1, length}:
        check(x, k)


@pytest.fixture
def small_limits(monkeypatch):
    """Short rows then take the paths of long ones."""
    monkeypatch.setattr(heuristics, "HELD_BYTES", 2048)
    monkeypatch.setattr(heuristics, "STREAMING_THREADS", 256)
    monkeypatch.setattr(heuristics, "UNSPLIT_TILES", 1)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(ox.f32, True), pytest.param(ox.i64, False, marks=slow)]
)
def test_rows_that_several_ctas_share(dtype, largest, small_limits):
    for kind in KINDS:
        x = drawn(kind, (2, 21_003), dtype)
        for k in 9, 700:
            check(x, k, -1, largest, ["radix"])


@slow
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("k", [3, 300, 2000])
def test_long_rows_narrowed_twice_or_streamed(rows, k, small_limits):
    for kind in KINDS if rows == 1 else ("bits", "few"):
        check(
            drawn(kind, (rows, 5011 + 400_000 // rows**2), ox.f32), k, variants=["chunks", "radix"]
        )


@slow
def test_the_best_may_lie_in_one_chunk_or_after_the_last():
    x = np.zeros((40, 20_011), ox.f32)
    for row, start in enumerate([*range(0, 19_000, 1000), *range(19_986, 20_007)]):
        x[row, start : start + 5] = 1, 2, 2, 1, 2
    check(x, 6, variants=["chunks"])


@slow
def test_any_axis_and_strides():
    x = drawn("few", (2 * 35, 33, 37), ox.f32)[::-2].transpose(2, 0, 1)
    check(x, 2, 1)
    check(x, 2, 0, variants=["rounds"])
    check(np.broadcast_to(x[0, 0], (40, 33)), 2, 0, variants=["rounds"])


@slow
def test_under_the_race_checker(small_limits):
    with rt.Stream("cpu"), rt.check():
        check(drawn("few", (5, 100), ox.f32), 5, variants=["rounds"])
        check(drawn("few", (2, 400), ox.f32), 70, variants=["radix"])
        check(drawn("few", (1, 17_000), ox.f32), 40, variants=["radix", "chunks"])


def test_nothing_to_select():
    for shape, k, axis, result in (
        ((3, 4), 0, 1, (3, 0)),
        ((0, 4), 2, 1, (0, 2)),
        ((0,), 0, 0, (0,)),
    ):
        values, indices = ok.topk(np.zeros(shape, ox.f16), k, axis)
        assert_same(values, np.zeros(result, ox.f16))
        assert_same(indices, np.zeros(result, ox.i64))


@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        (np.ones(4), (5,), ValueError, "from 0 to the axis's length of 4, not 5"),
        (np.ones(4), (-1,), ValueError, "not -1"),
        (np.ones((0, 4)), (5,), ValueError, "not 5"),
        (np.ones(4), (2.0,), TypeError, "`k` must be an integer"),
        (np.ones(4), (True,), TypeError, "`k` must be an integer"),
        (np.ones(4), (1, 1), np.exceptions.AxisError, "axis 1"),
        (np.ones(4), (1, None), TypeError, "`axis` must be an integer"),
        (np.ones(()), (1,), np.exceptions.AxisError, "dimension 0"),
        (np.ones(4, complex), (1,), TypeError, "real floats"),
    ],
)
def test_bad_arguments(x, arguments, error, message):
    with pytest.raises(error, match=message):
        ok.topk(x, *arguments)


def test_out_may_be_strided_and_overlap_the_input():
    x = drawn("uniform", (27, 501), ox.f32)
    expected, indices = best_first(x, 1, True)[:, :23], np.zeros((23, 27), ox.i64).T
    values = np.take_along_axis(x, expected, 1)
    out = x[::-1, :23], indices
    assert all(map(operator.is_, ok.topk(x, 23, out=out, variant="chunks"), out))
    assert_same(out[0], values)
    assert_same(indices, expected)
    for wrong in indices, (indices,), (indices, indices.copy()), (values, values.copy()):
        with pytest.raises(TypeError, match="`out` must be"):
            ok.topk(x, 23, out=wrong)
    with pytest.raises(ValueError, match="the result has shape"):
        ok.topk(x, 22, out=out)


def test_cached_plans_and_graphs_see_new_values():
    x = rt.zeros((27, 501), ox.f32)
    ok.topk(x, 23, variant="chunks")
    with rt.capture() as graph:
        _, captured = ok.topk(x, 23, variant="chunks")
    for kind in "bits", "few", "ascending":
        x[...] = host = drawn(kind, x.shape, ox.f32)
        graph.replay()
        with np.errstate(invalid="ignore"):
            expected = best_first(host, 1, True)[:, :23]
        assert_same(captured.to_numpy(), expected)
        assert_same(ok.topk(x, np.int64(23), variant="chunks")[1].to_numpy(), expected)


@pytest.mark.torch
def test_tensors():
    import torch

    x = torch.randperm(27 * 501).float().reshape(27, 501)
    for ours, theirs in zip(ok.topk(x, 23), torch.topk(x, 23), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("device", [H100, T4], ids=lambda device: device.arch)
@pytest.mark.parametrize("dtype", [ox.u8, ox.bf16, ox.f32, ox.f64])
def test_scratch_memory_is_under_2_percent_of_a_large_input(dtype, device):
    for size in 2**24, 2**28, 2**33:
        for length in 64, 1000, 4096, 8191, 20_000, 128_256, 2**20 + 1, size // 3, size:
            x = rt.placeholder((size // length, length), dtype)
            for k in {1, 8, min(96, length // 2), length // 10_000}:
                for view, axis in (x, 1), (x.reshape(length, -1), 0):
                    plan, _ = plan_call(device, ok.topk, view, k, axis)
                    assert plan.workspace_bytes < 0.02 * x.size * x.dtype.itemsize, (view.shape, k)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bits", "ascending", "few", "skewed"])
@pytest.mark.parametrize("shape", [(2**22 + 5,), (64, 128_256), (1000, 4097), (50_000, 64)])
def test_large_inputs(shape, kind):
    x = drawn(kind, shape, ox.f32)
    for k in 8, shape[-1] // 40:
        check(x, k)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
@pytest.mark.parametrize("variant", ["chunks", "radix"])
def test_a_row_of_over_2_to_the_32_elements(variant):
    x, places = rt.zeros(2**32 + 1001, ox.u8), [2**32 + 1000, 2**31 + 3, 2**32 + 1, 7]
    for place, value in zip(places, (9, 8, 8, 7), strict=True):
        x[place : place + 1] = value
    values, indices = ok.topk(x, 6, variant=variant)
    assert indices.to_numpy().tolist() == [*places, 0, 1]
    assert values.to_numpy().tolist() == [9, 8, 8, 7, 0, 0]
