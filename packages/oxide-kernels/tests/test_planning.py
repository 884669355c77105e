"""Every library function is planned with no arrays, for GPUs that are not there."""

import operator

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.frontend.flow import loops
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.matmul import heuristics

from .reference import A100, H100, T4

X = rt.placeholder((2**15, 2**15), ox.bf16)
ROW, SMALL = X[0], X[:64, :4096]
HEADS = rt.placeholder((8, 32, 2**14, 128), ox.bf16)
IMAGES = rt.placeholder((4096, 56, 56, 64), ox.f16).transpose(0, 3, 1, 2)
FILTERS = rt.placeholder((128, 64, 3, 3), ox.f16)
CODES, SCALES = rt.placeholder(X.shape, ox.i8), rt.placeholder((2**15, 2**8), ox.f32)
EXPERTS, OFFSETS = rt.placeholder((8, 2**15, 64), ox.bf16), rt.placeholder((9,), ox.i32)

CALLS = {
    "all": (lambda: ok.all(X), (), bool),
    "any": (lambda: ok.any(X, 0), ROW.shape, bool),
    "argmax": (lambda: ok.argmax(X, 1), ROW.shape, ox.i64),
    "argmin": (lambda: ok.argmin(X), (), ox.i64),
    "argsort": (lambda: ok.argsort(X, None), (X.size,), ox.i64),
    "attention": (lambda: ok.attention(HEADS, HEADS, HEADS, causal=True), HEADS.shape, ox.bf16),
    "bernoulli": (lambda: ok.random.bernoulli(2**40, seed=1), (2**40,), bool),
    "bincount": (lambda: ok.bincount(CODES[0], ROW, 300), (300,), ox.f64),
    "conv2d": (lambda: ok.conv2d(IMAGES, FILTERS, padding=1), (4096, 128, 56, 56), ox.f16),
    "cumprod": (lambda: ok.cumprod(X, 0), X.shape, ox.bf16),
    "cumsum": (lambda: ok.cumsum(X), (X.size,), ox.bf16),
    "dequantize": (lambda: ok.dequantize(ok.Quantized(CODES, SCALES, block=128)), X.shape, ox.f32),
    "grouped_matmul": (lambda: ok.grouped_matmul(X, EXPERTS, OFFSETS), (2**15, 64), ox.bf16),
    "histogram": (lambda: ok.histogram(X, 50)[1], (51,), ox.bf16),
    "layer_norm": (lambda: ok.layer_norm(X, ROW, ROW), X.shape, ox.bf16),
    "map": (lambda: ok.map(operator.add, X.T, ROW), X.shape, ox.bf16),
    "matmul": (lambda: ok.matmul(X, X.T, epilogue=lambda v, i, j: v + ROW[j]), X.shape, ox.bf16),
    "max": (lambda: ok.max(X, 1), ROW.shape, ox.bf16),
    "mean": (lambda: ok.mean(X.T, 0), ROW.shape, ox.bf16),
    "min": (lambda: ok.min(X[::2, 1:]), (), ox.bf16),
    "nonzero": (lambda: ok.nonzero(X, variant="whole")[1], (X.size,), ox.i64),
    "normal": (lambda: ok.random.normal(seed=1, out=X), X.shape, ox.bf16),
    "prod": (lambda: ok.prod(X), (), ox.bf16),
    "quantize": (lambda: ok.quantize(X, "int4").values, (2**15, 2**14), ox.u8),
    "reduce": (lambda: ok.reduce(operator.add, SCALES, 0.0), (), ox.f32),
    "rms_norm": (lambda: ok.rms_norm(X, ROW), X.shape, ox.bf16),
    "scan": (lambda: ok.scan(operator.add, SCALES, 0.0, axis=1), SCALES.shape, ox.f32),
    "searchsorted": (lambda: ok.searchsorted(ROW, X), X.shape, ox.i64),
    "segmented_reduce": (lambda: ok.segmented_reduce(max, ROW, OFFSETS, 0), (8,), ox.bf16),
    "select": (lambda: ok.select(bool, X, variant="whole"), (X.size,), ox.bf16),
    "softmax": (lambda: ok.softmax(X, out=X), X.shape, ox.bf16),
    "sort": (lambda: ok.sort(X[:4096], 0), (4096, 2**15), ox.bf16),
    "sum": (lambda: ok.sum(X, 0), ROW.shape, ox.bf16),
    "take": (lambda: ok.take(X, OFFSETS, 0), (9, 2**15), ox.bf16),
    "topk": (lambda: ok.topk(X, 40)[1], (2**15, 40), ox.i64),
    "uniform": (lambda: ok.random.uniform(X.shape, seed=1), X.shape, ox.f32),
    "unique": (lambda: ok.unique(ROW, True)[1], ROW.shape, ox.i64),
    "var": (lambda: ok.var(X), (), ox.bf16),
}

every_device = pytest.mark.parametrize("device", [H100, A100, T4], ids=lambda device: device.arch)


@pytest.fixture
def no_device(monkeypatch):
    def fail(*args, **kwargs):
        pytest.fail("planning used a device")

    for name in "empty", "empty_like", "zeros", "zeros_like", "device", "current_device":
        monkeypatch.setattr(rt, name, fail)
    monkeypatch.setattr(rt, "multiprocessors", fail)
    monkeypatch.setattr(rt.Launch, "__call__", fail)


def outline(plan):
    launches = [(launch.kernel, launch.grid, launch.block) for launch, _ in plan.launches]
    return launches, [(view.form, zeroed) for view, zeroed in plan.workspaces]


def test_every_function_has_a_case():
    others = {"Quantized", "block_sort", "random", "variants"}
    assert set(CALLS) == {*ok.__all__, *ok.random.__all__} - others


@every_device
@pytest.mark.parametrize("name", CALLS)
def test_a_plan_follows_from_layouts_and_the_description_alone(name, device, no_device):
    function, shape, dtype = CALLS[name]
    plan, result = plan_call(device, function)
    assert (result.shape, result.dtype) == (shape, dtype)
    assert plan.launches
    assert outline(plan_call(device, function)[0]) == outline(plan)


def test_a_persistent_grid_has_a_cta_for_each_sm_of_the_description(no_device):
    for sm_count in 78, 114, 132:
        plan, _ = plan_call(rt.DeviceInfo("sm_90a", sm_count), CALLS["attention"][0])
        assert [launch.grid for launch, _ in plan.launches] == [(sm_count, 1, 1)]


@every_device
def test_several_calls_make_one_plan_that_compiles_for_the_target(device):
    def layer(x):
        return ok.dequantize(ok.quantize(ok.softmax(x), ox.i8, block=128))

    plan, result = plan_call(device, layer, SMALL)
    assert result.shape == SMALL.shape
    compiled = plan.compile()
    assert len(compiled) == 3
    assert all(f".target {device.arch}" in kernel.ptx for kernel in compiled)


def test_an_out_that_overlaps_an_input_is_staged_in_workspace():
    a, apart = SMALL[:, :64], SMALL[:, 64:128]
    direct, staged = (plan_call(A100, ok.matmul, a, a, out=out)[0] for out in (apart, a))
    assert staged.workspace_bytes - direct.workspace_bytes == 64 * 64 * 2
    assert len(staged.launches) == len(direct.launches) + 1


def test_a_dry_run_writes_nothing_even_if_the_call_is_in_the_plan_cache():
    x, out = rt.asarray(np.ones(8, ox.f32)), rt.zeros(8, ox.f32)
    for _ in range(3):
        ok.cumsum(x, out=out)
    out[...] = 0
    assert plan_call(rt.default_device().info, ok.cumsum, x, out=out)[0].launches
    assert not out.to_numpy().any()


def test_a_dry_run_raises_as_the_call_does_and_then_ends():
    with pytest.raises(ValueError, match="`out` has shape"):
        plan_call(T4, ok.cumsum, X, out=ROW)
    assert ok.sum([1, 2]) == 3
    with pytest.raises(rt.LaunchError, match="a placeholder has no memory"):
        ok.sum(X)


def test_variants_needs_a_function_that_passes_variant_on():
    with pytest.raises(TypeError, match="does not pass `variant`"):
        ok.variants(lambda variant: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul", "conv2d", "attention"])
def test_the_frontend_evaluates_each_pipelined_loop_once(name, monkeypatch):
    """Each discarded attempt at a mainloop would add a tenth or more to a cold start."""
    attempts, attempt = [], loops._Loop._attempt

    def counted(loop):
        attempts.append((loop.cx.location.function, is_settled := attempt(loop)))
        return is_settled

    monkeypatch.setenv("OXIDE_CACHE_SIZE", "0")
    monkeypatch.setattr(loops._Loop, "_attempt", counted)
    for launch, args in plan_call(H100, CALLS[name][0])[0].launches:
        monkeypatch.setattr(launch.kernel, "_specializations", {})
        launch.kernel.compile(*args, target=H100.arch)
    schedulers = [is_settled for function, is_settled in attempts if "tiles" in function]
    assert len(schedulers) >= 2
    assert all(schedulers)


@pytest.mark.parametrize("n", [75187, 75190, 3000, 4096])
def test_the_matmuls_cost_models_see_the_alignment_of_long_lengths(n, monkeypatch, no_device):
    seen, rank = [], heuristics._ranked
    monkeypatch.setattr(heuristics, "_ranked", lambda each: seen.append(each.mnk) or rank(each))
    plan_call(
        H100, ok.matmul, rt.placeholder((64, 4088), ox.f16), rt.placeholder((4088, n), ox.f16)
    )
    for length, exact in zip(seen[0][1:], (n, 4088), strict=True):
        assert exact <= length < 1.01 * exact
        assert np.gcd(length, 128) == np.gcd(exact, 128)
