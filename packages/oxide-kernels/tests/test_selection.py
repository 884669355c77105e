"""`select`, `nonzero` and `unique` against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import plan_cache
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.selection import api, heuristics

from .reference import H100, assert_same, normal

VARIANTS = "whole", "sampled"
REALS = (bool, ox.i8, ox.u16, ox.i32, ox.u64, ox.f8e4m3, ox.f8e5m2, ox.bf16, ox.f16, ox.f32, ox.f64)
SPECIAL = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 1, -1, 0.5, 2**-9])


def is_positive(v):
    return v > 0


def drawn(shape, dtype, seed=0):
    """Few values, and the dtype's extremes among them."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return rng.choice(np.array([info.min, info.max, info.max - 1, 0, 0, 1, 7], dtype), shape)
    return rng.choice(np.array([0, 0, 1]) if dtype.kind == "b" else SPECIAL, shape).astype(dtype)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert_same(*(np.ascontiguousarray(x).view(ox.u8) for x in (found, expected)))


def check_all(x, variant, put=np.asarray):
    wide = x if x.dtype.kind in "biu" else x.astype(float)
    assert_same_bits(np.asarray(ok.select(is_positive, put(x), variant=variant)), x[wide > 0])
    for found, expected in zip(ok.nonzero(put(x), variant=variant), wide.nonzero(), strict=True):
        assert_same(np.asarray(found), expected)
    _, firsts, counts = np.unique(wide, return_index=True, return_counts=True)
    values, counted = ok.unique(put(x), True, variant=variant)
    assert_same_bits(np.asarray(values), x.ravel()[firsts])
    assert_same(np.asarray(counted), counts)


@pytest.mark.slow
def test_signed_zeros_and_nans():
    x = np.array([[3, -0.0, np.nan], [0.0, -np.nan, 3]], ox.f32)
    assert_same(ok.select(is_positive, x), np.array([3, 3], ox.f32))
    assert_same(ok.nonzero(x), np.nonzero(x))
    assert_same_bits(ok.unique(x), np.array([-0.0, 3, np.nan], ox.f32))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", REALS)
def test_every_dtype(dtype):
    check_all(drawn(2500, dtype), "whole")


@pytest.mark.slow
@settings(max_examples=25)
@given(
    length=st.one_of(st.integers(0, 70), st.integers(8190, 8194), st.integers(0, 40_000)),
    share=st.sampled_from([0, 0.001, 0.5, 0.999, 1]),
    is_sorted=st.booleans(),
    variant=st.sampled_from(VARIANTS),
)
def test_any_length_and_share(length, share, is_sorted, variant):
    rng = np.random.default_rng(length)
    x = (rng.integers(1, 9000, length) * (rng.random(length) < share)).astype(ox.i32)
    check_all(np.sort(x) if is_sorted else x, variant, rt.asarray)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_75", "sm_90a"])
@pytest.mark.parametrize("dtype", [ox.i8, ox.f32])
def test_each_cta_goes_round_its_pipeline(chip, dtype, monkeypatch):
    monkeypatch.setattr(rt, "multiprocessors", lambda *views, **options: 2)
    x = (normal(300_001, ox.f32) * 3 + np.linspace(-12, 12, 300_001)).astype(dtype)
    there = rt.asarray(x, f"cpu:{chip}")
    assert_same(ok.select(is_positive, there).to_numpy(), x[x > 0])


@pytest.mark.slow
def test_any_layout():
    x = drawn((9, 40, 31), ox.f32)
    for view in x.T, x[::-2, 1:, ::3], x.ravel()[1:], np.broadcast_to(x[0, 0], (300, 31)):
        assert_same(ok.select(is_positive, view, variant="sampled"), view[view > 0])
        assert_same(ok.nonzero(view), np.nonzero(view))
    assert_same(ok.unique(x.T), np.unique(x))


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "length"), [("sm_75", 15_001), ("sm_90a", 115_000)])
def test_under_the_checker(chip, length, monkeypatch):
    monkeypatch.setattr(rt, "multiprocessors", lambda *views, **options: 2)
    x = normal(length, ox.f32)
    with rt.Stream(f"cpu:{chip}"), rt.check():
        assert_same(ok.select(is_positive, x, variant="sampled"), x[x > 0])
        if chip == "sm_90a":
            check_all(drawn(900, ox.f32), "whole")


@pytest.mark.slow
def test_complex_numbers():
    x = np.array([0, 1j, -2, 0, 3 + 4j], ox.c128)
    assert_same(ok.select(lambda z: abs(z) > 1, x), x[abs(x) > 1])
    assert_same(ok.nonzero(x), np.nonzero(x))


def test_no_elements_and_no_axes():
    empty = np.zeros((3, 0), ox.f32)
    for variant in VARIANTS:
        check_all(empty, variant)
    assert_same(ok.select(is_positive, ox.f32(2)), np.array([2], ox.f32))
    with pytest.raises(ValueError, match="at least one axis"):
        ok.nonzero(1)


def test_a_predicate_sees_only_elements_and_its_fault_is_raised():
    def divides_12(v):
        return 12 // v * v == 12

    assert ok.select(divides_12, rt.asarray([5, 4, 3, 7])).to_numpy().tolist() == [4, 3]
    with pytest.raises(ZeroDivisionError):
        ok.select(divides_12, rt.asarray([5, 0, 3, 7]))


@pytest.mark.slow
def test_a_predicate_that_changes_its_answers_still_gives_elements_in_order():
    x = np.arange(1, 30_000, dtype=ox.i32)
    found = ok.select(lambda v: (int(ox.clock()) >> 6 ^ int(v)) & 1, x, variant="sampled")
    assert 0 < len(found) < len(x)
    assert (np.diff(found) > 0).all()
    assert np.isin(found, x).all()


@pytest.mark.parametrize("estimate", [0, 1, 999, 10_000])
def test_a_wrong_estimate_changes_no_result_and_wastes_no_memory(estimate, monkeypatch):
    monkeypatch.setattr(heuristics, "capacity", lambda *_: estimate)
    x = normal(10_000, ox.f32)
    found = ok.select(is_positive, x, variant="sampled")
    assert_same(found, x[x > 0])
    assert found.base is None


@pytest.mark.parametrize(
    "keeps", [lambda i: i % 16 == 0, lambda i: i % 16 != 3, lambda i: i > 2**19, lambda i: i < 40]
)
def test_a_sample_bounds_periodic_and_sorted_data_closely(keeps, monkeypatch):
    lengths, call = [], api.call

    def noted(*args, length=None, **options):
        if length is None:
            return call(*args, **options)
        lengths.append(length)
        raise StopIteration

    monkeypatch.setattr(api, "call", noted)
    x = keeps(np.arange(2**21))
    with pytest.raises(StopIteration):
        ok.nonzero(x, variant="sampled")
    assert 0 <= lengths[0] - x.sum() < x.size / 100


@pytest.mark.parametrize("dtype", [ox.u8, ox.f32, ox.f64])
def test_a_large_input_takes_little_scratch_memory(dtype):
    x = rt.placeholder(2**27, dtype)
    plan, result = plan_call(H100, ok.select, is_positive, x)
    spare = result.size - x.size // 2  # A dry run's sample has found half.
    assert plan.workspace_bytes + spare * x.dtype.itemsize < x.size * x.dtype.itemsize / 100


def test_a_new_count_or_threshold_array_needs_no_new_plan(monkeypatch):
    x = normal(3000, ox.f32)
    there = rt.asarray(x)

    def above(threshold):
        limit = rt.asarray(np.array([threshold], ox.f32))
        return ok.select(lambda v: v > limit[0], there, variant="sampled").to_numpy()

    above(0), above(0)
    monkeypatch.setattr(plan_cache, "Lookup", None)
    for threshold in -9, 1, 2.5, 9:
        assert_same(above(threshold), x[x > threshold])


def test_what_is_refused():
    x = np.ones(4, ox.f32)
    assert ok.variants(ok.unique, x) == VARIANTS
    with pytest.raises(ValueError, match="no variant"):
        ok.nonzero(x, variant="fastest")
    with pytest.raises(TypeError, match="must be a function"):
        ok.select(x > 0, x)
    with pytest.raises(TypeError, match="one bool or number"):
        ok.select(lambda v: (v, v), x)
    with pytest.raises(TypeError, match="real floats"):
        ok.unique(x.astype(complex))
    for name, function in {
        "select": lambda x: ok.select(is_positive, x),
        "nonzero": lambda x: ok.nonzero(x),
        "unique": lambda x: ok.unique(x),
    }.items():
        with rt.capture(), pytest.raises(rt.CaptureError, match=f"ok.{name}"):
            function(x)
        with pytest.raises(ox.CompileError, match=f"ok.{name}"):
            ox.precompile(function, [(x,)])


@pytest.mark.torch
def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor([2.0, 0, -1, 2] * 50, device=str(rt.default_device()))
    for _ in range(3):
        assert torch.equal(ok.select(is_positive, x), x[x > 0])
        assert torch.equal(ok.nonzero(x, variant="sampled")[0], x.nonzero()[:, 0])
        assert all(map(torch.equal, ok.unique(x, True), x.unique(return_counts=True)))
    with pytest.raises(RuntimeError, match="requires grad"):
        ok.nonzero(x.requires_grad_())


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_large_input(variant):
    x = np.random.default_rng(0).integers(-(2**20), 2**20, 2**25 + 5, ox.i32)
    check_all(x, variant, rt.asarray)
    assert_same(ok.select(is_positive, x, variant=variant), x[x > 0])


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    size, marked = 2**32 + 2**20 + 3, [5, 2**31 + 1, 2**32 + 7]
    x = rt.zeros(size, ox.u8)
    for value, at in enumerate(marked, 1):
        x[at] = value
    assert ok.nonzero(x)[0].to_numpy().tolist() == marked
    kept = ok.select(lambda v: v != 1, x)
    assert len(kept) == size - 1
    assert ok.nonzero(kept)[0].to_numpy().tolist() == [at - 1 for at in marked[1:]]
    assert ok.take(x, [*marked, -1]).to_numpy().tolist() == [1, 2, 3, 0]
