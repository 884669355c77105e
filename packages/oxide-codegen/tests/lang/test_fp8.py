"""Conversions of fp8 give the same bits on every device, whichever instructions it has."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox

pytestmark = [
    pytest.mark.usefixtures("assembled"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
both = pytest.mark.parametrize("dtype", [ox.f8e4m3, ox.f8e5m2])

CODES = np.arange(256, dtype=ox.u8)


@ox.kernel
def apply(f, x: ox.Array, out: ox.Mut):
    """Threads take vectors, whose bytes are joined in registers."""
    start = 4 * ox.index()
    ox.store_vector(out, start, [f(v) for v in ox.load_vector(x, start, 4, fill=0)], clip=True)


def applied(f, x, dtype):
    out = np.empty(len(x), dtype)
    apply.over(len(x) // 4 + 1)(f, x, out)
    return out


def same(number):
    return number


def assert_rounds_as_ml_dtypes(x, dtype):
    assert_array_equal(applied(same, x, dtype).view(ox.u8), x.astype(dtype).view(ox.u8))


@both
def test_each_top_half_of_an_f32_rounds_as_in_ml_dtypes(dtype):
    """That is every tie and its neighbours, both limits, and NaNs of either sign."""
    tops = np.arange(1 << 16, dtype=ox.u32)[:, None] << 16
    assert_rounds_as_ml_dtypes((tops | ox.u32([0, 1, 0x8000, 0xFFFF])).ravel().view(ox.f32), dtype)


@pytest.mark.gpu
@both
def test_every_f32_rounds_as_its_top_half_and_a_sticky_bit_do(dtype):
    @ox.kernel
    def count_wrong(table: ox.Array, wrong: ox.Mut):
        for i in ox.grid_stride(1 << 32):
            code = dtype(ox.u32(i).view(ox.f32)).view(ox.u8)
            if code != table[i >> 16, int(i & 0xFFFF != 0)]:
                ox.atomic.add(wrong, 0, 1)

    numbers = (np.arange(1 << 16, dtype=ox.u32)[:, None] << 16 | ox.u32([0, 1])).view(ox.f32)
    wrong = np.zeros(1, ox.i64)
    count_wrong[1024, 256](numbers.astype(dtype).view(ox.u8), wrong)
    assert wrong[0] == 0


@both
def test_an_f64_is_rounded_once(dtype):
    info = ml_dtypes.finfo(dtype)
    last = int(info.max.view(ox.u8))
    numbers = CODES[: last + 1].view(dtype).astype(ox.f64)
    numbers = np.append(numbers, 2 * numbers[-1] - numbers[-2])
    ties, lower = (numbers[:-1] + numbers[1:]) / 2, CODES[: last + 1]
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    codes = np.concatenate([lower, lower + lower % 2, lower + 1])
    assert_array_equal(applied(same, np.append(x, -x), dtype).view(ox.u8), [*codes, *codes | 0x80])


@both
def test_every_code_widens_exactly_and_a_nan_keeps_its_sign_and_payload(dtype):
    x, mantissa = CODES.view(dtype), ml_dtypes.finfo(dtype).nmant
    words = CODES.astype(ox.u32)
    nans = words >> 7 << 31 | 0x7F80_0000 | (words & 0x7F) << 23 - mantissa
    expected = np.where(np.isnan(x), nans, x.astype(ox.f32).view(ox.u32))
    assert_array_equal(applied(same, x, ox.f32).view(ox.u32), expected)


@both
@pytest.mark.parametrize("f", [lambda v: ox.f32(v) * 3, lambda v: ox.f32(ox.f32(v) < 0.01)])
def test_every_code_is_right_in_arithmetic(dtype, f):
    x = CODES.view(dtype)
    got, expected = applied(f, x, ox.f32), f(x)
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize(("target", "has_them"), [("sm_86", False), ("sm_89", True)])
def test_the_instructions_are_used_where_the_chip_has_them(target, has_them):
    def ptx(f, source, result):
        return apply.compile(f, ox.spec(source), ox.spec(result), target=target).ptx

    assert ("satfinite.e4m3x2" in ptx(same, ox.f32, ox.f8e4m3)) == has_them
    assert ("satfinite.e5m2x2" in ptx(same, ox.f32, ox.f8e5m2)) == has_them
    assert ("f16x2.e4m3x2" in ptx(lambda v: ox.f32(v) * 3, ox.f8e4m3, ox.f32)) == has_them
    assert "f16x2.e4m3x2" not in ptx(same, ox.f8e4m3, ox.f32)
