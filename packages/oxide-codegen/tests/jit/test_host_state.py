"""Whatever the frontend reads or calls on the host is guarded."""

import abc
import builtins
import collections
import ctypes
import dataclasses
import datetime
import enum
import functools
import math
import sys
import types

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.jit.arguments import fingerprint


class Metres(float):
    unit = "m"

    def __repr__(self):
        return f"{float(self):.1f} {self.unit}"


class Base:
    __match_args__ = ("a",)
    a, b = 1, 2


class Derived(Base):
    a = 10


class Shape(abc.ABC):  # noqa: B024
    pass


@dataclasses.dataclass(frozen=True)
class Point:
    x: float = 1.0


class Sized:
    width = 1

    def __class_getitem__(cls, count):
        return cls.width * count


class Level(enum.Enum):
    LOW, HIGH = 1, 2

    @classmethod
    def _missing_(cls, value):
        return cls.HIGH if S.high else cls.LOW


class Pair(collections.namedtuple("Pair", "a b", defaults=[2])):
    pass


class Child(Base):
    pass


def fresh_state():
    return types.SimpleNamespace(
        polynomial=np.polynomial.Polynomial([1.0, 2.0]),
        length=Metres(1.01),
        left=types.SimpleNamespace(a=1),
        right=types.SimpleNamespace(a=1),
        thing=Base(),
        nan=math.nan,
        flag=ctypes.c_int(0),
        point=Point(),
        pair=Pair(1),
        high=False,
        error=ValueError(1),
        start=datetime.date(2020, 1, 1),
        day=datetime.timedelta(1),
    )


S = fresh_state()
FLAGS = np.ones(1, bool)


def matched():
    match S.thing:
        case Base(value):
            return value


def imported():
    import swapped

    return swapped.VALUE


def module(value):
    made = types.ModuleType("swapped")
    made.VALUE = value
    return made


def tagged_pair(tag):
    pair = Pair(1)
    pair.tag = tag
    return pair


CASES = {
    "an object of NumPy's": (
        lambda: S.polynomial.coef[0],
        lambda patch: patch.setattr(S.polynomial, "coef", np.array([5.0, 6.0])),
    ),
    "a built-in object": (lambda: S.error.args[0], lambda p: p.setattr(S.error, "args", (2,))),
    "a float's subclass": (lambda: S.length * 1.0, lambda p: p.setattr(S, "length", Metres(1.04))),
    "a float's own repr": (lambda: len(repr(S.length)), lambda p: p.setattr(Metres, "unit", "km")),
    "a tuple's subclass": (
        lambda: getattr(S.pair, "tag", 0),
        lambda patch: patch.setattr(S, "pair", tagged_pair(3)),
    ),
    "equality": (lambda: S.left == S.right, lambda patch: patch.setattr(S.left, "a", 2)),
    "format": (lambda: len("{0.a}".format(S.left)), lambda p: p.setattr(S.left, "a", 200)),  # noqa: UP030, UP032
    "truth": (lambda: bool(S.flag), lambda patch: patch.setattr(S.flag, "value", 1)),
    "a new object": (
        lambda: (S.start + S.day).day,
        lambda patch: patch.setattr(S, "day", datetime.timedelta(2)),
    ),
    "builtins": (lambda: GAIN, lambda patch: patch.setattr(builtins, "GAIN", 2)),  # noqa: F821
    "isinstance": (
        lambda: isinstance(S.thing, Derived),
        lambda patch: patch.setattr(S.thing, "__class__", Derived),
    ),
    "type": (
        lambda: type(S.thing) is Derived,
        lambda patch: patch.setattr(S.thing, "__class__", Derived),
    ),
    "bases": (lambda: Child().a, lambda patch: setattr(Child, "__bases__", (Derived,))),
    "an ABC's registry": (lambda: isinstance(Point(), Shape), lambda _: Shape.register(Point)),
    "callable": (
        lambda: callable(S.thing),
        lambda patch: patch.setattr(Base, "__call__", print, raising=False),
    ),
    "a NaN's sign": (lambda: math.copysign(1, S.nan), lambda p: p.setattr(S, "nan", -math.nan)),
    "a NaN's identity": (lambda: S.nan in (math.nan,), lambda p: p.setattr(S, "nan", float("nan"))),
    "math": (lambda: math.tau, lambda patch: patch.setattr(math, "tau", 6.0)),
    "numpy": (lambda: np.fabs(-2.0), lambda patch: patch.setattr(np, "fabs", np.square)),
    "a frozen field": (
        lambda: (S.point if FLAGS[0] else Point(7.0)).x,
        lambda patch: patch.setitem(vars(S.point), "x", 3.0),
    ),
    "a field's default": (
        lambda: Point().x,
        lambda patch: patch.setattr(Point.__init__, "__defaults__", (4.0,)),
    ),
    "a named tuple's default": (
        lambda: Pair(1).b,
        lambda patch: patch.setattr(Pair.__new__, "__defaults__", (4,)),
    ),
    "__class_getitem__": (lambda: Sized[2.0], lambda patch: patch.setattr(Sized, "width", 4)),
    "_missing_": (lambda: Level(5).value, lambda patch: patch.setattr(S, "high", True)),
    "__match_args__": (matched, lambda patch: patch.setattr(Base, "__match_args__", ("b",))),
    "an import": (imported, lambda patch: patch.setitem(sys.modules, "swapped", module(2))),
}


def launched(kernel, *arguments, **keywords):
    """Often enough to reach the path of repeated launches, which must agree with the first."""
    out, results = rt.zeros(1, "f8"), set()
    for _ in range(4):
        kernel[1, 1](out, *arguments, **keywords)
        results.add(out.to_numpy()[0])
    (result,) = results
    return result


@pytest.mark.parametrize(("function", "change"), CASES.values(), ids=CASES)
def test_a_change_takes_effect_and_nothing_else_recompiles(function, change, monkeypatch):
    monkeypatch.setitem(globals(), "S", fresh_state())
    monkeypatch.setattr(builtins, "GAIN", 1, raising=False)
    monkeypatch.setitem(sys.modules, "swapped", module(1))

    @ox.kernel
    def evaluate(out):
        out[0] = function()

    before = function()
    assert launched(evaluate) == before
    change(monkeypatch)
    assert launched(evaluate) == function() != before
    assert len(evaluate.specializations) == 2


def test_plain_data_needs_no_call_at_each_launch_and_a_repeated_call_needs_one():
    def guards(passes):
        @ox.kernel
        def evaluate(out):
            for j in ox.unroll(range(passes)):
                out[0] += len(range(9)[j:]) + len(f"{j}") + isinstance(S.thing, (Derived, Shape))

        return len(evaluate.compile(np.zeros(1))._guards)

    assert guards(1) == guards(8)


def test_a_ufunc_made_of_python_code_is_refused():
    increment = np.frompyfunc(lambda v: v + 1, 1, 1)

    @ox.kernel
    def evaluate(out):
        out[0] = increment(1)

    with pytest.raises(ox.CompileError, match="the plain function that it was made from"):
        launched(evaluate)


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "make",
    [
        ox.kernel,
        lambda f: ox.kernel(passing_on(f)),
        lambda f: ox.autotune([{"shared_bytes": 0}])(ox.kernel(f)),
    ],
    ids=["plain", "wrapped", "tuned"],
)
def test_a_kernels_own_code_and_defaults_are_followed(make):
    def fill(out, a=1, *, b=10):
        out[0] = a + b

    def successor(out, a, c=3, *, b):
        out[0] = a * b * c

    kernel = make(fill)
    assert launched(kernel) == 11
    fill.__defaults__ = (2,)
    assert launched(kernel) == 12
    fill.__kwdefaults__["b"] = 20
    assert launched(kernel) == 22
    fill.__code__, fill.__defaults__ = successor.__code__, successor.__defaults__
    assert launched(kernel, 5) == 300
    assert launched(kernel, 5, c=1) == 100


def test_a_wrappers_own_parameters_are_the_kernels():
    def fill(out: ox.Mut, a, b=1):
        out[0] = a + b

    with_default = functools.wraps(fill)(lambda out, a, b=20: fill(out, a, b))
    with_fewer = functools.wraps(fill)(lambda out: fill(out, 3))
    assert launched(ox.kernel(with_default), 1) == 21
    assert launched(ox.kernel(passing_on(with_fewer))) == 4


def with_gain(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if len(args) < 2:
            kwargs.setdefault("gain", 3)
        function(*args, **kwargs)
        args[0][0] += 1000 * len(args) + 10_000 * (list(kwargs)[:1] == ["bias"])

    return wrapper


def amplify(out, gain=1, *, bias=0):
    out[0] = gain + 10 * bias


@pytest.mark.parametrize(
    "make",
    [
        ox.kernel,
        lambda f: ox.kernel(passing_on(f)),
        lambda f: ox.autotune([{"shared_bytes": 0}])(ox.kernel(f)),
    ],
    ids=["plain", "wrapped", "tuned"],
)
def test_a_wrapper_sees_the_call_as_it_was_made(make):
    function = with_gain(amplify)
    kernel, out, expected = make(function), rt.zeros(1), np.zeros(1)
    calls = [((), {}), ((5,), {}), ((), {"gain": 5}), ((), {"bias": 2, "gain": 4})]
    for args, kwargs in calls:
        function(expected, *args, **kwargs)
        for _ in range(3):
            kernel[1, 1](out, *args, **kwargs)
            assert out.item() == expected[0]


def test_a_bundle_takes_only_a_wrapper_that_passes_the_call_on(tmp_path):
    def build(function):
        ox.build(tmp_path / "k.oxk", {ox.kernel(function): [(ox.spec(ox.f64),)]}, targets=["cpu"])

    build(passing_on(amplify))
    with pytest.raises(TypeError, match="named parameters"):
        build(with_gain(amplify))


def test_an_object_that_stands_for_a_dtype_is_followed():
    like = types.SimpleNamespace(dtype=np.dtype("f4"))

    @ox.kernel
    def measure(out):
        out[0] = np.zeros(1, like).itemsize

    assert launched(measure) == 4
    like.dtype = np.dtype("f8")
    assert launched(measure) == 8


@pytest.mark.tools
def test_closures_that_a_type_checker_wraps_share_a_build():
    beartype = pytest.importorskip("beartype").beartype

    def adding(n):
        @beartype
        def add(v: int) -> int:
            return v + n

        return add

    @ox.kernel
    def apply(out, function):
        out[0] = function(1)

    assert [launched(apply, adding(n)) for n in range(3)] == [1, 2, 3]
    assert len(apply.specializations) == 1
    assert fingerprint(adding(1)) == fingerprint(adding(1)) != fingerprint(adding(2))
