"""Classes that change how Python treats them, and the built-in containers' operators."""

import collections
import dataclasses
import enum
import functools
import types
import typing

import numpy as np
import pytest

from .oracle import agrees, in_kernel, refusal

T = typing.TypeVar("T")


class Doubling:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner=None):
        return getattr(instance, self.name)

    def __set__(self, instance, value):
        setattr(instance, self.name, 2 * value)


class Meter:
    reading = Doubling()

    def __init__(self, reading):
        self.reading = reading

    @functools.cached_property
    def first(self):
        return self.reading

    def __index__(self):
        return self.reading

    def __divmod__(self, other):
        return other, self.reading

    def __reversed__(self):
        yield -self.reading


@dataclasses.dataclass(frozen=True)
class Box(typing.Generic[T]):
    item: T

    def __post_init__(self):
        object.__setattr__(self, "pair", (self.item, self.item))


class Cell(typing.NamedTuple):
    row: int
    col: int


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


class Angle(float):
    def __add__(self, other):
        return (float(self) + other) % 360


def test_descriptors():
    agrees(lambda a: Meter(a).reading, 3)
    agrees(lambda meter: meter.reading, Meter(3))


def test_a_cached_property_keeps_its_first_value():
    def f(a):
        meter = Meter(a)
        before = meter.first
        meter.reading = 10
        return before, meter.first

    on_host = Meter(1)
    assert on_host.first == 2
    on_host.reading = 7
    agrees(f, 1)
    agrees(lambda: on_host.first)


def test_index_divmod_and_reversed_hooks():
    agrees(lambda a: ((5, 6, 7)[Meter(a)], divmod(Meter(a), 4), list(reversed(Meter(a)))), 1, 2)


def test_a_frozen_dataclass_keeps_attributes_that_are_not_fields():
    one, two = Box(1), Box(2)
    agrees(lambda box: (box.pair, Box[int](box.item).pair), one)
    agrees(lambda a: (one if a else two).pair, 0, 1)


def test_choosing_between_constants_that_hold_arrays():
    boxes = Box(np.arange(3)), Box(np.arange(3) + 5)
    cells = Cell(np.arange(3), 0), Cell(np.arange(3) + 5, 1)
    agrees(lambda a: (boxes[a].item[1], cells[a].row[2]), 0, 1)


def test_flags():
    both = Mode.READ | Mode.WRITE
    agrees(
        lambda a: (Mode.READ | Mode.WRITE, ~Mode.READ, Mode.READ in both, int(a & both), len(Mode)),
        6,
    )
    assert "only from a constant" in refusal(lambda a: Mode(a), 3).problem


def test_a_subclass_of_float_keeps_its_operators():
    angle = Angle(350)
    agrees(lambda a: angle + a, 20)
    with pytest.raises(TypeError, match="operators of its own"):
        in_kernel(lambda a: a + 20, angle)


def test_a_namespace_is_an_argument():
    agrees(lambda p: p.a + p.x[1], types.SimpleNamespace(a=1, x=np.arange(2)))


def test_dict_operators():
    def f(a):
        table = alias = {"a": 1}
        table |= {"b": a}
        table.setdefault("c", 3)
        return alias, table == {"c": 3, "b": 2, "a": 1}, table != {}, {"a": a} | {"z": 0}

    agrees(f, 1, 2)


def test_dicts_of_the_host():
    counts, fixed = collections.Counter("aab"), types.MappingProxyType({"a": 1})
    table = {(1, 2): 6, (3, 4): 7, Box(1): 8}
    agrees(lambda a: counts["z"] + counts["a"] + fixed["a"] + a, 1)
    agrees(lambda a: (table[a, a + 1], table.get(Box(a), 0)), 1, 2, 3)
    growing = collections.defaultdict(int)
    assert "defaultdict" in refusal(lambda: growing["z"]).problem


def test_searching_a_constant_tuple_and_comparing_ranges():
    agrees(lambda a: ((5, 3, 5).index(a), (5, 3, 5).count(a), (5, 3, 5).index(5, 1)), 5, 3, 4)
    agrees(lambda a: (range(a) == range(0, 1, 5), range(a) != range(2)), 0, 1, 2)


def test_format_and_join():
    agrees(lambda a: print("{} {{}} {x:5.2f} {!r}".format(a, "b", x=a)), 1.5)
    agrees(lambda a: print(", ".join(f"{v}" for v in (a, 2)) + "-".join(["x", "y"])), 1)
    assert refusal(lambda a: "%d" % a, 1).hint == "write an f-string"  # noqa: UP031


def test_assignment_broadcasts_along_the_last_axes():
    def f(a):
        rows, mirrored = np.zeros((2, 2)), np.array([[a, 2], [3, 4]])
        records = np.zeros(2, [("n", "i4"), ("v", "f4")])
        rows[:] = a, 2
        mirrored[:] = mirrored[0, ::-1]
        records[:] = a, 2
        return (*rows[0], *rows[1], *mirrored[0], *mirrored[1], *records[0], *records[1])

    agrees(f, 1)


def test_other_ways_to_name_an_element():
    records = np.array([(1, 2.5)], [("n", "i4"), ("v", "f4")])
    agrees(lambda r: (r[0][0], r[0][-1]), records)
    assert refusal(lambda r: r[0].vv, records).hint == "did you mean `v`?"
    agrees(lambda m, a: m[Cell(a, 1)], (np.eye(2), 1))


def test_a_mistake_on_one_path_of_one_option_is_refused_and_not_raised_on_all():
    @dataclasses.dataclass(frozen=True)
    class Faulty:
        item: float

        def size(self):
            if self.item > 0:
                return self.item
            return self.item + None

    @dataclasses.dataclass(frozen=True)
    class Sound:
        def size(self):
            return 0.0

    error = refusal(lambda a: (Faulty(a) if a < 2 else Sound()).size(), 1.0)
    assert error.problem == "`+` is not defined for float and None"


def test_a_function_made_in_a_comprehension_sees_the_loop_variable_afterwards():
    def f(a):
        for i in (1, a):
            k = i
            made = [lambda: k for _ in (1,)]  # noqa: B023
        return made[0]()

    agrees(f, 3)


@pytest.mark.parametrize(
    ("f", "problem"),
    [
        (lambda: (1, 2)[1.0:], "a slice's bound must be an integer"),  # noqa: RUF016
        (lambda: dict([(1, 2, 3)]), "pairs of a key and a value"),
        (lambda: "{a.b}".format(a=1), "has no attribute 'b'"),  # noqa: UP032
        (lambda: super(int, Box(1)).item, "not of the class given to `super`"),
    ],
)
def test_mistakes_are_refused(f, problem):
    assert problem in refusal(f).problem


def test_equal_keys_of_different_types_are_different_signatures():
    agrees(lambda table: list(table), {1: 2}, {1.0: 2}, {True: 2})


def test_a_field_that_was_never_set():
    @dataclasses.dataclass(frozen=True)
    class Half:
        given: int
        absent: int = dataclasses.field(init=False)

    agrees(lambda half: (half.given, hasattr(half, "absent")), Half(3))
