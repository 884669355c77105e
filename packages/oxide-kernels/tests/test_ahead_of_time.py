"""Every library function in `ox.build` and `ox.precompile`, over ranges of sizes."""

import dataclasses
import inspect
import itertools
import random

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.aot import building, tracer, traces
from oxide.codegen.aot.expressions import value_at
from oxide.codegen.aot.stored_arrays import StoredArrays
from oxide.codegen.jit import dispatcher
from oxide.codegen.jit.arguments import Spec
from oxide.codegen.target import Target
from oxide.kernels.dispatch.frame import plan_call
from oxide.runtime.bundles.program import case_key

N, FEW = range(1, 301), range(1, 4)


def f32(*shape):
    return ox.spec(ox.f32, shape=shape)


def f16(*shape):
    return ox.spec(ox.f16, shape=shape)


def layer(x, w, bias):
    product = ok.matmul(x, w.T, epilogue=lambda v, row, col: max(v + ox.f32(bias[col]), 0))
    return ok.softmax(product)


def experts(x, w, ones):
    """Group `g` is row `g + 1`."""
    return ok.grouped_matmul(x, w, ok.cumsum(ok.map(lambda _: 1, ones)))


def norms(x, weight, eps):
    return ok.rms_norm(ok.layer_norm(x, weight, weight, eps / 1e6), weight, out=x)


def sums(x):
    return ok.sum(x), ok.mean(x, 0), ok.var(x, 1), ok.prod(x, 1)


def extremes(x):
    return ok.max(x), ok.min(x), ok.argmax(x), ok.argmin(x), ok.any(x), ok.all(x)


def operators(x, y):
    weighted = ok.reduce(lambda a, b: a + b, (x, y), 0.0, transform=lambda pair: pair[0] * pair[1])
    return weighted, ok.scan(max, x, -np.inf)


def segments(x, ones):
    """Segment `i` is element `i + 1`."""
    return ok.segmented_reduce(max, x, ok.cumsum(ok.map(lambda _: 1, ones)), -np.inf)


def scans(x):
    return ok.cumsum(x, 0), ok.cumprod(x, 1)


def lookups(table, x):
    """The search is in two elements, so that the index is in range even if they are not sorted."""
    return ok.take(table, ok.searchsorted(table[:2, 0], x), 0)


def sorts(x):
    return ok.sort(x, descending=True), ok.argsort(x, key=abs)


def elementwise(x, row, gain):
    count = len(x)
    return ok.map(lambda a, b, k: (a * k + b, a / count), x, row, gain)


def attend(q, k, v):
    return ok.attention(q, k, v, causal=True)


def convolve(x, w):
    return ok.conv2d(x, w, padding=1), ok.conv2d(x.transpose(0, 3, 2, 1), w[:, :6])


def quantized(x):
    codes = ok.quantize(x, "int4", block=16)
    return codes.scales, ok.dequantize(codes), ok.dequantize(ok.quantize(x, ox.i8))


def draws(x, seed):
    options = {"seed": seed, "offset": len(x)}
    drawn = ok.random.uniform(x.shape, **options), ok.random.bernoulli(x.shape, 0.3, **options)
    return *drawn, ok.random.normal(out=x, **options)


def best(x):
    return ok.topk(x, 5, largest=False)


def binned(x):
    return ok.histogram(x, 50)


CASES = {
    layer: (f16(N, 64), f16(40, 64), f16(40)),
    experts: (f16(range(4, 301), 64), f16(3, 64, 40), f16(4)),
    norms: (f16(N, 48), f16(48), float),
    sums: (f32(N, 12),),
    extremes: (f32(range(1, 50_000)),),
    operators: (f32(long := range(1, 50_000)), f32(long)),
    segments: (f32(range(300, 50_000)), f32(N)),
    binned: (f32(range(1, 100_000)),),
    scans: (f32(N, 8),),
    lookups: (f32(range(3, 50), 8), f32(N)),
    sorts: (f32(range(1, 50_000)),),
    elementwise: (f32(N, 20), f32(20), float),
    attend: (f16(FEW, 2, keys := range(1, 140), 64), *[f16(FEW, 1, keys, 64)] * 2),
    convolve: (f16(FEW, 8, range(3, 12), 6), f16(8, 8, 3, 3)),
    quantized: (f32(N, 32),),
    draws: (f32(N), int),
    best: (f32(FEW, range(400, 601)),),
}
each_case = pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)


def drawn_sizes(signature, count):
    """The least and the greatest lengths of each range, and then random ones."""
    shapes = [each.shape for each in signature if isinstance(each, Spec)]
    ranges = {id(n): n for shape in shapes for n in shape if isinstance(n, range)}
    chance = random.Random(0)
    spread = lambda each: each[int(len(each) ** chance.random()) - 1]  # noqa: E731
    for pick in min, max, *[chance.choice, spread] * (count // 2 - 1):
        yield {name: pick(each) for name, each in ranges.items()}


def arguments(signature, sizes, make):
    def argument(each):
        if not isinstance(each, Spec):
            return each(sum(sizes.values()))
        return make([sizes.get(id(n), n) for n in each.shape], each.array.dtype)

    return [*map(argument, signature)]


def normal(shape, dtype):
    return rt.asarray(np.random.default_rng(0).normal(size=shape).astype(dtype))


def flat(result):
    return result if isinstance(result, tuple) else (result,)


def test_every_library_function_has_a_case():
    source = "".join(map(inspect.getsource, CASES))
    names = [*ok.__all__, *(f"random.{name}" for name in ok.random.__all__)]
    missing = {name for name in names if f"ok.{name}(" not in source}
    waiting = {"bincount", "nonzero", "select", "unique"}
    assert missing == {"Quantized", "block_sort", "random", "variants", *waiting}


@pytest.mark.slow
@each_case
def test_a_bundle_gives_what_the_function_does(function, tmp_path):
    signature = CASES[function]
    ox.build(tmp_path / "a.oxk", {function: [signature]}, targets=[rt.default_device().target])
    prebuilt = rt.load(tmp_path / "a.oxk")[function.__name__]
    for sizes in drawn_sizes(signature, 6):
        expected = flat(function(*arguments(signature, sizes, normal)))
        for _ in range(3):
            found = flat(prebuilt(*arguments(signature, sizes, normal)))
            for ours, theirs in zip(found, expected, strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                assert ours.strides == theirs.strides or 1 in ours.shape
                # A bundle's CPU code does not fuse, so it may round otherwise.
                step = 0 if theirs.dtype.kind != "f" else 8 * np.finfo(theirs.dtype).eps
                step *= not rt.default_device().is_gpu
                np.testing.assert_allclose(ours, theirs, rtol=step, atol=step)


@pytest.mark.slow
@each_case
def test_after_precompiling_no_size_compiles(function, monkeypatch):
    ox.precompile(function, [CASES[function]])
    monkeypatch.setattr(dispatcher.Kernel, "_compile", None)
    for sizes in drawn_sizes(CASES[function], 12):
        for _ in range(2):
            assert flat(function(*arguments(CASES[function], sizes, normal)))


def launches_at(tree, point):
    while tree.parts:
        tree = tree.parts[case_key(value_at(tree.expression, point))]
    for step in tree.outcome.steps:
        if isinstance(step, tracer.Call):
            yield from launches_at(step.tree, point)
        elif isinstance(step, tracer.TracedLaunch):
            yield step.kernel, tuple(value_at(each, point) for each in step.extents[:6])


WIDE = range(1, 2**27)
LARGE_CASES = [
    (layer, (f16(range(1, 257), 4096), f16(1024, 4096), f16(1024))),
    (norms, (f16(range(1, 200), width := range(1, 40_000)), f16(width), float)),
    (sums, (f32(range(1, 2**20), 100),)),
    (extremes, (f32(WIDE),)),
    (operators, (f32(WIDE), f32(WIDE))),
    (elementwise, (f32(range(1, 2**17), columns := range(1, 5000)), f32(columns), float)),
    (attend, (f16(FEW, 8, keys := range(1, 9000), 128), *[f16(FEW, 2, keys, 128)] * 2)),
    (quantized, (f32(range(1, 2**16), 4096),)),
    (best, (f32(64, range(2**14, 2**18)),)),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "signature"), LARGE_CASES, ids=[f.__name__ for f, _ in LARGE_CASES]
)
def test_a_trace_has_the_planners_launches_on_any_number_of_multiprocessors(function, signature):
    machine = building._machine(Target.named("sm_90a"))
    machine = machine._replace(tabulating=machine.tabulating._replace(choices=None))
    trace = traces.trace(function, signature, machine, StoredArrays(keeps_values=True))
    # A planner that takes a length's exact value would have a case for each.
    assert len([*trace.launches()]) < 1000
    # The matmul's cost model is tabulated only for the usual cards.
    counts = machine.tabulating.sm_counts if function is layer else (132, 1, 7, 114, 141)
    for sizes, count in zip(drawn_sizes(signature, 60), itertools.cycle(counts)):
        given = arguments(signature, sizes, rt.placeholder)
        numbers = [count, *sizes.values(), *(each for each in given if type(each) is float)]
        point = dict(zip(trace.signature.variables, numbers, strict=True))
        device = dataclasses.replace(machine.device.info, sm_count=count)
        plan, _ = plan_call(device, function, *given)
        expected = [(launch.kernel, (*launch.grid, *launch.block)) for launch, _ in plan.launches]
        assert [*launches_at(trace.tree, point)] == expected, (sizes, count)


def test_a_call_that_recurs_is_explored_once():
    def deep(x, weights):
        for weight in weights:
            x = ok.rms_norm(x, weight)
        return x

    def launches(depth):
        signature = f16(range(1, 4097), 512), [f16(512)] * depth
        machine = building._machine(Target.named("sm_90a"))
        return len([*traces.trace(deep, signature, machine, StoredArrays(True)).launches()])

    assert launches(20) == launches(1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": "int4", "block": 8}, {"dtype": ox.i8}])
def test_quantised_weights_are_arguments_and_results(options, tmp_path):
    def again(codes):
        return ok.quantize(ok.dequantize(codes), **options)

    first, second = (ok.quantize(normal((3, 16), ox.f32).to_numpy() * k, **options) for k in (1, 2))
    ox.build(tmp_path / "a.oxk", {again: [(first,)]}, targets=[rt.default_device().target])
    found = rt.load(tmp_path / "a.oxk").again(second)
    np.testing.assert_array_equal(ok.dequantize(found), ok.dequantize(again(second)))


def test_a_named_variant_and_the_librarys_errors_are_kept(tmp_path):
    def product(a, b):
        return ok.matmul(a, b, variant="tiled-64x64")

    signature = f32(range(2, 5), range(16, 18)), f32(range(16, 18), 4)
    ox.build(tmp_path / "a.oxk", {product: [signature]}, targets=[rt.default_device().target])
    prebuilt = rt.load(tmp_path / "a.oxk").product
    a, b = np.ones((3, 16), np.float32), np.ones((17, 4), np.float32)
    assert prebuilt(a, b[:16]).tolist() == [[16] * 4] * 3
    with pytest.raises(ValueError, match=r"cannot multiply shapes \(3, 16\) and \(17, 4\)"):
        prebuilt(a, b)


@pytest.mark.slow
def test_a_models_projections_share_a_few_kernels():
    """Llama-3-8B's, fused and not, for up to 4,096 tokens."""
    device, kernels = rt.DeviceInfo("sm_90a", 132), set()
    widths = (4096, 1024, 6144, 14336, 28672)
    for k, n in (*((4096, n) for n in widths), (14336, 4096)):
        weights = rt.placeholder((n, k), ox.bf16)
        for m in (*range(1, 256), *range(256, 4097, 16)):
            plan, _ = plan_call(device, ok.matmul, rt.placeholder((m, k), ox.bf16), weights.T)
            kernels |= {
                (at.kernel, at.kernel.describe_call(args, {})[0]) for at, args in plan.launches
            }
    assert len(kernels) <= 16


@pytest.mark.slow
def test_one_bundle_runs_on_any_number_of_multiprocessors(tmp_path, monkeypatch):
    """The scan's grid must be resident all at once, so a plan for too many would be refused."""

    def running_totals(x):
        return ok.cumsum(x), x.device.sm_count

    device, machine = rt.device("cpu:sm_80"), building._machine
    monkeypatch.setattr(building, "_machine", lambda t: machine(t)._replace(sm_counts=range(1, 9)))
    signature = (ox.spec(ox.i64, shape=(range(50_000, 60_000),)),)
    ox.build(tmp_path / "a.oxk", {running_totals: [signature]}, targets=[device.target])
    x = np.arange(54_321) % 7
    for count in 1, 3, 7, 20:
        monkeypatch.setattr(device, "sm_count", count)
        totals, planned = rt.load(tmp_path / "a.oxk").running_totals(rt.asarray(x, device))
        np.testing.assert_array_equal(totals, np.cumsum(x))
        assert planned == min(count, 8)
