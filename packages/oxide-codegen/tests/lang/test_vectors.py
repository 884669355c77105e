"""Loads and stores of several adjacent elements."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")


@ox.kernel
def reverse_runs(x: ox.Array, out: ox.Mut, count: ox.Const[int]):
    start = ox.index() * count
    ox.store_vector(out, start, ox.load_vector(x, start, count, fill=99)[::-1], clip=True)


VECTORS = [(ox.u8, 16), (ox.bf16, 8), (ox.f32, 4), (ox.i32, 3), (ox.f64, 4), (ox.c64, 2)]
MORE_VECTORS = [(np.bool_, 4), (ox.i8, 2), (ox.f8e4m3, 4), (ox.f8e5m2, 6), (ox.i16, 2), (ox.u16, 3)]
MORE_VECTORS += [(ox.f16, 4), (ox.u32, 6), (ox.i64, 2), (ox.u64, 3), (ox.c128, 2)]
PARTS = [np.s_[:96], np.s_[:101], np.s_[1:98], np.s_[100:3:-2]]


@pytest.mark.parametrize(
    ("dtype", "count", "part"),
    [(*vector, part) for vector in VECTORS for part in PARTS]
    + [(*vector, part) for vector in MORE_VECTORS for part in (np.s_[1:98], np.s_[3:120])],
    ids=str,
)
def test_any_layout_and_tail_gives_the_elementwise_result(dtype, count, part):
    numbers = np.arange(1, 121) * (1 - 2j if np.dtype(dtype).kind == "c" else 1)
    x, expected = (
        (numbers % 3 if dtype is np.bool_ else numbers).astype(dtype),
        np.zeros(120, dtype),
    )
    # Lending a host array could change its alignment, so the views are made on the device.
    out = rt.asarray(expected.copy())
    reverse_runs[1, 64](rt.asarray(x)[part], out[part], count)
    padded, length = np.full(64 * count, 99, dtype), len(x[part])
    padded[:length] = x[part]
    expected[part] = padded.reshape(64, count)[:, ::-1].ravel()[:length]
    assert_array_equal(out.to_numpy(), expected)


@ox.kernel
def move(x: ox.Array, source: int, out: ox.Mut, destination: int):
    ox.store_vector(out, destination, ox.load_vector(x, source, 4))


@pytest.mark.parametrize(("source", "destination"), [(0, 4), (3, 1), (6, 6)])
def test_a_run_may_start_anywhere(source, destination):
    x, out = np.arange(1, 11, dtype=np.float32), np.zeros(10, np.float32)
    move[1, 1](x, source, out, destination)
    assert_array_equal(out, np.pad(x[source : source + 4], (destination, 6 - destination)))


@pytest.mark.parametrize("start", [7, 8, -4, -1, 2**62])
def test_a_run_that_leaves_the_array_is_an_index_error(start):
    x, out = np.ones(10, np.float32), np.zeros(10, np.float32)
    with pytest.raises(IndexError):
        move[1, 1](x, start, out, 0)
    with pytest.raises(IndexError):
        move[1, 1](x, 0, out, start)


@pytest.mark.parametrize("start", [1, 4])
def test_values_are_read_before_any_is_written(start):
    @ox.kernel
    def shift(start: int, out: ox.Mut):
        buffer = ox.shared(8, ox.f32)
        buffer[:] = range(8)
        ox.store_vector(buffer, start, buffer[:4])
        out[:] = buffer

    out, expected = np.zeros(8, np.float32), np.arange(8)
    shift[1, 1](start, out)
    expected[start : start + 4] = range(4)
    assert_array_equal(out, expected)


def test_whole_runs_take_one_instruction():
    ptx = move.compile(np.ones(8, np.float32), 0, np.ones(8, np.float32), 0, target="sm_90a").ptx
    assert re.search(r"ld\.global\S*\.(v4\.[bfu]32|v2\.[bu]64)", ptx)
    assert re.search(r"st\.global\S*\.(v4\.[bfu]32|v2\.[bu]64)", ptx)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: ox.load_vector(x, 0, 4), "1-d"),
        (lambda x: ox.load_vector(x[0], 0, len(x)), "constant"),
        (lambda x: ox.load_vector(x[0], 0, 0), "positive"),
        (lambda x: ox.store_vector(x[0], 0, (1.0, 2.0)), "ox.Mut"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Array):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32, ndim=2), target="sm_90a")
