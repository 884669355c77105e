"""A bundle takes any library's arrays, so a function whose work tells them apart is refused."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

VECTOR = ox.spec(ox.f32, shape=(range(1, 9),))


def choosing(test):
    def choose(x):
        y = rt.empty(x.shape, x.dtype, device=x.device)
        y[...] = 1 if test(x) else 2
        return y

    return choose


def assert_refused(bundled, test, message):
    with pytest.raises(ox.CompileError, match=message) as refusal:
        bundled(choosing(test), (VECTOR,))
    assert refusal.value.line == test.__code__.co_firstlineno
    assert not {"isinstance", "hasattr", "type"} & globals().keys()


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (lambda x: isinstance(x, np.ndarray), "NumPy's arrays"),
        (lambda x: isinstance(x[1:], rt.DeviceArray), "NumPy's arrays"),
        (lambda x: type(x) is np.ndarray, "NumPy's arrays"),
        (lambda x: type(x) is rt.DeviceArray, "Oxide's real arrays"),
        (lambda x: x.__class__.__name__ == "ndarray", "NumPy's arrays"),
        (lambda x: hasattr(x, "to_numpy"), "NumPy's arrays"),
        (lambda x: hasattr(x, "__array_interface__"), "NumPy's arrays"),
        (lambda x: hasattr(x, "data_ptr"), "array's `data_ptr`"),
        (lambda x: getattr(x, "is_cuda", False), "array's `is_cuda`"),
        (lambda x: x.device in ("cpu", "cuda:0"), "Oxide's real arrays"),
    ],
)
def test_a_test_of_the_class_or_the_device_is_refused_at_its_line(bundled, test, message):
    assert_refused(bundled, test, message)


def test_a_comparison_with_a_real_device_is_refused(bundled):
    device = rt.default_device()
    assert_refused(bundled, lambda x: x.device != device, "Oxide's real arrays")


def test_tests_that_change_no_work_are_built(bundled):
    def test(x):
        if not isinstance(x, np.ndarray | rt.DeviceArray):
            raise TypeError("no tensors")
        if isinstance(x, np.ndarray):
            x = rt.asarray(x)
        if not (isinstance(len(x), int) and isinstance(int, type) and type(x.shape) is tuple):
            return False
        is_plain = hasattr(x, "shape") and not hasattr(x, "scales")
        return is_plain and x.dtype == np.float32 and x.device == x[1:].device

    assert bundled(choosing(test), (VECTOR,))(np.zeros(2, np.float32)).tolist() == [1, 1]


@pytest.mark.torch
def test_a_comparison_with_pytorchs_types_is_refused_at_its_line(bundled):
    import torch

    wanted, weight, gains = torch.float32, torch.ones(1), {torch.float32: 2}
    device = torch.device("cuda:0" if rt.default_device().is_gpu else "cpu")
    for test in [
        lambda x: x.dtype == torch.float32,
        lambda x: wanted != x.T.dtype,
        lambda x: x.dtype is torch.float32,
        lambda x: x.dtype in (torch.float16, torch.float32),
        lambda x: x.dtype in {torch.float32},
        lambda x: gains.get(x.dtype),
        lambda x: gains[x.dtype],
        lambda x: x.dtype == weight.dtype,
        lambda x: str(x.dtype) == "torch.float32",
        lambda x: isinstance(x.dtype, torch.dtype),
        lambda x: isinstance(x, torch.Tensor),
        lambda x: type(x) is torch.Tensor,
        lambda x: torch.is_tensor(x),
        lambda x: torch.is_tensor(x) and x.device.type != "meta",
        lambda x: isinstance(x, torch.Tensor) and x.size(0),
        lambda x: x.device == device,
    ]:
        assert_refused(bundled, test, r"(?s)other work for .*rt\.view\(x\)\.dtype")


@pytest.mark.torch
def test_comparisons_that_hold_for_every_library_are_built(bundled):
    import torch

    x = torch.zeros(2, device="cuda" if rt.default_device().is_gpu else "cpu")
    for test in [
        lambda x: rt.view(x).dtype == ox.f32 and not getattr(x, "requires_grad", False),
        lambda x: x.dtype in (np.float32, torch.float32),
        lambda x: x.dtype != torch.float16,
        lambda x: x.dtype == x[1:].dtype and x.dtype.itemsize == torch.float32.itemsize,
    ]:
        assert test(x)
        assert bundled(choosing(test), (VECTOR,))(x).tolist() == [1, 1]


@pytest.mark.torch
def test_a_tensors_dtype_may_be_passed_to_a_kernel(bundled):
    import torch

    @ox.kernel
    def size(dtype, y: ox.Mut):
        y[0] = np.dtype(dtype).itemsize

    def measure(x):
        size[1, 1](torch.float16, x)
        size[1, 1](x.dtype, x)

    bundled(measure, (VECTOR,))(x := np.zeros(1, np.float32))
    assert x.item() == 4


@pytest.mark.torch
def test_a_modules_counter_is_refused_if_it_is_read(bundled):
    import torch

    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("batches", torch.tensor(0))
            self.calls = 0

        def count(self, x):
            self.calls += 1
            x[...] = 1

        def forward(self, x):
            self.batches += 1
            x[...] = 1 if self.batches < 100 else 2

    with pytest.raises(ox.CompileError, match="batches"):
        bundled(Norm().forward, (VECTOR,))
    bundled(Norm().count, (VECTOR,))(x := np.zeros(1, np.float32))
    assert x.item() == 1
