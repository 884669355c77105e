"""Packed f16 and bf16, against exact rational arithmetic."""

import operator
import re
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

PAIRS = pytest.mark.parametrize(("pair", "number"), [(ox.f16x2, ox.f16), (ox.bf16x2, ox.bf16)])
NAN, SIGN = 0x7FFF, 0x8000


def operands(number):
    """Three rows of codes: every choice of special values, close ones, any, and near ties."""
    one, infinity = (int(number(x).view(np.uint16)) for x in (1, np.inf))
    special = [0, 1, one, infinity - 1, infinity, infinity + 1]
    special += [code | SIGN for code in special]
    rng = np.random.default_rng(7)
    close = one + rng.integers(-300, 300, (3, 400)) | rng.integers(0, 2, (3, 400)) * SIGN
    # 1.5 times an odd significand lies midway between two numbers, and a tiny term decides.
    ties = [
        [int(number(96).view(np.uint16))] * 4,
        [one + 1, one + 3] * 2,
        [1, 1, SIGN + 1, SIGN + 1],
    ]
    every = np.reshape(np.meshgrid(special, special, special), (3, -1))
    return np.hstack([every, close, rng.integers(0, 1 << 16, (3, 600)), ties]).astype(np.uint16)


def rounded(number, formula, codes):
    """The code nearest to each exact result, by search among all that are finite."""
    infinity = int(number(np.inf).view(np.uint16))
    sizes = np.arange(infinity + 1, dtype=np.uint16).view(number).astype(float)
    sizes[-1] = 2 * sizes[-2] - sizes[-3]
    results = []
    with np.errstate(all="ignore"):
        columns = codes.view(number).astype(float).T.tolist()
    for values in columns:
        rough = formula(*values)
        if np.isnan(rough) or np.isinf(rough):
            results.append(NAN if np.isnan(rough) else infinity | SIGN * (rough < 0))
            continue
        exact = abs(formula(*(Fraction(x) if np.isfinite(x) else None for x in values)))
        above = min(int(np.searchsorted(sizes, abs(rough))), infinity)
        choices = [max(above - 1, 0), above]
        code = min(choices, key=lambda code: (abs(Fraction(sizes[code]) - exact), code % 2))
        results.append(code | SIGN * bool(np.signbit(rough)))
    return results


def chosen(number, pick, codes):
    with np.errstate(all="ignore"):
        values = codes[:2].view(number).astype(float).T.tolist()
    options = [
        [(x, not code & SIGN, code) for x, code in zip(xs, column, strict=True) if x == x]
        for xs, column in zip(values, codes[:2].T.tolist(), strict=True)
    ]
    return [pick(numbers)[2] if numbers else NAN for numbers in options]


def everything(a, b, c):
    extremes = a.min(b), a.max(b), a.max_magnitude(b)
    return a + b, a - b, a * b, a.fma(b, c), *extremes, -a, abs(a), a * b + c


@ox.kernel
def apply(pair, words: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        a, b, c = [pair(bits=words[row, i]) for row in ox.unroll(range(3))]
        out[i] = [result.bits for result in everything(a, b, c)]


@PAIRS
def test_each_operation_gives_the_exact_result_rounded_once(pair, number):
    codes = operands(number)
    product = rounded(number, lambda a, b, c: a * b, codes)
    magnitudes = np.array(chosen(number, max, codes & NAN))
    expected = [
        rounded(number, lambda a, b, c: a + b, codes),
        rounded(number, lambda a, b, c: a - b, codes),
        product,
        rounded(number, lambda a, b, c: a * b + c, codes),
        *(chosen(number, pick, codes) for pick in (min, max)),
        np.where(magnitudes == NAN, NAN, magnitudes | (codes[0] ^ codes[1]) & SIGN),
        *(codes[0] ^ SIGN, codes[0] & NAN),
        rounded(number, operator.add, np.array([product, codes[2]], np.uint16)),
    ]
    expected, words = np.array(expected, np.uint16).view(np.uint32).T, codes.view(np.uint32)
    # The model of sm_80 builds bf16 sums and products from `fma`, as that chip does.
    for device in (rt.default_device(), rt.device("cpu:sm_80")):
        out = np.zeros(expected.shape, np.uint32)
        apply.configure(len(out) // 128 + 1, 128, device=device)(pair, words, out)
        assert_array_equal(out, expected)
    with np.errstate(all="ignore"):
        on_host = [everything(*(pair(bits=word) for word in column)) for column in words.T]
    assert_array_equal([[result.bits for result in row] for row in on_host], expected)


@pytest.mark.parametrize("number", [ox.f16, ox.bf16])
def test_the_fma_of_single_numbers_rounds_once_too(number):
    @ox.kernel
    def fuse(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = ox.fma(x[0, i], x[1, i], x[2, i])

    codes = operands(number)
    out = np.zeros(codes.shape[1], number)
    fuse.over(len(out))(codes.view(number), out)
    with np.errstate(all="ignore"):
        found = np.where(np.isnan(out), NAN, out.view(np.uint16))
    assert_array_equal(found, rounded(number, lambda a, b, c: a * b + c, codes))


@pytest.mark.parametrize(
    ("pair", "target", "expected"),
    [
        (ox.f16x2, "sm_75", "add sub mul fma mul add"),
        (ox.f16x2, "sm_80", "add sub mul fma min max mul add"),
        (ox.bf16x2, "sm_75", ""),
        (ox.bf16x2, "sm_80", "fma fma fma fma min max fma fma"),
        (ox.bf16x2, "sm_90a", "add sub mul fma min max mul add"),
    ],
)
def test_each_is_one_instruction_where_the_chip_has_it(pair, target, expected):
    matrix = ox.spec(ox.u32, ndim=2)
    ptx = apply.compile(pair, matrix, matrix, target=target).ptx
    found = re.findall(r"inline asm\s+(\w+)(?:\.rn)?\.b?f16x2", ptx)
    # `a * b` comes twice, and may be computed once.
    assert set(found) == set(expected.split())
    assert len(expected.split()) - len(found) in (0, 1)


@PAIRS
def test_conversions_round_to_nearest_and_keep_their_order(pair, number):
    @ox.kernel
    def convert(x: ox.Array, words: ox.Disjoint, back: ox.Disjoint):
        i = ox.index()
        packed = pair(x[i, 0], x[i, 1])
        low, high = packed
        words[i] = packed.bits, pair(high, low).bits, pair(x[i, 0]).bits, pair(1, x[i, 1]).bits
        back[i] = packed.to_f32()

    x = np.random.default_rng(1).normal(size=(32, 2)).astype(np.float32)
    x[:3] = [[np.nan, -np.inf], [-0.0, 1e-7], [1 + 2**-11, 1 + 3 * 2**-8]]
    words, back = np.zeros((32, 4), np.uint32), np.zeros_like(x)
    convert[1, 32](x, words, back)
    low, high = np.where(np.isnan(x), NAN, x.astype(number).view(np.uint16)).T
    one = np.full(32, number(1).view(np.uint16))
    assert_array_equal(words.view(np.uint16).T, [low, high, high, low, low, low, one, high])
    assert_array_equal(back, x.astype(number).astype(np.float32))
    assert [pair(*row).bits for row in x] == list(words[:, 0])
    assert "cvt.rn." + pair.__name__ in convert.compile(x, words, back, target="sm_80").ptx


@ox.kernel
def scale(pair, x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    results = [1 - p * 2 for p in pair.load_vector(x, 8 * i, 8, fill=0)]
    pair.store_vector(out.chunk(i, 8), 0, results, clip=True)


@PAIRS
@pytest.mark.parametrize("part", [np.s_[:96], np.s_[:101], np.s_[1:98], np.s_[100:3:-2]], ids=str)
def test_vectors_of_pairs_take_any_layout_and_tail(pair, number, part):
    x, expected = np.arange(120).astype(number), np.zeros(120, number)
    out = rt.asarray(expected.copy())
    scale[1, 32](pair, rt.asarray(x)[part], out[part])
    expected[part] = 1 - 2 * np.arange(120)[part]
    assert_array_equal(out.to_numpy(), expected)


@PAIRS
def test_pairs_go_round_loops_through_shuffles_and_into_shared_memory(pair, number):
    @ox.kernel(block=64)
    def total(x: ox.Array, out: ox.Mut):
        sums, partial = pair(0), ox.shared(2, pair)
        for row in ox.block.stride(len(x)):
            sums += pair(x[row, 0], x[row, 1])
        sums = ox.warp.reduce(operator.add, sums)
        if ox.warp.rank == 0:
            partial[ox.block.rank // 32] = sums
        ox.block.sync()
        if ox.block.rank == 0 and partial[0] != partial[1]:
            out[0], out[1] = partial[0] + partial[1]

    x, out = np.random.default_rng(2).integers(-1, 2, (200, 2)), np.zeros(2, number)
    total[1, 64](x.astype(number), out)
    assert_array_equal(out.astype(int), x.sum(axis=0))


def test_pairs_compare_as_their_numbers_do():
    assert ox.f16x2(0.0, 1) == ox.f16x2(-0.0, 1) != ox.f16x2(0, 2)
    assert hash(ox.f16x2(0.0, 1)) == hash(ox.f16x2(-0.0, 1))
    assert ox.f16x2(np.nan) != ox.f16x2(np.nan)
    assert ox.f16x2(0) != ox.bf16x2(0)
    assert ox.bf16(3) * ox.bf16x2(1, 2) == ox.bf16x2(3, 6)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: ox.f16x2(1) + ox.bf16x2(1), TypeError, "convert a bf16x2"),
        (lambda x: ox.f16x2(1) * x[0], TypeError, "convert a float32"),
        (lambda x: ox.f16x2(), TypeError, "one number"),
        (lambda x: ox.f16x2(bits=x[0]), TypeError, "integer"),
        (lambda x: ox.f16x2.load_vector(x, 0, 2), ox.CompileError, "float16"),
        (lambda x: ox.f16x2.load_vector(ox.shared(4, ox.f16), 0, 3), ox.CompileError, "even"),
        (lambda x: ox.f16x2.store_vector(x, 0, [ox.bf16x2(1)]), ox.CompileError, "only f16x2"),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    @ox.kernel
    def run(x):
        misuse(x)

    with pytest.raises(error, match=message):
        run[1, 1](np.zeros(4, np.float32))
