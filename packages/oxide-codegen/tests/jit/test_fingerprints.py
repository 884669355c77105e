"""`ox.fingerprint` and argument guards: they confuse nothing that a kernel could tell apart."""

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
from oxide.runtime.launching.fast_path import compile_plan
from oxide.runtime.launching.plan import LaunchPlan

pytestmark = pytest.mark.filterwarnings("error::SyntaxWarning")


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


@ox.kernel
def takes(a=0, b: ox.Const = 0, *rest, **named): ...


def assert_guards_agree_with_signatures(calls):
    signatures = [takes.describe_call(*call)[0] for call in calls]
    for example, signature in zip(calls, signatures, strict=True):
        guards = takes.guard_arguments(signature, *example)
        passes = compile_plan(LaunchPlan((guards.args, guards.kwargs), guards.defaults))
        assert passes(*example)
        for call, other in zip(calls, signatures, strict=True):
            assert other == signature or not passes(*call), (example, call)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_argument_guards_pass_only_calls_of_one_signature(hold):
    assert_guards_agree_with_signatures([((hold(value),), {}) for value in VALUES])


def test_argument_guards_tell_constants_and_ways_of_calling_apart():
    constants = [value for value in VALUES if type(value) not in (list, dict)]
    constants += Frozen(0.0), Frozen(-0.0), (0.0,), (-0.0,), frozenset({1}), frozenset({1.0})
    calls = [((), {"b": value}) for value in constants]
    calls += [((1,) * count, {}) for count in range(5)]
    calls += [((), named) for named in ({"a": 1.0}, {"x": 1, "y": 1}, {"y": 1, "x": 1}, {"x": 1})]
    assert_guards_agree_with_signatures(calls)


def test_argument_guards_notice_what_is_added_or_deleted():
    class Slotted:
        __slots__ = ("x",)

    def closure(is_bound):
        if is_bound:
            x = 1
        return lambda: x

    bare, full, extended = Slotted(), Slotted(), Scale(1)
    full.x = extended.extra = 1
    assert_guards_agree_with_signatures([((Scale(1),), {}), ((extended,), {})])
    for complete, partial in (full, bare), (closure(True), closure(False)):
        assert takes.guard_arguments(takes.describe_call((partial,), {})[0], (partial,), {}) is None
        guards = takes.guard_arguments(takes.describe_call((complete,), {})[0], (complete,), {})
        assert compile_plan(LaunchPlan([guards.args]))((partial,)) is None
