"""What `Array`, `Mut` and `Disjoint` allow, however the array is reached."""

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

LINE, MATRIX = ox.spec(ox.i32, order="C"), ox.spec(ox.i32, 2, order="C")
FIELDS = np.dtype([("a", ox.i32), ("b", ox.i32, (4,))])
COUNTS = np.zeros(4, np.int32)
RECORDS, RECORD = ox.spec(FIELDS), ox.spec(FIELDS, 0)


class Holder:
    def __init__(self, array):
        self.array = array

    def put(self, at, value):
        self.array[at] = value


def put(array, at):
    array[at] = 1


def last_of(items):
    *_, item = items
    return item


def through_a_loop(out, c):
    i = ox.index()
    for _ in range(c):
        out[i] = 1
        i = 0


def after_a_loop(out, c):
    i = 0
    for i in ox.grid_stride(c):  # noqa: B007
        pass
    out[i] = 1


def through_nested_loops(out, c):
    i = j = ox.index()
    for _ in range(c):
        for _ in range(c):
            out[i] = 1
        i, j = j, c


def incremented(out, c):
    i = ox.index()
    i += c
    out[i] = 1


def through_recursion(out, c):
    def descend(i, depth) -> None:
        out[i] = 1
        if depth > 0:
            descend(depth, depth - 1)

    descend(ox.index(), c)


def out_of_recursion(out, c):
    def pick(depth) -> int:
        return ox.index() if depth == 0 else pick(depth - 1) // 2

    out[pick(c)] = 1


def through_a_closure(out, c):
    i = ox.index()

    def spoil():
        nonlocal i
        i = 0

    if c:
        spoil()
    out[i] = 1


def through_an_element_of_a_list(out, c):
    indices = [ox.index(), ox.index()]
    indices[c] = 0
    out[indices[0]] = 1


def through_memory(out, c):
    kept = np.zeros(1, ox.i64)
    kept[0] = ox.index()
    out[kept[0]] = 1


def index_and_rank(out, c):
    for i in ox.grid.stride(c):
        out[i] = out[ox.index()]


def two_groups(out, c):
    for group in (ox.warp, ox.warp.tile(8)):
        for j in group.stride(c):
            out[group.index(), j] = 1


def either_group(out, c):
    group = ox.warp.tile(4) if c else ox.warp.tile(8)
    for j in group.stride(c):
        out[group.index(), j] = 1


def share_as_the_row(out, c):
    for j in ox.block.stride(c):
        out[j, j] = 1


def swapped_at_run_time(out, c):
    row, col = ox.index_2d()
    if c:
        row, col = col, row
    out[row, col] = 1


def every_row(out, c):
    for row in out:
        row[ox.index()] = 1


RACES = {
    "a constant": (LINE, lambda out, c: put(out, 0)),
    "a slice": (LINE, lambda out, c: put(out, slice(ox.index(), None))),
    "everything": (LINE, lambda out, c: put(out, ...)),
    "a view": (LINE, lambda out, c: put(out[1:], ox.index())),
    "a new axis": (LINE, lambda out, c: put(out, (None, ox.index()))),
    "a transpose": (MATRIX, lambda out, c: put(out.T, ox.index_2d())),
    "a reshape": (MATRIX, lambda out, c: put(out.reshape(-1), ox.index())),
    "fill": (LINE, lambda out, c: out.fill(1)),
    "an object": (LINE, lambda out, c: Holder(out).put(c, 1)),
    "operator": (LINE, lambda out, c: operator.setitem(out, c, 1)),
    "a whole field": (RECORDS, lambda out, c: put(out, "a")),
    "a field by name": (RECORD, lambda out, c: put(out, "a")),
    "a field by number": (RECORD, lambda out, c: put(out, 0)),
    "a field and its record": (RECORDS, lambda out, c: put(out["b"], (0, ox.index()))),
    "a merge": (LINE, lambda out, c: put(out, ox.index() if c else 0)),
    "or": (LINE, lambda out, c: put(out, ox.index() or c)),
    "min": (LINE, lambda out, c: put(out, min(ox.index(), c))),
    "max of many": (LINE, lambda out, c: put(out, max([ox.index(), 3]))),
    "where": (LINE, lambda out, c: put(out, np.where(c, ox.index(), 0))),
    "a choice in a tuple": (LINE, lambda out, c: put(out, (ox.index(), 0)[c])),
    "a choice in a dict": (LINE, lambda out, c: put(out, {1: ox.index()}.get(c, 0))),
    "a negation": (LINE, lambda out, c: put(out, -ox.index())),
    "a narrowing": (LINE, lambda out, c: put(out, int(ox.u8(ox.index())))),
    "a float": (LINE, lambda out, c: put(out, int(ox.f32(ox.index())))),
    "a range": (LINE, lambda out, c: put(out, range(ox.index(), c)[1])),
    "a broadcast": (LINE, lambda out, c: put(out, ox.block.broadcast(ox.index(), 0))),
    "a reduction": (LINE, lambda out, c: put(out, ox.warp.reduce(lambda a, b: a, ox.index()))),
    "half a pair": (LINE, lambda out, c: put(out, ox.index_2d()[0])),
    "one half twice": (MATRIX, lambda out, c: put(out, (ox.index_2d()[0],) * 2)),
    "two of three": (MATRIX, lambda out, c: put(out, ox.index_3d()[1:])),
    "the second axis": (MATRIX, lambda out, c: put(out, (c, ox.index()))),
    "both orders": (MATRIX, lambda out, c: [put(out, ox.index_2d()[::n]) for n in (1, -1)]),
    "rows and elements": (MATRIX, lambda out, c: (put(out, ox.index()), put(out, ox.index_2d()))),
    "two chunks": (LINE, lambda out, c: [put(out.chunk(ox.index(), n), 0) for n in (2, 3)]),
    "a chunk and an element": (
        LINE,
        lambda out, c: put(out, ox.index()) or out.chunk(ox.index(), 2),
    ),
    "a group's chunk": (LINE, lambda out, c: put(out.chunk(ox.block.index(), 2), 0)),
    "another array": (LINE, lambda out, c: put(out if c else COUNTS, 0)),
    "its own part or itself": (LINE, lambda out, c: put(out.chunk(ox.index(), 2) if c else out, 0)),
    "a vector": (LINE, lambda out, c: ox.store_vector(out, ox.index(), (1, 2))),
    "reading a vector": (LINE, lambda out, c: ox.load_vector(out, ox.index(), 2)),
    "reading atomically": (LINE, lambda out, c: ox.atomic.load(out, 0)),
    "reading all": (LINE, lambda out, c: sum(out)),
    "reading backwards": (LINE, lambda out, c: sum(reversed(out))),
    "reading in step": (LINE, lambda out, c: sum(a for a, _ in zip(out, range(c), strict=False))),
    "searching": (LINE, lambda out, c: c in out),
    "copying": (MATRIX, lambda out, c: operator.setitem(np.zeros((2, 2)), ..., out)),
    "reading a field": (RECORD, lambda out, c: out["a"] + 1),
    "converting": (ox.spec(ox.i32, 0), lambda out, c: int(out)),
    "TMA": (MATRIX, lambda out, c: ox.tma.store(out, (0, 0), ox.Tiles(1, (8, 32), ox.i32)[0])),
    **{
        function.__name__: (LINE, function)
        for function in [
            *(through_a_loop, after_a_loop, through_nested_loops, incremented, through_recursion),
            *(out_of_recursion, through_a_closure, through_an_element_of_a_list, through_memory),
            index_and_rank,
        ]
    },
    **{
        function.__name__: (MATRIX, function)
        for function in (two_groups, either_group, share_as_the_row, swapped_at_run_time, every_row)
    },
}

on_both = pytest.mark.parametrize("target", ["sm_90a", "cpu"])


@on_both
@pytest.mark.parametrize("name", RACES)
def test_a_disjoint_cannot_be_raced_on(name, target):
    array, race = RACES[name]

    @ox.kernel
    def racing(out: ox.Disjoint, c: int):
        race(out, c)

    with pytest.raises(ox.CompileError, match="Disjoint"):
        racing.compile(array, 1, target=target)


WRITES = {
    "a helper": (LINE, lambda x, c: put(x, 0)),
    "views": (MATRIX, lambda x, c: put(x.T[1:].reshape(-1), 0)),
    "an object": (LINE, lambda x, c: Holder(x).put(0, 1)),
    "a partial": (LINE, lambda x, c: functools.partial(put, x)(0)),
    "a row": (MATRIX, lambda x, c: put(next(iter(x)), 0)),
    "a chunk": (LINE, lambda x, c: put(x.chunk(ox.index(), 2), 0)),
    "a record": (RECORDS, lambda x, c: put(x[0], "a")),
    "a real part": (ox.spec(ox.c64), lambda x, c: put(x.real, 0)),
    "fill": (LINE, lambda x, c: x.fill(1)),
    "an atomic": (LINE, lambda x, c: ox.atomic.compare_exchange(x, 0, 0, 1)),
    "a vector": (LINE, lambda x, c: ox.store_vector(x, 0, (1, 2, 3, 4))),
    "TMA": (MATRIX, lambda x, c: ox.tma.store(x, (0, 0), ox.Tiles(1, (8, 32), ox.i32)[0])),
}


@on_both
@pytest.mark.parametrize("name", WRITES)
def test_an_array_cannot_be_written(name, target):
    array, write = WRITES[name]

    @ox.kernel
    def writing(x: ox.Array, c: int):
        write(x, c)

    with pytest.raises(ox.CompileError, match="`x` is read-only"):
        writing.compile(array, 1, target=target)


def test_an_array_stays_read_only_when_swapped_with_a_mut():
    @ox.kernel
    def ping_pong(x: ox.Array, y: ox.Mut, steps: int):
        for _ in range(steps):
            y[0] = x[0]
            x, y = y, x

    with pytest.raises(ox.CompileError, match="`x` is read-only"):
        ping_pong.compile(LINE, LINE, 2, target="sm_90a")


def test_a_switch_between_memory_spaces_names_both_arrays():
    @ox.kernel
    def either(x, c: int):
        (x if c else ox.shared(4, ox.i32))[0] = 1

    with pytest.raises(ox.CompileError, match="`x` or `a shared array`, which differ in memory"):
        either.compile(LINE, 1, target="sm_90a")


def test_shares_of_different_lengths_have_one_owner():
    @ox.kernel
    def count(out: ox.Disjoint):
        for n in (out.shape[1], out.shape[1] // 2, ox.block.rank + 1):
            for j in ox.block.stride(n):
                out[ox.block.index(), j] += 1 + ox.block.rank

    out = np.zeros((2, 100), np.int64)
    count[2, 32](out)
    j = np.arange(100)
    assert_array_equal(out[1], (1 + j % 32) * (1 + (j < 50) + (j < 32)))


def test_an_owned_index_passes_through_helpers_objects_and_merges():
    @ox.kernel
    def fill(out: ox.Disjoint, c: int):
        i = ox.index()
        for j in ox.grid_stride(len(out)):
            Holder(out).put(last_of((0, j if c else i)), j)

    out = np.zeros(100, np.int64)
    fill[1, 32](out, 1)
    assert_array_equal(out, np.arange(100))


@dataclass(frozen=True)
class Step:
    old: ox.Array
    new: "ox.Disjoint[ox.f64]"
    scratch: ox.Mut


@ox.kernel
def advance(step: Step, then=None):
    i = ox.index()
    step.new[i] = step.old[i - 1]
    step.scratch[0] = 1
    if then is not None:
        then(step)


def test_a_fields_annotation_holds_as_a_parameters_does():
    step = Step(np.arange(32.0), np.zeros(32), np.zeros(1))
    advance[1, 32](step)
    assert_array_equal(step.new, np.roll(step.old, 1))
    with pytest.raises(ox.CompileError, match=r"`step\.old` is read-only"):
        advance[1, 32](step, lambda step: put(step.old, 0))
    with pytest.raises(ox.CompileError, match=r"`step\.new` is an `ox\.Disjoint`"):
        advance[1, 32](step, lambda step: put(step.new, 0))
    with pytest.raises(rt.AliasError, match=r"'step\.new' .* overlaps argument 'step\.old'"):
        advance[1, 32](replace(step, new=step.old))


TABLE = np.arange(64)


@pytest.mark.parametrize("way", ["a global", "a closure", "a tuple", "varargs"])
def test_a_disjoint_may_not_overlap_an_array_however_that_arrives(way):
    @ox.kernel
    def gather(out: ox.Disjoint, read, *more: ox.Disjoint):
        out[ox.index()] = read(ox.index())

    table = TABLE
    args = {
        "a global": (lambda i: TABLE[i],),
        "a closure": (lambda i: table[i],),
        "a tuple": (functools.partial(lambda pair, i: pair[1][i], (0, table)),),
        "varargs": (abs, table[32:]),
    }
    with pytest.raises(rt.AliasError, match=r"'out' .* overlaps"):
        gather[1, 32](TABLE[16:48], *args[way])
    assert_array_equal(TABLE, np.arange(64))


def chain(source: ox.Array, first: ox.Mut, second: ox.Mut):
    for i in range(len(source)):
        first[i] += source[i]
        second[i] += source[i] + first[i]


def chain_beside_a_disjoint(source: ox.Array, first: ox.Mut, second: ox.Mut, out: ox.Disjoint):
    chain(source, first, second)
    out[ox.index()] = source[0]


@pytest.mark.parametrize("place", [np.asarray, rt.asarray], ids=["lent", "resident"])
@pytest.mark.parametrize("function", [chain, chain_beside_a_disjoint])
@pytest.mark.parametrize(
    "parts",
    [
        np.s_[:8, :8, :8],
        np.s_[:8, 1:9, 2:10],
        np.s_[7::-1, :16:2, 3:11],
        np.s_[::40, :320:40, 40:48],
    ],
    ids=["same", "shifted", "strided", "sparse"],
)
def test_overlapping_arguments_see_each_others_writes(parts, function, place):
    expected = np.arange(320)
    chain(*(expected[part] for part in parts))
    memory, extra = place(np.arange(320)), [np.zeros(1)] * (function is not chain)
    ox.kernel(function)[1, 1](*(memory[part] for part in parts), *extra)
    assert_array_equal(np.asarray(memory), expected)
