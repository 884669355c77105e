import weakref

import ml_dtypes
import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.interop import torch_tensors

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


@pytest.fixture
def place(device):
    return str(device) if device.is_gpu else "cpu"


def test_tensors_are_used_with_their_strides(kernels, place):
    x = torch.arange(12, dtype=torch.int32, device=place).reshape(3, 4)
    out = torch.zeros(4, 6, dtype=torch.int32, device=place)
    kernels.increment().over(12)(x.T, out[:, ::2])
    assert torch.equal(out[:, ::2], x.T + 1)
    assert not out[:, 1::2].any()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_both_ways(place, name):
    tensor = torch.tensor([0.5, -2], device=place).to(getattr(torch, name))
    array = rt.asarray(tensor)
    assert array.dtype == getattr(ml_dtypes, name)
    assert array.to_numpy().astype("f4").tolist() == [0.5, -2]
    assert torch.from_dlpack(array).float().tolist() == [0.5, -2]


def test_like_makes_a_tensor(place):
    model = torch.ones(2, 3, device=place)
    result = rt.zeros_like(rt.view(model).T, dtype=ml_dtypes.bfloat16)
    assert (result.shape, result.dtype, result.device) == ((3, 2), torch.bfloat16, model.device)
    assert result.is_contiguous()
    assert not result.any()
    assert isinstance(rt.empty_like(rt.asarray(model)), rt.DeviceArray)


def test_requires_grad_follows_grad_mode(place):
    view = rt.view(torch.nn.Parameter(torch.ones(2, device=place)))
    assert view.requires_grad
    with torch.no_grad():
        assert not view.requires_grad
    assert not rt.view(np.ones(2)).requires_grad


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.ones(2, device="meta"), "meta"),
    ],
)
def test_tensors_whose_memory_is_not_their_values(make, message):
    with pytest.raises(TypeError, match=message):
        rt.view(make())


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_ordered_with_a_side_stream(kernels, own_stream):
    launch = kernels.increment().over(4, stream=rt.Stream() if own_stream else None)
    slow = kernels.slow_fill()[1, 1, rt.Stream() if own_stream else None]
    with torch.cuda.stream(torch.cuda.Stream()):
        x, out = torch.zeros(2, 4, dtype=torch.int32, device="cuda")
        # The second pass has nothing left to load, which would wait for the device.
        for value in (1, 2):
            torch.cuda._sleep(100_000_000)
            x.fill_(value)
            launch(x, out)
            assert out.tolist() == [value + 1] * 4
            slow(out, 10 * value)
            assert out.tolist() == [10 * value] * 4


@pytest.mark.gpu
def test_export_is_ordered_before_the_consumers_stream(kernels):
    x = rt.zeros(4, "i4")
    kernels.slow_fill()[1, 1, rt.Stream()](x, 9)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(x).tolist() == [9] * 4


@pytest.mark.gpu
def test_pinned_source_may_change_after_upload(kernels):
    source = torch.ones(1 << 20).pin_memory()
    kernels.slow_fill()[1, 1](rt.zeros(1, "i4"), 0)
    array = rt.asarray(source)
    source.zero_()
    assert array.to_numpy().all()


@pytest.mark.gpu
def test_first_use_inside_a_graph_capture(run_python):
    result = run_python("""
        import torch, oxide.runtime as rt
        x = torch.zeros(4, dtype=torch.int32, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = rt.empty_like(x)
            kernels.increment().over(4)(x, y)
            kernels.increment().over(4, stream=rt.Stream()).bind(y, x)()
            kernels.fail()[1, 4](3, x)
            rt.empty(8)
        for _ in range(3):
            graph.replay()
        print(x.tolist())
        try:
            rt.synchronize()
        except IndexError:
            print("raised")
    """)
    assert (result.stdout, result.stderr) == ("[6, 6, 6, 6]\nraised\n", "")


@pytest.mark.gpu
def test_device_array_beside_a_tensor_in_a_capture(kernels):
    x, out = rt.full(4, 1, "i4"), torch.zeros(4, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernels.increment().over(4)(x, out)
    graph.replay()
    assert out.tolist() == [2] * 4


@pytest.mark.parametrize("has_guards", [True, False])
def test_only_a_tensor_like_the_first_is_recognised(place, has_guards, monkeypatch):
    if not has_guards:
        monkeypatch.setattr(torch_tensors, "_has_guards", bool)
    x = torch.ones(2, 2, dtype=torch.complex64, device=place)
    alive, same = weakref.ref(x), torch_tensors.matcher([x])
    assert same(x.clone())
    others = [x.T, x[:1], x.conj(), x._neg_view(), x.view(torch.int64), x.to("meta"), x.to_sparse()]
    assert not any(map(same, others))
    del x, others
    assert alive() is None


def test_a_bound_launch_keeps_the_memory_of_a_tensor_that_is_given_other(kernels, place):
    x, out = (torch.zeros(1 << 20, dtype=torch.int32, device=place) for _ in range(2))
    bound = kernels.increment().over(len(x)).bind(x, out)
    x.data = torch.zeros(1, dtype=torch.int32, device=place)
    others = [torch.full_like(out, 7) for _ in range(4)]
    bound()
    assert (out == 1).all()
    del others


def test_a_grid_that_is_a_tensor_is_read_each_time(kernels):
    blocks, kernel = torch.tensor(1), kernels.increment()
    for expected in (1, 2):
        launches = kernel[blocks, 32], kernel.configure((blocks,), 32), kernel.over(blocks, 1)
        assert [launch.grid[0] for launch in launches] == [expected] * 3
        blocks += 1
