"""`matmul` of complex numbers, against NumPy."""

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import H100, T4, assert_same, integers

AS_REAL = ["expanded", "expanded-transposed", "interleaved"]


def gaussian_integers(shape, dtype=ox.c64, seed=0):
    return (integers(shape, ox.f32, seed) + 1j * integers(shape, ox.f32, seed + 100)).astype(dtype)


def operands(m, k, n, dtype=ox.c64, orders="CC"):
    a, b = gaussian_integers((m, k), dtype), gaussian_integers((k, n), dtype, 1)
    return np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1])


def plain_product(a, b):
    x, y, product = a[:, :, None], b[None], np.empty((len(a), b.shape[1]), a.dtype)
    with np.errstate(invalid="ignore"):
        product.real = (x.real * y.real - x.imag * y.imag).sum(1)
        product.imag = (x.real * y.imag + x.imag * y.real).sum(1)
    return product


def test_vectors_and_batches():
    a, b = gaussian_integers((2, 1, 3, 7)), gaussian_integers((3, 7, 2), seed=1)
    for left, right in (a, b), (a[0, 0, 0], b[0, :, 0]):
        assert_same(ok.matmul(left, right), left @ right)


@pytest.mark.slow
@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("variant", AS_REAL)
def test_each_real_product(variant, orders):
    a, b = operands(7, 9, 6, orders=orders)
    with rt.check():
        assert_same(ok.matmul(a, b, variant=variant), a @ b)


@pytest.mark.slow
@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(("variant", "orders"), [("tma-32x16", "CC"), ("tma-64x32-parts", "FF")])
def test_c128_on_the_tensor_cores(variant, orders):
    a, b = operands(70, 51, 18, ox.c128, orders)
    a[3, 18] = complex(1, np.inf)
    with rt.check(), np.errstate(invalid="ignore"):
        result = ok.matmul(a, b, variant=variant, epilogue=lambda z, row, col: z + col)
        assert_same(result.view(ox.f64), (plain_product(a, b) + np.arange(18)).view(ox.f64))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [None, *AS_REAL])
def test_a_real_operand_a_strided_batch_and_an_epilogue(variant):
    a, b = integers((2, 5, 12), ox.i16)[:, ::-1, ::2], gaussian_integers((6, 7))
    whole = np.full((2, 5, 14), 9, ox.f32)

    def epilogue(z, row, col):
        return z.real - 2 * z.imag + row

    ok.matmul(a, b, out=whole[..., ::2], epilogue=epilogue, variant=variant)
    assert_same(whole[..., ::2], epilogue(a @ b, np.arange(5, dtype=ox.f32)[:, None], 0))
    assert (whole[..., 1::2] == 9).all()


@pytest.mark.slow
@pytest.mark.parametrize("variant", [None, *AS_REAL])
def test_infinities_and_nans_are_those_of_the_plain_formula(variant):
    a, b = operands(7, 9, 6)
    a[0, 1], a[2, 3], b[4, 4] = np.inf, complex(1, -np.inf), complex(np.nan, 1)
    result = ok.matmul(a, b, variant=variant)
    assert np.isinf(result.real).any()
    assert_same(result.view(ox.f32), plain_product(a, b).view(ox.f32))


@pytest.mark.parametrize("variant", AS_REAL)
def test_an_empty_sum_is_zero(variant):
    assert_same(ok.matmul(*operands(3, 0, 2), variant=variant), np.zeros((3, 2), ox.c64))


@pytest.mark.parametrize("other", [np.bool_, ox.i8, ox.i32, ox.f16, ox.f32, ox.f64, ox.c128])
def test_numpy_gives_the_dtype(other):
    a, b = rt.placeholder((8, 8), ox.c64), rt.placeholder((8, 8), other)
    assert plan_call(H100, ok.matmul, a, b)[1].dtype == np.promote_types(ox.c64, other)


@pytest.mark.slow
def test_a_wider_result_gets_wider_sums():
    a, b = np.array([[2**24, 1j, 1]], ox.c64), np.array([[1], [-1j], [1j]], ox.c64)
    assert ok.matmul(a, b, out_dtype=ox.c128)[0, 0] == 2**24 + 1 + 1j
    assert_same(ok.matmul(a.real, b.real, out_dtype=ox.c64), np.array([[2**24]], ox.c64))


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64, ox.i64, np.bool_])
def test_an_imaginary_part_is_never_dropped(dtype):
    with pytest.raises(TypeError, match="cannot cast the product from complex64"):
        ok.matmul(*operands(2, 2, 2), out_dtype=dtype)


@pytest.mark.slow
def test_every_variant_of_c128_fits_the_smallest_chip():
    x = rt.placeholder((256, 256), ox.c128)
    for name in plan_call(T4, ok.variants, ok.matmul, x, x)[1]:
        assert plan_call(T4, ok.matmul, x, x, variant=name)[0].compile()


@pytest.mark.slow
def test_a_bundle_takes_any_length(tmp_path):
    def product(a, b):
        return ok.matmul(a, b, variant="expanded")

    signature = ox.spec(ox.c64, shape=(range(3, 7), 9)), ox.spec(ox.c64, shape=(9, 6))
    ox.build(tmp_path / "c.oxk", {product: [signature]}, targets=[rt.default_device().target])
    for m in (3, 6):
        a, b = operands(m, 9, 6)
        assert_same(rt.load(tmp_path / "c.oxk").product(a, b), a @ b)


@pytest.mark.torch
def test_a_pending_conjugation_is_applied():
    torch = pytest.importorskip("torch")
    device = "cuda" if rt.default_device().is_gpu else "cpu"
    a, b = (torch.from_numpy(x).to(device) for x in operands(6, 6, 6))
    for left, right in [(a.mH, b), (a.T, b), (a.T, b.conj())] * 2:
        assert torch.equal(ok.matmul(left, right), left @ right)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [ox.c64, ox.c128])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_each_variant_fills_a_gpu(dtype, orders):
    a, b = operands(777, 530, 1001, dtype, orders)
    for variant in ok.variants(ok.matmul, a, b):
        assert np.array_equal(ok.matmul(a, b, variant=variant), a @ b), variant
