"""`ox.fingerprint`: equal keys only for what no kernel could tell apart."""

import dataclasses
import enum
import functools
import gc
import math
import operator
import weakref
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


@dataclasses.dataclass
class Scale:
    factor: object

    def __call__(self, value):
        return value * self.factor


@dataclasses.dataclass(frozen=True)
class Frozen:
    factor: object


class Side(enum.IntEnum):
    LEFT = 1


class Metres(float):
    pass


def times(value, factor):
    return value * factor


HOLDERS = {
    "itself": lambda k: k,
    "closure": lambda k: lambda v: v * k,
    "default": lambda k: lambda v, k=k: v * k,
    "keyword default": lambda k: lambda v, *, k=k: v * k,
    "partial": lambda k: functools.partial(times, k),
    "keyword partial": lambda k: functools.partial(times, factor=k),
    "callable": Scale,
    "method": lambda k: Scale(k).__call__,
    "frozen": Frozen,
    "nest": lambda k: [{"k": (SimpleNamespace(k=k),)}],
}
VALUES = [
    *(1, 1.0, True, ox.f32(1), ox.f64(1), ox.i32(1), ox.bf16(1), 1 + 0j, Side.LEFT, Metres(1)),
    *(0.0, -0.0, ox.f16(0), ox.f16(-0.0), math.nan, -math.nan, None, "1", b"1", (1,), [1], {1: 1}),
    *({1.0: 1}, ((1,), 1), ((1, 1),), ox.f32, np.dtype("f4"), operator.add, np.add, ox.fma, times),
]


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_keys_are_equal_only_for_the_same_values(hold):
    keys = [ox.fingerprint(hold(value))[0] for value in VALUES]
    assert len(set(keys)) == len(VALUES)
    assert keys == [ox.fingerprint(hold(value))[0] for value in VALUES]


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_arrays_are_listed_and_are_not_in_the_key(hold):
    x, y = rt.zeros(2, "f4"), np.zeros(3)
    key, arrays = ox.fingerprint(hold((x, y)))
    assert [*map(id, arrays)] == [id(x), id(y)]
    assert key == ox.fingerprint(hold((y, y)))[0]
    alive = weakref.ref(x)
    del x, arrays
    gc.collect()
    assert alive() is None


def test_code_and_globals_count():
    elsewhere = FunctionType(times.__code__, dict(globals()))
    functions = times, elsewhere, lambda v: v + 1, lambda v: v + 2
    assert len({ox.fingerprint(function)[0] for function in functions}) == 4


def test_a_function_may_capture_itself():
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert ox.fingerprint(factorial) == ox.fingerprint(factorial)


def test_what_no_kernel_takes_is_refused():
    endless = []
    endless.append(endless)
    for value in endless, {1}, object():
        with pytest.raises(TypeError, match="cannot be passed to a kernel"):
            ox.fingerprint(lambda value=value: value)
