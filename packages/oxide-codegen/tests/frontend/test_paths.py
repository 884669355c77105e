"""A type on a path that did not run changes neither a result nor its type."""

import cmath
import dataclasses
import itertools
import math

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees, in_kernel, refusal

BOTH = (True, False)


def test_a_constant_does_not_take_a_narrow_integers_type():
    agrees(lambda x: min(x, 150) * 2, ox.u8(200), ox.u8(140))
    agrees(lambda x: max(x, 100_000) * 100_000, ox.i32(-5), ox.i32(200_000))
    agrees(lambda x, c: (x if c else 0) - 1, *((ox.u32(0), c) for c in BOTH))
    agrees(lambda x, c: ((x if c else 255) + (x or 255)) // 2, *((ox.u8(0), c) for c in BOTH))


@pytest.mark.parametrize("x", [ox.f16(0), ox.f32(0), ox.bf16(0), ox.f16(2), ox.f32(2)])
def test_a_small_constant_is_not_flushed(x):
    agrees(lambda x: (float(max(x, 1e-12)), float(x if x > 0 else 1e-60)), x)
    assert float(in_kernel(lambda x: float(math.log(x or 1e-12)), x)) == pytest.approx(
        math.log(x or 1e-12), rel=1e-6
    )


@pytest.mark.parametrize("start", [0.0, 1.7e9])
def test_a_branch_that_never_runs_rounds_no_double(start):
    def clock(x, t0):
        t, u = t0, 0.0
        for v in x:
            if v > 100:
                t = u = v
            t += 1.0
            u += t0
            u += 1.0
        return t - t0, u

    agrees(clock, (np.ones(3, ox.f32), start), (np.array([1, 200, 1], ox.f32), start))


def test_two_numpy_types_each_keep_their_own_arithmetic():
    pairs = [(ox.u8(200), ox.i32(200)), (ox.f16(6e4), ox.f32(6e4)), (ox.u64(2**63), ox.i64(-1))]
    cases = [(*pair, c) for pair in pairs for c in BOTH]
    agrees(lambda a, b, c: (a if c else b) * 2, *cases)
    agrees(lambda a, b, c: (a if c else b).itemsize, *cases[:4])
    agrees(lambda n, x, c: (n if c else x) + 1, *((2**60 + 1, 0.5, c) for c in BOTH))


def test_a_numbers_class_is_that_of_its_path():
    def classes(x, c):
        v, flag = x if c else 0, x > 0 if c else True
        print(f"{v} {{ {v!r} {v:.1f}", flag)
        return isinstance(v, int), type(v)(3), flag is True, ~flag + 0

    agrees(classes, *((ox.f32(1.5), c) for c in BOTH))


def test_functions_see_each_paths_type():
    def apply(x, c):
        v = x if c else 0.1
        return np.sqrt(v), np.maximum(v, 0), round(v * 100), abs(-v), divmod(v, 0.25), round(v, 1)

    agrees(apply, *((ox.f32(2.25), c) for c in BOTH))


def test_a_complex_double_is_not_rounded_by_a_c64():
    def apply(z, w, c):
        v, zero = z if c else w, z if c else 0j
        return complex(v + 1), complex(zero + w + 1)

    agrees(apply, *((ox.c64(1j), 1.7e9 + 1e-60j, c) for c in BOTH))


def test_an_integer_is_not_made_complex():
    def apply(x, c):
        z = x
        for _ in range(int(c)):
            z = z * 1j
        return z * 2

    agrees(apply, *((x, c) for x in (ox.u8(200), 2**60 + 1) for c in BOTH))
    agrees(lambda x, c: complex(cmath.sqrt(x if c else 0.01)), (ox.f32(2), False))


def test_bits_are_counted_in_the_paths_type():
    agrees(lambda x, c: ox.clz(x if c else 150), *((ox.u8(200), c) for c in BOTH))


def test_an_arrays_dtype_cannot_depend_on_the_path():
    assert "dtype" in refusal(lambda x: np.full(2, min(x, 150)), ox.u8(1)).hint
    assert "dtype" in refusal(lambda x: np.array([max(x, 1e-12)]), ox.f16(1)).hint
    agrees(lambda x: np.array([max(x, 0.0)])[0], ox.f32(1))


def test_only_the_path_that_ran_can_raise():
    cases = itertools.product([ox.u8(1)], [300, math.nan], BOTH)
    agrees(lambda x, n, c: ox.u8(x if c else n), *cases)
    agrees(lambda x, c: (x if c else 300) + x, *((ox.u8(1), c) for c in BOTH))


def test_what_only_numpy_has_takes_numpys_type():
    def bits(x):
        total = 0.0
        for v in x:
            total += v
        return total.view(ox.u32), np.zeros(1, type(total))[0]

    for x in (np.ones(1, ox.f32), np.ones(0, ox.f32)):
        assert in_kernel(bits, x) == repr((x.sum().view(ox.u32), ox.f32(0)))


def total(x):
    result = 0.0
    for v in x:
        result += v
    return result * 0.5


def largest(x):
    result = -math.inf
    for v in x:
        result = max(result, v)
    return ox.block.reduce(max, result)


def hashed(x):
    h = 0
    for v in x:
        h = h * 31 + v.view(ox.u32)
    return h


def orbit(x):
    z = 0j
    for v in x:
        z = z * z + v
    return z.real


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (total, ox.f32),
        (largest, ox.f32),
        (hashed, ox.u32),
        (orbit, ox.f32),
        (lambda x: (x[5] if len(x) > 5 else 0) * 2 + 1, ox.f32),
        (lambda x: math.sqrt(min(max(x[0], 0.0), 1.0)), ox.f32),
    ],
)
def test_ordinary_idioms_stay_in_32_bits(function, dtype):
    @ox.kernel(block=32)
    def run(x: ox.Array, out: ox.Mut):
        out[0] = function(x)

    ir = run.compile(ox.spec(ox.f32), ox.spec(dtype), target="sm_90a").ir
    assert "f64" not in ir
    assert "OverflowError" not in ir


def test_threads_exchange_a_number_in_a_type_that_holds_every_path():
    @ox.kernel(block=128)
    def run(x: ox.Array, n: int, out: ox.Mut):
        rank = ox.block.rank
        small = x[0] if rank < n else 1e-12
        out[0, rank] = ox.warp.shuffle(small, 31)
        out[1, rank] = ox.block.reduce(lambda a, b: a + b, ox.f32(x[0]) if rank < n else 1)
        out[2, rank] = ox.block.reduce(min, ox.f32(x[0]) if rank < n else 1)

    out = np.zeros((3, 128))
    run.configure(1)(np.array([0.5], ox.f16), 2, out)
    assert ([ox.f32(1e-12), 127, 0.5] == out.T).all()


@dataclasses.dataclass(frozen=True)
class Sample:
    value: object
    weight: object


def test_result_type_holds_every_path():
    assert ox.result_type(lambda x: x if x > 1 else 0, ox.u8) == ox.u8
    assert ox.result_type(lambda x: x if x > 1 else 300, "uint8") == ox.i64
    found = ox.result_type(lambda x, y: Sample(x * y, (x * 1j, x > 0)), ox.f32, float)
    assert found == Sample(ox.f32, (ox.c64, np.bool_))
    assert ox.result_type(lambda: 1 // 0) is None
    with pytest.raises(ox.CompileError, match="gives None"):
        ox.result_type(lambda x: None, ox.f32)


def test_a_large_float_on_one_path_is_no_overflow_of_the_int_on_another():
    agrees(lambda c, n: ox.f32(1e19 if c else n), (True, 5), (False, 5))
    agrees(lambda c, n: abs(-1e19 if c else n), (True, 5), (False, 5))
    agrees(lambda c, n, x: ox.f32(1e19 if c else n if n else x), (True, 5, 0.5), (False, 5, 0.5))


def test_a_real_number_stays_real_beside_a_complex_one():
    def uses(y):
        z = 1j if y < 0 else y
        return cmath.sqrt(-z), cmath.phase(-z), isinstance(z, complex), z * 2

    agrees(uses, 4.0, math.inf, -1.0)


def test_a_type_that_depends_on_the_path_is_no_dtype():
    def filled(c, x):
        return np.full(1, 1e-12, type(x if c else 0.0))[0]

    assert "depend on the path" in str(refusal(filled, False, ox.f16(1)))


def test_wrapping_dtypes_are_those_whose_arithmetic_is_not_proved_to_fit():
    @ox.kernel
    def update(added: ox.Mut, shifted: ox.Mut, bounded: ox.Mut, compared: ox.Mut, wide: ox.Mut):
        added[0] += added[1]
        shifted[0] <<= 3
        bounded[0] = (bounded[0] >> 4) * 3
        compared[0] = max(compared[0], compared[1])
        wide[0] *= wide[1]

    compiled = update.compile(*map(ox.spec, (ox.i8, ox.u16, ox.u32, ox.u8, ox.i64)))
    assert compiled.wrapping_dtypes == {np.dtype(ox.i8), np.dtype(ox.u16)}


def test_a_negative_constant_keeps_its_sign_beside_an_unsigned_int():
    def uses(n):
        number = -1 if n else n & 2**64 - 1
        return number / 1, number >> 1, number // 2, float(number), number < 0, abs(number)

    agrees(uses, 0, 5)
