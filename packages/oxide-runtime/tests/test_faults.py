import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.abi import FaultSite


def fail_and_wait(kernel, wait=rt.synchronize):
    kernel[1, 1](0)
    wait()


def test_launch_that_waits_raises_with_the_place(kernels):
    with pytest.raises(IndexError) as caught:
        kernels.fail()[3, 32](95, np.zeros(1))
    assert str(caught.value) == (
        "index 95 is out of range for 95 "
        "(kernel sample, model.py:12 in lookup, block (2, 0, 0), thread (31, 0, 0))"
    )


@pytest.mark.parametrize(
    "wait",
    [rt.synchronize, lambda: rt.zeros(1).to_numpy(), lambda: rt.Event().record().synchronize()],
)
def test_fault_is_raised_once_and_the_device_goes_on(kernels, wait):
    with rt.Stream():
        for _ in range(2):
            with pytest.raises(IndexError):
                fail_and_wait(kernels.fail(), wait)
            wait()
    assert rt.full(1, 4).item() == 4


def test_images_with_the_same_code_raise_their_own_exceptions(kernels):
    class PickyError(Exception):
        def __init__(self, first, second): ...

    failing = kernels.fail(FaultSite("other.py", 3, "f", PickyError, "{{oops}}"))

    def fail_then_succeed():
        failing[1, 1](0)
        kernels.fail()[1, 1](1)
        rt.synchronize()

    with pytest.raises(PickyError, match=r"\{oops\}.*other\.py:3"):
        fail_then_succeed()


@pytest.mark.gpu
def test_fault_belongs_to_its_stream(kernels):
    failing, other, out = rt.Stream(), rt.Stream(), rt.zeros(1)
    kernels.fail()[64, 256, failing](0)
    other.synchronize()
    with pytest.raises(IndexError):
        failing.synchronize()
    kernels.fail()[1, 1, failing](0, out)
    with pytest.raises(IndexError):
        out.to_numpy()
    rt.synchronize()


@pytest.mark.gpu
def test_more_streams_than_one_slab_holds(kernels):
    kernel, streams = kernels.fail(), [rt.Stream() for _ in range(300)]
    for stream in streams:
        kernel[1, 1, stream](0)
    for stream in streams:
        with pytest.raises(IndexError):
            stream.synchronize()
