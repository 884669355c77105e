"""A prebuilt kernel takes and refuses arguments as the kernel that it was built from does."""

import dataclasses
import enum
import re
from collections import namedtuple
from typing import NamedTuple, TypeVar

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

T = TypeVar("T")
F32, F64, I8 = ox.spec(ox.f32), ox.spec(ox.f64), ox.spec(ox.i8)


@ox.kernel
def saxpy(
    a: T, x: ox.Array[T], y: ox.Disjoint[T], bias: ox.Array[ox.f32] | None = None, *, n: int = 1
):
    i = ox.index()
    if i < len(y):
        y[i] = a * x[i] + n * y[i]
        if bias is not None:
            y[i] += bias[i]


@pytest.fixture(scope="module")
def prebuilt(bundled):
    return bundled(saxpy, (ox.f32, F32, F32), (float, F32, F32, F32), {"a": int, "x": I8, "y": I8})


def ones(dtype="f4", shape=4):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    "call",
    [
        lambda launch, y: launch(2.5, ones(), y),
        lambda launch, y: launch(True, ones(), y, None, n=np.uint8(3)),
        lambda launch, y: launch(y=y, bias=ones(), x=ones(), a=np.float32(2)),
        lambda launch, y: launch(3, ones("i1", 16), y.view("i1")),
        lambda launch, y: launch.bind(2, ones(), y, n=5)(),
        lambda launch, y: launch.prepare(2, ones(), ones())(rt.view(ones()), rt.view(y)),
    ],
)
def test_the_same_result(prebuilt, call):
    expected, got = ones(), ones()
    call(saxpy.over(4), expected)
    call(prebuilt.over(4), got)
    assert_array_equal(got, expected)
    assert (got != 1).any()


@pytest.mark.parametrize(
    "call",
    [
        lambda k, y: k.over(4)(1, ones()),
        lambda k, y: k.over(4)(1, ones(), y, size=2),
        lambda k, y: k.over(4)(1, [1, 2], y),
        lambda k, y: k.over(0)(1, ones("i1"), y),
        lambda k, y: k.over(4)(0.5, ones("i1"), ones("i1")),
        lambda k, y: k.over(4)(300, ones("i1"), ones("i1")),
        lambda k, y: k.over(4)(1, ones(), y, ones("f8")),
        lambda k, y: k.over(4)(1, ones(), y, n=1.5),
        lambda k, y: k.over(4)(1, y, y),
        lambda k, y: k.over(4)(1, y, np.broadcast_to(ones(), 4)),
        lambda k, y: k[1, (4, 2)](1, ones(), y),
        lambda k, y: k.over(4)(1, ones(shape=3), y),
    ],
)
def test_the_same_error(prebuilt, call):
    with pytest.raises((TypeError, OverflowError, IndexError, rt.LaunchError)) as expected:
        call(saxpy, ones())
    with pytest.raises(expected.type, match=f"^{re.escape(str(expected.value))}$"):
        call(prebuilt, ones())


def test_a_signature_that_was_not_built(prebuilt):
    with pytest.raises(TypeError) as caught:
        prebuilt.over(4)(1, ones(), ones(shape=(2, 2)))
    assert str(caught.value).splitlines() == [
        "argument `y` of kernel saxpy: expected float32[:], got float32[:, :]; the bundle holds",
        "  saxpy(a: f32, x: float32[:], y: float32[:], bias: None, n: int)",
        "  saxpy(a: f32, x: float32[:], y: float32[:], bias: float32[:], n: int)",
        "  saxpy(a: i8, x: int8[:], y: int8[:], bias: None, n: int)",
    ]
    with pytest.raises(TypeError, match="`a` of kernel saxpy: a bundle cannot hold a function"):
        prebuilt.over(4)(lambda: 1, ones(), ones())


@ox.kernel
def store(value, out):
    out[0] = value + value


def test_a_number_converts_to_the_nearest_signature(bundled):
    kernel, out = bundled(store, (ox.bf16, F64), (ox.i8, F64), (ox.f32, F64)), np.zeros(1)
    for value, twice in [(1.001, 2), (100, -56), (np.float32(1.001), np.float32(2.002))]:
        kernel[1, 1](value, out)
        assert out[0] == twice
    with pytest.raises(OverflowError, match="`value` of kernel store: 200 is out of bounds for i8"):
        kernel[1, 1](200, out)
    with pytest.raises(TypeError, match="expected bf16 or i8 or f32, got '1'"):
        kernel[1, 1]("1", out)


def test_a_complex_number(bundled):
    out = np.zeros(1, np.complex64)
    bundled(store, (ox.c64, ox.spec(ox.c64)))[1, 1](1 + 2j, out)
    assert out[0] == 2 + 4j


class Mode(enum.Enum):
    UP = 1
    DOWN = -1


@dataclasses.dataclass(frozen=True)
class Tile:
    shape: tuple[int, int]
    zero: float = 0.0


TILE = Tile((2, 3))


@ox.kernel
def constants(
    out, n: ox.Const[int], text, cls: ox.Const[type], mode=Mode.UP, tile: ox.Const[Tile] = TILE
):
    out[0] = mode.value * cls(n * len(text) * tile.shape[1] + 0.75)


def test_constants_choose_the_signature(bundled):
    signatures = (F64, 1, "ab", ox.i32), (F64, 2, "abc", ox.bf16, Mode.DOWN, Tile((1, 1)))
    kernel, out = bundled(constants, *signatures), np.zeros(1)
    for arguments, result in [
        ((np.int8(1), "ab", ox.i32), 6),
        ((1, "ab", ox.i32, Mode.UP, Tile((2, 3))), 6),
        ((2, "abc", ox.bf16, Mode.DOWN, Tile((1, 1))), -6.75),
    ]:
        kernel[1, 1](out, *arguments)
        assert out[0] == result
    for arguments, message in [
        ((3, "ab", ox.i32), "`n` .* expected 1 or 2, got 3"),
        ((1, "abc", ox.i32), "`text` .* expected 'ab', got 'abc'"),
        ((1, "ab", ox.i64), "`cls` .* expected int32, got int64"),
        ((1, "ab", ox.i32, Mode.DOWN), "`mode` .* expected Mode.UP, got Mode.DOWN"),
        ((1, "ab", ox.i32, Mode.UP, Tile((2, 3), -0.0)), r"`tile` .* zero=-0.0\)"),
    ]:
        with pytest.raises(TypeError, match=message):
            kernel[1, 1](out, *arguments)


class Range(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass(slots=True)
class Job:
    source: ox.Array
    limits: Range
    out: ox.Disjoint


@ox.kernel
def clip(job, weights, *terms: ox.f32, **named):
    i = ox.index()
    if i < len(job.out):
        value = min(max(job.source[i], job.limits.low), job.limits.high)
        job.out[i] = value * weights[0] * weights[1][0] + sum(terms) + named.get("last", 0)


def test_nested_arguments(bundled):
    kernel = bundled(clip, (Job(F64, Range(float, float), F64), (int, [ox.f32]), ox.f32, 0.0))
    x, out = np.arange(4.0), np.zeros(4)
    # A service need not import the classes that the kernel was written with.
    job = dataclasses.make_dataclass("Job", ["source", "limits", "out"])
    limits = namedtuple("Range", ["low", "high"])(1, 2)
    kernel.over(4)(job(x, limits, out), (2, [0.5]), 10, 20)
    assert out.tolist() == [31, 31, 32, 32]
    with pytest.raises(rt.AliasError, match=r"'job\.out' of kernel clip is Disjoint"):
        kernel.over(4)(Job(x, limits, x), (2, [0.5]), 10, 20)
    for wrong in (namedtuple("Range", ["high", "low"])(2, 1), (1, 2), Range(1, x)):
        with pytest.raises(TypeError, match=r"`job` .* limits=Range\(low=float, high=float\)"):
            kernel.over(4)(Job(x, wrong, out), (2, [0.5]), 10, 20)
    with pytest.raises(TypeError, match=r"`named` .* expected dict\(\), got dict\(last=int\)"):
        kernel.over(4)(Job(x, limits, out), (2, [0.5]), 10, 20, last=1)


def test_a_structured_dtype(bundled):
    @ox.kernel
    def weigh(bodies):
        bodies[0]["mass"] = bodies[0]["position"][2]

    dtype = np.dtype([("position", "f4", 3), ("mass", "f8")], align=True)
    bodies = np.array([((1, 2, 3), 0)], dtype)
    bundled(weigh, (ox.spec(dtype),))[1, 1](bodies)
    assert bodies["mass"] == 3


@ox.kernel
def copy(x: ox.Array, out: ox.Disjoint):
    row, col = ox.index_2d()
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] = x[row, col]


def test_any_layout(bundled):
    # A real array stands for its dtype and rank alone.
    kernel = bundled(copy, (np.zeros((4, 4), "i4"), ox.spec(ox.i32, 2)))
    x = np.arange(64, dtype="i4").reshape(8, 8)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), "i4", offset=1).reshape(8, 8)
    broadcast = np.broadcast_to(x[0], (4, 8))
    for view in (
        x,
        x.T,
        x[::-1, ::2],
        x[1:, 1:],
        x[:, :1],
        x[:0],
        broadcast,
        misaligned,
        x.astype(">i4"),
    ):
        out = np.zeros(view.shape, "i4")
        kernel.over((8, 8))(view, out)
        assert_array_equal(out, view)


def test_a_demanded_layout(bundled):
    rows, columns, anything = (ox.spec(ox.i32, 2, order=order) for order in ("C", "F", None))
    kernel, x = (
        bundled(copy, (columns, anything)),
        rt.asarray(np.arange(64, dtype="i4").reshape(8, 8)),
    )
    for view in (x.T, x.T[:1], x.T[:1, :1], x.T[:0]):
        out = np.zeros(view.shape, "i4")
        kernel.over((8, 8))(view, out)
        assert_array_equal(out, view.to_numpy())
    out = np.zeros((4, 4), "i4")
    for view in (x, x.T[1:], x.T[::2], x[:1]):
        with pytest.raises(
            TypeError, match=r"`x` of kernel copy: .* adjacent elements along axis 0"
        ):
            kernel.over((4, 4))(view, out)
    either = bundled(copy, (columns, anything), (rows, anything))
    for view in (x, x.T):
        either.over((4, 4))(view, out)
        assert_array_equal(out, view.to_numpy()[:4, :4])


def test_a_repeated_launch_still_converts_and_checks(tmp_path):
    @ox.kernel
    def add(x: ox.Mut, step: ox.i8, times: ox.Const[int]):
        x[0] += step * times

    ox.build(tmp_path / "add.oxk", {add: [(ox.spec(int), ox.i8, 2)]}, targets=["sm_75", "cpu"])
    loaded, x = rt.load(tmp_path / "add.oxk").add, rt.zeros(1, int)
    for step in range(5):
        loaded[1, 1](x, step, 2)
    with pytest.raises(OverflowError, match="`step`"):
        loaded[1, 1](x, 128, 2)
    with pytest.raises(TypeError, match="`times`"):
        loaded[1, 1](x, 1, 3)
    assert x.item() == 20
