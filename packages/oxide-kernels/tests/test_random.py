import math
import statistics

import ml_dtypes
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.random.kernels import fill_random

from .reference import assert_same

SEED = 0xFEDC_BA98_7654_3210
FUNCTIONS = [ok.random.uniform, ok.random.normal, ok.random.bernoulli]


def philox(counter, key):
    """Philox4x32-10 on four arrays of counters, written from the paper."""
    a, b, c, d = (np.asarray(part, np.uint64) for part in counter)
    low = 2**32 - 1
    for turn in range(10):
        key0, key1 = (key[0] + turn * 0x9E3779B9) & low, (key[1] + turn * 0xBB67AE85) & low
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ key0, q & low, p >> 32 ^ d ^ key1, p & low
    return np.stack([a, b, c, d], axis=-1)


def words(count, first=0, seed=SEED):
    """From word `first`, where stream 1 follows stream 0."""
    blocks = np.arange(count // 4 + 2, dtype=np.uint64) + np.uint64(first // 4)
    counter = blocks & 2**32 - 1, blocks >> 32 & 2**30 - 1, blocks >> 62, 0 * blocks
    return philox(counter, (seed % 2**32, seed >> 32)).ravel()[first % 4 :][:count]


def uniforms(count, dtype, offset=0):
    precision = ml_dtypes.finfo(dtype).nmant + 1
    if dtype == ox.f64:
        pairs = words(2 * count, 2 * offset)
        return ((pairs[::2] << 32 | pairs[1::2]) >> 11) * 2.0**-53
    return ((words(count, offset) >> 32 - precision) * 2.0**-precision).astype(dtype)


def distance(samples, cdf):
    """Kolmogorov's statistic, which chance takes above 1.95 once in a thousand times."""
    ranks = (np.arange(len(samples)) + 0.5) / len(samples)
    return abs(cdf(np.sort(samples.astype(np.float64))) - ranks).max() * math.sqrt(len(samples))


def test_the_known_answer_of_random123():
    expected = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8], np.uint64)
    assert_same(words(4, seed=0), expected)
    assert_same(ok.random.uniform(4, seed=0).to_numpy(), ox.f32(expected >> 8) / 2**24)


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64, ox.f16, ox.bf16, ox.f8e4m3, ox.f8e5m2])
def test_uniform_is_the_high_bits_and_so_below_one(dtype):
    for offset in (0, 1, 2, 3, 2**34 - 6, 2**63 - 7, 2**64 - 9000):
        result = ok.random.uniform(5003, seed=SEED, offset=offset, dtype=dtype).to_numpy()
        assert_same(result, uniforms(5003, dtype, offset))
        assert 0 <= float(result.min()) < 0.01 < 0.87 < float(result.max()) < 1


def test_normal_is_the_quantile_of_each_word():
    result = ok.random.normal(20_001, seed=SEED, offset=5).to_numpy()
    exact = [statistics.NormalDist().inv_cdf((int(w) + 0.5) / 2**32) for w in words(20_001, 5)]
    assert result.dtype == ox.f32
    np.testing.assert_allclose(result, exact, rtol=0, atol=4e-6)
    narrow = ok.random.normal(20_001, seed=SEED, offset=5, dtype=ox.bf16)
    assert_same(narrow.to_numpy(), result.astype(ox.bf16))


@pytest.mark.parametrize("p", [0, 1e-3, 0.3, np.float32(0.5), 1])
@pytest.mark.parametrize("dtype", [None, ox.f32])
def test_bernoulli_compares_each_word(p, dtype):
    result = ok.random.bernoulli(9001, p=p, seed=SEED, offset=7, dtype=dtype).to_numpy()
    assert_same(result, (words(9001, 7) < round(float(p) * 2**32)).astype(dtype or bool))


def test_bernoulli_resolves_one_word():
    word = int(words(1)[0])
    drawn = [ok.random.bernoulli(1, (word + k) / 2**32, seed=SEED).item() for k in (0, 1)]
    assert drawn == [False, True]


def test_the_distributions():
    n = 200_000
    assert distance(ok.random.uniform(n, seed=1).to_numpy(), lambda x: x) < 1.95
    gaussian = np.vectorize(statistics.NormalDist().cdf)
    assert distance(ok.random.normal(n, seed=2).to_numpy(), gaussian) < 1.95
    assert abs(ok.random.bernoulli(n, seed=3).to_numpy().mean() - 0.5) < 3.3 * 0.5 / math.sqrt(n)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_offset_counts_elements_and_compiles_nothing(function):
    whole = function(100, seed=SEED).to_numpy()
    compiled = len(fill_random.specializations)
    for k in range(20):
        assert_same(function(100 - k, seed=SEED, offset=k).to_numpy(), whole[k:])
    assert_same(function(103, seed=SEED, offset=2**64 - 3).to_numpy()[3:], whole)
    assert (function(100, seed=2**64 - 1).to_numpy() != whole).any()
    assert len(fill_random.specializations) == compiled


def test_the_shape_and_the_device_change_nothing():
    flat = uniforms(60_000, ox.f32)
    for device in (None, "cpu:sm_80"):
        result = ok.random.uniform((3, 100, 200), seed=SEED, device=device)
        assert isinstance(result, rt.DeviceArray)
        assert result.device == (rt.device(device) if device else rt.default_device())
        assert_same(result.to_numpy(), flat.reshape(3, 100, 200))
    assert_same(ok.random.uniform((), seed=SEED).to_numpy(), flat[:1].reshape(()))
    assert ok.random.uniform((4, 0), seed=SEED).shape == (4, 0)


@pytest.mark.parametrize("place", [np.asarray, rt.asarray])
@pytest.mark.parametrize(
    "cut", [lambda a: a.T[1:, ::2], lambda a: a[3, 1:-1], lambda a: a[::-1, 2]]
)
def test_out_is_filled_in_c_order_and_its_gaps_are_kept(place, cut):
    memory, expected = place(np.full((9, 14), 7, ox.f32)), np.full((9, 14), 7, ox.f32)
    out = cut(memory)
    assert ok.random.uniform(seed=SEED, offset=2, out=out) is out
    cut(expected)[...] = uniforms(out.size, ox.f32, 2).reshape(out.shape)
    assert_same(np.asarray(memory), expected)


def test_there_is_no_race():
    with rt.check():
        result = ok.random.uniform(1030, seed=SEED, offset=1)
    assert_same(result.to_numpy(), uniforms(1030, ox.f32, 1))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"seed": 1.0}, TypeError, "`seed` must be an integer, not float"),
        ({"seed": -1}, ValueError, r"`seed` must be from 0 to 2\*\*64 - 1"),
        ({"offset": 2**64}, ValueError, "`offset` must be from 0"),
        ({"dtype": ox.i32}, TypeError, "must be a float, such as float32, not int32"),
        ({"shape": None}, TypeError, "give a `shape`, or an `out`"),
        ({"shape": -1}, ValueError, "negative"),
        (
            {"out": np.zeros(5, ox.f32)},
            ValueError,
            r"shape \(5,\), but the result has shape \(4,\)",
        ),
        ({"out": np.zeros(4), "dtype": ox.f32}, TypeError, "`out` must be of float32"),
        ({"out": np.zeros(4), "device": "cpu"}, ValueError, "on the host, but `device` is cpu"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, text):
    with pytest.raises(error, match=text):
        ok.random.normal(**{"shape": 4, "seed": 0, **arguments})


@pytest.mark.parametrize(
    ("p", "error"), [(1.5, ValueError), (math.nan, ValueError), ([1], TypeError)]
)
def test_p_is_a_probability(p, error):
    with pytest.raises(error, match="`p` must be"):
        ok.random.bernoulli(4, p, seed=0)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 2**40 + 3])
def test_a_large_array_has_the_reference_bits(offset):
    n = 2**24 + 5
    result = ok.random.uniform(n, seed=SEED, offset=offset)
    assert_same(result.to_numpy(), uniforms(n, ox.f32, offset))
    for function in FUNCTIONS[1:]:
        on_gpu, on_cpu = (function(n, seed=SEED, offset=offset, device=d) for d in (None, "cpu"))
        assert_same(on_gpu.to_numpy(), on_cpu.to_numpy())
