"""Autograd must learn of every write, and the library must drop no gradient in silence."""

import dataclasses
import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import plan_cache
from oxide.runtime.interop import torch_tensors
from oxide.runtime.launching.fast_path import PlanCache

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

BIAS = None
REPEATS = 5
"""Enough calls to reach every path that repeats an earlier one."""


@functools.cache
def origin_like_cudas():
    class OnCpuDevice(torch_tensors._TorchStorage):
        has_current_stream = True

        def current_handle(self):
            return 0

        def library_queue(self):
            return self.device._backend.default_queue

    storage = OnCpuDevice(None)
    storage.device = rt.default_device()
    return storage


@pytest.fixture
def on_device(monkeypatch):
    """With no GPU, CPU tensors pass for the CPU device's, and so take CUDA tensors' quick paths."""
    if rt.default_device().is_gpu:
        return functools.partial(torch.full, device="cuda")
    for routines in ("_plain", "_custom"):  # They would outlive the pretence.
        monkeypatch.setattr(plan_cache, routines, rt.BoundedCache(64))
    monkeypatch.setattr(double, "_plans", PlanCache())
    monkeypatch.setattr(torch_tensors, "_host_storage", origin_like_cudas)
    return torch.full


@pytest.fixture(params=["host", "device"])
def full(request):
    return torch.full if request.param == "host" else request.getfixturevalue("on_device")


@ox.kernel
def double(x: ox.Array, unwritten: ox.Mut, out: ox.Disjoint):
    for i in ox.grid_stride(len(out)):
        out[i] = x[i] + unwritten[i]


@dataclasses.dataclass
class Arrays:
    sources: tuple
    out: object


@ox.kernel
def nested(arrays):
    for i in ox.grid_stride(len(arrays.out)):
        arrays.out[i] = sum(x[i] for x in arrays.sources)


def captured(work):
    with rt.capture() as graph:
        work()
    return graph.replay


def checked(x, y, out):
    def call():
        with rt.check():
            double.over(4)(x, y, out)

    return call


def prepared(*arrays):
    launch = double.over(4).prepare(*arrays)
    return lambda: launch(*map(rt.view, arrays))


def lent(x, y, out):
    def call():
        with rt.lend([x, y, out]) as arrays:
            double.over(4)(*arrays)

    return call


def assigned(out):
    with rt.lend(out) as lent:
        rt.asarray(lent)[:2] = 7


def tuned(*arrays):
    kernel = ox.autotune({"block": [32, 64]})(double)
    return lambda: kernel.over(4)(*arrays)


WRITES = {
    "plain": lambda *arrays: lambda: double.over(4)(*arrays),
    "keywords": lambda x, y, out: lambda: double[1, 4](x, y, out=out),
    "stream": lambda *arrays: lambda: double.over(4, stream=rt.Stream())(*arrays),
    "slice": lambda x, y, out: lambda: double.over(4)(x[:], y, out[:]),
    "nested": lambda x, y, out: lambda: nested.over(4)(Arrays((x, y), out)),
    "bound": lambda *arrays: double.over(4).bind(*arrays),
    "prepared": prepared,
    "tuned": tuned,
    "checked": checked,
    "lent": lent,
    "graph": lambda *arrays: captured(lambda: double.over(4)(*arrays)),
    "library": lambda x, y, out: lambda: ok.cumsum(x, out=out),
    "library in place": lambda x, y, out: lambda: ok.cumsum(out, out=out),
    "library with a function": lambda x, y, out: lambda: ok.scan(max, x, 0.0, out=out),
    "library in a graph": lambda x, y, out: captured(lambda: ok.cumsum(x, out=out)),
    "copy": lambda x, y, out: lambda: rt.copy(out, x),
    "copy from the host": lambda x, y, out: lambda: rt.copy_async(out, np.ones(4, np.float32)),
    "copy from a device": lambda x, y, out: lambda: rt.copy(out, rt.zeros(4, np.float32)),
    "copy in a graph": lambda x, y, out: captured(lambda: rt.copy(out, x)),
    "assignment": lambda x, y, out: lambda: assigned(out),
    "random": lambda x, y, out: lambda: ok.random.uniform(seed=1, out=out),
}


def assert_only_the_last_is_marked(write, arrays):
    for _ in range(REPEATS):
        before = [array._version for array in arrays]
        write()
        raised = [array._version > old for array, old in zip(arrays, before, strict=True)]
        assert raised == [False] * (len(arrays) - 1) + [True]


@pytest.mark.parametrize("how", WRITES)
def test_a_write_raises_the_version_of_just_that_tensor(full, how):
    arrays = [full((4,), 1.0) for _ in range(3)]
    assert_only_the_last_is_marked(WRITES[how](*arrays), arrays)


def test_a_write_by_a_bundle(full, tmp_path):
    target = rt.default_device().target
    ox.build(tmp_path / "k.oxk", {double: [(ox.spec(ox.f32),) * 3]}, targets=[target])
    launch, arrays = rt.load(tmp_path / "k.oxk").double.over(4), [full((4,), 1.0) for _ in range(3)]
    assert_only_the_last_is_marked(lambda: launch(*arrays), arrays)


@pytest.mark.parametrize("how", ["plain", "bound", "graph", "library"])
def test_a_write_through_a_device_array(on_device, how):
    arrays = [on_device((4,), 1.0) for _ in range(3)]
    assert_only_the_last_is_marked(WRITES[how](*[rt.asarray(x)[:] for x in arrays]), arrays)


@pytest.mark.parametrize("how", ["repeat", "repeat_if_usual"])
def test_a_write_by_a_routine(on_device, how):
    routine = rt.Routine([on_device((4,), 1.0) for _ in range(3)])
    routine.launch(double.over(4), *routine.views)
    routine.finish()
    arrays = [on_device((4,), 1.0) for _ in range(3)]
    assert_only_the_last_is_marked(lambda: getattr(routine, how)(arrays), arrays)


def test_a_repeated_launch_still_skips_the_description(on_device, monkeypatch):
    arrays = [on_device((8,), 1.0) for _ in range(3)]
    for _ in range(2):
        double.over(8)(*arrays)
    monkeypatch.setattr(double, "describe_call", None)
    assert_only_the_last_is_marked(lambda: double.over(8)(*arrays), arrays)


def test_what_runs_nothing_marks_nothing(full):
    x, out = full((4,), 1.0), full((4,), 1.0)
    captured(lambda: double.over(4)(x, x, out))
    double.over(4).bind(x, x, out)
    ox.autotune({"block": [32, 128]})(double).over(4).tune(x, x, out)
    with pytest.raises(rt.AliasError):
        double.over(4)(x, out, out)
    assert out._version == 0


@pytest.mark.parametrize("how", ["bound", "graph"])
def test_kept_work_refuses_memory_that_has_been_reallocated(full, how):
    arrays = [full((4,), 1.0) for _ in range(3)]
    write = WRITES[how](*arrays)
    write()
    arrays[0].resize_(10_000)
    with pytest.raises(rt.LaunchError, match="resize_"):
        write()


USES = {
    "launch": lambda x: double.over(4)(x, x, rt.zeros(4, np.float32)),
    "library": ok.cumsum,
    "copy": lambda x: rt.copy(np.zeros(4, np.float32), x[:]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("move", [lambda x: x.resize_(10_000), lambda x: x.set_(x.clone())])
def test_a_view_refuses_memory_that_the_tensor_has_left(full, use, move):
    view = rt.view(tensor := full((4,), 1.0))
    USES[use](view)
    move(tensor)
    with pytest.raises(rt.LaunchError, match="resize_"):
        USES[use](view)


def test_a_prepared_launch_refuses_such_a_view(full):
    arrays = [full((4,), 1.0) for _ in range(3)]
    launch, views = double.over(4).prepare(*arrays), [*map(rt.view, arrays)]
    arrays[2].resize_(10_000)
    with pytest.raises(rt.LaunchError, match="resize_"):
        launch(*views)


def test_a_device_array_outlives_set_and_refuses_resize(on_device):
    replaced, resized = on_device((4,), 1.0), on_device((4,), 1.0)
    kept, lost = rt.asarray(replaced), rt.asarray(resized)
    replaced.set_(on_device((4,), 2.0))
    assert kept.to_numpy().tolist() == [1] * 4
    uses = [*USES.values(), rt.DeviceArray.to_numpy, rt.DeviceArray.copy]
    for use in uses * REPEATS:
        use(lost)
    resized.resize_(10_000)
    for use in (*uses, lambda x: x.__setitem__(0, 1), lambda x: x.__dlpack__()):
        with pytest.raises(rt.LaunchError, match="resize_"):
            use(lost)


def test_a_capture_refuses_a_write_that_it_cannot_record(full):
    x, out = full((4,), 1.0), full((4,), 1.0)

    def work():
        double.over(4)(x, x, out)
        out.mul_(2)

    with pytest.raises(rt.CaptureError, match="changed in place"):
        captured(work)
    with torch.inference_mode():  # Its tensors have no version.
        x = full((4,), 3.0)
        captured(lambda: double.over(4)(x, x, out))()
    assert out.tolist() == [6] * 4


def test_backward_refuses_a_saved_tensor_that_was_overwritten(full):
    weight, x = full((4,), 1.0, requires_grad=True), full((4,), 3.0)
    loss = (weight * x).sum()
    ok.cumsum(x, out=x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[:2]])
def test_backward_refuses_to_pass_through_an_overwritten_result(full, part):
    weight, x = full((4,), 1.0, requires_grad=True), full((4,), 3.0)
    for _ in range(REPEATS):
        y = weight * 2
        earlier = y.sum()
        double.over(4)(x, x, part(y))
        assert torch.autograd.grad(earlier, weight, retain_graph=True)[0].tolist() == [2] * 4
        with pytest.raises(RuntimeError, match="inplace operation of Oxide"):
            y.sum().backward()


@pytest.mark.parametrize("earlier_calls", [0, REPEATS])
def test_a_bound_launch_notices_a_history_that_began_later(full, earlier_calls):
    weight, x, out = full((4,), 1.0, requires_grad=True), full((4,), 3.0), full((4,), 0.0)
    write = double.over(4).bind(x, x, out)
    for _ in range(earlier_calls):
        write()
    out += weight
    write()
    with pytest.raises(RuntimeError, match="inplace operation of Oxide"):
        out.sum().backward()


def test_a_kernel_may_update_a_parameter(full):
    weight, x = torch.nn.Parameter(full((4,), 1.0)), full((4,), 3.0)
    assert_only_the_last_is_marked(lambda: double.over(4)(x, x, weight), [x, weight])
    (weight * weight).sum().backward()
    assert weight.grad.tolist() == [12] * 4


@pytest.mark.parametrize("how", ["plain", "bound", "graph", "library"])
def test_inference_tensors_have_no_version_to_raise(full, how):
    with torch.inference_mode():
        x, y, out = (full((4,), 1.0) for _ in range(3))
        write = WRITES[how](x, y, out)
        for _ in range(REPEATS):
            write()
    write()
    assert out.tolist() == ([1, 2, 3, 4] if how == "library" else [2] * 4)


@dataclasses.dataclass
class AddBias:
    bias: object

    def __call__(self, value, row, col):
        return value + self.bias[col]


def global_bias(col):
    return BIAS[col]


def attribute_of(bias):
    layer = SimpleNamespace(parts=[{"bias": bias}])
    return lambda value, row, col: value + layer.parts[0]["bias"][col]


EPILOGUES = {
    "closure": lambda bias: lambda value, row, col: value + bias[col],
    "default": lambda bias: lambda value, row, col, bias=bias: value + bias[col],
    "attribute": attribute_of,
    "object": AddBias,
    "global": lambda bias: lambda value, row, col: value + BIAS[col],
    "global of a helper": lambda bias: lambda value, row, col: value + global_bias(col),
}


@pytest.mark.parametrize("how", EPILOGUES)
def test_an_epilogues_tensor_is_refused_as_an_operand_is(full, how, monkeypatch):
    x, bias = full((4, 4), 1.0), full((4,), 1.0)
    monkeypatch.setattr(sys.modules[__name__], "BIAS", bias)
    multiply = functools.partial(ok.matmul, x, x, epilogue=EPILOGUES[how](bias))
    for _ in range(REPEATS):
        assert multiply().eq(5).all()
    bias.requires_grad_()
    for _ in range(REPEATS):
        with pytest.raises(RuntimeError, match="requires grad"):
            multiply()
        with torch.no_grad():
            assert multiply().eq(5).all()
    out = full((4, 4), 0.0)
    with pytest.raises(RuntimeError, match="requires grad"):
        multiply(out=out)
    assert not out.any()


def test_the_functions_of_reduce_and_scan_are_held_to_that(full, monkeypatch):
    x, weight = full((4,), 1.0), full((1,), 2.0, requires_grad=True)
    monkeypatch.setattr(sys.modules[__name__], "BIAS", weight)
    for call in (ok.reduce, ok.scan):
        with pytest.raises(RuntimeError, match="requires grad"):
            call(max, x, 0.0, transform=lambda v: v * weight[0])
        with pytest.raises(RuntimeError, match="requires grad"):
            call(lambda a, b: a + b * BIAS[0], x, 0.0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_forward_mode_tangent_is_neither_dropped_nor_left_stale(full):
    x, out = full((4,), 1.0), full((4,), 1.0)
    for _ in range(REPEATS):
        ok.cumsum(x)
        double.over(4)(x, x, out)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(out, x)
        with pytest.raises(RuntimeError, match="requires grad"):
            ok.cumsum(dual)
        with pytest.raises(RuntimeError, match="tangent"):
            double.over(4)(x, x, dual)
        with pytest.raises(RuntimeError, match="tangent"):
            double.over(4).bind(x, x, dual)()
        assert ok.cumsum(x).tolist() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*", "ignore::torch.jit.TracerWarning")
def test_a_tracer_that_would_leave_the_call_out_is_refused(full):
    from torch.fx.experimental.proxy_tensor import make_fx

    def total(x):
        return ok.cumsum(x)

    x = full((4,), 1.0)
    for _ in range(REPEATS):
        total(x)
    for trace in (make_fx(total), functools.partial(torch.jit.trace, total)):
        with pytest.raises(TypeError, match="custom_op"):
            trace(x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_a_transformed_tensor_is_not_called_sparse(transform):
    with pytest.raises(TypeError, match=r"torch\.func"):
        transform(ok.sum)(torch.ones(2, 4))


def test_a_numpy_array_that_is_written_needs_no_mark(full):
    x, out = full((4,), 1.0), np.zeros(4, np.float32)
    double.over(4)(x, x, out)
    assert (out.tolist(), x._version) == ([2] * 4, 0)
