import asyncio

import pytest

import oxide.runtime as rt


def test_enclosing_stream_gives_the_device(device):
    with rt.Stream("cpu:sm_80"):
        with rt.Stream("cpu:sm_86"):
            assert rt.empty(1).device.arch == "sm_86"
        assert rt.empty(1).device.arch == "sm_80"
    assert rt.empty(1).device is device


def test_each_task_has_its_own_current_stream():
    async def arch_inside(name):
        with rt.Stream(name):
            await asyncio.sleep(0)
            return rt.empty(1).device.arch

    async def both():
        return await asyncio.gather(arch_inside("cpu:sm_75"), arch_inside("cpu:sm_80"))

    assert asyncio.run(both()) == ["sm_75", "sm_80"]


def test_events():
    start, end = rt.Event(), rt.Event()
    with pytest.raises(RuntimeError, match="not been recorded"):
        start.synchronize()
    start.record()
    rt.Stream().wait(start)
    assert start.elapsed_time(end.record()) >= 0
    assert end.done


@pytest.mark.gpu
def test_stream_waits_for_an_event(kernels):
    first, second, x = rt.Stream(), rt.Stream(), rt.zeros(4, "i4")
    start = rt.Event().record(first)
    kernels.slow_fill()[1, 1, first](x, 1)
    second.wait(rt.Event().record(first))
    end = rt.Event().record(second)
    assert not end.done
    assert start.elapsed_time(end) > 45


@pytest.mark.gpu
def test_device_arrays_order_their_uses_across_streams(kernels):
    x, y, increment = rt.zeros(4, "i4"), rt.zeros(4, "i4"), kernels.increment()
    increment.over(4)(x, y)
    streams = [rt.Stream() for _ in range(3)]
    kernels.slow_fill()[1, 1, streams[0]](x, 7)
    increment.over(4, stream=streams[1])(x, y)
    increment.over(4, stream=streams[2])(rt.zeros(4, "i4"), x)
    assert (y.to_numpy().tolist(), x.to_numpy().tolist()) == ([8] * 4, [1] * 4)


@pytest.mark.gpu
def test_memory_is_not_reused_while_another_stream_reads_it(kernels):
    x, out, increment = rt.full(4, 5, "i4"), rt.zeros(4, "i4"), kernels.increment()
    increment.over(4)(x, out)
    with rt.Stream():
        kernels.slow_fill()[1, 1](out, 0)
        increment.over(4)(x, out)
    del x
    others = [rt.full(4, -1, "i4") for _ in range(8)]
    assert out.to_numpy().tolist() == [6] * 4
    assert all(other[0].item() == -1 for other in others)
