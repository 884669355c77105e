import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.launching.loaded_kernel import LOADED


def test_three_forms(kernels):
    kernel, x = kernels.increment("mut"), rt.zeros(1000, "i4")
    kernel.over(1000)(x, x)
    kernel[8, 128](x, x)
    kernel.configure(grid=32, block=32)(x, x)
    assert (x.to_numpy() == 3).all()


@pytest.mark.parametrize("make", [np.zeros, rt.zeros])
def test_bound_launch_sees_current_data_on_any_stream(kernels, make):
    x = make(4, "i4")
    bound = kernels.increment("mut").over(4).bind(x, x)
    bound()
    with rt.Stream():
        bound()
    bound()
    assert np.asarray(x).tolist() == [3] * 4


def test_scalars_of_every_size(kernels):
    dtypes = [bool, "i8", ml_dtypes.float8_e4m3fn, "f4", "i1", ml_dtypes.bfloat16, "f2", "u8", "f8"]
    values = [True, -(2**63), 1.5, 0.1, np.int8(-3), 0.3, np.float16(2), 2**64 - 1, -0.0]
    out = np.zeros(len(values), "u8")
    kernels.echo(scalars=dict(enumerate(dtypes, 1)))[1, 1](out, *values)
    for word, value, dtype in zip(out, values, dtypes, strict=True):
        assert word.tobytes() == np.array(value, dtype).tobytes().ljust(8, b"\0")


def test_array_is_its_address_lengths_and_strides(kernels):
    out, x = np.zeros(7, "i8"), rt.zeros((3, 2, 5), "i2")[::-1, :1]
    kernels.echo()[1, 1](out, x)
    assert out.tolist() == [rt.view(x).address, 3, 1, 5, -20, 0, 2]


@pytest.mark.parametrize("make", [np.zeros, rt.zeros])
def test_empty_array_points_at_spare_memory(kernels, make):
    out = np.zeros(5, "i8")
    kernels.echo()[1, 1](out, make((4, 3))[:, 3:])
    assert out[0] > 0
    assert out[0] % 16 == 0
    assert out[1:].tolist() == [4, 0, 0, 0]


def test_writing_a_read_only_array_is_refused(kernels):
    frozen = np.zeros(4, "i4")
    frozen.flags.writeable = False
    kernels.increment().over(4)(frozen, np.zeros(4, "i4"))
    with pytest.raises(rt.LaunchError, match=r"'arg1' of kernel sample.*read-only"):
        kernels.increment().over(4)(np.zeros(4, "i4"), frozen)


@pytest.mark.parametrize("make", [np.zeros, rt.zeros])
def test_disjoint_overlap_is_exact(kernels, make):
    launch, x = kernels.increment().over(32), make((4, 8), "i4")
    launch(x[:, ::2], x[:, 1::2])
    launch(x[:, :4], x[:, 4:])
    assert np.asarray(x).tolist() == [[0, 1, 0, 1, 1, 2, 1, 2]] * 4
    with pytest.raises(rt.AliasError, match="overlaps argument 'arg0'"):
        launch(x[:, :5], x[:, 3:])
    with pytest.raises(rt.AliasError, match="one another"):
        launch(make((4, 8), "i4"), rt.view(x)[0].broadcast_to((4, 8)))


def test_device_is_chosen_by_precedence(kernels, device):
    kernel, host, old = kernels.echo(), np.zeros(1, "u8"), rt.zeros(1, "u8", "cpu:sm_80")
    kernel[1, 1](host)
    assert kernel.device is device
    with rt.Stream("cpu:sm_86") as stream:
        for launch, argument, arch in [
            (kernel[1, 1], host, "sm_86"),
            (kernel[1, 1], old, "sm_80"),
            (kernel[1, 1, stream], old, "sm_86"),
            (kernel.over(1, device="cpu:sm_75"), old, "sm_75"),
        ]:
            launch(argument)
            assert kernel.device.arch == arch


@pytest.mark.gpu
def test_arrays_on_two_devices_are_refused(kernels):
    with pytest.raises(rt.LaunchError, match="is on cpu, but the launch is on cuda"):
        kernels.increment().over(1)(rt.zeros(1), rt.zeros(1, device="cpu"))
    with pytest.raises(rt.LaunchError, match="its stream is on cuda"):
        kernels.increment().over(1, stream=rt.Stream(), device="cpu")


def test_dropped_kernel_is_forgotten(kernels):
    gc.collect()
    before = len(LOADED)
    kernels.echo()[1, 1](np.zeros(1))
    gc.collect()
    assert len(LOADED) == before


def test_unloadable_image_is_a_device_error(kernels, device):
    code = b".version 7.0\n.target sm_75\n.address_size 64\nnonsense"
    with pytest.raises(rt.DeviceError, match="nonsense" if device.is_gpu else "cannot load"):
        kernels.provider(lambda *_: code, [])[1, 1]()


@pytest.mark.gpu
def test_ptx_too_new_names_both_versions(kernels):
    code = b".version 9.9\n.target sm_75\n.address_size 64\n"
    with pytest.raises(rt.DeviceError, match=r"PTX 9\.9.*CUDA \d+\.\d"):
        kernels.provider(lambda *_: code, [])[1, 1]()


CLUSTER_PTX = b"""
.version 7.8
.target sm_90
.address_size 64
.visible .entry entry(.param .u64 fault, .param .u64 out, .param .u64 length, .param .u64 stride) {
  .reg .u64 %out;
  .reg .u32 %blocks;
  ld.param.u64 %out, [out];
  mov.u32 %blocks, %cluster_nctarank;
  st.u32 [%out], %blocks;
  ret;
}
"""


@pytest.mark.gpu
@pytest.mark.needs("cluster")
def test_cluster_launch(kernels):
    launch = kernels.provider(lambda *_: CLUSTER_PTX, ["mut"]).configure((4, 2), 32, (2, 2))
    for _ in range(2):
        with rt.Stream():
            out = rt.zeros(1, "u4")
            launch(out)
            assert out.item() == 4


def test_a_prepared_launch_takes_other_arrays_and_keeps_none(kernels):
    example = np.zeros(8, np.int32)
    alive = weakref.ref(example)
    launch = kernels.increment("mut").over(8).prepare(example, example)
    del example
    assert alive() is None
    x, out = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    launch(rt.view(x), rt.view(out))
    np.testing.assert_array_equal(out, x + 1)
    with pytest.raises(TypeError, match="was prepared as"):
        launch(rt.view(x[::2]), rt.view(out))


def test_a_views_form_ignores_only_where_it_is():
    x = rt.zeros((4, 8), np.float32)
    forms = [rt.view(a).form for a in (x[0, :4], x[0, 1:5], x[0, ::2], x[0], np.zeros(4, "f4"))]
    assert len(set(forms)) == len(forms)
    assert rt.view(x[1, 4:]).form == forms[0]
