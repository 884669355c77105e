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
