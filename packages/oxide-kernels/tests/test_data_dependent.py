"""The call frame's results whose size depends on the data, by way of a small function."""

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import data_dependent, plan_cache
from oxide.kernels.dispatch.data_dependent import read, trimmed, waiting
from oxide.kernels.dispatch.frame import call, plan_call
from oxide.kernels.dispatch.plan import Candidates

from .reference import H100, assert_same

BOUND = 5000
planned = []


@ox.kernel(block=256)
def number(x: ox.Array, out: ox.Mut):
    if (i := ox.index()) < len(out):
        out[i] = x[i]


def plan_start(device, inputs, out):
    def variant(plan, x, out):
        planned.append(out.shape)
        plan.launch(number.over(BOUND), x, out)

    return Candidates([((BOUND,), inputs[0].dtype)], {"only": variant})


def start(x):
    """As many of the first elements as the greatest says."""

    def steps(x):
        return call(plan_start, {"x": x}, None, None, length=int(read(ok.max(x), 7)))

    return waiting("start", steps, {"x": x})


def with_greatest(greatest):
    return np.minimum(np.arange(BOUND, dtype="i4"), greatest)


def test_a_new_length_takes_the_fast_path_of_the_first(monkeypatch):
    planned.clear()
    start(rt.asarray(with_greatest(300)))
    monkeypatch.setattr(plan_cache, "Lookup", None)
    for length in 1, 2, 4999, 64:
        assert_same(
            start(rt.asarray(with_greatest(length))).to_numpy(), np.arange(length, dtype="i4")
        )
    assert planned == [(BOUND,)]


def test_a_length_that_fails_a_shape_guard_is_checked_by_the_kernel():
    start(rt.asarray(with_greatest(300)))
    with pytest.raises(IndexError):
        start(rt.full(BOUND, BOUND + 9, "i4")).to_numpy()


@pytest.mark.parametrize("put", [np.asarray, rt.asarray, list])
def test_lengths_on_the_host_and_under_the_checker(put):
    for length in 5, 0, 9:
        assert_same(np.asarray(start(put(with_greatest(length)))), np.arange(length, dtype="i4"))
        with rt.check():
            assert len(start(put(with_greatest(length)))) == length


def test_a_host_array_crosses_to_a_gpu_once(monkeypatch):
    class Gpu:
        is_gpu = True

    uploads, device, upload = [], rt.current_device(), data_dependent.on_device

    def counted(view, _, is_input):
        monkeypatch.undo()
        uploads.append(view.shape)
        return upload(view, device, is_input)

    monkeypatch.setattr(rt, "current_device", Gpu)
    monkeypatch.setattr(data_dependent, "on_device", counted)
    found = start(with_greatest(3))
    assert (type(found), found.tolist(), uploads) == (np.ndarray, [0, 1, 2], [(BOUND,)])


def test_it_is_planned_with_no_data_and_refused_where_nothing_runs():
    plan, result = plan_call(H100, start, rt.placeholder(BOUND, "i4"))
    assert (len(plan.compile()), result.shape) == (2, (7,))
    x = rt.asarray(with_greatest(3))
    with rt.capture(), pytest.raises(rt.CaptureError, match=r"`ok\.start` inside"):
        start(x)
    with pytest.raises(ox.CompileError, match=r"`ok\.start` cannot be compiled ahead"):
        ox.precompile(start, [(ox.spec(ox.i32, shape=(BOUND,)),)])


@pytest.mark.parametrize(("length", "is_view"), [(4500, True), (4000, False), (0, False)])
def test_a_result_keeps_little_other_memory_alive(length, is_view):
    whole = with_greatest(BOUND)
    for array in whole, rt.asarray(whole):
        found = trimmed(array, length)
        assert type(found) is type(array)
        assert_same(np.asarray(found), whole[:length])
        assert (rt.view(found).address == rt.view(array).address) == is_view
