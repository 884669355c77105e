import dataclasses
import time
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.runtime as rt


class Pair(NamedTuple):
    source: Any
    target: Any


@dataclasses.dataclass(frozen=True, slots=True)
class State:
    pair: Pair
    others: dict
    steps: int = 3

    def __post_init__(self):
        assert isinstance(self.pair.source, np.ndarray)


def test_a_nest_keeps_its_classes_and_only_what_was_written_comes_back(kernels, device):
    x, out, there = np.arange(4, dtype="i4"), np.zeros(4, "i4"), rt.zeros(1)
    state = State(Pair(x, out), {"again": [x], "there": there, "name": "run"})
    with rt.lend(state) as lent:
        assert (type(lent), type(lent.pair), lent.steps) == (State, Pair, 3)
        assert lent.others == {"again": [lent.pair.source], "there": there, "name": "run"}
        assert lent.pair.source.device is device
        with rt.Stream():
            kernels.slow_fill()[1, 1](lent.pair.target, 0)
            kernels.increment().over(4)(*lent.pair)
        x[:] = -1
        assert not out.any()
    assert (x.tolist(), out.tolist()) == ([-1] * 4, [1, 2, 3, 4])
    assert state.pair.source is x


@pytest.mark.parametrize("key", [..., np.s_[::-1, 1::3], np.s_[:0], np.s_[1, 2, ...]])
@pytest.mark.parametrize(("dtype", "offset"), [("i4", 0), ("i4", 1), (">i4", 0)])
def test_any_layout_and_gaps_stay_untouched(kernels, key, dtype, offset):
    whole = np.zeros(96 + offset, "u1")[offset:].view(dtype).reshape(3, 8)
    expected = np.arange(24).reshape(3, 8)
    whole[...] = expected
    with rt.lend(whole[key].T) as lent:
        kernels.increment("mut").over(lent.size)(lent, lent)
    expected[key] += 1
    assert_array_equal(whole, expected)


def test_overlapping_arrays_still_overlap():
    x = np.zeros(6, "i4")
    with rt.lend((x[:4], x[2:], np.broadcast_to(x[3], 2), np.broadcast_to(x[3:4], 2))) as lent:
        lent[0][...] = 5
        assert [part.to_numpy().tolist() for part in lent[1:]] == [[5, 5, 0, 0], [0, 0], [5, 5]]
        x[5] = 9
    assert x.tolist() == [5, 5, 5, 5, 0, 9]
    swapped = x.astype(">i4")
    with pytest.raises(ValueError, match="byte-swapped"), rt.lend([swapped[1:], swapped[:-1]]):
        pass


def test_a_read_only_array_stays_so(kernels):
    x = np.zeros(4, "i4")
    x.flags.writeable = False
    with rt.lend(x) as lent, pytest.raises(rt.LaunchError, match="read-only"):
        kernels.increment("mut").over(4)(lent, lent)


def test_an_exception_loses_nothing():
    x = np.zeros(2)

    def fail():
        with rt.lend(x) as lent:
            lent[0] = 1
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert x.tolist() == [1, 0]


def test_a_fault_is_raised_by_the_end_of_the_block(kernels):
    with pytest.raises(IndexError), rt.lend(np.zeros(2)) as lent:
        kernels.fail()[1, 4, rt.Stream()](3, lent)
    with pytest.raises(IndexError), rt.lend(np.zeros(2)) as lent:  # noqa: PT012
        kernels.fail()[1, 4, rt.Stream()](3, lent)
        lent[0] = 1
    rt.synchronize()


def test_a_write_by_a_graph_a_bound_launch_or_another_library_counts(kernels):
    arrays, increment = list(np.zeros((3, 1), "i4")), kernels.increment("mut").over(1)
    with rt.lend(arrays) as (first, second, third):
        with rt.capture() as graph:
            increment(first, first)
        graph.replay()
        increment.bind(second, second)()
        exported = type("Foreign", (), {"__dlpack__": third.__dlpack__})()
        exported.__dlpack_device__ = third.__dlpack_device__
        increment(exported, exported)
    assert np.ravel(arrays).tolist() == [1, 1, 1]


def test_a_named_tuple_that_is_defined_in_c():
    with rt.lend(time.struct_time([np.ones(1), *range(8)])) as lent:
        assert (type(lent), type(lent.tm_year)) == (time.struct_time, rt.DeviceArray)


def test_a_nest_that_contains_itself():
    nest = [np.zeros(1)]
    nest.append(nest)
    with pytest.raises(ValueError, match="list contains itself"), rt.lend(nest):
        pass
