"""Operands that threads compute, products over a part of K, and scaled sums. All are exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox

from .matrices import filled, operands

pytestmark = pytest.mark.usefixtures("assembled")


def pairs_of(a, first_row, k):
    row, col = first_row + ox.warp.rank // 4, ox.warp.rank % 4 * 2
    return [
        [ox.f16x2(a[row + i, col + j], a[row + i, col + j + 1]) for j in range(k.start, k.stop, 8)]
        for i in (0, 8)
    ]


@pytest.mark.needs("wgmma")
def test_a_warpgroup_multiplies_parts_of_k():
    @ox.kernel(block=128)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        left, right = filled(a, (64, 128), "C"), filled(b, (128, 8), "F")
        total, part = ox.Accumulator(8), range(48, 80)
        pairs = pairs_of(a, 16 * ox.warp.index_in_block(), part)
        total.multiply(ox.Fragment.of_pairs(pairs, ox.warpgroup), right, k=part)
        total.multiply(left, right, k=range(80, 112))
        total.wait()
        for row, col, value in total:
            out[row, col] = value

    a, b, _ = operands(64, 128, 8, ox.f16)
    out = np.zeros((64, 8), np.float32)
    product[1, 128](a, b, out)
    assert_array_equal(out, ox.f32(a[:, 48:112]) @ ox.f32(b[48:112]))


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("k", [range(8, 24), range(48, 80), range(0, 32, 16), range(0), (0, 16)])
def test_a_part_of_k_is_whole_instructions_within_the_tiles(k):
    @ox.kernel(block=128)
    def product():
        left, right = ox.Tiles(1, (64, 64), ox.f16)[0], ox.Tiles(1, (64, 8), ox.f16, "F")[0]
        ox.Accumulator(8).multiply(left, right, k=k)

    with pytest.raises(ox.CompileError, match="constant range within 64"):
        product[1, 128]()


def test_a_warp_scales_a_product_by_rows_and_columns():
    @ox.kernel(block=32)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        part, total = ox.WarpAccumulator((16, 16)), ox.WarpAccumulator((16, 16))
        left = ox.Fragment.of_pairs(pairs_of(a, 0, range(16)))
        part.multiply(left, ox.Fragment.right(b, (0, 0), (16, 16)))
        rows = [ox.f32(ox.warp.rank // 4 + i) for i in (0, 8)]
        total.add_scaled(part, rows)
        total.add_scaled(part, rows, [ox.f32(ox.warp.rank % 4 * 2 + j) for j in (0, 1, 8, 9)])
        for row, col, value in total:
            out[row, col] = value

    a, b, expected = operands(16, 16, 16, ox.f16)
    out = np.zeros((16, 16), np.float32)
    product[1, 32](a, b, out)
    assert_array_equal(out, expected * np.outer(np.arange(16), np.arange(1, 17)))


@pytest.mark.parametrize(
    "rows",
    [
        lambda: [],
        lambda: [[ox.f16x2(1)], []],
        lambda: [[ox.f16x2(1), ox.bf16x2(1)]],
        lambda: [[ox.u32(1)]],
    ],
)
def test_a_fragment_needs_whole_rows_of_one_type(rows):
    @ox.kernel(block=32)
    def make():
        ox.Fragment.of_pairs(rows())

    with pytest.raises(ox.CompileError, match="equally long rows"):
        make[1, 32]()


@pytest.mark.parametrize("order", "CF")
def test_chunks_follow_the_swizzle(order):
    @ox.kernel(block=32)
    def reverse(x: ox.Array, out: ox.Mut, shift: int):
        source, target = filled(x, (8, 8), order), ox.Tiles(1, (8, 8), ox.f64, order)[0]
        line, number = divmod(ox.block.rank, 4)
        target.store_chunk(7 - line, number, source.load_chunk(line, number + shift))
        ox.block.sync()
        for at in ox.block.stride(64):
            out[at // 8, at % 8] = target[at // 8, at % 8]

    x, out = np.arange(64.0).reshape(8, 8), np.zeros((8, 8))
    reverse[1, 32](x, out, 0)
    assert_array_equal(out, np.flip(x, "CF".index(order)))
    with pytest.raises(IndexError):
        reverse[1, 32](x, out, 1)


def test_byte_perm_picks_bytes_and_signs():
    @ox.kernel
    def permute(selectors: ox.Array, out: ox.Mut):
        out[ox.index()] = ox.byte_perm(0x8322_1100, 0x7766_F544, selectors[ox.index()])

    selectors = np.array([0x3210, 0x7654, 0x0415, 0x8BD9, 0xFFFF_2222], np.uint32)
    expected = [0x8322_1100, 0x7766_F544, 0x0044_11F5, 0x00FF_FF00, 0x2222_2222]
    out = np.zeros(5, np.uint32)
    permute[1, 5](selectors, out)
    assert out.tolist() == expected
    assert [ox.byte_perm(0x8322_1100, 0x7766_F544, each) for each in selectors] == expected


def test_a_fragments_words_follow_its_rows():
    @ox.kernel(block=32)
    def read(a: ox.Array, out: ox.Mut):
        rows = ox.Fragment.left(filled(a, (16, 32), "C"), (0, 0), (16, 32)).to_words()
        for i, j in ox.unroll([(0, 0), (0, 1), (1, 0), (1, 1)]):
            out[8 * i + ox.warp.rank // 4, 4 * j + ox.warp.rank % 4] = rows[i][j]

    a, out = operands(16, 32, 8, ox.u8)[0], np.zeros((16, 8), np.uint32)
    read[1, 32](a, out)
    assert_array_equal(out, a.view(np.uint32))
