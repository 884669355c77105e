"""Philox: the published answers, the same bits everywhere, and the distributions."""

import math
import re
from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
from oxide.lang.random import Philox, _block, normal_quantile

pytestmark = pytest.mark.usefixtures("assembled")

# Counter, key and result, from `tests/kat_vectors` of Random123, by D. E. Shaw Research.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@ox.kernel
def one_block(inputs: ox.Array, out: ox.Mut):
    out[:] = _block(inputs[0], inputs[1], inputs[2])


@pytest.mark.parametrize("line", KNOWN_ANSWERS, ids=lambda line: line[:8])
def test_the_published_answers(line):
    words = np.array([int(word, 16) for word in line.split()], np.uint32)
    inputs, out = words[:6].view(np.uint64), np.zeros(4, np.uint32)
    one_block[1, 1](inputs, out)
    assert_array_equal(out, words[6:])
    assert_array_equal(_block(*inputs), words[6:])


@ox.kernel
def fill(draw, seed, offset, out: ox.Disjoint):
    stream = ox.index()
    if stream < len(out):
        generator = ox.random.Philox(seed, stream, offset)
        for at in range(out.shape[1]):
            out[stream, at] = draw(generator)


def drawn(draw, dtype, shape, seed=2024, offset=0, kernel=fill):
    out = np.zeros(shape, dtype)
    kernel.over(len(out))(draw, ox.u64(seed), ox.u64(offset), out)
    return out


@pytest.mark.parametrize("offset", [0, 1, 2, 3, 4, 2**34 - 3, 2**64 - 2])
def test_a_word_depends_only_on_its_seed_stream_and_position(offset):
    seed, positions = 0xFEDC_BA98_7654_3210, range(offset, offset + 9)
    expected = [
        [_block(ox.u64(n // 4), ox.u64(stream), ox.u64(seed))[n % 4] for n in positions]
        for stream in range(3)
    ]
    assert_array_equal(drawn(Philox.bits, ox.u32, (3, 9), seed, offset), expected)
    generator = Philox(seed, 2, offset)
    assert [generator.bits() for _ in positions] == expected[2]


def mixture(generator):
    # Each f32 sum would round differently if it were fused with the last step of its draw.
    return float(generator.normal() + ox.f32(0.3)) + 16 * float(generator.uniform() + ox.f32(0.3))


@pytest.mark.parametrize("options", [{"fma": False}, {"fma": True, "fast_math": True}], ids=str)
def test_the_host_draws_the_same_bits_whatever_the_options(options):
    kernel = ox.kernel(**options)(fill.__wrapped__)
    generators = [Philox(2024, stream, 3) for stream in range(4)]
    expected = [[mixture(generator) for _ in range(100)] for generator in generators]
    assert_array_equal(drawn(mixture, ox.f64, (4, 100), offset=3, kernel=kernel), expected)


@pytest.mark.parametrize(("dtype", "precision"), [(ox.bf16, 8), (ox.f16, 11), (ox.f32, 24)])
def test_a_uniform_number_is_the_high_bits_of_a_word(dtype, precision):
    words = drawn(Philox.bits, ox.u32, (8, 1000))
    numbers = drawn(lambda generator: generator.uniform(dtype), ox.f64, (8, 1000))
    assert_array_equal(numbers, (words >> 32 - precision) / 2**precision)
    assert type(Philox(1, 2).uniform(dtype)) is dtype


def test_a_uniform_double_takes_two_words():
    words = drawn(Philox.bits, ox.u32, (8, 200)).astype(np.uint64)
    numbers = drawn(lambda generator: generator.uniform(ox.f64), ox.f64, (8, 100))
    assert_array_equal(numbers, ((words[:, ::2] << 32 | words[:, 1::2]) >> 11) / 2**53)


@ox.kernel
def quantiles(words: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = normal_quantile(words[i])


def test_a_normal_number_is_the_quantile_of_its_word():
    near_the_end = np.geomspace(1, 2**31, 20_000).astype(np.uint32) - 1
    lower = np.concatenate([near_the_end, np.arange(0, 2**31, 100_003, dtype=np.uint32)])
    words = np.concatenate([lower, ~lower])
    out = np.zeros(len(words), np.float32)
    quantiles.over(len(out))(words, out)
    expected = [NormalDist().inv_cdf((word + 0.5) / 2**32) for word in words.tolist()]
    assert np.abs(out - expected).max() < 4e-6
    on_host = np.array([normal_quantile(word) for word in words[::199]])
    assert_array_equal(out[::199].view(np.uint32), on_host.view(np.uint32))


def assert_uniform(numbers, bins=256):
    """Pearson's test, at five standard deviations either way."""
    counts, expected = np.histogram(numbers, bins, (0, 1))[0], numbers.size / bins
    assert counts.sum() == numbers.size
    assert abs(((counts - expected) ** 2).sum() / expected - (bins - 1)) < 5 * math.sqrt(2 * bins)


@pytest.mark.parametrize("seed", [0, 1, 2**63])
def test_uniform_numbers_are_even_and_independent(seed):
    numbers = drawn(Philox.uniform, ox.f32, (1024, 1024), seed).astype(float)
    other_seed = drawn(Philox.uniform, ox.f32, (1024, 1024), seed + 1)
    assert_uniform(numbers)
    neighbours = [(numbers[::2], numbers[1::2]), (numbers[:, ::2], numbers[:, 1::2])]
    for a, b in [*neighbours, (numbers, other_seed)]:
        assert_uniform((np.floor(a * 16) + b) / 16)


@pytest.mark.parametrize("seed", [0, 12345])
def test_normal_numbers_have_the_right_moments_and_tails(seed):
    x = drawn(Philox.normal, ox.f32, (2048, 2048), seed).astype(float).ravel()
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(math.prod([x] * power).mean() - mean) < 5 * math.sqrt(variance / x.size)
    for limit in (0.1, 1, 2, 3, 3.5, 4):
        expected = x.size * NormalDist().cdf(-limit)
        for count in ((x > limit).sum(), (x < -limit).sum()):
            assert abs(count - expected) < 5 * math.sqrt(expected)
    assert abs((x[1:] * x[:-1]).mean()) < 5 / math.sqrt(x.size)


def test_four_draws_take_one_block_and_no_memory_or_library():
    @ox.kernel(fast_math=True)
    def four(seed: ox.u64, out: ox.Disjoint):
        i = ox.index()
        generator = Philox(seed, seed, 4 * i)
        ox.store_vector(out.chunk(i, 4), 0, [generator.normal() for _ in ox.unroll(range(4))])

    ptx = four.compile(ox.u64(0), ox.spec(ox.f32, order="C"), target="sm_90a").ptx
    assert ptx.count("mul.hi.u32") == 20
    assert not re.search(r"\.local|approx|\.ftz|\bcall\b", ptx)


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda n: Philox(n / 2, 0), TypeError),
        (lambda n: Philox(0, -n), OverflowError),
        (lambda n: Philox(0, 0, -n), OverflowError),
        (lambda n: Philox(n, 0).uniform(ox.i32), TypeError),
    ],
)
def test_misuse_raises_as_on_the_host(misuse, error):
    @ox.kernel
    def run(n: ox.Array):
        misuse(int(n[0]))

    with pytest.raises(error):
        misuse(1)
    with pytest.raises(error):
        run[1, 1](np.ones(1, int))
