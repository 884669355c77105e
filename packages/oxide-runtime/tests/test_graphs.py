import asyncio
import gc

import numpy as np
import pytest

import oxide.runtime as rt


def test_a_capture_runs_nothing_and_each_replay_runs_all(kernels):
    x, y, increment = rt.zeros(4, "i4"), rt.zeros(4, "i4"), kernels.increment().over(4)
    back, prepared = increment.bind(y, x), increment.prepare(x, y)
    back()
    with rt.capture() as graph:
        increment(x, y)
        back()
        with rt.Stream():
            prepared(rt.view(x), rt.view(y))
        kernels.increment().over(4, stream=rt.Stream())(y, x)
    assert x.to_numpy().tolist() == [1] * 4
    graph.replay()
    graph.replay(rt.Stream())
    with rt.Stream():
        graph.replay()
    assert x.to_numpy().tolist() == [13] * 4


@pytest.mark.parametrize("make", [lambda x: rt.zeros(4, "c16"), lambda x: rt.full(4, 1 + 2j)])
def test_fills_and_copies_are_replayed_into_memory_that_the_graph_keeps(make):
    x, out = rt.asarray(np.arange(4, dtype="c16")), rt.zeros((3, 4), "c16")
    with rt.capture() as graph:
        scratch = make(x)
        out[0] = scratch
        scratch[:] = x[::-1]
        out[1], out[2] = scratch, 9
    del scratch
    others = [rt.full(4, -1, "c16") for _ in range(8)]
    for _ in range(2):
        graph.replay()
        assert out.to_numpy().tolist() == [make(x).to_numpy().tolist(), [3, 2, 1, 0], [9] * 4]
    assert all(other[0].item() == -1 for other in others)


def test_host_arrays_are_lent_at_each_replay(kernels):
    x, middle, out = np.zeros(4, "i4"), rt.zeros((2, 4), "i4"), np.zeros(4, "i4")
    increment = kernels.increment().over(4)
    with rt.capture() as graph:
        increment(x, middle[0])
        increment(middle[0], middle[1])
        rt.copy(out, middle[1])
    assert not out.any()
    for value in (1, 5):
        x[:] = value
        graph.replay()
        assert out.tolist() == [value + 2] * 4


def test_a_replay_is_ordered_with_other_streams_and_outlives_its_graph(kernels):
    x, out, slow = rt.zeros(4, "i4"), rt.zeros(4, "i4"), kernels.slow_fill()
    with rt.capture() as graph:
        scratch = rt.empty(4, "i4")
        kernels.increment().over(4)(x, scratch)
        kernels.increment().over(4)(scratch, out)
    slow[1, 1, rt.Stream()](x, 3)
    graph.replay(rt.Stream())
    del graph, scratch
    gc.collect()
    others = [rt.full(4, -1, "i4") for _ in range(8)]
    assert out.to_numpy().tolist() == [5] * 4
    assert all(other[0].item() == -1 for other in others)


def test_a_fault_is_raised_on_the_stream_of_each_replay(kernels):
    with rt.capture() as graph:
        kernels.fail()[1, 4](3)
    rt.synchronize()
    for stream in [rt.Stream(), rt.Stream()] * 2:
        graph.replay(stream)
        with pytest.raises(IndexError, match="index 3"):
            stream.synchronize()
        rt.synchronize()


def test_a_graph_in_a_graph_and_an_empty_one(kernels):
    x = rt.zeros(4, "i4")
    with rt.capture() as empty:
        pass
    with rt.capture() as inner:
        kernels.increment("mut").over(4)(x, x)
    with rt.capture() as outer:
        for graph in (inner, empty, inner):
            graph.replay()
    for graph in (outer, empty, inner):
        graph.replay()
    assert x.to_numpy().tolist() == [3] * 4


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.to_numpy(),
        lambda x: rt.synchronize(),
        lambda x: rt.Stream().synchronize(),
        lambda x: rt.Event().record(),
        lambda x: rt.lend(x).__enter__(),
        lambda x: rt.capture().__enter__(),
    ],
)
def test_nothing_can_be_waited_for_in_a_capture(wait):
    x = rt.zeros(1)
    with pytest.raises(rt.CaptureError, match="nothing runs"), rt.capture() as graph:
        wait(x)
    with pytest.raises(rt.CaptureError, match="ended with an exception"):
        graph.replay()
    assert x.item() == 0


def test_a_bad_launch_is_refused_at_its_capture(kernels):
    x = rt.zeros(8, "i4")
    with rt.capture(), pytest.raises(rt.AliasError):
        kernels.increment().over(4)(x[:4], x[2:6])


def test_a_capture_belongs_to_its_task(kernels):
    x, increment = rt.zeros(1, "i4"), kernels.increment("mut").over(1)

    async def launch():
        increment(x, x)

    async def main():
        beside = asyncio.create_task(launch())
        with rt.capture():
            await beside
            increment(x, x)
            later = asyncio.create_task(launch())
        await later

    asyncio.run(main())
    assert x.item() == 2
