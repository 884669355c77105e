"""Sizes too large for the CPU device, and other libraries' GPU arrays."""

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

from .reference import assert_product, assert_same, integers, normal

pytestmark = pytest.mark.gpu

SLOW_CYCLES = 50_000_000


@pytest.mark.parametrize("dtype", [ox.f32, ox.i32])
def test_large_sums_are_exact_where_the_arithmetic_is(dtype):
    x = integers(2**26 + 3, dtype)
    on_device = rt.asarray(x)
    assert_same(ok.sum(on_device).to_numpy(), x.sum())
    assert_same(ok.cumsum(on_device).to_numpy(), x.cumsum())


@pytest.mark.parametrize("function", [ok.sum, ok.cumsum])
def test_large_sums_repeat_their_bits(function):
    x = rt.asarray(normal(2**26, ox.f32))
    first = function(x).to_numpy().tobytes()
    assert all(function(x).to_numpy().tobytes() == first for _ in range(5))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [ox.bf16, ox.f16])
def test_a_large_product(dtype, order):
    a, b = normal((2048, 2048), dtype), np.asarray(normal((2048, 2048), dtype, 1), order=order)
    assert_product(ok.matmul(a, b), a, b)


def test_a_large_ragged_product_is_exact_where_the_arithmetic_is():
    a, b = integers((4099, 1031), ox.bf16), integers((1031, 3000), ox.bf16, seed=1)
    assert_same(ok.matmul(a, b), (a.astype(ox.f32) @ b.astype(ox.f32)).astype(ox.bf16))


@pytest.mark.torch
def test_torch_tensors_follow_a_slow_producer_on_a_side_stream():
    torch = pytest.importorskip("torch")
    source = torch.from_numpy(integers((512, 515), ox.f32)).cuda()
    wide = source.double()
    expected = wide.sum(), wide.flatten().cumsum(0), wide @ wide.T
    torch.cuda.synchronize()
    # The first turn compiles, which would hide a missing dependence.
    for sign in (1, -1):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(source)
            torch.cuda._sleep(SLOW_CYCLES)
            x.add_(source, alpha=sign)
            halves = x.bfloat16()
            total, running, product = ok.sum(x), ok.cumsum(x), ok.matmul(halves, halves.T)
            assert (total.device, total.dtype, product.dtype) == (x.device, x.dtype, halves.dtype)
            assert torch.equal(total, sign * expected[0].float())
            assert torch.equal(running, sign * expected[1].float())
            assert torch.equal(product, expected[2].bfloat16())


@pytest.mark.torch
def test_a_tensor_that_needs_a_gradient_is_refused():
    torch = pytest.importorskip("torch")
    x = torch.ones(8, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="requires grad"):
        ok.sum(x)
    with torch.no_grad():
        assert ok.sum(x).item() == 8


def test_cupy_arrays_follow_a_slow_producer_on_a_side_stream():
    cupy = pytest.importorskip("cupy")
    host = integers((512, 515), ox.f32)
    source, ballast = cupy.asarray(host), cupy.zeros(2**26, ox.f32)
    cupy.cuda.Device().synchronize()
    # The first turn compiles, which would hide a missing dependence.
    for sign in (1, -1):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros_like(source)
            for _ in range(100):
                ballast += 1
            x += sign * source
            halves = x.astype(ox.f16)
            total, running, product = ok.sum(x), ok.cumsum(x), ok.matmul(halves, halves.T)
            assert_same(total.get(), sign * host.sum())
            assert_same(running.get(), sign * host.cumsum())
            assert_same(product.get(), (host @ host.T).astype(ox.f16))
