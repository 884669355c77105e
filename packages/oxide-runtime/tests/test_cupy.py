import pytest

import oxide.runtime as rt

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu


def test_launch_follows_the_current_stream(kernels):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(4, "i4")
        out = rt.zeros_like(x)
        kernels.slow_fill()[1, 1](x, 3)
        kernels.increment().over(4)(x[::-1], out)
        assert isinstance(out, cupy.ndarray)
        assert out.get().tolist() == [4] * 4


def test_cupys_stream_may_be_given(kernels):
    x, stream = rt.zeros(4, "i4"), cupy.cuda.Stream(non_blocking=True)
    kernels.slow_fill()[1, 1, stream](x, 3)
    assert not stream.done
    del stream
    assert x.to_numpy().tolist() == [3] * 4


def test_empty_array(kernels):
    kernels.increment()[1, 32](cupy.zeros(0, "i4"), cupy.zeros(0, "i4"))
    rt.synchronize()


@pytest.mark.parametrize("take", [cupy.asarray, cupy.from_dlpack])
def test_device_array_is_shared(take):
    array = rt.full((2, 3), 5, "i4").T
    shared = take(array)
    assert (shared.data.ptr, shared.strides) == (rt.view(array).address, array.strides)
    assert shared.get().tolist() == [[5, 5]] * 3
