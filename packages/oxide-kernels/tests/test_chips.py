"""Plans that fit the chip, and the share of it that a stream has."""

import contextlib

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.plan import Plan

from .reference import assert_same, integers


@pytest.mark.parametrize("chip", ["sm_75", "sm_86", "sm_120"])
def test_the_calls_that_take_the_most_shared_memory(chip):
    def there(x):
        return rt.asarray(x, device=f"cpu:{chip}")

    x = integers((200, 400), ox.f32)
    assert_same(ok.cumsum(there(x)).to_numpy(), x.cumsum())
    assert_same(ok.cumsum(there(x), 0, variant="teams").to_numpy(), x.cumsum(0))
    rows = np.zeros((2, 24_000), ox.f32)
    np.testing.assert_allclose(ok.softmax(there(rows)).to_numpy(), 1 / 24_000, 1e-6)


@pytest.mark.slow
def test_the_most_results_that_one_cta_of_topk_sorts():
    x = integers(16_000, ox.f32)
    _, indices = ok.topk(rt.asarray(x, device="cpu:sm_75"), 3000)
    assert_same(indices.to_numpy(), np.argsort(-x, kind="stable")[:3000])


@pytest.mark.parametrize(("variant", "axis"), [("auto", None), ("teams", 0)])
def test_operands_too_large_for_a_small_chips_tiles(variant, axis):
    def add(a, b):
        return tuple(p + q for p, q in zip(a, b, strict=True))

    host = integers((5, 40, 90), ox.f64)
    x = rt.asarray(host, device="cpu:sm_75")
    found = ok.scan(add, tuple(x[n].T for n in range(5)), (0.0,) * 5, axis=axis, variant=variant)
    for result, plane in zip(found, host, strict=True):
        assert_same(result.to_numpy(), plane.T.cumsum(axis))


SCANS = [("waves", (2**22,)), ("teams", (2**16, 64))]


@pytest.mark.parametrize(("variant", "shape"), SCANS)
def test_a_scan_is_planned_for_the_multiprocessors_of_its_stream(variant, shape, monkeypatch):
    x, grids, launch = integers(shape, ox.f32)[: shape[0] // 32], [], Plan.launch

    def noted(plan, configured, *args):
        grids.append(np.prod(configured._geometry.grid))
        launch(plan, configured, *args)

    monkeypatch.setattr(Plan, "launch", noted)
    there = rt.asarray(x)
    with monkeypatch.context() as narrowed:
        narrowed.setattr(rt, "multiprocessors", lambda *views, **options: 2)
        for _ in range(3):
            assert_same(ok.cumsum(there, 0, variant=variant).to_numpy(), x.cumsum(0))
    assert grids == [2]
    assert_same(ok.cumsum(there, 0, variant=variant).to_numpy(), x.cumsum(0))
    assert grids[1] > 2


@contextlib.contextmanager
def green_stream(device, multiprocessors):
    """The handle of a stream in a green context with about so many multiprocessors."""
    cu = pytest.importorskip("cuda.bindings.driver")

    def checked(status, *results):
        assert not status, status
        return results

    (handle,) = checked(*cu.cuDeviceGet(device))
    kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    (whole,) = checked(*cu.cuDeviceGetDevResource(handle, kind))
    groups, _, _ = checked(*cu.cuDevSmResourceSplitByCount(1, whole, 0, multiprocessors))
    (description,) = checked(*cu.cuDevResourceGenerateDesc([groups[0]], 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    (green,) = checked(*cu.cuGreenCtxCreate(description, handle, flags))
    (stream,) = checked(
        *cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    )
    # Neither is destroyed, since PyTorch's allocator keeps memory that belongs to the stream.
    yield int(stream)
    checked(*cu.cuStreamSynchronize(stream))


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "shape"), SCANS)
def test_a_scan_goes_back_and_forth_between_a_green_context_and_the_whole_gpu(variant, shape):
    torch = pytest.importorskip("torch")
    host = integers(shape, ox.f32)
    x = torch.from_numpy(host).cuda()
    with green_stream(x.device.index, 16) as handle:
        streams = torch.cuda.current_stream(), torch.cuda.ExternalStream(handle)
        assert rt.multiprocessors(stream=streams[1]) < rt.default_device().sm_count
        for stream in streams * 2:
            for _ in range(3):
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    found = ok.cumsum(x, 0, variant=variant)
                stream.synchronize()
                assert_same(found.cpu().numpy(), host.cumsum(0))


@pytest.mark.gpu
def test_clusters_and_persistent_kernels_in_a_green_context():
    torch = pytest.importorskip("torch")
    host = integers((2048, 2048), ox.f16)
    x = torch.from_numpy(host).cuda()
    with green_stream(x.device.index, 16) as handle:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
            product, shares = ok.matmul(x, x), ok.softmax((x * 0).reshape(-1, 2**17))
    assert_same(product.cpu().numpy(), (host.astype(ox.f32) @ host).astype(ox.f16))
    assert (shares == 2.0**-17).all()
