"""Arrays whose elements are instances of a frozen dataclass."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")


@dataclass(frozen=True)
class Point:
    x: ox.f32
    y: "ox.f32"

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    def size(self):
        return self.x + self.y


@dataclass(frozen=True)
class Box:
    x: ox.f32
    y: ox.f32

    def size(self):
        return self.x * self.y


class Tag(NamedTuple):
    alive: bool
    codes: tuple[ox.u8, ox.c64]


@dataclass(frozen=True)
class Body:
    tag: Tag
    at: Point
    number: int
    mass: float

    def __post_init__(self):
        object.__setattr__(self, "mass", 2 * self.mass)


MAKERS = {
    "static": lambda: ox.shared((2, 16), Body),
    "dynamic": lambda: ox.dynamic_shared(Body, (2, 16), offset=8),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_nested_instances_come_back_as_they_went_in(make):
    @ox.kernel(block=32)
    def reverse(out: ox.Disjoint):
        i, bodies = ox.index(), make()
        bodies[i // 16, i % 16] = Body(Tag(i > 9, (i, 1j * i)), Point(i, 0.5), i << 40, i / 4)
        ox.block.sync()
        body = bodies[::-1][i // 16][-1 - i % 16]
        assert isinstance(body, Body)
        assert (type(body.number), type(body.mass), type(body.tag.alive)) == (int, float, bool)
        alive, (small, wave) = body.tag
        out[i] = alive, small, wave.imag, body.at.size(), body.number, body.mass

    out, i = np.zeros((32, 6)), np.arange(32)[::-1]
    launch = reverse.configure(1, shared_bytes=8 + 32 * 40)
    launch(out)
    assert_array_equal(out.T, [i > 9, i, i, i + 0.5, i << 40, i / 2])
    with rt.check():
        launch(out)


def test_they_are_filled_updated_iterated_and_viewed_by_field():
    @ox.kernel
    def run(n: int, out: ox.Mut):
        points, own = ox.shared(4, Point), np.empty(2, Point)
        points[:] = Point(1, 2)
        before = points[n]
        points[n] += Point(10, 20)
        ox.atomic.add(points["y"], 0, 100)
        own[:] = points[:2]
        own[0] = dataclasses.replace(own[0], x=0)
        out[:] = before.size(), sum(p.size() for p in points), own[0].size(), own[n].size()

    out = np.zeros(4)
    run[1, 1](1, out)
    assert_array_equal(out, [3, 142, 102, 33])


def test_zeros_and_ones_fill_every_field():
    @ox.kernel
    def run(n: int, out: ox.Mut):
        ones = np.ones(2, Body)
        for row, body in enumerate((np.zeros_like(ones)[n], ones[n])):
            out[row] = body.tag.alive, body.tag.codes[1].real, body.at.y, body.number, body.mass

    out = np.full((2, 5), 7.0)
    run[1, 1](1, out)
    assert_array_equal(out, [[0] * 5, [1] * 5])


@pytest.mark.parametrize("start", [0, 1, 3])
def test_vectors_of_them(start):
    @ox.kernel
    def run(start: int, out: ox.Mut):
        points, tags = ox.shared(4, Point), ox.shared(4, Tag)
        points[:], tags[:] = Point(0, 0), Tag(False, (0, 0))
        ox.store_vector(points, start, (Point(1, 2), Point(3, 4)), clip=True)
        ox.store_vector(tags, start, [Tag(True, (5, 0)), Tag(True, (6, 0))], clip=True)
        first, second = ox.load_vector(points, start, 2, fill=Point(8, 9))
        tag = ox.load_vector(tags, start, 2, fill=Tag(False, (7, 0)))[1]
        out[:] = first.x, first.y, second.x, second.y, tag.codes[0]

    out = np.zeros(5)
    run[1, 1](start, out)
    assert_array_equal(out, [1, 2, 3, 4, 6] if start < 3 else [1, 2, 8, 9, 7])
    assert re.search(r"st\.shared\.(v4\.b32|v2\.b64)", run.compile(0, out, target="sm_90a").ptx)


def test_an_optional_is_stored_if_it_is_not_none():
    @ox.kernel
    def run(x: float, out: ox.Mut):
        tags = ox.shared(1, Tag)
        tags[0] = Tag(True, (1, x if x > 0 else None))
        out[0] = tags[0].codes[1]

    out = np.zeros(1, np.complex64)
    run[1, 1](2, out)
    assert out[0] == 2
    with pytest.raises(TypeError, match="None"):
        run[1, 1](-2, out)


def test_the_checker_names_the_instance():
    @ox.kernel
    def run(out: ox.Mut):
        points = ox.shared(4, Point)
        points["x"][3] = 1
        out[0] = points[3].size()

    with rt.check(), pytest.raises(rt.RaceError, match=r"unwritten shared memory, points\[3\]"):
        run[1, 1](np.zeros(1))


@dataclass(frozen=True)
class Loose:
    value: Any


@dataclass(frozen=True)
class Chain:
    next: "Chain"


@dataclass(frozen=True)
class Extra:
    x: int

    def __post_init__(self):
        object.__setattr__(self, "double", 2 * self.x)


@dataclass
class Changing:
    x: int


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda n: ox.shared(2, Point).fill(Box(1, 2)), "Box in place of Point"),
        (lambda n: ox.shared(2, Point).fill(0), "int in place of Point"),
        (lambda n: ox.shared(2, Tag).fill(Tag(True, (1,))), "tuple of 1 in place of a tuple of 2"),
        (lambda n: ox.shared(2, Point).fill(Point(1, None)), "cannot store None"),
        (lambda n: ox.shared(2, Extra).fill(Extra(n)), "`double` is not one"),
        (lambda n: (ox.shared(2, Point) if n else ox.shared(2, Box))[0], "one type"),
        (lambda n: ox.shared(2, Loose), "field `value` of Loose"),
        (lambda n: ox.shared(2, Chain), "contains itself"),
        (lambda n: ox.shared(2, Changing), "frozen dataclass"),
        (lambda n: ox.dynamic_shared(Changing), "frozen dataclass"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(n: int):
        misuse(n)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(0, target="sm_90a")
