import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

from .reference import assert_same, normal

LARGEST = {ox.i8: 127, ox.f8e4m3: 448, ox.f8e5m2: 57344, "int4": 7}
F32 = np.finfo(ox.f32)


def spread(scales, block, shape):
    """A scale for each element."""
    scales = np.asarray(scales, np.float64)
    return scales if block is None else scales[..., np.arange(shape[-1]) // min(block, 2**62)]


def reference(x, dtype, block):
    """The scales, and the codes as f64s. An f64 quotient rounds to f32 as the exact one does."""
    x, largest = x.astype(ox.f32).astype(np.float64), LARGEST[dtype]
    if block is None:
        greatest = abs(x).max(initial=0)
    else:
        greatest = np.maximum.reduceat(abs(x), list(range(0, x.shape[-1], block)), axis=-1)
    scales = ox.f32(np.where(np.isfinite(greatest), greatest / largest, np.nan))
    reach = np.float64(scales) * largest
    with np.errstate(all="ignore"):
        is_short = (scales < F32.smallest_normal) & (reach < greatest)
        scales = np.where(is_short, np.nextafter(scales, ox.f32(1)), scales)
        scales = np.where(np.isinf(ox.f32(reach)), np.nextafter(scales, ox.f32(0)), scales)
        by = spread(scales, block, x.shape)
        exact = np.where(by > 0, x / by, 0).astype(ox.f32)
    codes = np.rint(exact) + 0 if dtype in (ox.i8, "int4") else exact.astype(dtype)
    return scales, np.asarray(codes, np.float64)


def stored(codes, dtype):
    if dtype != "int4":
        return codes.astype(dtype)
    nibbles = codes.astype(ox.i8).view(ox.u8) & 15
    nibbles = np.pad(nibbles, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def check(x, dtype, block, given=None, back=ox.f32, **options):
    """Both directions have the reference's bits."""
    q = ok.quantize(x if given is None else given, dtype, block=block, **options)
    scales, codes = reference(x, dtype, block)
    assert (q.shape, q.block, q.dtype) == (x.shape, block, np.dtype(dtype))
    assert_same(np.asarray(q.scales), scales)
    expected = stored(codes, dtype)
    assert q.values.dtype == expected.dtype
    assert_same(np.asarray(q.values).view(ox.u8), expected.view(ox.u8))
    if back is not None:
        result = np.asarray(ok.dequantize(q, dtype=back))
        products = (codes * spread(scales, block, x.shape)).astype(ox.f32).astype(back)
        assert result.dtype == back
        assert_same(result.astype(np.float64), products.astype(np.float64))
    return q


def of_all_sizes(shape, dtype=ox.f32):
    """Its elements differ by enough to reach fp8's subnormals."""
    powers = np.random.default_rng(1).integers(-20, 1, shape)
    return (normal(shape, ox.f32) * 2.0**powers).astype(dtype)


@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("dtype", LARGEST)
def test_each_format(dtype, block):
    check(normal((37, 256), ox.f32), dtype, block)
    check(of_all_sizes((37, 256)), dtype, block)


@pytest.mark.parametrize("dtype", LARGEST)
def test_the_error_is_half_a_step(dtype):
    x = normal((37, 256), ox.f32)
    q = ok.quantize(x, dtype, block=128)
    step = spread(q.scales, 128, x.shape)
    if dtype in (ox.f8e4m3, ox.f8e5m2):
        info = ml_dtypes.finfo(dtype)
        step = np.maximum(abs(x) * float(info.eps), step * float(info.smallest_subnormal))
    assert (abs(ok.dequantize(q) - x.astype(np.float64)) <= step * 0.50002).all()


@pytest.mark.parametrize("dtype", LARGEST)
def test_ties_and_their_neighbours_round_as_after_a_division(dtype):
    steps = np.arange(LARGEST[dtype] + 1.0)
    if dtype in (ox.f8e4m3, ox.f8e5m2):
        steps = np.arange(127, dtype=ox.u8).view(dtype).astype(ox.f32)
        steps = steps[np.isfinite(steps)].astype(np.float64)
    ties = np.resize((steps[1:] + steps[:-1]) / 2, 127)
    scales = np.append(2.0 ** np.arange(-140, 100, 9), np.random.default_rng(0).uniform(1, 2, 300))
    x = (np.append(LARGEST[dtype], ties) * scales[:, None]).astype(ox.f32)
    check(np.hstack([x, -x]), dtype, 128)
    x[:, 1:] = np.nextafter(x[:, 1:], ox.f32(0))
    check(np.hstack([x, -x]), dtype, 128)


@pytest.mark.parametrize("dtype", LARGEST)
def test_blocks_at_the_ends_of_the_range(dtype):
    tiny = F32.smallest_subnormal
    maxima = [0, np.nan, np.inf, -np.inf, F32.max, tiny, 3 * tiny, 190 * tiny, 1e-40, 1e-37, 1e-30]
    x = np.random.default_rng(0).uniform(-1, 1, (len(maxima), 256)).astype(ox.f32)
    x[:, 77] = 1
    x[[0, *range(4, len(x))]] *= ox.f32([0, *maxima[4:]])[:, None]
    x[:, 77] = maxima
    q = check(x, dtype, 128)
    back = ok.dequantize(q)
    assert not q.scales[0].any()
    assert not back[0].any()
    assert np.isnan(back[1:4, :128]).all()
    assert np.isfinite(back[1:4, 128:]).all()
    np.testing.assert_allclose(back[4:, 77], x[4:, 77], rtol=0.15)
    for row in range(len(x)):
        check(x[[row] * 37], dtype, None)


@pytest.mark.parametrize(
    ("shape", "dtype", "block"),
    [
        ((5, 70), ox.i8, 32),
        ((3, 2, 71), "int4", 32),
        ((5, 71), "int4", 7),
        ((5, 71), "int4", None),
        ((5, 71), "int4", 2**70),
        ((9, 6), ox.i8, 1),
        ((7, 300), ox.f8e4m3, 100),
        ((5, 1536), ox.i8, 768),
        ((7, 2048), ox.i8, 2048),
        ((2, 12_000), ox.i8, 12_000),
        ((2, 40_001), ox.i8, 20_000),
    ],
)
def test_blocks_of_any_length(shape, dtype, block):
    check(normal(shape, ox.f32), dtype, block)


@pytest.mark.parametrize("source", [ox.bf16, ox.f16, ox.f64])
def test_other_floats(source):
    check(normal((11, 64), source), ox.i8, 32, back=source)


@pytest.mark.parametrize("block", [None, 8])
def test_any_strides(block):
    def cut(a):
        return a.transpose(2, 0, 1)[::-1, 1:, ::2]

    x = normal((4, 42, 3), ox.f32)
    q = check(cut(x), "int4", block, given=cut(rt.asarray(x)), back=None)
    assert isinstance(q.values, rt.DeviceArray)
    memory, expected = rt.zeros(x.shape, ox.f32), np.zeros_like(x)
    out = cut(memory)
    assert ok.dequantize(q, out=out) is out
    codes = reference(cut(x), "int4", block)[1]
    cut(expected)[...] = codes * spread(q.scales, block, q.shape)
    assert_same(memory.to_numpy(), expected)


def test_both_variants_a_repeated_call_and_an_older_chip_agree(on_ampere):
    x = normal((37, 256), ox.f32)
    assert ok.variants(ok.quantize, x, ox.i8, block=128) == ("one_pass", "two_passes")
    check(x, ox.i8, 128, variant="two_passes")
    check(x, ox.i8, 128, given=on_ampere(x), back=None)
    for factor in (1, 3, 5):
        check(x * factor, ox.i8, None, given=rt.asarray(x * factor))


@pytest.mark.torch
def test_a_dtype_may_be_pytorchs():
    torch = pytest.importorskip("torch")
    q = ok.quantize(normal(8, ox.f32), torch.float8_e4m3fn)
    assert (q.dtype, ok.dequantize(q, dtype=torch.bfloat16).dtype) == (ox.f8e4m3, ox.bf16)


def test_no_elements_and_no_axes():
    for shape, block, scales in [((0, 6), 4, (0, 2)), ((3, 0), 4, (3, 0)), ((0,), None, ())]:
        q = ok.quantize(np.empty(shape, ox.f32), "int4", block=block)
        assert_same(np.asarray(q.scales), np.zeros(scales, ox.f32))
        assert ok.dequantize(q).shape == shape
    q = ok.quantize(ox.f32(-14), ml_dtypes.int4)
    assert (q.values, q.scales, q.shape, ok.dequantize(q)) == (9, 2, (), -14)


@pytest.mark.parametrize(("length", "block"), [(71, None), (71, 32), (2048, 2048)])
def test_there_is_no_race(length, block):
    with rt.check():
        check(normal((5, length), ox.f32), "int4", block, back=ox.f32 if block == 32 else None)


@pytest.mark.parametrize("place", [np.asarray, rt.asarray])
def test_a_record_pickles_and_is_made_again_from_its_arrays(place):
    q = ok.quantize(place(normal((3, 2, 71), ox.f32)), "int4", block=32)
    again = ok.Quantized(q.values, q.scales, dtype="int4", shape=[3, 2, 71], block=32)
    for each in (again, pickle.loads(pickle.dumps(q)), dataclasses.replace(q, block=32)):
        assert_same(np.asarray(ok.dequantize(each)), np.asarray(ok.dequantize(q)))
    assert ok.Quantized(q.values, q.scales, dtype="int4", block=32).shape == (3, 2, 72)
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.block = 16


def test_stored_codes_may_be_ones_that_quantize_never_gives():
    codes = np.arange(256, dtype=ox.u8)
    for dtype in (ox.i8, ox.f8e4m3, ox.f8e5m2):
        result = ok.dequantize(ok.Quantized(codes.view(dtype), ox.f32(2)))
        assert_same(result, codes.view(dtype).astype(ox.f32) * 2)
    assert ok.dequantize(ok.Quantized(codes, ox.f32(2), dtype="int4"))[2 * 0x88] == -16


X, CODES, ONE = np.ones((2, 6), ox.f32), np.ones((2, 6), ox.i8), ox.f32(1)
Q = ok.Quantized(CODES, ONE)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ok.quantize(X, ox.i16), TypeError, "one of int8, .*int4, not int16"),
        (lambda: ok.quantize(X, "int3"), TypeError, "one of int8, .*not 'int3'"),
        (lambda: ok.quantize(CODES, ox.i8), TypeError, "`x` must be of floats"),
        (lambda: ok.quantize(X, ox.i8, block=2.0), TypeError, "`block` must be an integer"),
        (lambda: ok.quantize(X, ox.i8, block=0), ValueError, "`block` must be at least 1"),
        (lambda: ok.quantize(ONE, ox.i8, block=2), ValueError, "at least one axis"),
        (lambda: ok.dequantize(CODES), TypeError, "must be a Quantized, not ndarray"),
        (lambda: ok.dequantize(Q, dtype=ox.i32), TypeError, "`dtype` must be of floats"),
        (lambda: ok.dequantize(Q, out=CODES.copy()), TypeError, "`out` must be of floats"),
        (lambda: ok.dequantize(Q, dtype=ox.f16, out=X), TypeError, "`out` must be of float16"),
        (lambda: ok.dequantize(Q, out=X.T), ValueError, r"the result has shape \(2, 6\)"),
        (lambda: ok.Quantized(CODES, np.float64(1)), TypeError, "`scales` must hold float32"),
        (lambda: ok.Quantized(CODES, ONE, dtype="int4"), TypeError, "`values` must hold uint8"),
        (lambda: ok.Quantized(CODES, X, block=4), ValueError, r"`scales` must have shape \(2, 2\)"),
        (lambda: ok.Quantized(CODES, ONE, shape=(2, 5)), ValueError, r"have shape \(2, 5\)"),
    ],
)
def test_a_wrong_argument_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "dtype", "block"),
    [
        (ox.bf16, ox.f8e4m3, 128),
        (ox.bf16, "int4", 32),
        (ox.f32, ox.i8, None),
        (ox.f32, ox.f8e5m2, 4096),
    ],
)
def test_an_array_that_fills_a_gpu(source, dtype, block):
    x = of_all_sizes((2051, 4096), source)
    check(x, dtype, block, given=rt.asarray(x), back=source)


def test_a_stored_pickle_loads():
    """Pickles name the class by its module."""
    assert pickle.loads(b"coxide.kernels.quantizing.record\nQuantized\n.") is ok.Quantized
