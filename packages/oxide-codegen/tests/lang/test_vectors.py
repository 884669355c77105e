"""Loads and stores of several adjacent elements."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.llvm.lowering import Lowering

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
def test_a_vector_may_start_anywhere(source, destination):
    x, out = np.arange(1, 11, dtype=np.float32), np.zeros(10, np.float32)
    move[1, 1](x, source, out, destination)
    assert_array_equal(out, np.pad(x[source : source + 4], (destination, 6 - destination)))


@pytest.mark.parametrize("start", [7, 8, -4, -1, 2**62])
def test_a_vector_that_leaves_the_array_is_an_index_error(start):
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


def test_whole_vectors_take_one_instruction():
    ptx = move.compile(np.ones(8, np.float32), 0, np.ones(8, np.float32), 0, target="sm_90a").ptx
    assert re.search(r"ld\.global\S*\.(v4\.[bfu]32|v2\.[bu]64)", ptx)
    assert re.search(r"st\.global\S*\.(v4\.[bfu]32|v2\.[bu]64)", ptx)


@ox.kernel
def choose(x: ox.Array, out: ox.Mut, count: ox.Const[int]):
    """Paths meet with whole words, with parts of words, and with their lanes in other orders."""
    i = ox.index()
    a, b = (ox.load_vector(x, (2 * i + k) * count, count, fill=1) for k in (0, 1))
    if i % 3 == 0:
        run = a
    elif i % 3 == 1:
        run = (b[-1], b[-1], *a[1:-1])
    else:
        run = b[::-1]
    ox.store_vector(out, i * count, run)


@pytest.mark.parametrize(
    ("dtype", "count"), [(ox.u8, 16), (ox.i8, 4), (np.bool_, 8), (ox.f16, 8), (ox.i16, 6)]
)
def test_narrow_elements_keep_their_places_where_paths_meet(dtype, count, monkeypatch):
    # The CPU device then packs them as a GPU does.
    monkeypatch.setattr(Lowering, "has_vector_memory", True)
    numbers = np.random.default_rng(0).integers(-99, 99, 59 * count + 1)
    x = (numbers > 0 if dtype is np.bool_ else numbers).astype(dtype)
    out = np.zeros(32 * count, dtype)
    choose[1, 32](x, out, count)
    padded = np.pad(x, (0, 64 * count - len(x)), constant_values=1).reshape(32, 2, count)
    runs = [(a, [b[-1], b[-1], *a[1:-1]], b[::-1])[i % 3] for i, (a, b) in enumerate(padded)]
    assert_array_equal(out, np.concatenate(runs))


def test_any_byte_but_zero_is_true():
    x, out = np.arange(256, dtype=ox.u8), np.zeros(256, np.bool_)
    reverse_runs[1, 16](x.view(np.bool_), out, 16)
    assert_array_equal(out.view(ox.u8), x.reshape(16, 16)[:, ::-1].ravel() != 0)


@pytest.mark.parametrize("count", [4, 8, 16])
def test_computed_bytes_are_stored_in_order_without_their_high_bits(count):
    @ox.kernel
    def low_bytes(x: ox.Array, out: ox.Mut):
        start = ox.index() * count
        run = ox.load_vector(x, start, count, fill=0)
        ox.store_vector(out, start, [ox.u8((v * 3).view(ox.u32)) for v in run], clip=True)

    x, out = np.random.default_rng(1).standard_normal(125, ox.f32), np.zeros(125, ox.u8)
    low_bytes[1, 32](x, out)
    assert_array_equal(out, (x * 3).view(ox.u32).astype(ox.u8))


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


@pytest.mark.parametrize("clip", [False, True])
def test_more_values_than_a_chunk_ever_holds_are_refused(clip):
    @ox.kernel
    def add(x: ox.Array, out: ox.Disjoint):
        joined = ox.load_vector(x, 0, 8) + ox.load_vector(x, 8, 8)
        ox.store_vector(out.chunk(ox.index(), 8), 0, joined, clip=clip)

    with pytest.raises(ox.CompileError, match="16 values can never fit a chunk of 8"):
        add.over(1)(np.ones(16), np.zeros(8))


@ox.kernel
def try_at(out: ox.Mut, start: int, bits: tuple, when: bool, stored: ox.Mut):
    stored[0] = ox.try_store(out, start, bits, when)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        (ox.bf16, ox.u16([7])),
        (ox.bf16, ox.u32([1 << 16 | 2, 3, 4, 5])),
        (ox.i16, ox.u32([1 << 16 | 2])),
        (ox.f32, ox.u32([6, 7])),
    ],
    ids=str,
)
def test_a_predicated_store_needs_a_whole_aligned_place(dtype, bits):
    count = bits.nbytes // np.dtype(dtype).itemsize
    length = 3 * count - 1
    cases = [(count, True, 1, True), (count, False, 1, False), (2 * count, True, 1, False)]
    cases += [(-count, True, 1, False), (1, True, 1, count == 1), (0, True, 2, False)]
    for start, when, step, is_stored in cases:
        out, stored = rt.zeros(8 * count, dtype), np.zeros(1, bool)
        try_at[1, 1](out[: length * step : step], start, tuple(bits), when, stored)
        expected = np.zeros(8 * count, dtype)
        if is_stored:
            expected[start : start + count] = bits.view(dtype)
        assert (stored[0], out.to_numpy().tobytes()) == (is_stored, expected.tobytes())


def test_a_predicated_store_is_one_instruction():
    specs = ox.spec(ox.f16), 0, tuple(ox.u32([1, 2, 3, 4])), True, ox.spec(np.bool_)
    ptx = try_at.compile(*specs, target="sm_80").ptx
    assert len(re.findall(r"@%p\d+ st\.global\.v4\.b32", ptx)) == 1


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        (ox.f32, ox.u16([1])),
        (ox.f32, ox.u32([1, 2, 3])),
        (ox.f32, ox.f32([1])),
        (ox.u8, ox.u32([1])),
    ],
    ids=str,
)
def test_a_predicated_store_takes_only_whole_elements_as_words(dtype, bits):
    with pytest.raises(ox.CompileError, match=r"whole elements|real numbers of 2 or 4"):
        try_at[1, 1](np.zeros(8, dtype), 0, tuple(bits), True, np.zeros(1, bool))
