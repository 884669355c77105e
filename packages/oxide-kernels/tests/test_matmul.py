import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.jit.dispatcher import observers
from oxide.kernels.gemm import simt
from oxide.kernels.gemm.schedulers import PersistentScheduler

from .reference import assert_product, assert_same, integers, normal


def exact_product(a, b, dtype):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


@pytest.fixture
def on_tensor_cores(monkeypatch):
    """Makes the test fail if the SIMT kernel is chosen."""
    monkeypatch.delattr(simt, "gemm_simt")


@pytest.mark.needs("wgmma")
@pytest.mark.usefixtures("on_tensor_cores")
class TestHopper:
    @pytest.mark.parametrize(
        ("dtype", "orders"), [(ox.bf16, "CC"), (ox.bf16, "CF"), (ox.f16, "FC"), (ox.f16, "FF")]
    )
    def test_each_operand_order(self, dtype, orders):
        a = np.asarray(normal((136, 328), dtype), order=orders[0])
        b = np.asarray(normal((328, 264), dtype, seed=1), order=orders[1])
        result = ok.matmul(a, b)
        assert result.dtype == dtype
        assert_product(result, a, b)
        assert ok.matmul(a, b).tobytes() == result.tobytes()

    @pytest.mark.parametrize(
        ("rows", "k", "cols"),
        [(128, 64, 256), (2, 8, 8), (65, 72, 136), (129, 67, 257), (3, 5, 7), (1, 1, 1)],
    )
    def test_ragged_and_unaligned_sizes(self, rows, k, cols):
        a, b = integers((rows, k), ox.bf16), integers((k, cols), ox.bf16, seed=1)
        assert_same(ok.matmul(a, b), exact_product(a, b, ox.bf16))

    @pytest.mark.parametrize("variant", ["wgmma-128x256", "wgmma-128x256-stack2"])
    def test_more_tiles_than_multiprocessors_and_than_one_raster_group(self, sm_count, variant):
        down = max(PersistentScheduler.group_m, sm_count // 2) + 3
        a, b = integers((down * 128 - 5, 24), ox.bf16), integers((24, 264), ox.bf16, seed=1)
        assert_same(ok.matmul(a, b, variant=variant), exact_product(a, b, ox.bf16))

    @pytest.mark.parametrize("part", [np.s_[1:, 1:65], np.s_[::-1, ::2]], ids=["offset", "stepped"])
    def test_operands_that_tma_cannot_reach(self, part):
        a, b = integers((40, 128), ox.bf16), integers((1, 32), ox.bf16, seed=1)
        repeated = rt.view(rt.asarray(b)).broadcast_to((64, 32))
        expected = exact_product(a[part], np.broadcast_to(b, (64, 32)), ox.bf16)
        assert_same(ok.matmul(rt.asarray(a)[part], repeated).to_numpy(), expected)

    def test_an_f32_result_is_not_rounded_on_the_way(self):
        a, b = normal((70, 200), ox.bf16), normal((200, 40), ox.bf16, seed=1)
        result = ok.matmul(a, b, out_dtype=ox.f32)
        assert result.dtype == ox.f32
        assert_product(result, a, b)

    @pytest.mark.parametrize(
        "part", [np.s_[1:71, 8:45], np.s_[:70, 1:38], np.s_[70:0:-1, :74:2]], ids=str
    )
    def test_a_strided_result_leaves_its_gaps_untouched(self, part):
        a, b = integers((70, 64), ox.bf16), integers((64, 37), ox.bf16, seed=1)
        expected = np.full((72, 80), 0.5, ox.bf16)
        memory = rt.asarray(expected.copy())
        ok.matmul(a, b, out=memory[part])
        expected[part] = exact_product(a, b, ox.bf16)
        assert_same(memory.to_numpy(), expected)

    def test_a_nan_reaches_only_its_own_row(self):
        a, b = np.ones((16, 72), ox.bf16), np.ones((72, 16), ox.bf16)
        a[3, 70] = np.nan
        result = ok.matmul(a, b).astype(np.float32)
        assert np.isnan(result[3]).all()
        assert (np.delete(result, 3, axis=0) == 72).all()

    def test_vectors(self):
        a, v = integers((24, 40), ox.bf16), integers(40, ox.bf16, seed=1)
        assert_same(ok.matmul(a, v), exact_product(a, v, ox.bf16))
        assert_same(ok.matmul(v, a.T), exact_product(a, v, ox.bf16))


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64])
def test_floats(dtype):
    a, b = normal((67, 35), dtype), normal((130, 35), dtype, seed=1).T
    result = ok.matmul(a, b)
    assert result.dtype == dtype
    assert_product(result, a, b)


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        (ox.i8, ox.i8, ox.i32),
        (ox.u8, ox.u8, ox.u8),
        (ox.i32, ox.f32, ox.f64),
        (ox.f8e4m3, ox.f8e5m2, ox.bf16),
        (ox.f16, ox.bf16, ox.f32),
        (np.bool_, np.bool_, np.bool_),
    ],
)
def test_result_dtypes(left, right, dtype):
    k = 3 if dtype is np.bool_ else 200
    a, b = integers((9, k), left), integers((k, 5), right, seed=1)
    assert_same(ok.matmul(a, b), exact_product(a, b, np.int64).astype(dtype))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((3, 5), (5,)),
        ((2, 1, 70, 5), (3, 5, 4)),
        ((5,), (2, 5, 4)),
        ((2, 3, 5), (5,)),
        ((0, 5), (5, 3)),
        ((3, 0), (0, 4)),
        ((0, 3, 5), (5, 2)),
    ],
    ids=str,
)
def test_numpys_rules_for_shapes(left, right):
    a, b = integers(left, ox.f32), integers(right, ox.f32, seed=1)
    result = ok.matmul(a, b)
    assert type(result) is type(a @ b)
    assert_same(result, a @ b)


@pytest.mark.parametrize(("left", "right"), [((2, 9, 300), (300, 7)), ((3, 0), (0, 4))], ids=str)
def test_batched_and_empty_halves_round_once(left, right):
    a, b = integers(left, ox.bf16), integers(right, ox.bf16, seed=1)
    assert_same(ok.matmul(a, b), exact_product(a, b, ox.bf16))


@pytest.mark.parametrize(("dtype", "batch"), [(ox.f16, (2, 2, 2, 2)), (ox.f64, (2, 2, 2))], ids=str)
def test_one_b_for_a_batch_of_many_axes_into_an_out_with_gaps(dtype, batch):
    a, b = integers((*batch, 3, 1100), dtype), integers((1100, 8), dtype, seed=1)
    names = ok.variants(ok.matmul, a, b)
    for variant in (None, next(name for name in names if name.endswith("-parts"))):
        memory = rt.zeros((*batch, 4, 8), dtype)
        ok.matmul(a, b, out=memory[..., :3, :], variant=variant)
        assert_same(memory.to_numpy()[..., :3, :], exact_product(a, b, dtype))
        assert not memory.to_numpy()[..., 3, :].any()


def test_a_batch_that_both_operands_repeat_is_not_taken_for_one_matrix(sm_count):
    x = rt.view(rt.zeros((8, 4096), ox.f32))
    assert "tiled-64x64-parts" in ok.variants(ok.matmul, x, x.T)
    assert "tiled-64x64-parts" not in ok.variants(
        ok.matmul, x.broadcast_to((4 * sm_count, 8, 4096)), x.T
    )


def test_a_chip_without_wgmma(on_ampere):
    a, b = normal((70, 100), ox.f16), normal((100, 33), ox.f16, seed=1)
    result = ok.matmul(on_ampere(a), on_ampere(b))
    assert result.device == rt.device("cpu:sm_80")
    assert_product(result.to_numpy(), a, b)


def test_out_may_be_an_operand():
    a = integers((100, 100), ox.f32)
    expected = a @ a
    assert ok.matmul(a, a, out=a) is a
    assert_same(a, expected)


@pytest.mark.parametrize(
    ("left", "right", "options", "error", "message"),
    [
        ((2, 3), (4, 2), {}, ValueError, "inner lengths"),
        ((), (3,), {}, ValueError, "scalars"),
        ((2, 3, 3), (4, 3, 3), {}, ValueError, "broadcast"),
        ((2, 2), (2, 2), {"out": np.zeros((2, 3), ox.f32)}, ValueError, "shape"),
        ((2, 2), (2, 2), {"out": np.broadcast_to(ox.f32(0), (2, 2))}, ValueError, "read-only"),
        ((2, 2), (2, 2), {"precision": "high"}, ValueError, "tf32"),
        ((2, 2), (2, 2), {"epilogue": "relu"}, TypeError, "must be a function"),
        ((2, 2), (2, 2), {"out_dtype": ox.i32}, TypeError, "cannot cast"),
        ((2, 2), (2, 2), {"out_dtype": "S4"}, TypeError, "out_dtype"),
        ((2, 2), (2, 2), {"out": np.zeros((2, 2)), "out_dtype": ox.f32}, TypeError, "out_dtype"),
    ],
)
def test_errors(left, right, options, error, message):
    with pytest.raises(error, match=message):
        ok.matmul(np.ones(left, ox.f32), np.ones(right, ox.f32), **options)


@pytest.mark.needs("tf32")
def test_f32_is_exact_unless_tf32_is_asked_for():
    size = 2048 if rt.default_device().is_gpu else 128
    a, b = normal((size, size), ox.f32), normal((size, size), ox.f32, seed=1)
    exact = exact_product(a, b, ox.f64)
    errors = [abs(ok.matmul(a, b, precision=p) - exact).max() for p in ("highest", "tf32")]
    assert errors[0] < size * 2**-22 < errors[1] < size**0.5 * 2**-6


def test_fp8_accumulates_in_f32():
    k = 1 << 15 if rt.default_device().is_gpu else 256
    a, b = abs(normal((64, k), ox.f8e4m3)), abs(normal((64, k), ox.f8e4m3, seed=1)).T
    name = next(name for name in ok.variants(ok.matmul, a, b) if name.count("-") == 1)
    result = ok.matmul(a, b, out_dtype=ox.f32, variant=name)
    np.testing.assert_allclose(result, exact_product(a, b, ox.f64), rtol=2**-10)
    # Hopper's own sums of 128 products may each lose 2^-13 of the total, however deep the product.
    narrow = ok.matmul(a, b, variant=name).astype(ox.f64)
    np.testing.assert_allclose(narrow, exact_product(a, b, ox.f64), rtol=2**-6)


def test_an_epilogue_may_change_the_type_and_new_captures_do_not_recompile():
    a, b = integers((70, 40), ox.i8), integers((40, 24), ox.i8, seed=1)

    def dequantised(scales, shift):
        def epilogue(value, row, col):
            return ox.f32(value) * scales[col] + shift

        return ok.matmul(a, b, out_dtype=ox.f32, epilogue=epilogue)

    compiled = []
    for seed in range(2):
        scales = integers(24, ox.f32, seed) / 4
        assert_same(
            dequantised(scales, seed + 0.5), exact_product(a, b, ox.f32) * scales + seed + 0.5
        )
        observers.append(lambda *built: compiled.append(built))
    del observers[-2:]
    assert not compiled
    with pytest.raises(IndexError):
        dequantised(scales[:23], 0.5)


@pytest.mark.needs("wgmma")
def test_a_repeated_epilogue_with_residuals_that_are_prefetched():
    a, b = integers((70, 1200), ox.f16), integers((1200, 72), ox.f16, seed=1)
    operands, table = [rt.asarray(x) for x in (a, b)], ox.ConstantTable(np.ones((70, 72), ox.i8))

    def add(residual, out):
        def epilogue(value, row, col):
            return value + ox.f32(residual[row, col]) * ox.f32(table[row, col])

        return ok.matmul(*operands, out=out, epilogue=epilogue, variant="wgmma-128x64")

    for seed in range(5):
        values = integers((70, 72), ox.f16, seed)
        residual = rt.asarray(values)
        out = residual if seed == 3 else rt.empty_like(residual)
        expected = exact_product(a, b, ox.f64) + values
        assert_same(add(residual, out).to_numpy(), expected.astype(ox.f16))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
def test_a_result_beyond_two_to_the_31():
    a, b = integers((2**16 + 8, 16), ox.bf16), integers((16, 2**15 + 8), ox.bf16, seed=1)
    for variant in (None, *["mma-128x128"] * rt.default_device().has("bf16"), "tiled-128x128"):
        result = ok.matmul(rt.asarray(a), rt.asarray(b), variant=variant)
        assert_same(result[-9:].to_numpy(), exact_product(a[-9:], b, ox.bf16))
