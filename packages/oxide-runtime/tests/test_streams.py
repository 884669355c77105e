import asyncio
from collections import deque

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.backend import Program
from oxide.runtime.launching.loaded_kernel import LOADED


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


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: rt.Event().record(0),
        lambda: rt.Stream().wait(None),
        lambda: rt.Event().record().elapsed_time(rt.Stream()),
    ],
)
def test_nothing_else_stands_for_a_stream_or_an_event(misuse):
    with pytest.raises(TypeError, match=r"expected an rt\."):
        misuse()


def test_stream_waits_for_an_event(kernels):
    first, second, x = rt.Stream(), rt.Stream(), rt.zeros(4, "i4")
    start = rt.Event().record(first)
    kernels.slow_fill()[1, 1, first](x, 1)
    second.wait(rt.Event().record(first))
    end = rt.Event().record(second)
    assert not end.done
    assert start.elapsed_time(end) > 45


def test_device_arrays_order_their_uses_across_streams(kernels):
    x, y, increment = rt.zeros(4, "i4"), rt.zeros(4, "i4"), kernels.increment()
    increment.over(4)(x, y)
    streams = [rt.Stream() for _ in range(3)]
    kernels.slow_fill()[1, 1, streams[0]](x, 7)
    increment.over(4, stream=streams[1])(x, y)
    increment.over(4, stream=streams[2])(rt.zeros(4, "i4"), x)
    assert (y.to_numpy().tolist(), x.to_numpy().tolist()) == ([8] * 4, [1] * 4)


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


def test_a_stream_keeps_its_fault_until_it_is_waited_for(kernels):
    failing, other = rt.Stream(), rt.Stream()
    kernels.fail()[1, 4, failing](3)
    other.synchronize()
    with pytest.raises(IndexError):
        rt.synchronize()
    failing.synchronize()


def test_a_launch_with_host_arrays_waits_on_any_stream(kernels):
    x, out = rt.zeros(4, "i4"), np.zeros(4, "i4")
    with rt.Stream():
        kernels.slow_fill()[1, 1](x, 1)
        kernels.increment().over(4)(x, out)
    assert out.tolist() == [2] * 4


def test_another_model_of_the_cpu_sees_pending_writes(kernels):
    x = rt.zeros(4, "i4", "cpu")
    kernels.slow_fill()[1, 1, rt.Stream("cpu")](x, 3)
    assert rt.asarray(x, "cpu:sm_80").to_numpy().tolist() == [3] * 4


def test_other_tasks_run_while_one_awaits(kernels):
    x, slow = rt.zeros(4, "i4"), kernels.slow_fill()[1, 1]
    slow(x, 0)

    async def main():
        with rt.Stream() as stream:
            for value in range(4):
                slow(x, value)
            end = rt.Event().record()
        waiting = asyncio.ensure_future(stream)
        for _ in range(3):
            await asyncio.sleep(0)
        assert not end.done
        await waiting
        assert end.done
        await end

    asyncio.run(main())
    assert x.to_numpy().tolist() == [3] * 4


def test_each_task_gets_its_own_streams_fault(kernels):
    async def work(threads):
        with rt.Stream() as stream:
            kernels.fail()[1, threads](3)
            await stream

    async def main():
        return await asyncio.gather(work(3), work(4), work(2), return_exceptions=True)

    assert [type(result) for result in asyncio.run(main())] == [type(None), IndexError, type(None)]


def test_cancelling_a_wait_loses_neither_work_nor_fault(kernels):
    out, stream = rt.zeros(4, "i4"), rt.Stream()
    slow, increment, fail = kernels.slow_fill(), kernels.increment(), kernels.fail()
    increment.over(4)(rt.zeros(4, "i4"), out)
    fail[1, 1](1)

    async def work():
        with stream:
            scratch = rt.empty(4, "i4")
            for _ in range(4):
                slow[1, 1](scratch, 6)
            increment.over(4)(scratch, out)
            fail[1, 4](3)
            await stream

    async def main():
        task = asyncio.create_task(work())
        await asyncio.sleep(0)
        assert task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        del task
        others = [rt.full(4, -1, "i4") for _ in range(8)]
        with pytest.raises(IndexError):
            await stream
        assert all(other[0].item() == -1 for other in others)

    asyncio.run(main())
    assert out.to_numpy().tolist() == [7] * 4


def test_a_fault_that_nobody_collects_is_printed_at_exit(run_python):
    result = run_python("""
        import oxide.runtime as rt
        kernels.slow_fill()[1, 1, stream := rt.Stream()](rt.zeros(1, "i4"), 1)
        kernels.fail()[1, 4, stream](3)
    """)
    assert result.returncode == 0
    assert "nothing waited for it:\nIndexError: index 3" in result.stderr


def test_a_forked_child_sees_the_work_of_the_cpus_streams(run_python):
    script = """
        import os, oxide.runtime as rt
        x, stream = rt.zeros(2, "i4"), rt.Stream()
        kernels.slow_fill()[1, 1, stream](x, 1)
        if os.fork():
            os.wait()
        else:
            kernels.increment("mut").over(2, stream=stream)(x, x)
        print(x.to_numpy().tolist())
    """
    assert run_python(script, OXIDE_DEVICE="cpu").stdout == "[2, 2]\n[1, 1]\n"


@pytest.mark.parametrize("way", ["call", "bind"])
def test_work_that_another_thread_overtakes_is_still_waited_for(kernels, monkeypatch, way):
    x, first, second = rt.zeros(2, "i4"), rt.Stream(), rt.Stream()
    slow, increment = kernels.slow_fill()[1, 1, first], kernels.increment("mut")[1, 1, second]
    increment(x[1:], x[1:])
    slow(x[:1], 1)
    program = type(next(each for each in LOADED.values() if each.device is x.device).program)
    launch = program.launch

    def overtaken(*args):
        monkeypatch.undo()
        increment(x[1:], x[1:])
        launch(*args)

    monkeypatch.setattr(program, "launch", overtaken)
    monkeypatch.setattr(program, "bind", Program.bind)
    slow(x[:1], 5) if way == "call" else slow.bind(x[:1], 5)()
    assert x.to_numpy().tolist() == [5, 2]


def test_an_interrupted_write_still_follows_the_readers(kernels, monkeypatch):
    x, out = rt.zeros(4, "i4"), rt.zeros(4, "i4")
    with rt.Stream():
        kernels.slow_fill()[1, 1](out, 0)
        kernels.increment().over(4)(x, out)

    def interrupt(earlier):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(x.device._backend.default_queue, "wait_for", interrupt)
        with pytest.raises(KeyboardInterrupt):
            x[...] = 8
    x[...] = 8
    assert out.to_numpy().tolist() == [1] * 4


def test_an_array_forgets_the_streams_that_are_gone(kernels, monkeypatch):
    weights, increment = rt.zeros(1, "i4"), kernels.increment().over(1)
    # A GPU's stream is known to be gone once it is reused, and other tests' would be reused first.
    monkeypatch.setattr(weights.device._backend, "_released", deque(), raising=False)
    for _ in range(100):
        with rt.Stream() as stream:
            increment(weights, rt.empty(1, "i4"))
        stream.synchronize()
    assert len(rt.view(weights)._storage._readers) < 50


def test_an_old_event_cannot_take_a_later_streams_fault(kernels):
    events = [rt.Event().record(rt.Stream()) for _ in range(8)]
    rt.synchronize()
    streams = [rt.Stream() for _ in range(400)]
    fail = kernels.fail()
    for stream in streams:
        fail[1, 4, stream](3)
        rt.Event().record(stream)._recorded().marker.wait()
    for event in events:
        event.synchronize()
    for stream in streams:
        with pytest.raises(IndexError):
            stream.synchronize()


def test_a_generator_closes_only_its_own_block():
    def suspended():
        with rt.Stream("cpu:sm_80"):
            yield

    generator = suspended()
    next(generator)
    with rt.capture():
        generator.close()
        assert rt.is_capturing()
        assert rt.current_device() is rt.default_device()
    assert not rt.is_capturing()


def test_a_stream_has_all_the_multiprocessors_by_default(device):
    stream, older = rt.Stream(), rt.zeros(1, device="cpu:sm_80")
    assert stream.multiprocessors == rt.multiprocessors(stream=stream) == device.sm_count
    assert rt.multiprocessors() == rt.multiprocessors(rt.view(rt.zeros(1))) == device.sm_count
    assert rt.multiprocessors(rt.view(older)) == older.device.sm_count
