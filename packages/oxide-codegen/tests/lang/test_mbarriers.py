"""Mbarriers, bulk copies and pipelines."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")


@pytest.mark.needs("mbarrier")
def test_phases_hand_a_buffer_back_and_forth():
    @ox.kernel(block=64)
    def relay(x: ox.Array, out: ox.Mut):
        buffer, barriers = ox.shared(32, x.dtype), ox.MBarriers(2, arrivals=32)
        full, free, lane = barriers[0], barriers[-1], ox.warp.rank
        for turn in range(len(x)):
            if ox.warp.index_in_block() == len(barriers) - 1:
                free.wait(turn + 1)
                buffer[lane] = x[turn, lane]
                full.arrive()
            else:
                full.wait(turn)
                out[turn, lane] = buffer[31 - lane]
                free.arrive()

    x = np.arange(7 * 32, dtype=np.int32).reshape(7, 32)
    out = np.zeros_like(x)
    relay[1, 64](x, out)
    assert_array_equal(out, x[:, ::-1])


@pytest.mark.needs("mbarrier")
def test_a_test_does_not_wait_and_shows_the_writes_once_true():
    @ox.kernel(block=64)
    def poll(out: ox.Mut):
        box, barrier = ox.shared(1, ox.i32), ox.MBarriers(1)[0]
        if ox.block.rank == 0:
            out[0], out[1] = barrier.test(0), barrier.test(1)
        ox.block.sync()
        if ox.block.rank == 0:
            while not barrier.test(0):
                pass
            out[2] = box[0]
        elif ox.block.rank == 32:
            box[0] = 7
            barrier.arrive()

    out = np.full(3, -1)
    poll[1, 64](out)
    assert_array_equal(out, [0, 1, 7])


@ox.kernel(block=96)
def add_rows(x: ox.Array, out: ox.Mut, stages: ox.Const[int]):
    buffers, pipeline = ox.shared((stages, 64), x.dtype), ox.Pipeline(stages, 2, ox.warp)
    if ox.block.rank == 64:
        for row in x:
            with pipeline.produce(64 * x.itemsize) as (stage, arrival):
                ox.tma.load_run(buffers[stage, :48], row[:48], arrival)
                ox.tma.load_run(buffers[stage, 48:], row[48:], arrival)
    elif ox.block.rank < 64:
        total = 0
        for turn in range(len(x)):
            with pipeline.consume() as stage:
                if turn == 0:
                    continue
                total += turn * int(buffers[stage, ox.block.rank])
        out[ox.block.rank] = total


@pytest.mark.needs("tma")
@pytest.mark.parametrize("rows", [2, 3, 20])
@pytest.mark.parametrize("stages", [1, 3])
def test_a_pipeline_delivers_every_stage_in_order(stages, rows):
    x = np.random.default_rng(0).integers(-999, 999, (rows, 64), np.int32)
    out = np.zeros(64, np.int64)
    add_rows[1, 96](x, out, stages)
    assert_array_equal(out, np.arange(rows) @ x)


@ox.kernel(block=32)
def fetch(x: ox.Array, start: int, step: int, count: int, out: ox.Disjoint):
    buffer, arrival = ox.shared(32, x.dtype), ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        arrival.arrive(expect_bytes=count * x.itemsize)
        ox.tma.load_run(buffer[:count], x[start : start + count * step : step], arrival)
    arrival.wait(0)
    if ox.index() < count:
        out[ox.index()] = buffer[ox.index()]


@pytest.mark.needs("tma")
@pytest.mark.parametrize(
    ("start", "step", "count"),
    [(1, 1, 8), (0, 1, 7), (0, 2, 8), (60, 1, 8)],
    ids=["misaligned", "part-of-a-chunk", "strided", "too-short"],
)
def test_a_bulk_copy_that_the_hardware_cannot_copy_is_a_value_error(start, step, count):
    x, out = np.arange(64, dtype=np.float32), np.zeros(8, np.float32)
    with pytest.raises(ValueError, match="16-byte"):
        fetch[1, 32](x, start, step, count, out)
    fetch[1, 32](x, 4, 1, 8, out)
    assert_array_equal(out, x[4:12])


@pytest.mark.needs("tma")
def test_an_empty_bulk_copy_leaves_nothing_in_flight():
    out = np.ones(8, np.float32)
    with rt.check():
        fetch[1, 32](np.zeros(64, np.float32), 4, 1, 0, out)
    assert_array_equal(out, 1)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: ox.MBarriers(1, arrivals=0), "from 1 to"),
        (lambda x: ox.tma.load_run(ox.shared(4, x.dtype), x, ox.MBarriers(2)), "one `ox.MBarrier`"),
        (lambda x: ox.MBarriers(1, arrivals=len(x)), "constant"),
        (lambda x: ox.MBarriers(1, arrivals=2.0), "integer"),
        (lambda x: ox.MBarriers(4)[1:], "integer"),
        (lambda x: ox.tma.load_run(x, x, ox.MBarriers(1)[0]), "shared array"),
        (lambda x: ox.tma.load_run(ox.shared(4, ox.i32), x, ox.MBarriers(1)[0]), "its dtype"),
        (lambda x: ox.tma.wait(len(x)), "constant"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Mut):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32), target="sm_90a")


@pytest.mark.needs("tma")
@pytest.mark.parametrize("way", ["barrier", "pipeline", "unsynced"])
def test_an_arrival_is_fenced_from_the_loads_before_it(way):
    """On a GPU, TMA would else refill a buffer under a load that is still in flight."""

    @ox.kernel(block=32)
    def read(out):
        buffer, barrier, pipeline = ox.shared(32, ox.f32), ox.MBarriers(1)[0], ox.Pipeline(2, 32)
        if way == "barrier":
            out[ox.block.rank] = buffer[ox.block.rank]
            barrier.arrive()
        else:
            with pipeline.consume(sync=way == "pipeline"):
                out[ox.block.rank] = buffer[ox.block.rank]
        buffer[ox.block.rank] = out[0]

    ptx = read.compile(ox.spec(ox.f32), target="sm_90a").ptx
    between = ptx[ptx.index("ld.shared") : ptx.rindex("mbarrier.arrive")]
    assert ("fence.proxy.async" in between) == (way != "unsynced")
