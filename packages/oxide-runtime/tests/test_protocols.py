import gc
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import oxide.runtime as rt


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)
        self.__dlpack_device__ = array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


WRAPPERS = [OnlyDLPack, OldDLPack, pytest.param(OnlyInterface, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_negative_strides_survive(wrap):
    array = rt.zeros((3, 4), "u4")[:, ::-1].T
    view = rt.view(wrap(array))
    assert (view.shape, view.strides, view.address) == ((4, 3), (-4, 16), rt.view(array).address)


@pytest.mark.parametrize(
    "dtype", [bool, "i1", "u8", "f2", "c8", "c16", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_dlpack_dtypes(dtype, shape):
    view = rt.view(OnlyDLPack(rt.zeros(shape, dtype)))
    assert (view.dtype, view.shape) == (np.dtype(dtype), shape)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_foreign_arrays_are_used_in_place(kernels, wrap):
    x = rt.zeros(4, "i4")
    with rt.Stream():
        kernels.increment().over(4)(wrap(rt.full(4, 2, "i4")), wrap(x))
    assert x.to_numpy().tolist() == [3] * 4
    assert isinstance(rt.empty_like(wrap(x)), rt.DeviceArray)


def test_read_only_flag_is_honoured():
    assert rt.view(OnlyDLPack(np.broadcast_to(np.zeros(1), 3))).readonly


def test_export_keeps_the_memory_until_the_consumer_lets_go():
    array = rt.full(1000, 3, "i4", "cpu")
    memory, shared = weakref.ref(rt.view(array)._storage), np.from_dlpack(array)
    del array
    assert memory() is not None
    assert (shared == 3).all()
    del shared
    assert memory() is None


def test_export_to_the_host_or_as_a_copy():
    array = rt.full(2, 1.5)
    copy = np.from_dlpack(array, device="cpu", copy=True)
    array[0] = 0
    assert np.from_dlpack(array, device="cpu").tolist() == [0, 1.5]
    assert copy.tolist() == [1.5, 1.5]


def test_what_a_protocol_cannot_express():
    with pytest.raises(BufferError):
        rt.zeros(1, [("a", "i4")]).__dlpack__()
    assert not hasattr(rt.zeros(1, device="cpu"), "__cuda_array_interface__")
    assert not hasattr(rt.zeros(1, ml_dtypes.bfloat16), "__cuda_array_interface__")


@pytest.mark.gpu
def test_foreign_array_is_held_until_its_work_is_done(kernels):
    foreign = OnlyInterface(rt.zeros(4, "i4"))
    alive = weakref.ref(foreign)
    kernels.slow_fill()[1, 1](foreign, 1)
    del foreign
    gc.collect()
    assert alive() is not None
    rt.synchronize()
    assert alive() is None


@pytest.mark.gpu
def test_dlpack_numbers_the_default_streams_one_and_two(kernels):
    x, asked = rt.zeros(4, "i4"), []
    spy = OnlyDLPack(x)
    spy.__dlpack__ = lambda **options: asked.append(options["stream"]) or x.__dlpack__(**options)
    rt.view(spy)
    assert asked == [1]

    cupy = pytest.importorskip("cupy")
    for value in (1, 2):
        kernels.slow_fill()[1, 1, rt.Stream()](x, value)
        with cupy.cuda.Stream.ptds:
            assert cupy.from_dlpack(x).get().tolist() == [value] * 4


def test_an_export_to_the_host_follows_the_work_of_streams(kernels):
    x = rt.zeros(4, "i4", "cpu")
    kernels.slow_fill()[1, 1, rt.Stream("cpu")](x, 2)
    assert np.from_dlpack(x).tolist() == [2] * 4


def test_a_producers_copy_is_not_written():
    x = rt.zeros(4, "i4")
    copier = OnlyDLPack(x)
    copier.__dlpack__ = lambda **options: x.__dlpack__(**options, copy=True)
    assert rt.view(copier).readonly
    assert rt.view(copier).address != rt.view(x).address


@pytest.mark.parametrize(
    "fallback",
    [dict.__getitem__, dict.get, lambda self, name: 7, lambda self, name: self.setdefault(name, 1)],
    ids=["raises", "gives None", "gives anything", "adds the key"],
)
def test_looking_for_a_protocol_does_not_call_getattr(fallback):
    config = type("Config", (dict,), {"__getattr__": fallback})(gain=2.0)
    with pytest.raises(TypeError, match="expected an array, got Config"):
        rt.view(config)
    assert config == {"gain": 2.0}


def test_a_protocol_may_be_an_attribute_of_the_instance():
    x = np.arange(3)
    exporter = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    assert rt.view(exporter).address == x.ctypes.data
