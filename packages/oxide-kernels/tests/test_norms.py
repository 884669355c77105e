"""softmax, rms_norm and layer_norm, against their definitions in f64."""

import ml_dtypes
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

from .reference import assert_same, normal

NAMES = ("softmax", "rms_norm", "layer_norm")
SHARED = pytest.param("shared", marks=pytest.mark.needs("async_copy"))
VARIANTS = ("registers", SHARED, "passes", "columns")
EPS = {"rms_norm": 1e-6, "layer_norm": 1e-5}
STEPS = 16
"""Roundings allowed in the computing type. Sums are trees, and their errors mostly cancel."""


def assert_close(result, exact, magnitude):
    """`STEPS` roundings of numbers as large as `magnitude`, and one to the result's dtype."""
    info = ml_dtypes.finfo(result.dtype)
    inner = np.finfo(np.float64 if result.dtype == ox.f64 else np.float32)
    # A GPU's exponential gives 0 for a subnormal.
    drift = STEPS * float(inner.eps) * magnitude + float(inner.tiny)
    allowed = drift + float(info.eps) / 2 * (abs(exact) + drift) + float(info.smallest_subnormal)
    got, is_nan = result.astype(np.float64), np.isnan(exact)
    assert_same(np.isnan(got), is_nan)
    np.testing.assert_array_less(abs(got - exact)[~is_nan], allowed[~is_nan])


@np.errstate(invalid="ignore")
def assert_softmax(result, x, axis=-1):
    below = x.astype(np.float64) - x.astype(np.float64).max(axis, keepdims=True)
    exact = np.exp(below)
    # NumPy adds in a tree only along memory.
    exact /= exact.sum(axis, np.longdouble, keepdims=True).astype(np.float64)
    assert result.dtype == x.dtype
    # Rounding an exponent moves the power by as many times more as the exponent is large.
    assert_close(result, exact, exact * (1 + np.minimum(-below, 1000) / 8))


@np.errstate(invalid="ignore")
def assert_norm(name, result, x, weight=None, bias=None, eps=None):
    wide = x.astype(np.float64, order="C")
    if name == "layer_norm":
        wide -= wide.mean(-1, keepdims=True)
        wide -= wide.mean(-1, keepdims=True)
    unit = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + (EPS[name] if eps is None else eps))
    weight = 1 if weight is None else weight.astype(np.float64)
    bias = 0 if bias is None else bias.astype(np.float64)
    assert result.dtype == x.dtype
    # The mean is as exact as the spread allows, however far it is from zero.
    magnitude = (abs(unit) + (name == "layer_norm")) * abs(weight) + abs(bias)
    assert_close(result, unit * weight + bias, magnitude)


def has_clusters():
    return rt.default_device().has("cluster")


def parameters(name, x):
    return [normal(x.shape[-1], x.dtype, seed) for seed in range(1, 1 + NAMES.index(name))]


def assert_right(name, result, x, given):
    if name == "softmax":
        assert_softmax(result, x)
    else:
        assert_norm(name, result, x, *given)


def check(name, x, variant=None):
    given = parameters(name, x)
    assert_right(name, getattr(ok, name)(x, *given, variant=variant), x, given)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", ox.bf16), ("rms_norm", ox.f16), ("layer_norm", ox.f32)]
)
def test_each_variant_for_parts_of_a_warp_up_to_a_block(name, dtype, variant):
    for shape in (37, 256), (9, 1000), (3, 2048), (2, 4000):
        check(name, normal(shape, dtype) * dtype(3), variant)


@pytest.mark.parametrize("length", [768, 5120, 16_384, 20_000])
def test_blocks_of_other_sizes(length):
    """Three vectors a thread, then six, then a wide block's registers and its shared memory."""
    check("rms_norm", normal((3, length), ox.f32))


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_f64(name):
    check(name, normal((5, 768), ox.f64) / 3)


@pytest.mark.parametrize("length", [1, 2, 7, 33])
def test_short_rows(length):
    check("layer_norm", normal((300, length), ox.f32))


@pytest.mark.parametrize("variant", ["registers", SHARED])
def test_rows_that_start_and_end_anywhere_within_a_vector(variant):
    for length, skip in (1001, 0), (1001, 3), (1000, 5), (9, 1):
        memory = rt.asarray(normal(9 * length + 16, ox.bf16))
        before = memory.to_numpy().copy()
        x = memory[skip : skip + 9 * length].reshape(9, length)
        assert ok.softmax(x, out=x, variant=variant) is x
        after, inside = memory.to_numpy(), np.s_[skip : skip + 9 * length]
        assert_softmax(after[inside].reshape(9, -1), before[inside].reshape(9, -1))
        assert_same(np.delete(after, inside), np.delete(before, inside))


def test_the_registers_of_a_cluster():
    if not has_clusters():
        pytest.skip("needs clusters")
    check("softmax", normal((3, 30_000), ox.bf16), "registers")


def test_a_vocabulary():
    check("softmax", normal((3, 50_257), ox.bf16) * ox.bf16(4))


def test_weights_and_a_result_that_are_not_aligned_as_the_rows_are():
    x = normal((5, 1004), ox.f32)[:, 1:-2]
    check("layer_norm", x)


def test_a_row_that_fits_on_chip_is_kept_there_and_a_longer_one_is_read_twice():
    fits, longer = normal((2, 131_072), ox.f32), normal((1, 2**19), ox.f32)
    if has_clusters():
        assert ok.variants(ok.softmax, fits)[0] == "shared"
    assert ok.variants(ok.softmax, longer) == ("passes", "columns")
    check("softmax", fits)
    check("softmax", longer)


def test_a_chip_with_no_clusters(on_ampere):
    for length, variant in (20_000, "shared"), (60_000, "passes"):
        x = normal((2, length), ox.f32)
        assert ok.variants(ok.softmax, on_ampere(x))[0] == variant
        assert_softmax(ok.softmax(on_ampere(x)).to_numpy(), x)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_along_any_axis(axis):
    x = normal((3, 700, 40), ox.bf16)
    assert (ok.variants(ok.softmax, x, axis)[0] == "columns") == (axis != -1)
    assert_softmax(ok.softmax(x, axis), x, axis)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(2, 1, 0),
        lambda x: x[::-1, 1:, ::-2],
        lambda x: np.broadcast_to(x[0, 0], (4, 96)),
    ],
    ids=["transposed", "stepped", "broadcast"],
)
def test_any_strides(view):
    x = view(normal((20, 6, 96), ox.f32))
    weight = normal(2 * x.shape[-1], ox.f32, 1)[::-2]
    assert_norm("rms_norm", ok.rms_norm(x, weight), x, weight)


@pytest.mark.needs("async_copy")
def test_a_strided_out():
    x = normal((6, 2048), ox.bf16)
    out = np.zeros((6, 4096), ox.bf16)
    ok.softmax(x, out=out[:, ::2], variant="shared")
    assert_softmax(out[:, ::2], x)
    assert not out[:, 1::2].any()


def test_parameters_of_other_dtypes_or_none():
    x = normal((4, 512), ox.bf16)
    weight, bias = normal(512, ox.f32, 1), normal(512, ox.f16, 2)
    for given in (weight, bias), (None, bias):
        assert_norm("layer_norm", ok.layer_norm(x, *given), x, *given)


def test_a_repeated_call_follows_its_data_and_its_eps():
    for seed, eps in enumerate([0.5, 0.5, 0.5, 0, 2]):
        x = normal((4, 512), ox.f32, seed)
        result = ok.rms_norm(rt.asarray(x), None, eps).to_numpy()
        assert_norm("rms_norm", result, x, eps=eps)


def test_in_place_with_a_weight_that_is_one_of_the_rows():
    before = normal((300, 512), ox.f32)
    x = rt.asarray(before.copy())
    ok.rms_norm(x, x[0], out=x)
    assert_norm("rms_norm", x.to_numpy(), before, before[0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_layer_norm_far_from_zero(variant):
    """Threads that disagreed on a centre's last bit would spoil only some rows."""
    x = normal((70, 4000), ox.f32)
    x[6:] += ox.f32(1e6)
    x[:4] += np.array([[1e4], [-1e4], [1e6], [1e4]], ox.f32)
    x[3, 2000:] += 50
    x[4, 0] = 1e4
    x[5] = 1024
    check("layer_norm", x, variant)


@pytest.mark.parametrize("length", [768, 16_392])
def test_layer_norm_of_halves_far_from_zero(length):
    """Some threads have 24 elements, so their centres are rounded, and by much of the spread."""
    x = normal((9, length), ox.f16)
    x[:3] += np.array([[1000], [-2000], [300]], ox.f16)
    x[3:6] = np.array([[60_000], [1001], [-30_000]], ox.f16)
    x[4, ::23] = 1001.5
    x[5, 7] = -30_016
    x[6, ::2] *= ox.f16(1e4)
    check("layer_norm", x)


@pytest.mark.parametrize("variant", VARIANTS)
def test_softmax_of_extremes(variant):
    x = normal((9, 4000), ox.bf16)
    x[0, :-3] = x[1, 1::2] = x[2] = -np.inf
    x[3, 77], x[4, 3999] = np.inf, np.nan
    x[5] = ml_dtypes.finfo(ox.bf16).min
    x[6] *= ox.bf16(1e30)
    x[7] -= ox.bf16(300)
    result = ok.softmax(x, variant=variant)
    assert_softmax(result, x)
    assert np.isnan(result[2:5]).all()
    assert not result[0, :-3].any()


@pytest.mark.parametrize(("name", "dtype"), [("rms_norm", ox.f16), ("layer_norm", ox.f32)])
def test_norms_of_zeros_large_halves_infinity_and_nan(name, dtype):
    x = normal((5, 1000), dtype)
    x[0], x[1], x[2, 5], x[3, 999] = 0, x[1] * dtype(10_000), np.inf, np.nan
    check(name, x)


def test_no_elements_and_no_axes():
    assert_same(ok.softmax(np.empty((3, 0), ox.f32)), np.empty((3, 0), ox.f32))
    assert_same(ok.rms_norm(np.empty((0, 4), ox.f16), np.ones(4)), np.empty((0, 4), ox.f16))
    assert_same(ok.softmax(ox.f32(-7)), ox.f32(1))


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        ("registers", (5, 2000)),
        ("passes", (5, 2001)),
        ("shared", (2, 20_001)),
        ("columns", (11, 600)),
    ],
    ids=str,
)
def test_no_race_in_place(variant, shape):
    x = normal(shape, ox.f32)
    given, result = parameters("layer_norm", x), x.copy()
    with rt.Stream("cpu"), rt.check():
        ok.layer_norm(result, *given, out=result, variant=variant)
    assert_norm("layer_norm", result, x, *given)


@pytest.mark.parametrize(("name", "variant"), [("softmax", "shared"), ("rms_norm", "registers")])
def test_no_race_in_the_other_formulas(name, variant):
    with rt.Stream("cpu"), rt.check():
        check(name, normal((2, 4096), ox.bf16), variant)


X, ROW = np.ones((2, 4), ox.f32), np.ones(4, ox.f32)


@pytest.mark.parametrize(
    ("function", "args", "error", "text"),
    [
        (ok.softmax, [X.astype(ox.i32)], TypeError, "`x` must be f16, bf16, f32 or f64, not int32"),
        (ok.softmax, [X.astype(ox.f16)], TypeError, "`out` must be of float16, as `x` is"),
        (ok.rms_norm, [X, ROW, 1e-50], ValueError, "`eps` must be 0 or a normal float32"),
        (ok.softmax, [X, 2], ValueError, "axis 2 is out of bounds for array of dimension 2"),
        (ok.softmax, [X, 1.0], TypeError, "`axis` must be an integer, not float"),
        (ok.softmax, [X.T], ValueError, r"`out` has shape \(2, 4\), but the result has .*\(4, 2\)"),
        (ok.rms_norm, [X, ROW[:3]], ValueError, r"`weight` must have shape \(4,\), .* not \(3,\)"),
        (ok.rms_norm, [X, ROW > 0], TypeError, "`weight` must be f16, bf16, f32 or f64, not bool"),
        (ok.rms_norm, [X, ROW, -1], ValueError, "`eps` must be 0 or more, not -1"),
        (ok.rms_norm, [X, ROW, ROW], TypeError, "`eps` must be a real number, not ndarray"),
        (ok.rms_norm, [ROW[0], None], ValueError, "`x` must have at least one axis"),
        (ok.layer_norm, [X, None, X], ValueError, r"`bias` must have shape \(4,\), .* \(2, 4\)"),
    ],
)
def test_a_wrong_argument_raises_before_anything_is_written(function, args, error, text):
    out = np.zeros_like(X)
    with pytest.raises(error, match=text):
        function(*args, out=out)
    assert not out.any()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [256, 4096, 16_384, 50_257, 131_072])
@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", ox.bf16), ("rms_norm", ox.bf16), ("layer_norm", ox.f32)]
)
def test_rows_that_fill_a_gpu_are_right_and_repeat_their_bits(name, dtype, length):
    """There are several waves of blocks. Few rows differ, which keeps the reference quick."""
    few = normal((24, length), dtype)  # Rows that are 24 apart are aligned alike.
    given, picks = parameters(name, few), np.arange(2**25 // length) % len(few)
    arrays, function = [rt.asarray(a) for a in (few[picks], *given)], getattr(ok, name)
    for variant in ok.variants(function, *arrays):
        result = function(*arrays, variant=variant).to_numpy()
        assert_right(name, result[: len(few)], few, given)
        assert np.array_equal(result.view(np.uint16), result[picks].view(np.uint16))


@pytest.mark.gpu
def test_columns_that_fill_a_gpu():
    x = normal((4, 300, 8200), ox.f32)
    for axis in 0, 1:
        assert_softmax(ok.softmax(x, axis), x, axis)
