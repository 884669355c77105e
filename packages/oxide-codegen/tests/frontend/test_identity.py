"""`is`, `==` and `in` give Python's answer, or are refused with a hint that helps."""

# ruff: noqa: E711, F632, SIM300

import collections
import dataclasses
import decimal
import enum
import functools
import math
import operator
import time
import types

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .oracle import agrees, refusal

ITEMS, ORIGIN, NAMES = [1, 2], (0.5, 1), {"a": 1, "b": 2}
QUEUE, STREAM = collections.deque([1]), iter([1, 2])
ONE, ZERO, ROW = decimal.Decimal(1), np.float64(0), np.ones((2, 3))
LONG_ROW = np.ones((100, 100))


@dataclasses.dataclass(frozen=True)
class Box:
    value: float


class Plain:
    pass


@pytest.mark.parametrize(
    "function",
    [
        lambda v: math.nan in (math.nan,),
        lambda v: float("nan") in (math.nan,),
        lambda v: v in (1.0, v),
        lambda v: v + 1 in (v, v + 1),
        lambda v: ((v, 1) == (v, 1), [v, 1] < [v, 2], {0: v} == {0: v}),
        lambda v: ([v, v].count(v), (1.5, v).index(v)),
        lambda v: Box(v) == Box(v),
    ],
)
def test_a_container_matches_an_object_with_itself(function):
    agrees(function, math.nan, 2.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda v: (v == None, v != None, bool(v == "a"), bool(v in (None, "a", 0))),
        lambda v: (float(v) == (0,), [0] != float(v), (1,) * np.int64(2)),
        lambda v: (NAMES.keys() == {"b", "a"}, NAMES.keys() == ("a", "b")),
        lambda v: ({"a": v}.keys() == {"a"}, {"a": 1, "b": 2}.items() != NAMES.items()),
        lambda v: list(reversed(NAMES.values())),
        lambda v: ([v] is [v], [1, 2] is ITEMS, ITEMS is ITEMS, ORIGIN is None),
    ],
)
def test_unlike_things_compare_as_in_python(function):
    agrees(function, ZERO)


class Mode(enum.Enum):
    A = 1
    B = 2


RELU, SENTINEL = "relu", object()


def is_given(value=SENTINEL):
    return value is not SENTINEL


@pytest.mark.parametrize(
    ("function", "cases"),
    [
        (lambda bias: bias is None, [None, ROW, 1.0]),
        (lambda x: x == None, [None, ZERO]),
        (lambda mode: mode is Mode.A, list(Mode)),
        (lambda dtype: dtype is ox.f32, [ox.f32, ox.f64]),
        (lambda name: (name is RELU, name is (literal := "relu"), literal), ["relu", "gelu"]),
        (lambda v: ("relu" if v else "gelu") is RELU, [0, 1]),
        (lambda v: (is_given(), is_given(v)), [1]),
        (lambda x: type(x) is float, [1.0, ZERO]),
        (lambda op: op is operator.add, [operator.add, max]),
        (lambda a: a is a, [1.5, ROW, "a b", ITEMS]),
        (lambda x: x in (1, 2.5), [2.5, 3.0]),
    ],
)
def test_common_idioms(function, cases):
    agrees(function, *cases)


@pytest.mark.parametrize("how", ["argument", "name"])
def test_an_equal_string_is_not_taken_for_the_same_one(how):
    names = ["relu"]

    @ox.kernel
    def test(out, name):
        out[0] = name is RELU and names[0] is RELU

    out, other = rt.zeros(1), "".join(["re", "lu"])
    for _ in range(3):
        test[1, 1](out, "relu")
    assert out.item() == 1
    if how == "name":
        names[0] = other
    with pytest.raises(ox.CompileError, match="`is` another"):
        test[1, 1](out, other if how == "argument" else "relu")


def first(row):
    return next(row)


def rest_of(row):
    _, *rest = row
    return rest


REFUSED = [
    (lambda a: a == None, [ROW], "`a is None`"),
    (lambda a: a != "a", [ROW], "is not defined"),
    (lambda v: v == ONE, [1], "int and Decimal"),
    (lambda a, b: a == b, [types.SimpleNamespace(a=1)] * 2, "one by one"),
    (lambda v: v in (math.nan,), [math.nan], "math.isnan"),
    (lambda a, b: a is b, [ITEMS, ITEMS], "gets a copy"),
    (lambda a: a is ITEMS, [ITEMS], "gets a copy"),
    (lambda a, b: a in (b,), [Plain()] * 2, "gets a copy"),
    (lambda: ORIGIN is ORIGIN, [], "use `==`"),
    (lambda: next(STREAM), [], "lives on the host"),
    (lambda: sum(QUEUE), [], "make it a tuple"),
    (lambda: QUEUE[0], [], "before the launch"),
    (lambda a: math.hypot(*a[0, : int(a[0, 0])]), [ROW], "a.reshape(3)"),
    (lambda a: [v for v in a[0] if v > 0], [ROW], "number of items"),
    (lambda a: sorted(a[0]), [LONG_ROW], "a.reshape(3)"),
    (lambda a: rest_of(a[0]), [LONG_ROW], "a.reshape(3)"),
    (lambda a: a[0].copy(), [LONG_ROW], "a.reshape(3).copy()"),
    (lambda a: np.zeros(len(a)), [LONG_ROW], "a.reshape(3)"),
    (lambda: breakpoint(), [], "`with rt.debug():`"),
    (lambda a: np.nonzero(a), [ROW], "depend on the data"),
    (lambda a: np.percentile(a[0], 5), [ROW], "plain Python function"),
    (lambda: np.percentile((1, 2), 5), [], "before the launch"),
    (lambda: np.random.rand(), [], "ox.random"),
    (lambda: time.perf_counter(), [], "ox.clock()"),
    (lambda v: hex(v), [1], "f-string"),
]


@pytest.mark.parametrize(("function", "arguments", "words"), REFUSED, ids=[r[2] for r in REFUSED])
def test_refusals(function, arguments, words):
    error = refusal(function, *arguments)
    assert words in f"{error.problem} {error.hint}"


def test_the_hints_about_lengths_work():
    agrees(lambda a: (max(*a[0, :3].reshape(3)), a[1].reshape(3).copy()[0]), ROW)


def test_next_of_what_is_no_iterator_raises():
    agrees(first, ITEMS)


class Doubling(functools.partial):
    def __call__(self, *args):
        return 2 * functools.partial.__call__(self, *args)


class Proxy:
    """Passes for the function that it wraps, as wrapt's do."""

    __class__ = property(lambda self: types.FunctionType)

    def __init__(self, function):
        self.function = function

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __call__(self, v):
        return self.function(v) + 100


class Singleton(type):
    def __call__(cls):
        return 7


class Seven(metaclass=Singleton):
    pass


class Sorted(collections.namedtuple("Sorted", "low high")):
    def __new__(cls, a, b):
        return super().__new__(cls, min(a, b), max(a, b))


class Parity(type):
    def __instancecheck__(cls, value):
        return value % 2 == 0


class Even(metaclass=Parity):
    pass


DOUBLED, PROXIED = Doubling(max, 1), Proxy(lambda v: v)


def test_a_proxy_is_called_and_so_is_a_wrapper_with_a_librarys_name():
    renamed = functools.wraps(np.sum)(lambda v: v + 1)
    agrees(lambda v: (PROXIED(v), renamed(v), isinstance(2, Even)), 1)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda v: DOUBLED(v), "`__call__` cannot be called"),
        (lambda v: Seven(), "metaclass"),
        (lambda v: Sorted(v, 0), "`__new__`"),
        (lambda v: isinstance(v, Even), "`__instancecheck__`"),
    ],
)
def test_code_that_a_kernel_cannot_run_is_not_skipped(function, words):
    assert words in refusal(function, 2).problem
