"""Mbarriers, TMA and wgmma, whose models finish at once but whose rules still hold."""

import operator

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .verdicts import both_ways, marks, threads


@pytest.fixture(autouse=True)
def on_hopper():
    with rt.Stream("cpu"):
        yield


def runs():
    return [rt.asarray(np.arange(256, dtype=np.float32)), rt.zeros(256, np.float32)]


def matrices():
    return [rt.full((64, 128), 1, ox.f16), rt.zeros((64, 128), ox.f16)]


@ox.kernel(block=64)
def signal(x: ox.Array, out: ox.Mut, in_time: bool):
    ready = ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        if not in_time:
            ready.arrive()
        out[0] = 1  # write
        if in_time:
            ready.arrive()
    ready.wait(0)
    out[1 + ox.block.rank] = out[0]  # read


def test_an_arrival_orders_only_what_came_before_it():
    assert marks(signal, both_ways(signal[1, 64], runs)) == ["read", "write"]


@ox.kernel(block=2)
def second_phase(x: ox.Array, out: ox.Mut, waits_for_first: bool):
    first, ready = ox.MBarriers(1)[0], ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        ready.arrive()  # first
        first.arrive()
        out[0] = 1
        ready.arrive()
    else:
        if waits_for_first:
            first.wait(0)
        ready.wait(1)  # wait
        out[1] = out[0]


def test_a_wait_that_could_return_a_phase_early_is_found_though_it_did_not():
    report = both_ways(second_phase[1, 2], runs)
    assert report.startswith("race on the phase of the mbarrier")
    assert marks(second_phase, report) == ["first", "wait"]


@ox.kernel(block=2)
def arrive_twice(x: ox.Array, out: ox.Mut, waits_between: bool):
    both, other = ox.MBarriers(1, arrivals=2)[0], ox.MBarriers(1)[0]
    both.arrive()  # first
    other.wait(1)  # This returns at once, but lets the other thread run first.
    if waits_between:
        both.wait(0)
    both.arrive()  # second


def test_an_arrival_that_could_count_a_phase_early_is_found_though_it_did_not():
    assert marks(arrive_twice, both_ways(arrive_twice[1, 2], runs)) == ["first", "second"]


@ox.kernel(block=64)
def two_runs(x: ox.Array, out: ox.Mut, which: int):
    stages, arrivals = ox.shared((2, 64), ox.f32), ox.MBarriers(2)
    if ox.block.rank == 0:
        for stage in range(2):
            arrivals[stage].arrive(expect_bytes=256)
            ox.tma.load_run(stages[stage], x[:64], arrivals[stage])  # copy
    if which >= 0:
        arrivals[which].wait(0)
    out[ox.block.rank] = stages[0, ox.block.rank]  # read
    arrivals[0].wait(0)
    arrivals[1].wait(0)


@pytest.mark.parametrize("wrong", [-1, 1], ids=["no wait", "the wait for a later copy"])
def test_a_copy_is_read_only_after_its_own_wait(wrong):
    report = both_ways(two_runs[1, 64], runs, good=0, bad=wrong)
    assert marks(two_runs, report) == ["copy", "read"]
    assert "a TMA load started by block (0, 0, 0), thread (0, 0, 0) writes it" in report


@ox.kernel(block=64)
def one_element(x: ox.Array, out: ox.Mut, order: ox.Const[str], waits: bool):
    tiles, arrival = ox.Tiles(2, (64, 128), ox.f16, order), ox.MBarriers(1)[0]
    if ox.block.rank == 9:
        arrival.arrive(expect_bytes=tiles[1].nbytes)
        ox.tma.load(tiles[1], x, (0, 0), arrival)  # copy
    if waits or ox.block.rank != 2:
        arrival.wait(0)
    if ox.block.rank == 2:
        out[0, 0] = tiles[1][13, 77]  # read


@pytest.mark.parametrize("order", "CF")
def test_a_report_undoes_a_tiles_swizzle(order):
    x = rt.asarray(np.ones((64, 128), ox.f16, order))
    report = both_ways(one_element[1, 64], lambda: [x, matrices()[1], order])
    assert report.startswith("data race on tiles[1, 13, 77] ")
    assert (marks(one_element, report), threads(report)) == (["copy", "read"], [(0, 2), (0, 9)])


@ox.kernel(block=96)
def stream(x: ox.Array, out: ox.Mut, whole_warp: ox.Const[bool]):
    stages, ring = ox.shared((2, 64), ox.f32), ox.Pipeline(2, 2, ox.warp)
    for step in range(4):
        if ox.block.rank == 64:
            with ring.produce(256) as (stage, arrival):
                ox.tma.load_run(stages[stage], x[64 * step : 64 * step + 64], arrival)  # refill
        elif ox.block.rank < 64:
            with ring.consume(sync=whole_warp) as stage:
                out[64 * step + ox.block.rank] = stages[stage, ox.block.rank]  # read


def test_a_stage_is_refilled_only_when_every_reader_is_done():
    assert marks(stream, both_ways(stream[1, 96], runs)) == ["read", "refill"]


@ox.kernel(block=64)
def fill_and_store(x: ox.Array, out: ox.Mut, fence: int):
    tile = ox.Tiles(1, (64, 64), ox.f16)[0]
    if fence == 0:
        ox.fence_async()
    for col in range(64):
        tile[ox.block.rank, col] = 1  # write
    if fence == 1 or (fence == 2 and ox.block.rank != 50):
        ox.fence_async()
    ox.block.sync()
    if ox.block.rank == 0:
        if fence == 3:
            ox.fence_async()
        ox.tma.store(out, (0, 0), tile)  # store
        ox.tma.commit()
        ox.tma.wait()


@pytest.mark.parametrize(("good", "bad"), [(1, 0), (3, 2)])
def test_a_proxy_fence_must_come_between_each_write_and_the_copy(good, bad):
    report = both_ways(fill_and_store[1, 64], matrices, good=good, bad=bad)
    assert report.startswith("missing proxy fence")
    assert marks(fill_and_store, report) == ["store", "write"]


@ox.kernel(block=32)
def write_then_fetch(x: ox.Mut, out: ox.Mut, elsewhere: bool):
    stage, arrival = ox.shared(64, ox.f32), ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        x[64 if elsewhere else 63] = 1
        ox.fence_async()
        arrival.arrive(expect_bytes=256)
        ox.tma.load_run(stage, x[:64], arrival)
        arrival.wait(0)


def test_the_proxy_fence_does_not_cover_global_memory():
    assert both_ways(write_then_fetch[1, 32], runs).startswith("missing proxy fence for x[63]")


NO_WAIT, NO_COMMIT, ONE_PENDING, READS, ALL = range(5)


@ox.kernel(block=1)
def after_store(x: ox.Array, out: ox.Mut, then: int, wait: int):
    tile, arrival = ox.Tiles(1, (64, 64), ox.f16)[0], ox.MBarriers(1)[0]
    arrival.arrive(expect_bytes=tile.nbytes)
    ox.tma.load(tile, x, (0, 0), arrival)
    arrival.wait(0)
    ox.tma.store(out, (0, 0), tile)  # store
    if wait != NO_COMMIT:
        ox.tma.commit()
    if wait == ONE_PENDING:
        ox.tma.wait(pending=1)
    elif wait == READS:
        ox.tma.wait(only_reads=True)
    elif wait != NO_WAIT:
        ox.tma.wait()
    if then == 0:
        tile[3, 3] = 0  # overwrite
    elif then == 1:
        arrival.arrive(expect_bytes=tile.nbytes)
        ox.tma.load(tile, x, (0, 64), arrival)  # refill
        arrival.wait(1)
    elif then == 2:
        out[0, 64] = out[3, 3]  # read back


@pytest.mark.parametrize("bad", [NO_WAIT, NO_COMMIT, ONE_PENDING])
@pytest.mark.parametrize(("then", "lines"), [(0, ["overwrite"]), (1, ["refill"]), (3, [])])
def test_a_store_needs_its_tile_and_its_block_until_it_has_read(then, lines, bad):
    report = both_ways(after_store[1, 1], lambda: [*matrices(), then], good=READS, bad=bad)
    assert marks(after_store, report) == [*lines, "store"]
    assert ("may end with work in flight" in report) == (not lines)


def test_what_a_store_wrote_is_read_only_after_the_full_wait():
    report = both_ways(after_store[1, 1], lambda: [*matrices(), 2], good=ALL, bad=READS)
    assert marks(after_store, report) == ["read back", "store"]


@ox.kernel(block=64, cluster=2)
def multicast(x: ox.Array, out: ox.Mut, absent: int):
    tile, arrival = ox.Tiles(1, (64, 64), ox.f16)[0], ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        arrival.arrive(expect_bytes=tile.nbytes)
    if ox.cluster.rank == 0:
        ox.tma.load(tile, x, (0, 0), arrival, multicast=True)  # copy
    if ox.block.rank == 33 and ox.cluster.block_rank != absent:
        arrival.wait(0)


@pytest.mark.parametrize("absent", [0, 1])
def test_each_block_that_a_copy_fills_must_wait_for_it(absent):
    report = both_ways(multicast.configure(2), matrices, good=-1, bad=absent)
    assert report.startswith(f"block ({absent}, 0, 0) may end with work in flight")
    assert marks(multicast, report) == ["copy"]


@ox.kernel(block=32, cluster=2)
def visit(x: ox.Array, out: ox.Mut, visitor: int, stay: int):
    barrier = ox.MBarriers(1)[0]
    if ox.cluster.rank == visitor:
        barrier.arrive_everywhere()  # arrival
    if stay == 1:
        ox.cluster.sync()
    elif stay == 2:
        barrier.wait(0)


@pytest.mark.parametrize(("visitor", "stay"), [(0, 1), (40, 1), (0, 2), (40, 2)])
def test_a_block_must_outlast_arrivals_from_others(visitor, stay):
    report = both_ways(visit.configure(4), lambda: [*runs(), visitor], good=stay, bad=0)
    assert report.startswith(f"block ({1 - visitor // 32}, 0, 0) may end")
    assert marks(visit, report) == ["arrival"]


@ox.kernel(block=128)
def product(x: ox.Array, out: ox.Mut, omitted: int):
    tile, total = ox.Tiles(1, (64, 64), ox.f16)[0], ox.Accumulator(64)
    for step in range(2):
        for at in ox.block.stride(64 * 64):
            tile[divmod(at, 64)] = step  # fill
        if omitted != 1:
            ox.fence_async()
        if omitted != 2:
            ox.block.sync()
        total.multiply(tile, tile)  # multiply
        if omitted == 3 + step:
            total.wait(pending=1)
        else:
            total.wait()
    for row, col, value in total:  # use
        out[row, col] = value


@pytest.mark.parametrize(
    ("omitted", "heading", "other"),
    [
        (1, "missing proxy fence", "fill"),
        (2, "data race", "fill"),
        (3, "data race", "fill"),
        (4, "accumulator read while a wgmma is pending", "use"),
    ],
)
def test_wgmma_needs_its_fence_its_barrier_and_its_waits(omitted, heading, other):
    report = both_ways(product[1, 128], matrices, good=0, bad=omitted)
    assert report.startswith(heading)
    assert marks(product, report) == sorted(["multiply", other])


@ox.kernel(block=128)
def two_products(x: ox.Array, out: ox.Mut, uses_first: bool):
    tile, arrival = ox.Tiles(1, (64, 64), ox.f16)[0], ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        arrival.arrive(expect_bytes=tile.nbytes)
        ox.tma.load(tile, x, (0, 0), arrival)
    arrival.wait(0)
    first, second = ox.Accumulator(64), ox.Accumulator(64)
    first.multiply(tile, tile)
    second.multiply(tile, tile)  # multiply
    if uses_first:
        first.wait(pending=1)
        first.update(lambda value, row, col: -value)
    else:
        second.wait(pending=1)
        second.update(lambda value, row, col: -value)  # use
    second.wait()


def test_a_wait_frees_only_the_accumulator_of_the_older_product():
    assert marks(two_products, both_ways(two_products[1, 128], matrices)) == ["multiply", "use"]


@ox.kernel(block=32)
def transposed_by_a_warp(x: ox.Array, out: ox.Mut, syncs: bool):
    tile = ox.Tiles(1, (16, 16), ox.f16)[0]
    ox.Fragment.left(x, (0, 0), (16, 16)).store(tile)  # store
    if syncs:
        ox.warp.sync()
    for row, col, value in ox.Fragment.right(tile, (0, 0), (16, 16)):  # load
        out[row, col] = value


def test_a_fragment_is_loaded_only_after_a_barrier_that_follows_its_store():
    report = both_ways(transposed_by_a_warp[1, 32], matrices)
    assert marks(transposed_by_a_warp, report) == ["load", "store"]


@ox.kernel(block=32, cluster=2)
def send(x: ox.Array, out: ox.Mut, mistake: int):
    source, destination = ox.shared(32, ox.f32), ox.shared(32, ox.f32)
    arrival, lane = ox.MBarriers(1)[0], ox.block.rank
    source[lane] = 1
    ox.fence_async()
    ox.block.sync()
    if ox.cluster.rank == 0:
        arrival.arrive(expect_bytes=128, block=1)
        ox.tma.send_run(destination, source, arrival, 1)  # send
        if mistake == 1:
            source[5] = 2  # change
    if ox.cluster.block_rank == 1:
        arrival.wait(0)
        out[lane] = destination[lane]
    if mistake != 2:
        ox.cluster.sync()


@pytest.mark.parametrize(("mistake", "lines"), [(1, ["change", "send"]), (2, ["send"])])
def test_a_run_that_is_sent_needs_its_source_and_its_block_until_it_lands(mistake, lines):
    assert marks(send, both_ways(send.configure(2), runs, good=0, bad=mistake)) == lines


@ox.kernel(block=1)
def many_blocks_write(x: ox.Array, out: ox.Mut, reduces: bool):
    stage = ox.shared(4, ox.f32)
    stage[:] = 1
    ox.fence_async()
    if reduces:
        ox.tma.reduce_run(operator.add, out[:4], stage)
    else:
        ox.tma.store_run(out[:4], stage)  # store
    ox.tma.commit()
    ox.tma.wait()


def test_reductions_into_one_place_do_not_race_as_stores_do():
    assert marks(many_blocks_write, both_ways(many_blocks_write[3, 1], runs)) == ["store"] * 2
