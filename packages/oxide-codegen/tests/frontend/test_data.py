import abc
import dataclasses
import enum
import functools
from typing import NamedTuple

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees, equal_values, refusal


@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: float
    y: float = 0.0

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(factor * self.x, factor * self.y)

    def __neg__(self):
        return -1.0 * self

    @property
    def area(self):
        return self.x * self.y

    @classmethod
    def both(cls, value):
        return cls(value, value)

    @staticmethod
    def unit():
        return 1.0


def test_frozen_dataclasses():
    def use(n, start):
        v = start
        for k in range(n):
            v = v + float(k) * Vector.both(v.unit())
        return -v, v.area, v == start, v != start, v < Vector(3.0), dataclasses.replace(v, y=1.0)

    agrees(use, (0, Vector(1.0, 2.0)), (4, Vector(1.0, 2.0)))


@dataclasses.dataclass
class Tally:
    limit: dataclasses.InitVar[int]
    count: int = 0
    recent: list = dataclasses.field(default_factory=lambda: [0, 0])

    def __post_init__(self, limit):
        self.limit_twice = 2 * limit

    def add(self, value):
        self.count += 1
        self.recent[value % 2] = value


def test_mutable_objects_alias():
    def use(n):
        tally = Tally(n)
        same, recent = tally, tally.recent
        for k in range(n):
            if k != 2:
                same.add(k)
        return tally, recent, tally.limit_twice, same is tally, recent is [0, 0]  # noqa: F632

    agrees(use, 0, 6)


def test_objects_made_on_different_paths_merge():
    def make(n):
        if n > 0:
            inner = [n, 1]
            return inner, inner
        inner = [0, -n]
        return inner, inner

    def use(n):
        a, b = make(n)
        a[0] += 100
        return b

    agrees(use, 3, -4)


class Shape(abc.ABC):
    sides = 0

    def __init__(self, size):
        self.__size = size

    @property
    def size(self):
        return self.__size

    @size.setter
    def size(self, value):
        self.__size = max(value, 0)

    @abc.abstractmethod
    def area(self): ...

    def __call__(self, times):
        return times * self.area() + self.sides

    def __getitem__(self, k):
        return self.size + k

    def __len__(self):
        return self.sides

    def __iter__(self):
        yield from range(self.size)


class Square(Shape):
    sides = 4

    def __init__(self, size):
        super().__init__(size + 1)

    def area(self):
        return self.size**2

    @functools.cached_property
    def perimeter(self):
        return self.sides * self.size


def test_plain_classes():
    def use(n):
        square = Square(n)
        square.size -= 3
        return square(2), square[1], len(square), sum(square), square.perimeter, 1 in square

    agrees(use, 0, 6)
    agrees(lambda square: (square.area(), isinstance(square, Shape)), Square(4))


class Span(NamedTuple):
    start: int
    stop: int = 10

    def length(self):
        return self.stop - self.start


def test_named_tuples():
    def use(span, n):
        start, stop = span
        other = span._replace(stop=n) if n else Span(start)
        return other, other.length(), other[n % 2], len(other), other == (start, stop), other[::-1]

    agrees(use, (Span(1, 5), 0), (Span(1, 5), 5))


class Mode(enum.Enum):
    ADD = 1
    SUB = 2

    def apply(self, a, b):
        return a + b if self is Mode.ADD else a - b


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 5


def test_enums():
    def use(n, given):
        mode = Mode(n)
        level = Level.HIGH if mode == given else Level.LOW
        return (
            mode.apply(7, 2),
            mode.value,
            mode.name,
            level + n,
            level,
            {Mode.ADD: 1, Mode.SUB: 2}[mode],
        )

    agrees(use, (1, Mode.ADD), (2, Mode.ADD), (2, Mode.SUB), (3, Mode.ADD))


def find(x, wanted):
    for position, value in enumerate(x):
        if value == wanted:
            return position


def test_optionals():
    x = np.array([4, 5, 6])
    agrees(find, (x, 5), (x, 9))
    agrees(lambda x, v: -1 if (at := find(x, v)) is None else at + 1, (x, 6), (x, 9))
    agrees(lambda x, v: find(x, v) + 1, (x, 6), (x, 9))
    agrees(lambda n: (Vector(1.0) if n else None).x, 0, 1)


@dataclasses.dataclass(frozen=True)
class Circle:
    radius: float

    def area(self):
        return 3.0 * self.radius**2


@dataclasses.dataclass(frozen=True)
class Box:
    width: float
    height: float

    def area(self):
        return self.width * self.height


def test_unions_of_frozen_classes():
    def use(n):
        shape, total = Circle(1.0), 0.0
        for k in range(n):
            total += shape.area() + (shape.radius if isinstance(shape, Circle) else 0.5)
            shape = Box(total, 2.0) if k % 2 == 0 else Circle(float(k))
        return shape, total

    agrees(use, 0, 1, 2, 5)


WEIGHTS = {1: 0.5, 2: 0.25, "name": 9.0}
TABLE = [3, 1, 4, 1, 5]


def test_constant_dicts_and_lists():
    agrees(lambda k: (WEIGHTS[k], WEIGHTS["name"]), 1, 2, 3)
    agrees(lambda k: (WEIGHTS.get(k, -1.0), k in WEIGHTS, k in TABLE, k in range(0, 9, 2)), 2, 3, 7)
    agrees(lambda k: TABLE[k], 0, 4, -2, 5, -6)
    agrees(lambda options: sum(options.values()) + options["a"], {"a": 1, "b": 2})


def test_lists():
    def use(n):
        items = [n] * 2
        items += (7, 8)
        items.append(items.pop(0) + 1)
        items.insert(1, 0)
        items[n] = -1
        items[1:3] = [9]
        for k in range(3):
            items.append(items[-1] + n * k)
        return items, items[::2] + items[:1], items.count(8), items < [n, 10], max(items)

    agrees(use, 0, 4, -2, 5)


def test_lists_index_by_a_run_time_counter():
    def histogram(x):
        counts = [0] * 3
        for value in x:
            counts[value] += 1
        return counts

    agrees(histogram, np.array([0, 2, 2, -2]), np.array([3]))


def test_tuples_compare():
    agrees(
        lambda a, b: ((a, 1) < (b, 0), (a, b) == (b, a), (a,) != (a, b), (a, b) >= (a,)),
        (1, 1),
        (1, 2),
    )


GRID = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize("array", [GRID, GRID[::-1, :, ::2], np.asfortranarray(GRID)])
def test_array_views(array):
    def use(a, i):
        views = a[i].T[-1], a[..., i][1], a[:, None, i, :][0, 0], a.transpose(2, 0, 1)[i, 0]
        return (
            a.shape,
            a.size,
            a.ndim,
            a[i, -1, i],
            [sum(k * v for k, v in enumerate(w)) for w in views],
        )

    agrees(use, (array, 0), (array, 1), (array, -2), (array, 2), compare=equal_values)


def test_slices_clip_as_pythons_do():
    def use(a, start, stop, step):
        parts = a[start:stop:step], a[start::step], a[:stop:step], a[start:stop]
        return [(len(part), sum(int(v) << k for k, v in enumerate(part))) for part in parts]

    bounds = (-9, -5, -1, 0, 2, 5, 9)
    agrees(use, *[(np.arange(5), a, b, c) for a in bounds for b in bounds for c in (-2, -1, 1, 3)])
    agrees(use, (np.arange(5), 0, 1, 0))


def test_a_negative_index_counts_from_the_end_of_its_own_axis():
    @ox.kernel
    def last_column(a: ox.Array, out: ox.Disjoint):
        i = ox.index()
        out[i] = a[i, -1]

    out = np.zeros(4)
    last_column[1, 4](np.array([[10.0], [20], [30], [40]]), out)
    assert out.tolist() == [10, 20, 30, 40]


def test_reshape():
    agrees(lambda a, n: (a.reshape(n, -1).shape, a.reshape(-1)[5]), (GRID, 4), (GRID, 5))
    agrees(lambda a: a.reshape((2, 2))[1, 0], np.arange(8)[::2])


def test_rows_unpack_and_assign():
    @ox.kernel
    def rotate(points: ox.Disjoint):
        i = ox.index()
        x, y, z = points[i]
        points[i] = y, z, x

    points = np.arange(6.0).reshape(2, 3)
    rotate[1, 2](points)
    assert points.tolist() == [[1, 2, 0], [4, 5, 3]]
    with pytest.raises(ValueError, match="expected 3 values to unpack, got 4"):
        rotate[1, 2](np.zeros((2, 4)))


def test_per_thread_arrays():
    def use(n):
        a, b = np.zeros(4, np.int32), np.array([[1, n], [3, 4]])
        for k in range(n):
            a[k % 4] += k
            fresh = np.ones(2)
            fresh[k % 2] += 1
            b[0, 0] += int(fresh[0])
        c = a.copy()
        a[1:] = a[:3]
        return tuple(a), tuple(c), tuple(b.T[0]), b.dtype

    agrees(use, 0, 7)


@pytest.mark.parametrize("align", [False, True])
def test_structured_dtypes_keep_the_hosts_layout(align):
    inner = np.dtype([("flag", "?"), ("z", "c8")], align=align)
    dtype = np.dtype(
        [("tag", "u1"), ("position", "f8", 3), ("inner", inner), ("id", "i2")], align=align
    )

    def step(items, i):
        item = items[i]
        item["position"][1] += item["tag"]
        items["id"][i] = -i
        item["inner"] = (True, item["inner"]["z"] * 2j)

    @ox.kernel
    def each(items):
        step(items, ox.index())

    actual = np.zeros(3, dtype)
    actual["tag"], actual["inner"]["z"] = [1, 2, 3], 1 + 1j
    expected = actual.copy()
    each[1, 3](actual)
    for i in range(3):
        step(expected, i)
    assert (actual == expected).all()


@dataclasses.dataclass
class Scene:
    shapes: tuple
    weights: np.ndarray
    scale: float | None


def test_nested_arguments_with_arrays_inside():
    def use(scene):
        total = sum(shape.area() * w for shape, w in zip(scene.shapes, scene.weights, strict=True))
        return total if scene.scale is None else total * scene.scale

    shapes = (Circle(1.0), Box(2.0, 3.0))
    agrees(use, Scene(shapes, np.array([1.0, 2.0]), None), Scene(shapes, np.array([1.0, 2.0]), 0.5))


def test_an_argument_cannot_be_changed():
    def change(scene):
        scene.scale = 2.0

    assert "each thread has a copy" in refusal(change, Scene((), np.zeros(1), 1.0)).problem
