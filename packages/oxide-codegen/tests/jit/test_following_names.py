"""What routines and `apart_from` make of the names that a kernel reads."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


def adder():
    names = SimpleNamespace(table=rt.full(2, 10, "i4"), step=1)

    @ox.kernel
    def add(x: ox.Array, out: ox.Mut):
        if (i := ox.index()) < len(x):
            out[i] = x[i] + names.table[i] + names.step

    return add.over(2), names


def recorded(launch, follow_names):
    routine = rt.Routine([rt.zeros(2, "i4")], follow_names=follow_names)
    scratch = routine.empty(2, "i4")
    routine.launch(launch, routine.views[0], scratch)
    routine.launch(launch, scratch, routine.empty(2, "i4"))
    routine.finish()
    return routine


@pytest.mark.parametrize("way", ["repeat", "repeat_if_usual"])
def test_a_routine_follows_names(way):
    launch, names = adder()
    routine, x = recorded(launch, True), rt.full(2, 100, "i4")
    names.table[1] = 20
    assert getattr(routine, way)([x])[1].to_numpy().tolist() == [122, 142]
    assert all(each.owner is names.table for each in routine.named_arrays())
    names.step = 2
    assert routine.named_arrays() is None
    assert routine.repeat_if_usual([x]) is None
    with pytest.raises(ValueError, match="has changed"):
        routine.repeat([x])


def test_by_default_a_routine_is_a_snapshot():
    launch, names = adder()
    routine = recorded(launch, False)
    names.step, names.table = 2, None
    assert routine.repeat([rt.zeros(2, "i4")])[1].to_numpy().tolist() == [22, 22]


def test_a_routine_keeps_no_array_that_was_reached_by_name():
    launch, names = adder()
    routine, alive = recorded(launch, True), weakref.ref(names.table)
    with rt.check():
        routine.repeat([rt.zeros(2, "i4")])
    names.table = None
    launch._kernel._specializations.clear()
    rt.synchronize()
    gc.collect()
    assert alive() is None
    assert routine.named_arrays() is None


@pytest.mark.parametrize("mode", [contextlib.nullcontext, rt.check, rt.capture])
def test_a_launch_is_kept_apart_from_an_array(mode):
    launch, names = adder()
    x, out = rt.zeros(2, "i4"), rt.zeros(2, "i4")
    with mode():
        launch.apart_from(out)(x, out)
        with pytest.raises(rt.AliasError, match="by name"):
            launch.apart_from(names.table[1:])(x, names.table)
    assert np.all(names.table.to_numpy() == 10)


@ox.kernel
def fill_first(out: ox.Mut, count, values):
    for i in ox.grid_stride(count):
        out[i] = sum(values)


def test_a_routine_takes_other_numbers_within_its_shape_guards():
    out = rt.zeros(4, "f4")
    routine = rt.Routine([out], numbers=[1, ox.f32(1)], follow_names=True)
    count, value = routine.numbers
    routine.launch(fill_first.over(8), routine.views[0], count, (1, value, value))
    routine.finish()
    assert routine.repeat_if_usual([out, 3, ox.f32(2)]) == []
    routine.repeat([out, 2, ox.f32(4)])
    assert out.to_numpy().tolist() == [9, 9, 5, 0]

    assert routine.repeat_if_usual([out, 3, 2.0]) is None
    with pytest.raises(ValueError, match="differ in type"):
        routine.repeat([out, 3, 2.0])
    assert routine.repeat_if_usual([out, 5, ox.f32(2)]) is None
    with pytest.raises(IndexError):
        routine.repeat([out, 5, ox.f32(2)]), rt.synchronize()


def test_a_routine_refuses_a_number_that_it_could_not_replace():
    @ox.kernel
    def store(out: ox.Mut, value: ox.f32):
        out[0] = value

    routine = rt.Routine([rt.zeros(4, "f4")], numbers=[1.0])
    with pytest.raises(ValueError, match="unconverted"):
        routine.launch(store.over(1), *routine.views, *routine.numbers)
    with pytest.raises(TypeError, match="cannot be passed"):
        routine.launch(fill_first.over(1), *routine.views, 1, routine.numbers)
    with pytest.raises(TypeError, match="integers and real floats"):
        rt.Routine(routine.views, numbers=[True])
