"""Arithmetic on `float` arguments is done once, on the host, and gives Python's value."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt
from oxide.ir.passes.host_arithmetic import HOST_FUNCTIONS
from oxide.runtime.launching import launch
from oxide.runtime.launching.expressions import OPERATIONS

EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.0, 1e-320, 1e39, -1e308, math.inf, -math.inf]
EDGES += [math.nan]


def adam(p: ox.Disjoint, g: ox.Array, lr: float, beta: float, step: int):
    i = ox.index()
    if i < len(p):
        rate = lr if step > 2 else lr * 0.1
        p[i] = p[i] * (1 - lr * beta) - rate / (1 - beta ** (step + 1)) * g[i]


def adam_of(lr, beta, step):
    """For ones in both arrays, where fusing changes nothing."""
    rate = lr if step > 2 else lr * 0.1
    return np.float32(1 - lr * beta) - np.float32(rate / (1 - beta ** (step + 1)))


def ones():
    return rt.asarray(np.ones(4, np.float32))


def same(actual, expected):
    """Including the signs of zeros."""
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual)[actual == 0], np.signbit(expected)[actual == 0])


@pytest.mark.parametrize("coarsen", [False, None, True])
def test_no_thread_computes_in_f64(coarsen):
    compiled = ox.kernel(coarsen=coarsen)(adam).compile(ones(), ones(), 1, 1, 1, target="sm_86")
    assert not re.search(r"^\s+(?!\.|ld\.param)\S*\.f64", compiled.ptx, re.M)
    assert "the host computes 2 of its values from the arguments" in compiled.optimizations


def directly(launch, *args):
    launch(*args)


def bound(launch, *args):
    launch.bind(*args)()


def prepared(launch, p, g, *numbers):
    launch.prepare(p, g, *numbers)(rt.view(p), rt.view(g))


def in_a_routine(launch, p, g, *numbers):
    routine = rt.Routine([ones(), ones()])
    routine.launch(launch, *routine.views, *numbers)
    routine.finish()
    assert routine.repeat_if_usual([p, g]) == []


def in_a_graph(launch, *args):
    with rt.capture() as graph:
        launch(*args)
    graph.replay()


@pytest.mark.parametrize("run", [directly, bound, prepared, in_a_routine, in_a_graph])
@pytest.mark.parametrize("coarsen", [False, True])
def test_every_path_gives_pythons_value(run, coarsen):
    kernel = ox.kernel(coarsen=coarsen)(adam)
    for step in range(6):
        p, lr = ones(), 0.3 / (step + 1)
        run(kernel.over(4), p, ones(), lr, 0.999, step)
        assert_array_equal(p.to_numpy(), adam_of(lr, 0.999, step))


def test_the_fast_path_converts_numbers_as_the_general_one_does(monkeypatch):
    kernel, general = ox.kernel(adam), launch.launch_leaves
    for numbers in [(np.float32(0.1), np.float16(0.9), np.int8(127)), (2**53 + 1, 3, True)]:
        monkeypatch.setattr(launch, "launch_leaves", general)
        for call in range(3):
            if call == 2:
                monkeypatch.delattr(launch, "launch_leaves")
            kernel.over(4)(p := ones(), ones(), *numbers)
            assert_array_equal(p.to_numpy(), adam_of(*map(float, numbers[:2]), int(numbers[2])))
        monkeypatch.undo()
    with pytest.raises(OverflowError):
        kernel.over(4)(ones(), ones(), 10**400, 3, True)


_NUMPY = {"pow": np.power, "abs": abs, "erf": math.erf, "erfc": math.erfc}


def function_named(name):
    is_inverse = name.startswith("a") and name != "abs"
    return _NUMPY.get(name) or getattr(np, f"arc{name[1:]}" if is_inverse else name)


def test_each_operation_agrees_with_the_cpu_devices_own():
    """The host's arguments are on the left, and the same numbers from an array on the right."""
    binary = ("pow", "atan2", "fmod", "copysign")
    unary = tuple(function_named(name) for name in sorted(HOST_FUNCTIONS.difference(binary)))
    pairs = tuple(map(function_named, binary))

    def results(a, b):
        others = a + b, a - b, a * b, a / b, -a, max(a, b), a if (a < b) ^ (a != b) else 1.5
        return [f(a) for f in unary] + [f(a, b) for f in pairs] + list(others)

    @ox.kernel
    def both(a, b, given, wide, narrow):
        for at, (host, device) in enumerate(zip(results(a, b), results(given[0], given[1]))):  # noqa: B905
            wide[at, 0], wide[at, 1] = host, device
            narrow[at, 0], narrow[at, 1] = ox.f32(host), ox.f32(device)

    count = len(HOST_FUNCTIONS) + 7
    wide, narrow = (rt.zeros((count, 2), dtype, "cpu") for dtype in "df")
    for a in EDGES:
        for b in EDGES:
            both[1, 1](a, b, rt.asarray(np.array([a, b]), "cpu"), wide, narrow)
            same(*wide.to_numpy().T)
            same(*narrow.to_numpy().T)
    (build,) = both.specializations
    assert {param.value[0] for param in build._image.hidden} >= HOST_FUNCTIONS <= OPERATIONS.keys()


def test_integers_wrap_and_lengths_are_read_at_each_launch():
    @ox.kernel
    def scaled(out, n: ox.i64, a):
        out[0] = a * ox.f64(n * n) + len(out)

    out = rt.zeros(8, "f8")
    launch = scaled[1, 1].prepare(out, 2**32 + 3, 0.5)
    for length in (8, 5):
        launch(rt.view(out)[:length])
        assert out[0].item() == 0.5 * (6 * 2**32 + 9) + length
    assert scaled.specializations[0]._image.hidden


def test_checks_raise_only_in_a_thread_that_reaches_them():
    @ox.kernel
    def checked(out, a, b, n):
        if out[0] > 0:
            assert a * 2 < 10, f"{a * 2} is too large"
            out[1] = a**b + 0.5 * (n * n)

    out = np.zeros(2)
    checked[1, 1](out, -8.0, 0.5, 2**40)
    out[0] = 1
    with pytest.raises(ValueError, match="fractional power"):
        checked[1, 1](out, -8.0, 0.5, 1)
    with pytest.raises(AssertionError, match=r"12\.0 is too large"):
        checked[1, 1](out, 6.0, 0.5, 1)
    with pytest.raises(OverflowError):
        checked[1, 1](out, 4.0, 0.5, 2**40)
    checked[1, 1](out, 4.0, 0.5, 2)
    assert out[1] == 4


def test_a_choice_keeps_its_effects_and_one_on_data_stays_in_the_kernel(capsys):
    @ox.kernel
    def choose(out, a):
        b = a * 3
        if a > 1:
            out[1] += 1
            print("large")
            b = a / 4
        out[0] = b + (a * 5 if out[1] > 1 else a * 7)

    out = np.zeros(2)
    for a, expected in [(1.0, [10, 0]), (2.0, [14.5, 1]), (4.0, [21, 2])]:
        choose[1, 1](out, a)
        assert out.tolist() == expected
    assert capsys.readouterr().out == "large\n" * 2


def test_the_hosts_work_is_bounded():
    @ox.kernel(fma=False)
    def chaos(out, a):
        for at in ox.unroll(range(300)):
            a = 3.9 * a * (1 - a)
            out[at] = a

    out, expected = np.zeros(300), [0.3]
    chaos[1, 1](out, 0.3)
    for _ in out:
        expected.append(3.9 * expected[-1] * (1 - expected[-1]))
    assert out.tolist() == expected[1:]
    assert 0 < len(chaos.specializations[0]._image.hidden) < 10


def test_a_conversion_alone_moves_only_for_a_large_launch():
    @ox.kernel
    def scale(x: ox.Disjoint, a):
        if (i := ox.index()) < len(x):
            x[i] *= a

    small, large = (scale.compile(np.zeros(n, np.float32), 2.0) for n in (8, 2**18))
    assert not small._image.hidden
    assert large._image.hidden[0].dtype == np.float32


def test_an_exported_function_keeps_its_arithmetic():
    def decay(beta: float) -> float:
        return 1 - beta

    assert re.search(r"(sub|add)\S*\.f64", ox.export(decay).ptx)
