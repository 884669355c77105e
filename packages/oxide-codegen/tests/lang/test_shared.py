"""Shared memory, static and dynamic."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt


@ox.kernel(block=128)
def reverse_rows(x: ox.Array, out: ox.Disjoint, length: ox.Const[int]):
    buffer = ox.shared(length, x.dtype)
    for i in ox.block.stride(length):
        buffer[i] = x[ox.block.index(), i]
    ox.block.sync()
    for i in ox.block.stride(length):
        out[ox.block.index(), i] = buffer[-1 - i]


@pytest.mark.parametrize("nbytes", [4, 1000, 49 * 1024, None], ids=str)
def test_each_block_has_its_own_array_of_any_size(nbytes):
    length = (nbytes or rt.default_device().max_shared_bytes) // 4
    x = np.arange(3 * length, dtype=np.int32).reshape(3, length)
    out = np.zeros_like(x)
    reverse_rows[3, 128](x, out, length)
    assert_array_equal(out, x[:, ::-1])


@pytest.mark.parametrize(("target", "kib"), [("sm_80", 163), ("sm_90a", 227), ("cpu:sm_86", 99)])
def test_more_than_the_chip_has_is_refused_with_both_sizes(target, kib):
    matrix, limit = ox.spec(ox.u8, ndim=2), kib * 1024
    with pytest.raises(ox.CompileError, match=r"shared memory") as caught:
        reverse_rows.compile(matrix, matrix, limit + 16, target=target)
    text = str(caught.value).replace(",", "")
    assert str(limit) in text
    assert str(limit + 16) in text


def test_a_matrix_is_transposed_through_shared_memory():
    @ox.kernel(block=(16, 16))
    def transpose(x: ox.Array, out: ox.Disjoint):
        square = ox.shared((16, 17), x.dtype)
        row, col = ox.index_2d()
        square[row, col] = x[row, col]
        ox.block.sync()
        out[row, col] = square.T[row, col]

    x = np.arange(256).astype(ox.bf16).reshape(16, 16)
    out = np.zeros_like(x)
    transpose[1, (16, 16)](x, out)
    assert_array_equal(out, x.T)


@ox.kernel
def use_both_kinds(out: ox.Mut, length: ox.Mut):
    flags, numbers, dynamic = ox.shared(3, ox.u8), ox.shared(2, ox.f64), ox.dynamic_shared(ox.i64)
    if ox.block.rank == 0:
        flags[:], numbers[:], length[0] = 7, 0.5, len(dynamic)
    for i in ox.block.stride(len(dynamic)):
        dynamic[i] = i
    ox.block.sync()
    for i in ox.block.stride(len(dynamic)):
        out[i] = dynamic[-1 - i] + flags[i % 3] + numbers[i % 2]


@pytest.mark.parametrize("nbytes", [0, 7, 100, 60 * 1024])
def test_dynamic_memory_has_the_launchs_size_and_overlaps_no_other(nbytes):
    out, length = np.zeros(nbytes // 8), np.full(1, -1)
    use_both_kinds.configure(1, 64, shared_bytes=nbytes)(out, length)
    assert length[0] == nbytes // 8
    assert_array_equal(out, np.arange(nbytes // 8)[::-1] + 7.5)


def test_static_and_dynamic_memory_share_one_limit():
    limit = rt.default_device().max_shared_bytes
    with pytest.raises(rt.LaunchError, match="shared"):
        use_both_kinds.configure(1, 64, shared_bytes=limit)(np.zeros(limit // 8), np.full(1, 0))


def test_a_shared_index_is_checked():
    @ox.kernel
    def poke(at: int, out: ox.Mut):
        buffer = ox.shared(10, ox.i32)
        buffer[at] = 5
        out[0] = buffer[0]

    out = np.zeros(1, np.int32)
    with pytest.raises(IndexError, match="10"):
        poke[1, 1](10, out)
    poke[1, 1](-10, out)
    assert out[0] == 5


def test_the_shape_must_be_a_constant():
    @ox.kernel
    def sized(x: ox.Array):
        ox.shared(len(x), ox.f32)

    with pytest.raises(ox.CompileError, match="constant"):
        sized.compile(ox.spec(ox.f32), target="sm_90a")


@ox.kernel
def carve(rows: int, offset: int, out: ox.Mut):
    flags = ox.dynamic_shared(ox.u8, 3)
    matrix = ox.dynamic_shared(ox.f64, (rows, 2), offset)
    rest = ox.dynamic_shared(ox.i16, offset=offset + matrix.size * matrix.itemsize)
    flags[:], matrix[:], rest[:] = 1, 2.5, -3
    out[:] = flags[2], matrix[-1, 1], rest[0], len(rest)


@pytest.mark.usefixtures("assembled")
def test_several_arrays_are_cut_from_dynamic_memory():
    out = np.zeros(4)
    carve.configure(1, 1, shared_bytes=63)(3, 8, out)
    assert_array_equal(out, [1, 2.5, -3, 3])


@pytest.mark.parametrize(
    ("rows", "offset", "error", "message"),
    [
        (4, 8, ValueError, "6 elements, not 8"),
        (1, 4, ValueError, "offset 4 is not a multiple of 8"),
        (1, -8, ValueError, "offset -8 is outside the launch's 63 bytes"),
        (0, 64, ValueError, "offset 64 is outside"),
        (-1, 8, ValueError, "negative"),
        (2**62, 8, OverflowError, "overflow"),
    ],
)
def test_one_that_is_misaligned_or_does_not_fit_raises(rows, offset, error, message):
    with pytest.raises(error, match=message):
        carve.configure(1, 1, shared_bytes=63)(rows, offset, np.zeros(4))


@pytest.mark.usefixtures("assembled")
def test_the_checker_sees_where_two_of_them_overlap():
    @ox.kernel
    def overlap(offset: int):
        words, halves = ox.dynamic_shared(ox.u32, 4), ox.dynamic_shared(ox.u16, 4, offset)
        if ox.block.rank == 0:
            words[3] = 1
        else:
            halves[0] = 1

    launch = overlap.configure(1, 2, shared_bytes=24)
    with rt.check():
        launch(16)
    with rt.check(), pytest.raises(rt.RaceError, match=r"bytes of dynamic shared memory>\[14\]"):
        launch(14)
