"""Trials never touch the caller's data, and each sees that data as it was."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.jit.tuning.scratch import Scratch

pytestmark = pytest.mark.usefixtures("stopwatch")

blocks = ox.autotune({"block": [32, 64]})


@ox.kernel
def add_one(x: ox.Disjoint):
    if (i := ox.index()) < len(x):
        x[i] += 1


@pytest.mark.parametrize(
    "zeros",
    [
        lambda: np.zeros(100, np.int32),
        lambda: rt.zeros(100, np.int32),
        lambda: rt.zeros(300, np.int32)[::-3],
        lambda: np.zeros(100, ">i4"),
        lambda: np.zeros(401, np.uint8)[1:].view(np.int32),
    ],
    ids=["host", "device", "strided", "big-endian", "misaligned"],
)
def test_an_in_place_kernel_is_right_on_its_first_call(zeros, stopwatch):
    x = zeros()
    blocks(add_one).over(100)(x)
    assert stopwatch.tunings == 1
    assert_array_equal(np.asarray(x), np.ones(100))


def test_trials_see_what_another_stream_wrote():
    @blocks
    @ox.kernel
    def demand(x: ox.Array):
        assert x[0] == 1

    x = rt.zeros(1, np.int32)
    with rt.Stream():
        add_one.over(1)(x)
    tuning = demand[1].tune(x)
    assert [trial.skipped for trial in tuning.trials] == [None, None]


def test_arrays_inside_other_arguments_are_copied_too():
    @dataclass(frozen=True)
    class State:
        pair: tuple

    @blocks
    @ox.kernel
    def nested(state, bump):
        if ox.index() == 0:
            state.pair[1][0] += 1
            bump()

    inner, captured = rt.zeros(1, np.int32), np.zeros(1)

    def bump():
        captured[0] += 1

    nested[1](State((np.zeros(0), inner)), bump)
    assert (inner.item(), captured[0]) == (1, 1)


def test_an_array_that_one_configuration_alone_writes_is_copied():
    @ox.autotune({"SPILL": [True, False]})
    @ox.kernel
    def spill(x, SPILL: ox.Const[bool]):
        if SPILL:
            x[0] = 1

    x = rt.zeros(1, np.int32)
    spill[1, 1](x)
    assert x.item() == 0


def test_every_trial_starts_from_the_callers_values():
    table = np.array([3])

    @blocks
    @ox.kernel
    def append(count, view, out):
        if ox.index() == 0:
            out[ox.atomic.add(count, 0, 1) - 5] = table[0]  # A second run would be out of range.
            assert view[1] == 6

    both, out = rt.asarray(np.array([0, 5])), rt.zeros(1, np.int64)
    append[1](both[1:], both, out)
    assert (list(both.to_numpy()), out.item()) == ([0, 6], 3)


@pytest.mark.parametrize("place", [np.asarray, rt.asarray])
def test_stand_ins_keep_layout_alignment_and_overlap(place):
    values = np.arange(64, dtype=np.int32).reshape(8, 8)
    whole = rt.view(place(values))
    views = [whole[1:, 1::2].T, whole[::-1, 3], whole[2].broadcast_to((3, 8))]
    expected = [values[1:, 1::2].T, values[::-1, 3], np.broadcast_to(values[2], (3, 8))]
    scratch = Scratch(views, {0}, {1}, rt.default_device())
    copies = [scratch.substitute(view) for view in views]
    assert len({copy.address - view.address for copy, view in zip(copies, views, strict=True)}) == 1
    for copy, view, content in zip(copies, views, expected, strict=True):
        assert (copy.strides, copy.address % 256) == (view.strides, view.address % 256)
        assert not copy.overlaps(whole)
        assert_array_equal(rt.asarray(copy).to_numpy(), content)


def test_only_what_is_written_is_copied_and_only_what_is_also_read_is_restored(monkeypatch):
    @blocks
    @ox.kernel
    def double(x: ox.Array, out: ox.Disjoint):
        if (i := ox.index()) < len(out):
            out[i] = 2 * x[i]

    made, original = [], Scratch.__init__
    monkeypatch.setattr(Scratch, "__init__", lambda *args: made.append(args[0]) or original(*args))
    x, out = rt.view(rt.zeros(8, np.int32)), rt.view(rt.zeros(8, np.int32))
    double.over(8)(x, out)
    assert x._storage.is_ordered_on(x.device._backend.default_queue, written=True)
    blocks(add_one).over(8)(x)
    assert made[0].substitute(x).address == x.address
    assert not made[0].substitute(out).overlaps(out)
    assert [scratch.needs_restoring for scratch in made] == [False, True]
