"""The reductions and the scans of complex numbers, against NumPy."""

import operator

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

from .reference import assert_same, integers, normal

slow = pytest.mark.slow
BOTH = [ox.c64, pytest.param(ox.c128, marks=slow)]


def whole(shape, dtype):
    return (integers(shape, ox.f32) + 1j * integers(shape, ox.f32, seed=1)).astype(dtype)


def units(shape, dtype):
    """Their products are exact in any order."""
    return np.array([1, 1j, -1, -1j], dtype)[integers(shape, ox.i8) % 4]


def assert_each_variant(name, x, axis, rtol=0.0):
    function, expected = getattr(ok, name), getattr(np, name)(x.astype(np.clongdouble), axis)
    dtype = getattr(np, name)(x, axis).dtype
    for variant in ok.variants(function, x, axis):
        found = function(x, axis, variant=variant)
        assert found.dtype == dtype
        np.testing.assert_allclose(found.astype(expected.dtype), expected, rtol, strict=True)


@pytest.mark.parametrize("dtype", BOTH)
def test_a_sum_and_a_running_sum(dtype):
    x = whole(1000, dtype)
    assert_same(ok.sum(x), x.sum())
    assert_same(ok.cumsum(x), x.cumsum())


@slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, ox.c64) for name in ("sum", "prod", "mean", "var", "any", "max", "argmin")),
        *((name, ox.c128) for name in ("prod", "var", "all", "min", "argmax")),
    ],
)
def test_each_variant_of_a_reduction(name, dtype):
    make = units if name == "prod" else whole
    rtol = 8 * np.finfo(dtype).eps if name in ("mean", "var") else 0
    assert_each_variant(name, make((20_000, 6), dtype), 1, rtol)
    assert_each_variant(name, make((20_000, 6), dtype), 0, rtol)


@slow
@pytest.mark.parametrize(("name", "dtype"), [("cumsum", ox.c128), ("cumprod", ox.c64)])
@pytest.mark.parametrize("chip", ["sm_75", "sm_90a"])
def test_each_variant_of_a_scan(name, dtype, chip):
    host = units((900, 40), dtype)
    x = rt.asarray(host, device=f"cpu:{chip}")
    for variant, axis in ("waves", 1), ("warps", 1), ("blocks", 0), ("teams", 0):
        found = getattr(ok, name)(x, axis, variant=variant).to_numpy()
        assert_same(found, getattr(np, name)(host, axis))


@slow
def test_under_the_checker():
    x = whole(40_000, ox.c64)
    with rt.Stream("cpu"), rt.check():
        assert_same(ok.cumsum(x), x.cumsum())


@slow
@pytest.mark.parametrize("dtype", [ox.c64, ox.c128])
def test_a_product_overflows_only_if_the_answer_does(dtype):
    info = np.finfo(dtype)
    large, tiny = 2.0 ** (info.maxexp - 1), float(info.smallest_subnormal)
    rest = 2.0 ** -(info.maxexp - 1 + info.minexp - info.nmant)
    x = np.repeat(np.array([large * 1j, tiny, rest, 1 + 2j], dtype), [400, 400, 400, 1])
    assert_same(ok.prod(x), dtype(1 + 2j))
    running = ok.cumprod(x)
    assert_same(running[[0, 1, 799, -1]], np.array([large * 1j, -np.inf, 0, 1 + 2j], dtype))


@slow
def test_products_means_and_variances_are_accurate():
    turns = np.exp(1j * normal(50_000, ox.f64)).astype(ox.c64)
    np.testing.assert_allclose(ok.cumprod(turns), turns.astype(complex).cumprod(), 2.0**-23)
    far = turns + ox.c64(3000 - 5000j)
    np.testing.assert_allclose(ok.var(far, ddof=1), far.astype(complex).var(ddof=1), 1e-6)
    huge = np.full(50_000, 2.0**127 * (1 - 1j), ox.c64)
    assert_same(ok.mean(huge), huge[0])


@slow
@pytest.mark.parametrize("special", [np.nan, complex(0, np.nan), complex(4, np.inf), -np.inf, 0])
def test_the_order_is_lexicographic_and_a_nan_in_either_part_wins(special):
    x = whole((9, 700), ox.c64)
    x[1, 5] = x[2, 699] = x[3, [90, 500]] = x[4] = special
    for name in "min", "max", "argmin", "argmax", "any", "all":
        assert_same(getattr(ok, name)(x, 1), getattr(np, name)(x, 1))


@slow
def test_zeros_keep_their_signs_in_a_running_sum():
    x = np.full(5, complex(-0.0, -0.0), ox.c64)
    assert ok.cumsum(x).tobytes() == x.cumsum().tobytes()


@slow
def test_a_dtype_or_an_out_may_be_complex_for_real_elements():
    x, z = integers(64, ox.i8), whole(64, ox.c64)
    for name in "sum", "prod", "mean", "cumsum":
        assert_same(getattr(ok, name)(x, dtype=ox.c64), getattr(np, name)(x, dtype=ox.c64))
    assert_same(ok.sum(z, out=np.zeros((), ox.c128)), z.sum(dtype=ox.c128))
    np.testing.assert_allclose(ok.var(z, out=np.zeros(())), z.astype(complex).var(), 1e-14)
    assert ok.var(z, dtype=ox.c128).dtype == z.var(dtype=ox.c128).dtype


@pytest.mark.parametrize(
    "call",
    [
        lambda z: ok.sum(z, dtype=ox.f32),
        lambda z: ok.sum(z, out=np.zeros(())),
        lambda z: ok.mean(z.real, dtype=ox.c64, out=np.zeros(())),
        lambda z: ok.max(z, out=np.zeros(())),
        lambda z: ok.cumprod(z, out=np.zeros(4)),
        lambda z: ok.scan(operator.add, z, 0, out=np.zeros(4)),
    ],
)
def test_an_imaginary_part_is_never_dropped(call):
    with pytest.raises(TypeError, match="must be complex"):
        call(whole(4, ox.c64))


@slow
@pytest.mark.parametrize(
    ("source", "identity", "result"),
    [
        (ox.c64, 0, ox.c64),
        (ox.c128, 0.0, ox.c128),
        (ox.c64, ox.c128(0), ox.c128),
        (ox.bf16, 0j, ox.c64),
        (ox.f64, 0j, ox.c128),
        (ox.i8, 0j, ox.c128),
    ],
)
def test_the_dtype_that_an_identity_gives(source, identity, result):
    x = whole(100, source) if np.dtype(source).kind == "c" else integers(100, source)
    assert_same(ok.reduce(operator.add, x, identity), x.astype(result).sum())


@slow
def test_a_users_operators():
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def add_and_count(a, b):
        return a[0] + b[0], a[1] + b[1]

    a, b = units(40_000, ox.c64), whole(40_000, ox.c64)
    products = a.cumprod()
    _, states = ok.scan(compose, (a, b), (1, 0))
    assert_same(states, products * (b * products.conj()).cumsum())
    total, count = ok.reduce(add_and_count, b, (0j, 0), transform=lambda z: (z, z.imag > 0))
    assert (total, count) == (b.sum(), (b.imag > 0).sum())
    found = ok.segmented_reduce(operator.mul, a, [0, 5, 5, 40_000], 1)
    assert_same(found, np.array([a[:5].prod(), 1, a[5:].prod()], ox.c64))
