"""A kernel prints arrays and objects as Python and NumPy do."""

import contextlib
import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Hit(NamedTuple):
    t: float
    colour: Colour


@dataclass
class Body:
    at: np.ndarray
    hits: list


@dataclass(frozen=True)
class Point:
    x: ox.f32
    y: int


@pytest.fixture
def prints_alike(capsys):
    def compare(kernel, *args):
        kernel[1, 1](*args)
        printed = capsys.readouterr().out
        kernel.__wrapped__(*args)
        assert printed == capsys.readouterr().out != ""

    return compare


@ox.kernel
def show(x):
    print(x, f"{x!r}", sep="\n")


def numbers(shape, dtype):
    return (np.random.default_rng(0).normal(size=shape) * 9).astype(dtype)


@pytest.mark.parametrize("shape", [(0, 2), (2, 3), (10, 100), (7, 143), (6, 500), (2000, 1)])
def test_an_argument_is_shortened_as_in_numpy(prints_alike, shape):
    prints_alike(show, numbers(shape, "f4"))


@pytest.mark.parametrize("dtype", ["?", "i1", "c8", "bf16", "M8[D]"])
def test_any_dtype_prints(prints_alike, dtype):
    x = numbers(2003, "i8").astype(ox.bf16 if dtype == "bf16" else dtype)
    for part in (x[::2], x[:10:2]):
        prints_alike(show, part)


def test_views_and_per_thread_arrays(prints_alike):
    @ox.kernel
    def views(x, n):
        v = np.zeros(3, np.float32)
        v[n] = 1.5
        print(x[n], x[n, :n, ::-1].T, f"<{v}> {v + 1!r}", np.ones((2, 2)))
        print(f"{x[0, 0, 0, ...]:.2f}", x[0, 0, 0, ...], x)
        before = f"{v}" if n else f"{n}"
        v[0] = 7
        print(before, "{} and {!r}".format(v, v), str(v[:n]))  # noqa: UP032

    for n in (0, 2):
        prints_alike(views, numbers((9, 3, 40), "f8"), n)


def test_objects(prints_alike):
    @ox.kernel
    def objects(x, n):
        colour = Colour.RED if n else Colour.BLUE
        body = Body(x[n], [Hit(n / 4, colour), (n,), None])
        print(body, {"rows": [x[0], x[1]]}, Point(x[0, 0], n))
        print(f"{colour} {colour!r} {colour.name}", Level.HIGH if n else Level.LOW, [Level.LOW])
        print(range(n), range(1, n, 2), slice(n), range(0, 9, n + 1), f"{x[0]!s:>40}|")

    for n in (0, 1):
        prints_alike(objects, numbers((2, 3), "f4"), n)


@pytest.mark.parametrize("align", [False, True])
def test_records_and_times(prints_alike, align):
    @ox.kernel
    def records(x):
        print(x[1], f"{x[1]} {x[0]!r}", x, x["at"], x[0]["when"], [x[1]["when"]])

    x = np.zeros(2, np.dtype([("id", "u1"), ("at", "f4", 2), ("when", "M8[s]")], align=align))
    x[1] = 7, (0.1, 2), "2001-02-03T04:05:06"
    prints_alike(records, x)


def test_an_array_of_a_class_prints_as_tuples(capsys):
    @ox.kernel
    def points():
        held = np.empty(2, Point)
        held[0], held[1] = Point(ox.f32(0.5), 1), Point(ox.f32(2), 3)
        print(held, held[1])

    points[1, 1]()
    assert capsys.readouterr().out == "[(0.5, 1) (2. , 3)] Point(x=np.float32(2.0), y=3)\n"


@pytest.mark.parametrize("is_checked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_threads_print_is_broken_up(capsys, is_checked):
    @ox.kernel
    def rows(x):
        i = ox.index()
        print(i, x[i, : i % 7], x[i, :1])

    x = np.arange(256 * 7).reshape(256, 7)
    with rt.check() if is_checked else contextlib.nullcontext():
        rows[4, 64](x)
    expected = [f"{i} {x[i, : i % 7]} {x[i, :1]}" for i in range(256)]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(expected)


@pytest.mark.slow
def test_a_full_log_drops_whole_prints(capsys):
    @ox.kernel
    def flood(x):
        for _ in range(1200):
            print(x, x[:1])

    flood[1, 1](np.ones(1000, "i8"))
    captured, whole = capsys.readouterr(), f"{np.ones(1000, 'i8')} [1]\n"
    assert "dropped" in captured.err
    assert captured.out == whole * captured.out.count(whole) != ""


def test_a_prebuilt_kernel_prints_arrays(tmp_path, capsys):
    x = np.zeros(2000, "i2, f4")
    ox.build(tmp_path / "a.oxk", {show: [(x,)]}, targets=[rt.default_device().target])
    rt.load(tmp_path / "a.oxk").show[1, 1](x)
    assert capsys.readouterr().out == f"{x}\n{x!r}\n"


def test_what_cannot_be_printed():
    @ox.kernel
    def spec(x):
        print(f"{x:.2f}")

    @ox.kernel
    def message(x):
        assert x[0], f"{x}"

    @ox.kernel
    def others(x: ox.Disjoint):
        print(x)

    problems = {spec: "format spec", message: "`print` the value first", others: "owned index"}
    for kernel, problem in problems.items():
        with pytest.raises(ox.CompileError, match=problem):
            kernel[1, 1](np.ones(3))


def test_a_threads_position(capsys):
    @ox.kernel
    def where():
        print(ox.thread_idx, f"of {ox.block_dim}")

    where[1, (1, 2)]()
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["(0, 0, 0) of (1, 2, 1)", "(0, 1, 0) of (1, 2, 1)"]
