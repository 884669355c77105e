"""The interpreter gives the CPU device's results, and raises what it raises."""

import cmath
import dataclasses
import math
import operator
import threading
from math import sqrt
from typing import NamedTuple

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.lang import i16

from .both_ways import agree, on_cpu, raise_alike


@dataclasses.dataclass(frozen=True)
class Best:
    score: ox.f32
    where: int

    def root(self):
        return math.sqrt(self.score)


class Span(NamedTuple):
    low: ox.i8
    best: Best


def test_numbers_have_the_devices_types_and_values():
    @ox.kernel(fma=False)
    def compute(x: ox.Array, half: ox.Array, small: ox.Mut, whole: ox.Mut, real: ox.Mut):
        i = ox.index()
        v, local = x[i], np.zeros(2, ox.i8)
        small[i], local[0] = v, v
        local[1:] = x[i : i + 1] * 2
        whole[i] = ox.u8(v), np.int32(v), i16(v), local[0], local[1], ox.u8(200) + ox.u8(i + 99)
        real[i, :5] = math.sqrt(v) * 3, sqrt(-v) / 3, Best(v, 0).root() / 3, math.log(v * 0), v / 0
        real[i, 5:8] = half[-1 - i] * 0.3, math.fabs(half[i]) / 3, math.exp(1e6 * float(i))
        real[i, 8:] = type(ox.u8(v)) is ox.u8, abs(cmath.sqrt(ox.f32(-4))) / 3, v // 0
        whole[i, 0] += math.isinf(v // 0) + 5 // (i - 9) + round(half[0])

    x = np.float32([2, -3.7, 300.5, 1e20, -math.inf])
    outputs = np.zeros(5, np.uint8), np.zeros((5, 6), int), np.zeros((5, 11))
    _, _, small, whole, real = agree(on_cpu(compute, 1, 5), x, x.astype(ox.bf16), *outputs)
    assert small.tolist() == [2, 0, 255, 255, 0]
    assert whole[3].tolist() == [257, 2**31 - 1, 2**15 - 1, 127, 127, 46]
    assert real[0, 0] == float(np.sqrt(np.float32(2)) * 3) != math.sqrt(2) * 3


@ox.kernel
def fail(case: int, x: ox.Mut, counts: ox.Mut):
    if ox.index() == 5:
        if case == 0:
            x[0, 0] = x[1, 7]
        elif case == 1:
            counts[0] = counts[1] // counts[0]
        elif case == 2:
            counts[0] = x[0, 0] / 0
        elif case == 3:
            counts[0] = case << 40
        elif case == 4:
            x[0, 0] = x[:, :2].reshape(4)[0]
        elif case == 5:
            raise KeyError(case)
        elif case == 6:
            counts[counts[0].item() + (case << 62)] = 1
        assert case < 7, f"case {case}"


FAULTS = [IndexError, ZeroDivisionError, ValueError, OverflowError, ValueError, KeyError]
FAULTS += [OverflowError, AssertionError]


@pytest.mark.parametrize(
    ("case", "cls"),
    [*enumerate(FAULTS)],
)
def test_a_fault_has_the_devices_class_and_names_the_same_thread_and_line(case, cls):
    arrays = np.zeros((2, 3), np.float32), np.zeros(2, np.int32)
    compiled, interpreted = raise_alike(cls, on_cpu(fail, 2, 4), case, *arrays)
    assert "block (1, 0, 0), thread (1, 0, 0)" in interpreted
    assert compiled.partition("(kernel")[2] == interpreted.partition("(kernel")[2]


def test_a_fault_that_python_lacks_is_still_raised():
    @ox.kernel
    def power(n: int, out: ox.Mut):
        out[0] += 1
        out[1] = n**5 % 1000

    assert agree(on_cpu(power), 11, np.zeros(2, int))[1].tolist() == [1, 51]
    compiled, interpreted = raise_alike(OverflowError, on_cpu(power), 10**6 + 1, np.zeros(2, int))
    assert compiled == interpreted


def test_negative_indices_can_be_turned_off():
    @ox.kernel(negative_indices=False)
    def pick(x: ox.Mut, at: int):
        x[0] = x[at]

    assert agree(on_cpu(pick), np.arange(3), 2)[0][0] == 2
    raise_alike(IndexError, on_cpu(pick), np.arange(3), -1)


def test_python_floats_raise_with_a_note():
    @ox.kernel
    def divide(a: float, out: ox.Mut):
        out[0] = 1 / a

    with pytest.raises(ZeroDivisionError) as caught, rt.debug():
        divide[1, 1](0.0, np.zeros(1))
    assert "`ox.f64`" in caught.value.__notes__[0]


def test_records_and_arrays_of_dataclasses():
    @ox.kernel(block=4)
    def update(bodies: ox.Mut, out: ox.Mut):
        i, spans = ox.index(), ox.shared(4, Span)
        body = bodies[i]
        body.count = body.mass * 100
        body.at[i % 2] = body["mass"] * -100
        bodies.mass[i] += 1
        spans[i] = Span(body.mass * 50, Best(body.mass, i))
        ox.block.sync()
        other = spans[3 - i]
        out[i] = other.low, other.best.score, type(other.best.where) is int, spans["low"][i]

    bodies = np.zeros(4, [("mass", "f4"), ("count", "u1"), ("at", "i1", 2)])
    bodies["mass"] = 0.5, 1, 2, 3
    bodies, out = agree(on_cpu(update, 1, 4), bodies, np.zeros((4, 4)))
    assert bodies["count"].tolist() == [50, 100, 200, 255]
    assert out[0].tolist() == [127, 4, 1, 75]


def test_collectives_take_one_type_from_threads_that_differ():
    @ox.kernel
    def combine(x: ox.Array, counts: ox.Mut, out: ox.Mut):
        i, tile = ox.index(), ox.warp.tile(4)
        value = x[i] if i < len(x) else 0.0
        total, count = ox.block.reduce(operator.add, (value)), tile.scan(max, i if i % 3 else 0)
        pair = ox.warp.shuffle_xor((value, Best(x[0], i)), 1)
        out[i, :5] = total, count, pair[0], pair[1].where, ox.block.any(i == 70)
        if i % 3 == 0:
            lanes = ox.warp.active()
            first = ox.atomic.add(counts, 0, lanes.size) if lanes.rank == 0 else 0
            out[i, 5] = lanes.broadcast(first, 0) + lanes.rank

    x = np.random.default_rng(0).standard_normal(70, np.float32)
    _, counts, out = agree(on_cpu(combine, 2, 40), x, np.zeros(1, np.int32), np.zeros((80, 6)))
    assert counts[0] == 27
    assert out[79, 0] == pytest.approx(x[40:].sum(), rel=1e-5)


def test_each_place_has_its_own_shared_array_however_often_it_runs():
    def scratch():
        return ox.shared(2, ox.i32)

    @ox.kernel(block=2)
    def fill(n: int, out: ox.Mut):
        i, rest = ox.block.rank, ox.dynamic_shared(ox.i32)
        buffers = [scratch() for _ in range(2)]
        buffers[0][i], buffers[1][i], rest[i] = i, 10 + i, 20 + i
        for step in range(n):
            kept = scratch()
            kept[i] = kept[i] + step if step else 100
        ox.block.sync()
        out[i] = buffers[0][1 - i], buffers[1][1 - i], rest[1 - i], len(rest), scratch()[i]
        for step in range(n):
            if step == n - 1:
                out[i, 3] += step

    _, out = agree(on_cpu(fill, 1, 2, shared_bytes=12), 4, np.zeros((2, 5), int))
    assert out[0].tolist() == [1, 11, 21, 6, -1]


def test_every_atomic():
    @ox.kernel
    def update(x: ox.Array, real: ox.Mut, words: ox.Mut, out: ox.Mut):
        i, a = ox.index(), ox.atomic
        for at, operation in enumerate(ox.unroll((a.min, a.max, a.nanmin, a.nanmax, a.exchange))):
            out[i, at] = operation(real, at, x[i])
        out[i, 5] = a.add(real, 5, 1e-40)
        out[i, 6] = a.compare_exchange(real, 6, x[i], 7)
        for at, operation in enumerate(ox.unroll((a.inc, a.dec, a.sub, a.and_, a.or_, a.xor))):
            out[i, 7 + at] = operation(words, at, 2 + i % 2)

    x = np.float32([-0.0, 0.0, 2, math.nan, -1, 3])
    words = np.ones(6, np.uint32)
    agree(on_cpu(update, 2, 3), x, np.zeros(7, np.float32), words, np.zeros((6, 13)))


def test_blocks_wait_for_each_other_in_a_grid_and_in_a_cluster():
    @ox.kernel(block=2, cluster=2)
    def rotate(x: ox.Mut):
        i, mine = ox.index(), ox.shared(2, x.dtype)
        mine[ox.block.rank] = x[(i + 3) % len(x)]
        ox.grid.sync()
        x[i] = ox.cluster.remote(mine, 1 - ox.cluster.block_rank)[ox.block.rank]
        ox.cluster.sync()

    assert agree(on_cpu(rotate, 4, 2), np.arange(8))[0].tolist() == [5, 6, 3, 4, 1, 2, 7, 0]


@pytest.mark.slow
def test_the_models_of_copies_tensor_cores_and_inline_ptx():
    @ox.kernel(block=32, fma=False)
    def multiply(a: ox.Array, b: ox.Array, out: ox.Mut):
        left, right = (ox.Tiles(1, (16, 16), ox.f16)[0] for _ in range(2))
        ready = ox.MBarriers(1)[0]
        if ox.warp.elect():
            ready.arrive(expect_bytes=left.nbytes)
            ox.tma.load(left, a, (0, 0), ready)
        ox.cp_async.load(right, b, (0, 0))
        ox.cp_async.commit()
        ox.cp_async.wait(0)
        ready.wait(0)
        ox.block.sync()
        total = ox.WarpAccumulator((16, 16))
        shape = 16, 16
        total.multiply(
            ox.Fragment.left(left, (0, 0), shape), ox.Fragment.right(right, (0, 0), shape)
        )
        for row, col, value in total:
            doubled = ox.ptx("add.f32 $0, $1, $1;", value, returns=ox.f32, model=lambda v: 2 * v)
            out[row, col] = doubled

    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float16)
    _, _, out = agree(on_cpu(multiply, 1, 32), a, b, np.zeros((16, 16), np.float32))
    np.testing.assert_array_equal(out, 2 * a @ b)


def split_warp(flag: ox.Mut):
    if ox.block.rank < 2:
        ox.warp.sync()
    else:
        ox.block.sync()


def flag_never_set(flag: ox.Mut):
    tries = 0
    if ox.block.rank == 1:
        while ox.atomic.load(flag, 0) == 0:
            tries += 1
    ox.block.sync()


def missing_member(flag: ox.Mut):
    if ox.block.rank != flag[0]:
        flag[1] = ox.block.reduce(operator.add, 1)


@pytest.mark.parametrize("function", [split_warp, flag_never_set, missing_member])
@pytest.mark.filterwarnings("ignore::oxide.lang.DivergenceWarning")
def test_a_deadlock_is_reported_and_leaves_no_os_thread(function):
    before = threading.active_count()
    launch = on_cpu(ox.kernel(function), 1, 6)
    compiled, interpreted = raise_alike(rt.DeadlockError, launch, np.zeros(2, np.int32))
    assert sorted(compiled.splitlines()) == sorted(interpreted.splitlines())
    assert threading.active_count() == before


def test_a_long_wait_is_no_deadlock():
    @ox.kernel
    def wait(flag: ox.Mut):
        tries = 0
        if ox.block.rank == 0:
            for _ in range(300):
                ox.nanosleep(1)
            ox.atomic.store(flag, 0, 1)
        while ox.atomic.load(flag, 0) == 0:
            pass
        while ox.atomic.load(flag, 1) == 0 and tries < 300:
            tries += 1
        ox.atomic.add(flag, 2, tries)

    assert agree(on_cpu(wait, 1, 2), np.zeros(3, np.int32))[0].tolist() == [1, 0, 600]
