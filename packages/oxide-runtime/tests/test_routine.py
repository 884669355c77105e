import weakref

import numpy as np
import pytest

import oxide.runtime as rt


def on_torch(x):
    return pytest.importorskip("torch").as_tensor(x).to(str(rt.default_device()))


def on_cupy(x):
    return pytest.importorskip("cupy").asarray(x)


LIBRARIES = [
    pytest.param(on_torch, marks=[pytest.mark.gpu, pytest.mark.torch]),
    pytest.param(on_cupy, marks=pytest.mark.gpu),
]


@pytest.fixture(params=[rt.asarray, *LIBRARIES])
def make(request):
    return lambda values: request.param(np.array(values, "i4"))


def listed(x):
    return rt.asarray(x).to_numpy().tolist()


def recorded(kernels, *arrays):
    """Reverses the first array into the second by way of scratch memory, and adds 2."""
    routine, increment = rt.Routine(arrays), kernels.increment().over(3)
    x, out = routine.views
    scratch = routine.empty(4, "i4", zeroed=True)
    routine.launch(increment, x[::-1], scratch[1:])
    routine.launch(increment, scratch[1:], out)
    routine.finish()
    return routine


@pytest.mark.parametrize("way", ["repeat", "repeat_if_usual"])
def test_it_is_repeated_on_other_arrays_and_keeps_none(kernels, make, way):
    x, out = make([1, 2, 3]), make([0] * 3)
    routine, alive = recorded(kernels, x, out), weakref.ref(x)
    assert listed(out) == [5, 4, 3]
    del x
    assert alive() is None
    (scratch,) = getattr(routine, way)([make([7, 8, 9]), out])
    assert (type(scratch), listed(scratch), listed(out)) == (type(out), [0, 10, 9, 8], [11, 10, 9])


def test_what_is_unusual_is_declined(kernels, make):
    x, out, longer = make([1, 2, 3]), make([0] * 3), make(range(8))
    routine = recorded(kernels, x, out)
    for arrays in [x, x], [longer[1:4], out], [longer[:6:2], out], [x], [np.ones(3, "i4"), out]:
        assert routine.repeat_if_usual(arrays) is None
    with rt.check():
        assert routine.repeat_if_usual([x, out]) is None
    with rt.capture() as graph:
        assert routine.repeat_if_usual([out, x]) is None
        routine.repeat([out, x])
    assert listed(x) == [1, 2, 3]
    graph.replay()
    assert listed(x) == [5, 6, 7]
    with pytest.raises(ValueError, match="differ in form"):
        routine.repeat([longer, out])


def test_one_array_may_stand_for_two(kernels, make):
    x, out = make([1, 2, 3]), make([0] * 3)
    recorded(kernels, x, x).repeat([x, out])
    assert (listed(x), listed(out)) == ([5, 4, 3], [5, 6, 7])


def test_other_arrays_are_refused(kernels):
    with pytest.raises(ValueError, match="on a device"):
        rt.Routine([np.zeros(1)])
    routine = rt.Routine([rt.zeros(1, "i4")])
    with pytest.raises(ValueError, match="its own"):
        routine.launch(kernels.increment().over(1), rt.zeros(1, "i4"), routine.views[0])


@pytest.mark.parametrize("way", ["repeat", "repeat_if_usual"])
def test_the_length_of_an_allocation_may_be_a_number(kernels, make, way):
    routine, increment = rt.Routine([make([1, 2, 3])], numbers=[4]), kernels.increment().over(3)
    made = routine.empty(routine.numbers[0], "i4")
    with pytest.raises(ValueError, match="only the whole"):
        routine.launch(increment, routine.views[0], made[1:])
    with pytest.raises(ValueError, match="not `zeroed`"):
        routine.empty(routine.numbers[0], "i4", zeroed=True)
    routine.launch(increment, routine.views[0], made)
    routine.finish()
    for length in 3, 100:
        (out,) = getattr(routine, way)([x := make([7, 8, 9]), length])
        assert (type(out), len(out), listed(out)[:3]) == (type(x), length, [8, 9, 10])
    assert routine.repeat_if_usual([x, 0]) is None
