"""`matmul(x, q.T)`, against `dequantize` and then a product in f64."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

CODES = ["int4", ox.i8, ox.f8e4m3, ox.f8e5m2]


def floats(shape, dtype=ox.f32, seed=0):
    """Magnitudes vary from element to element, so that each block has a very different scale."""
    rng = np.random.default_rng([seed, *shape])
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 3, shape)).astype(dtype)


def quantized(shape, code, block, seed=1):
    """Made on the host, which compiles nothing. Any code but a NaN or an infinity may occur."""
    rng = np.random.default_rng([seed, *shape])
    stored = (*shape[:-1], (shape[-1] + 1) // 2) if code == "int4" else shape
    values = rng.integers(0, 256, stored, np.uint8).view(ox.u8 if code == "int4" else code)
    values = np.where(np.isfinite(values.astype(ox.f32)), values, np.ones_like(values))
    blocks = () if block is None else (*shape[:-1], -(-shape[-1] // block))
    largest = {"int4": 8, ox.i8: 128, ox.f8e4m3: 448, ox.f8e5m2: 57344}[code]
    scales = np.asarray(rng.uniform(0.1, 2, blocks) / largest, ox.f32)
    return ok.Quantized(values, scales, dtype=code, shape=shape, block=block)


def dense(q):
    if not isinstance(q, ok.Quantized):
        return q.astype(np.float64)
    codes, k = q.values, q.shape[-1]
    if codes.dtype == ox.u8:
        codes = np.stack([codes << 4, codes], -1).view(ox.i8) >> 4
        codes = codes.reshape(*q.shape[:-1], 2 * q.values.shape[-1])[..., :k]
    scales = q.scales if q.block is None else q.scales[..., np.arange(k) // min(q.block, k + 1)]
    return (codes.astype(ox.f32) * scales).astype(np.float64)


def assert_product(found, x, q, op=lambda value: value):
    """Within the rounding of f32 sums and of the result. wgmma sums fp8 with about 14 bits."""
    x, w = dense(x), dense(q)
    expected, size = op(x @ w.T), abs(x) @ abs(w.T)
    unit = {"bfloat16": 2.0**-8, "float16": 2.0**-11}.get(found.dtype.name, 2.0**-23)
    bound = unit * abs(expected) + size * (2.0**-12 if found.dtype == ox.bf16 else 2.0**-19)
    assert found.shape == expected.shape
    assert_array_equal(np.isnan(found.astype(ox.f32)), np.isnan(expected))
    assert not (abs(found.astype(np.float64) - expected) > bound).any()


def best(kernel, x, q, **options):
    """The first variant whose name starts so."""
    names = [name for name in ok.variants(ok.matmul, x, q.T, **options) if name.startswith(kernel)]
    return names[0] if names else pytest.skip(f"this device has no {kernel} kernel")


def test_blocks_of_any_length():
    x, q = floats((5, 37)), quantized((70, 37), "int4", 3)
    assert_product(ok.matmul(x, q.T), x, q)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "code", "block", "dtype", "k"),
    [
        ("wgmma-64x16-split2", "int4", 128, ox.bf16, 1023),
        ("tma-64x8", "int4", 96, ox.f16, 289),
        ("wgmma-64x32", ox.i8, 48, ox.f16, 100),
        ("wgmma-64x32", ox.f8e4m3, None, ox.bf16, 130),
        ("mma-128x16", "int4", 32, ox.f16, 577),
        ("tiled", ox.f8e5m2, 10**30, ox.f16, 600),
    ],
)
def test_weights_against_floats(kernel, code, block, dtype, k):
    x, q = floats((5, k), dtype), quantized((70, k), code, block)
    variant = best(kernel, x, q)
    with rt.check():
        assert_product(ok.matmul(x, q.T, out_dtype=ox.f32, variant=variant), x, q)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "left", "right", "out_dtype"),
    [
        ("wgmma-128x128", (ox.f8e4m3, 128), (ox.f8e4m3, 128), None),
        ("wgmma-64x16", (ox.f8e5m2, 32), (ox.f8e4m3, None), None),
        ("mma-128x16", ("int4", 64), (ox.i8, 128), ox.f32),
        ("tiled", (ox.i8, 1), ("int4", 5), None),
    ],
)
def test_both_operands_quantized(kernel, left, right, out_dtype):
    x, q = quantized((2, 3, 161), *left, seed=2), quantized((20, 161), *right)
    variant = best(kernel, x, q, out_dtype=out_dtype)
    with rt.check():
        found = ok.matmul(x, q.T, out_dtype=out_dtype, variant=variant)
    assert found.dtype == (out_dtype or ox.bf16)
    assert_product(found, x, q)


@pytest.mark.slow
@pytest.mark.parametrize("huge", range(2))
def test_one_sides_huge_scale_may_cancel_the_others(huge):
    x, q = (quantized((rows, 161), ox.f8e4m3, 128) for rows in (6, 20))
    (x, q)[huge].scales[1] *= 1e37
    (q, x)[huge].scales[:] *= 1e-20
    variant = best("wgmma-128x128", x, q)
    assert_product(ok.matmul(x, q.T, variant=variant), x, q)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ox.f16, ox.bf16])
@pytest.mark.parametrize("code", CODES)
def test_every_code_is_converted_exactly(code, dtype):
    """A row has one code throughout, so that a NaN or an infinity spoils no other."""
    values = np.arange(256, dtype=np.uint8).repeat(32).reshape(256, 32)
    values = values.view(ox.u8 if code == "int4" else code)
    q = ok.Quantized(values, np.ones((), ox.f32), dtype=code)
    x = np.tile(np.array([1, 16], dtype), (2, q.shape[1] // 2))
    assert_array_equal(ok.matmul(x, q.T, out_dtype=ox.f32), dense(x) @ dense(q).T)


@pytest.mark.slow
def test_a_scale_may_be_any_f32():
    x, q = floats((5, 289), ox.f16), quantized((70, 289), "int4", 96)
    q.scales[:4] = np.array([[1e30], [1e-30], [0], [1e5]])
    q.scales[4], q.scales[5, 0], q.scales[7, 3] = (1e20, 1, 1e-20, 1), np.nan, np.nan
    found = ok.matmul(x, q.T, out_dtype=ox.f32)
    assert np.isnan(found).any(0).nonzero()[0].tolist() == [5, 7]
    assert_product(found, x, q)


@pytest.mark.slow
def test_batches_strides_out_and_epilogue():
    x, q = floats((3, 2, 128), ox.f16).transpose(1, 0, 2)[..., ::2], quantized((9, 64), "int4", 32)
    values, scales = np.asfortranarray(q.values), q.scales.repeat(2, 1)[:, ::2]
    q, bias = ok.Quantized(values, scales, dtype="int4", block=32), floats((9,))
    out = np.zeros((9, 2, 4), ox.f32)[..., :3].transpose(1, 2, 0)

    def epilogue(value, row, col, batch):
        return value + bias[col] + 10 * row + 100 * batch

    assert ok.matmul(x, q.T, out=out, epilogue=epilogue) is out
    added = bias + 10 * np.arange(3)[:, None] + 100 * np.arange(2)[:, None, None]
    np.testing.assert_allclose(out, dense(x) @ dense(q).T + added, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "n"), [((37,), 3), ((0, 37), 3), ((2, 37), 0), ((2, 0), 3), ((1,), 1)]
)
def test_vectors_and_empty_operands(x, n):
    x, q = floats(x), quantized((n, x[-1]), "int4", 3)
    assert_product(ok.matmul(x, q.T), x, q)


@pytest.mark.slow
def test_in_a_bundle(tmp_path):
    def layer(x, values, scales):
        return ok.matmul(x, ok.Quantized(values, scales, dtype="int4", block=64).T)

    q = quantized((24, 128), "int4", 64)
    signature = ox.spec(ox.f16, shape=(range(1, 8), 128)), q.values, q.scales
    ox.build(tmp_path / "a.oxk", {layer: [signature]}, targets=[rt.default_device().target])
    for rows in 1, 7:
        x = floats((rows, 128), ox.f16)
        assert_product(rt.load(tmp_path / "a.oxk").layer(x, q.values, q.scales), x, q)


def placeholders(m, k, n, code="int4", block=128, dtype=ox.bf16):
    values = rt.placeholder((n, k // 2), ox.u8) if code == "int4" else rt.placeholder((n, k), code)
    scales = rt.placeholder(() if block is None else (n, -(-k // block)), ox.f32)
    return rt.placeholder((m, k), dtype), ok.Quantized(values, scales, dtype=code, block=block)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"])
@pytest.mark.parametrize("block", [None, 3, 32, 48, 128, 4096])
def test_the_weights_are_not_expanded(arch, block):
    for m in 1, 100, 2048:
        x, q = placeholders(m, 4096, 8192, block=block)
        plan, _ = plan_call(rt.DeviceInfo(arch, 132), ok.matmul, x, q.T)
        assert plan.workspace_bytes < q.values.size


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("block", [None, 32, 128])
@pytest.mark.parametrize("is_plain", [True, False])
def test_the_default_tile_is_about_as_wide_as_x_is_tall(code, block, is_plain):
    for m, widths in (1, (8, 16)), (64, (32, 64)), (4096, (128, 176)):
        x, q = placeholders(m, 7168, 16384, code, block)
        x = x if is_plain else placeholders(1, 7168, m, code, block)[1]
        plan, _ = plan_call(rt.DeviceInfo("sm_90a", 132), ok.matmul, x, q.T)
        (config,) = [args[3] for launch, args in plan.launches if "sm90" in launch.kernel.__name__]
        assert config.n in widths


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(ox.f16, ox.f16), (ox.f64, ox.f64), (ox.f8e4m3, ox.bf16), (ox.i8, ox.f32), (ox.i32, ox.f64)],
)
def test_x_decides_the_dtype(dtype, expected):
    x, q = placeholders(2, 64, 8, dtype=dtype)
    assert plan_call(rt.DeviceInfo("sm_90a", 132), ok.matmul, x, q.T)[1].dtype == expected


def test_a_transpose_is_a_view():
    q = quantized((3, 5), "int4", 2)
    assert q.T.shape == (5, 3)
    assert q.T.T is q
    assert_array_equal(dense(pickle.loads(pickle.dumps(q.T)).T), dense(q))
    with pytest.raises(ValueError, match=r"shape \(n, k\)"):
        _ = quantized((2, 3, 4), ox.i8, None).T
    with pytest.raises(TypeError, match="must be a Quantized"):
        ok.dequantize(q.T)


def test_bad_arguments_say_what_to_write():
    x, q = floats((4, 4), ox.f16), quantized((4, 4), ox.i8, 2)
    for a, b in (x, q), (q, q), (q, x), (q.T, q.T), (q.T, x):
        with pytest.raises(TypeError, match=r"matmul\(x, q\.T\)"):
            ok.matmul(a, b)
    for a in x[:, :3], quantized((4, 3), "int4", None):
        with pytest.raises(ValueError, match="inner lengths differ"):
            ok.matmul(a, q.T)
    with pytest.raises(ValueError, match="no scalars"):
        ok.matmul(quantized((), ox.i8, None), q.T)
    with pytest.raises(TypeError, match="cannot cast"):
        ok.matmul(x, q.T, out_dtype=ox.i32)
    with pytest.raises(ValueError, match="precision"):
        ok.matmul(x, q.T, precision="low")
    with pytest.raises(ValueError, match="no variant"):
        ok.matmul(x, q.T, variant="none")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "x"),
    [
        (("int4", 128), ox.bf16),
        (("int4", 16), ox.f16),
        ((ox.i8, None), ox.bf16),
        ((ox.f8e5m2, 48), ox.f16),
        ((ox.f8e4m3, 128), (ox.f8e4m3, 128)),
        (("int4", 64), (ox.i8, 32)),
    ],
    ids=str,
)
def test_every_variant(weights, x):
    m, k, n = 300, 2047, 520
    x = quantized((m, k), *x, seed=2) if isinstance(x, tuple) else floats((m, k), x)
    q = quantized((n, k), *weights)
    for variant in ok.variants(ok.matmul, x, q.T):
        assert_product(ok.matmul(x, q.T, variant=variant), x, q)
