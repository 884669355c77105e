"""An `int` is exact or raises, and so is one that is made of a float."""

import math

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees, in_kernel

BIG = 2**62 + 12345
M64 = 2**64 - 1


def stored(n):
    cell = np.zeros(1, ox.i64)
    cell[0] = n * 4
    return cell[0]


def counted(n):
    for _ in range(n * 4, 10):
        return 1
    return 0


def tripled(n):
    total = 0
    for _ in range(n % 2 + 2):
        total += n
    return total


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n * 4,
        lambda n: n * 4 > 0,
        lambda n: n * 4 < 2**64,
        lambda n: n * 4 // 3 & 255,
        lambda n: n * 4 % 3,
        lambda n: 7 % (n * 4),
        lambda n: n * 4 >> 60 & 255,
        lambda n: 1 << n % 2 * 64,
        lambda n: float(n * 4),
        lambda n: 1.0 / 2 ** (n % 2 * 70),
        lambda n: ox.i64(n * 4),
        lambda n: ox.u32(n * 4 - n * 4 + (n << 2)),
        lambda n: min(n * 4, 5) & 255,
        lambda n: bool(n << 64),
        lambda n: n * 4 & -2,
        lambda n: -(n % 2 * -(2**63)),
        lambda n: abs(n % 2 * -(2**63)),
        lambda n: round(n + 2**60, -19),
        lambda n: math.factorial(n % 2 * 25),
        lambda n: math.comb(n % 2 * 70, 35),
        lambda n: math.lcm(n, n + 1),
        lambda n: n and n * 0x9E3779B97F4A7C15,
        stored,
        counted,
        tripled,
    ],
)
def test_lost_bits_that_would_show_raise(function):
    agrees(function, 0)
    with pytest.raises(OverflowError):
        in_kernel(function, BIG)


def fnv(data):
    h = 0xCBF29CE484222325
    for byte in data:
        h = (h ^ int(byte)) * 0x100000001B3 & M64
    return h, h % len(data), h >> 60, h > 2**63, h / 2**64, ox.u64(h)


def splitmix(state):
    z = (state + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def test_a_mask_needs_only_the_low_bits():
    def low(a, b, bits):
        mixed = (a * b + a << 3 ^ ~b * a) - b**3
        return mixed & 0xFFFF, mixed % 2**32, mixed & (1 << bits) - 1, mixed % 2**bits

    agrees(low, (BIG, -BIG, 40), (3, 5, 62))
    agrees(fnv, *(np.frombuffer(text, ox.u8) for text in (b"oxide", b"kernel", b"a")))
    agrees(splitmix, 0, 1, BIG, -BIG)


def test_numpys_integers_wrap():
    agrees(lambda n: (ox.i64(n) * 4 // 3, ox.u64(n) * 8 >> 1), BIG)


def test_the_int_of_a_large_u64_is_exact():
    agrees(lambda u: (int(u), u.item() > 0, float(int(u)), int(u) // 10), ox.u64(M64), ox.u64(5))
    with pytest.raises(OverflowError):
        in_kernel(lambda u: int(u) + 1, ox.u64(M64))


def test_a_quotient_of_large_ints_is_rounded_once():
    cases = [(2**53 + 1, 3), (2**63 - 1, 2**53 + 1), (-(2**63), 2**62 + 2**9 + 1), (0, -BIG)]
    agrees(lambda a, b: a / b, *cases)


def test_constants_are_exact_or_raise():
    def generator():
        state = 1
        for _ in range(5000):
            state = state * 1000000007 * 1000000009 % (2**61 - 1)
        return state

    agrees(lambda: (math.factorial(10**4) % 1000003, pow(3, 10**20, 2**89 - 1) % 1000))
    with pytest.raises(OverflowError):
        in_kernel(generator)


def test_a_series_with_a_huge_term_raises():
    def exp(x, terms):
        return sum(x**k / math.factorial(k) for k in range(terms))

    assert float(in_kernel(exp, 10.0, 21)) == pytest.approx(exp(10.0, 21))
    with pytest.raises(OverflowError):
        in_kernel(exp, 10.0, 30)


@pytest.mark.parametrize("cls", [float, ox.f32, ox.f16])
@pytest.mark.parametrize(
    "function", [int, round, math.floor, math.ceil, lambda x: math.trunc(float(x))]
)
def test_a_float_becomes_an_int_or_raises(function, cls):
    agrees(lambda x: function(x), *map(cls, [-2.5, math.nan, math.inf, -math.inf]))
    if cls is not ox.f16:
        agrees(lambda x: function(x), cls(-(2.0**63)))
        with pytest.raises(OverflowError):
            in_kernel(lambda x: function(x), cls(2.0**63))


def test_a_nan_is_no_integer():
    def store(x):
        np.zeros(1, ox.i32)[0] = x

    for function in (store, lambda x: ox.u8(x), lambda x: int(math.nan)):
        with pytest.raises(ValueError, match="NaN"):
            in_kernel(function, ox.f32(math.nan))


@pytest.mark.parametrize("cls", [ox.f16, ox.bf16, ox.f8e4m3])
def test_math_on_a_narrow_float_gives_f32(cls):
    for function in (math.exp, math.degrees, lambda x: math.pow(x, 5.1), lambda x: math.log(x, 3)):
        assert in_kernel(lambda x: isinstance(function(x), ox.f32), cls(12)) == "True"  # noqa: B023
        actual = float(in_kernel(lambda x: float(function(x)), cls(12)))  # noqa: B023
        assert actual == pytest.approx(function(12), rel=1e-6)


def test_a_power_that_python_makes_complex_raises():
    agrees(lambda x, y: x**y, (-2.0, 3.0), (4.0, 0.5), (-math.inf, 0.5))
    with pytest.raises(ValueError, match="complex"):
        in_kernel(lambda x: x**0.5, -8.0)


def test_clip_takes_bounds_beyond_the_type():
    agrees(lambda x, n: (np.clip(x, -1, 300), np.clip(x, -n, n)), (ox.u8(5), 300), (ox.u8(5), 2))


def test_a_constant_that_outgrows_64_bits_in_a_loop_overflows_as_any_int_does():
    def power(c, n):
        return (2**31 if c else 3) ** n

    agrees(power, (True, 1), (False, 30))
    agrees(lambda c, n: power(c, n) % 2**40, (True, 4), (False, 50))
    agrees(lambda c, n: (10**30 if c else n) & 0xFFFF_FFFF_FFFF, (True, 1), (False, 1))
    with pytest.raises(OverflowError):
        in_kernel(power, True, 3)


@pytest.mark.parametrize("large", [2.0**63, -1e19, 2**70, ox.f32(1e30)])
def test_the_int_of_a_large_constant_that_meets_a_float(large):
    def whole(c):
        return int(large if c else ox.f16(0.5))

    agrees(lambda c: whole(c) & 0xFFFF_FFFF_FFFF_FFF, True, False)
    with pytest.raises(OverflowError):
        in_kernel(whole, True)


def test_a_large_unsigned_int_divided_by_a_negative_one():
    divisors = [-1, -3, -(2**40), -(2**63), 0, 7]
    agrees(lambda b: (M64 % b, 2**63 % b), *divisors)
    agrees(lambda a, b: divmod(a & M64, b), *[(a, b) for a in (-1, 6) for b in divisors[1:]])


def test_each_of_the_checks_that_share_a_branch_raises_its_own_exception():
    agrees(lambda x: np.zeros(3, ox.i64)[int(x)], 1.5, -3.5, 3.0, math.nan, math.inf)


def test_printing_a_constant_beyond_64_bits_raises_only_on_its_path():
    agrees(lambda c, n: 10**30 if c else n * 0.5, (False, 1))
    with pytest.raises(OverflowError):
        in_kernel(lambda c, n: 10**30 if c else n * 0.5, True, 1)


def test_hashes_that_xor_a_masked_int_with_a_plain_one():
    def xorshift(s):
        for _ in range(s % 5 + 20):
            s ^= (s << 13) & M64
            s ^= s >> 7
            s ^= (s << 17) & M64
        return s

    def crc(byte):
        c = M64 ^ int(byte)
        for _ in range(8):
            c = (c >> 1) ^ 0xC96C5795D7870F42 if c & 1 else c >> 1
        return c

    agrees(xorshift, 1, 88172645463325252)
    agrees(crc, ox.u8(1), ox.u8(254))
    agrees(lambda seed: (seed | 0x9E3779B97F4A7C15) >> 30, 0, 99)
    agrees(lambda a, b: (a & M64) ^ b, (5, -3), (5, 3), (-5, 3))
    agrees(lambda a, b: ((a & M64) ^ b * BIG) & M64, (-5, 7), (-5, -7))
    for b in -1, 4:  # The result is below -2**63, and then above 2**64.
        with pytest.raises(OverflowError):
            in_kernel(lambda a, b: ((a & M64) ^ b * BIG) >> 3, -5, b)


def test_a_large_unsigned_int_is_divided_with_one_rounding():
    agrees(lambda a, b: (a & M64) / b, *[(5184 - 2**63 + 997 * n, 73 + n) for n in range(12)])
    agrees(lambda a, b: a / b, *[(True, 2**62 + 997 * n) for n in range(12)])
