"""Views with no memory, and descriptions of devices that are not there."""

import numpy as np
import pytest

import oxide.runtime as rt


def test_a_view_of_a_placeholder_becomes_the_same_view_of_an_array():
    host = np.arange(61, dtype=np.float32)[1:].reshape(6, 10)[::-1]
    array = rt.view(host)
    whole = rt.placeholder_like(array)
    assert (whole.shape, whole.strides, whole.spec) == (array.shape, array.strides, array.spec)
    found = np.zeros((3, 5), np.float32)
    rt.copy(found, rt.substitute(whole[1:, 2::3].T, array))
    np.testing.assert_array_equal(found, host[1:, 2::3].T)


def test_only_an_array_of_the_same_layout_and_alignment_can_be_substituted():
    memory = rt.view(rt.empty(32, np.float32))
    whole = rt.placeholder(8, np.float32)
    assert rt.substitute(whole[2:], memory[4:12]).address == memory[6:].address
    for other in memory[1:9], memory[:9], memory[:16:2], rt.view(rt.empty(8, np.int32)):
        with pytest.raises(ValueError, match="not part of a placeholder for"):
            rt.substitute(whole, other)
    with pytest.raises(ValueError, match="not part of a placeholder for"):
        rt.substitute(memory, memory)


def test_placeholders_overlap_only_their_own_views():
    first, second = (rt.placeholder((2**30, 2**30), np.float32) for _ in range(2))
    assert first.overlaps(first[5])
    assert not first[4].overlaps(first[5])
    assert not first.overlaps(second)
    assert first.form == second.form


@pytest.mark.parametrize(
    "use",
    [
        rt.asarray,
        rt.empty_like,
        lambda x: rt.copy(x, np.zeros(4)),
        lambda x: rt.copy(np.zeros(4), x),
        lambda x: rt.copy(rt.empty(4), x),
        lambda x: rt.Routine([x]),
    ],
)
def test_whatever_needs_memory_refuses_a_placeholder(use):
    x = rt.placeholder(4, np.float64)
    assert "with no memory" in repr(x)
    with pytest.raises(rt.LaunchError, match="a placeholder has no memory"):
        use(x)


def test_a_description_of_a_device_is_a_value():
    device = rt.device("cpu:sm_80")
    described = rt.DeviceInfo("sm_80", device.sm_count)
    assert {device.info} == {described}
    assert (described.has("async_copy"), described.has("tma")) == (True, False)
    with pytest.raises(ValueError, match="unknown architecture 'sm_1'"):
        rt.DeviceInfo("sm_1", 8)
