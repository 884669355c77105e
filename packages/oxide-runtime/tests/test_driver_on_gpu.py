"""The real driver does what `mock_driver` says: green contexts, threads' streams and the pool."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import oxide.runtime as rt

pytestmark = pytest.mark.gpu

PER_THREAD = SimpleNamespace(cuda_stream=2)
MIB = 1 << 20


@pytest.fixture
def driver(device):
    from oxide.runtime.cuda import driver

    rt.zeros(1, device=device)
    return driver


@pytest.fixture
def green(driver, device):
    """A green context with a few multiprocessors, and a stream in it."""
    cu, call = driver.cu, device._backend._context.call
    if call(cu.cuDriverGetVersion) < 12050:
        pytest.skip("needs a driver with green contexts")
    gpu = call(cu.cuDeviceGet, device._ordinal)
    whole = call(cu.cuDeviceGetDevResource, gpu, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    (part,) = call(cu.cuDevSmResourceSplitByCount, 1, whole, 0, 8)
    description = call(cu.cuDevResourceGenerateDesc, [part], 1)
    flags = int(cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    context = call(cu.cuGreenCtxCreate, description, gpu, flags)
    flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    stream = call(cu.cuGreenCtxStreamCreate, context, flags, 0)
    yield SimpleNamespace(
        cuda_stream=int(stream), context=call(cu.cuCtxFromGreenCtx, context), count=part.sm.smCount
    )
    rt.synchronize()
    call(cu.cuStreamDestroy, stream)
    call(cu.cuGreenCtxDestroy, context)


def test_a_cooperative_grid_must_fit_a_green_contexts_stream(kernels, green, device):
    assert rt.multiprocessors(stream=green) == green.count < device.sm_count
    kernel, x = kernels.increment("mut", cooperative=True), rt.zeros(64, np.int32)
    kernel[green.count, 1024, green](x, x)
    with pytest.raises(rt.LaunchError, match=f"has {green.count} of the multiprocessors"):
        kernel[2 * green.count + 1, 1024, green](x, x)
    assert x.to_numpy().tolist() == [1] * 64


def test_work_stays_in_order_while_a_green_context_is_current(kernels, driver, green):
    rt.synchronize()
    driver.checked(driver.cu.cuCtxPushCurrent, green.context)
    try:
        assert rt.multiprocessors() == green.count
        x = rt.zeros(4, np.int32)
        kernels.slow_fill()[1, 1](x, 7)
        rt.Event().record().synchronize()
        kernels.slow_fill()[1, 1](x[2:], 8)
        assert x.to_numpy().tolist() == [7, 7, 8, 8]
        del x
    finally:
        driver.cu.cuCtxPopCurrent()


def test_asking_for_the_multiprocessors_does_not_spoil_a_capture(device):
    torch = pytest.importorskip("torch")
    x, graph = torch.zeros(1, device=str(device)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert rt.multiprocessors(rt.view(x)) == device.sm_count
        x += 1
    graph.replay()
    assert x.item() == 1


def test_a_fault_on_a_threads_default_stream_is_that_threads(kernels):
    x = rt.zeros(4, np.int32)

    def wait():
        rt.copy(np.empty(4, np.int32), x, stream=PER_THREAD)

    with ThreadPoolExecutor(1) as other:
        other.submit(kernels.fail()[1, 4, PER_THREAD], 3).result()
        rt.Event().record().synchronize()
        wait()
        with pytest.raises(IndexError, match="index 3"):
            other.submit(wait).result()


def test_the_pool_gives_back_what_it_does_not_use(driver, device):
    backend, cu = device._backend, driver.cu

    def unused():
        kinds = cu.CUmemPool_attribute
        reserved, used = (
            int(backend._context.call(cu.cuMemPoolGetAttribute, backend._pool._handle, kind))
            for kind in (
                kinds.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                kinds.CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
            )
        )
        return reserved - used

    rt.release_memory()
    # What shares a page with the arrays of earlier tests cannot go back.
    least = unused() + 32 * MIB
    rt.zeros(1024 * MIB, np.uint8)
    deadline = time.monotonic() + 60
    while unused() > least + 256 * MIB and time.monotonic() < deadline:
        time.sleep(0.05)
    assert unused() <= least + 256 * MIB
    rt.zeros(128 * MIB, np.uint8)
    rt.release_memory(device)
    assert unused() <= least
