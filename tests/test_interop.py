"""Compiled kernels on the arrays of PyTorch, CuPy and JAX, and theirs on a `DeviceArray`."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

SLOW = 100


@ox.kernel
def double(x: ox.Array, out: ox.Disjoint, milliseconds: int = 0):
    for _ in range(milliseconds):
        ox.nanosleep(1_000_000)
    if (i := ox.index()) < len(out):
        out[i] = 2 * ox.f32(x[i])


class Torch:
    def __init__(self):
        self.library = pytest.importorskip("torch")

    def make(self, values):
        place = "cuda" if rt.default_device().is_gpu else "cpu"
        tensor = self.library.tensor(values.astype("f4"), device=place)
        return tensor.to(getattr(self.library, values.dtype.name))

    def take(self, array):
        return self.library.from_dlpack(array)

    def address(self, x):
        return x.data_ptr()

    def listed(self, x):
        return x.float().tolist()

    def side_stream(self):
        return self.library.cuda.stream(self.library.cuda.Stream())


class Cupy:
    def __init__(self):
        self.library = pytest.importorskip("cupy")

    def make(self, values):
        return self.library.asarray(values)

    def take(self, array):
        return self.library.from_dlpack(array)

    def address(self, x):
        return x.data.ptr

    def listed(self, x):
        return x.get().astype("f4").tolist()

    def side_stream(self):
        return self.library.cuda.Stream(non_blocking=True)


class Jax:
    def __init__(self):
        self.library = pytest.importorskip("jax")

    def make(self, values):
        return self.library.numpy.asarray(values)

    def take(self, array):
        return self.library.dlpack.from_dlpack(array)

    def address(self, x):
        return x.unsafe_buffer_pointer()

    def listed(self, x):
        return x.astype("f4").tolist()


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def with_torch(*values):
    return pytest.param(Torch, *values, marks=pytest.mark.torch)


NARROW = [ox.f32, ox.f16, ox.bf16, ox.f8e4m3, ox.f8e5m2]
CASES = [*map(with_torch, NARROW), *((Jax, dtype) for dtype in NARROW)]
CASES += [on_gpu(Cupy, dtype) for dtype in NARROW[:3]]


@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_both_directions_share_memory(kind, dtype):
    library, out = kind(), rt.empty(4, dtype)
    x = library.make(np.array([0.5, -1, 2, 3], dtype))
    assert (rt.view(x).address, rt.view(x).dtype) == (library.address(x), dtype)
    double.over(4, stream=rt.Stream())(x, out, SLOW // 10)
    taken = library.take(out)
    assert library.address(taken) == rt.view(out).address
    del out
    rt.full(4, 0, dtype)
    assert library.listed(taken) == [1, -2, 4, 6]


def test_a_jax_array_is_never_written():
    x = Jax().make(np.zeros(4, "f4"))
    with pytest.raises(rt.LaunchError, match="read-only"):
        double.over(4)(np.ones(4, "f4"), x)


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_jax_result_that_is_still_being_computed(own_stream):
    jax, out = Jax().library, rt.empty(4, ox.f32)
    count = jax.jit(lambda x: jax.lax.fori_loop(0, 20_000, lambda _, v: v + 1, x))
    for start in (0, 1):
        x = count(jax.numpy.full(4, start, "f4"))
        double.over(4, stream=rt.Stream() if own_stream else None)(x, out)
        assert out.to_numpy().tolist() == [2 * (start + 20_000)] * 4


@pytest.mark.parametrize(
    "kind", [pytest.param(Torch, marks=[pytest.mark.gpu, pytest.mark.torch]), on_gpu(Cupy)]
)
@pytest.mark.parametrize("way", ["call", "bind", "own stream", "graph"])
def test_an_array_that_is_dropped_during_a_launch_on_a_side_stream(kind, way):
    library = kind()
    out, side = library.make(np.zeros(1000, "f4")), library.side_stream()
    # The second pass has nothing left to load, which would wait for the device.
    for value in (1, 2):
        x = library.make(np.full(1000, value, "f4"))
        rt.synchronize()
        with side:
            launch = double.over(1000, stream=rt.Stream() if way == "own stream" else None)
            if way == "graph":
                with rt.capture() as graph:
                    launch(x, out, SLOW)
                graph.replay()
                del graph
            elif way == "bind":
                launch.bind(x, out, SLOW)()
            else:
                launch(x, out, SLOW)
        del x
        others = [library.library.zeros_like(out) for _ in range(8)]
        rt.synchronize()
        assert library.listed(out) == [2 * value] * 1000
        del others


@pytest.mark.gpu
def test_a_slow_cupy_producer_on_a_side_stream():
    library = Cupy()
    slow = library.library.ElementwiseKernel(
        "float32 v", "float32 x", "for (int n = 0; n < 100; n++) __nanosleep(1000000); x = v"
    )
    x, out = library.make(np.zeros(4, "f4")), library.make(np.zeros(4, "f4"))
    with library.side_stream():
        for value, stream in enumerate([None, None, rt.Stream(), rt.Stream()]):
            slow(np.float32(value), x)
            double.over(4, stream=stream)(x, out)
            assert library.listed(out) == [2 * value] * 4


@pytest.mark.gpu
@pytest.mark.torch
def test_kernels_the_library_and_a_graph_inside_pytorchs_graph():
    torch = Torch().library
    x, y, z = torch.zeros(3, 40_000, device="cuda")
    scratch = rt.zeros(40_000, ox.f32)
    with rt.capture() as inner:
        double.over(len(x))(y, z)
    double.over(len(x))(x, scratch)
    inner.replay()
    rt.synchronize()
    gc.collect()  # One of PyTorch's own graphs would spoil the capture by ending in it.

    graph = torch.cuda.CUDAGraph()
    # Once JAX has run, a thread of its own spoils a capture in the global mode within seconds.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        double.over(len(x))(x, scratch)
        double.over(len(x))(scratch, y)
        inner.replay()
        del inner
        running = ok.cumsum(z)
    del scratch
    others = [rt.full(40_000, -1, ox.f32) for _ in range(4)]
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert_array_equal(running.cpu(), 8 * value * np.arange(1, 40_001))
    assert all(other[0].item() == -1 for other in others)


def test_a_matmul_of_a_column_major_matrix_and_one_with_padded_odd_rows():
    random = np.random.default_rng(0)
    rows, depth = (1024, 2048) if rt.default_device().is_gpu else (8, 16)
    a = random.integers(-3, 4, (depth, rows)).astype("f4")
    padded = random.integers(-3, 4, (depth, 7920)).astype("f4")
    product = ok.matmul(rt.asarray(a).T, rt.asarray(padded)[:, :1953])
    assert_array_equal(product, a.T @ padded[:, :1953])
