"""Named barriers, active lanes, and the memory and the barrier of a cluster."""

import numpy as np
import pytest

import oxide.lang as ox

from .verdicts import both_ways, marks

needs_clusters = pytest.mark.needs("cluster")


def ints():
    return (np.zeros(256, np.int64),)


@ox.kernel(block=96)
def hand_over(out: ox.Mut, flaw: ox.Const[str]):
    barrier, warp = ox.NamedBarrier(64), ox.warp.index_in_block()
    cells = out[64 * ox.block_idx.x :]
    if warp == (2 if flaw == "outsider" else 0) and flaw != "late":
        cells[ox.warp.rank] = 1  # write
    if warp == 0:
        barrier.arrive()
        if flaw == "late":
            cells[ox.warp.rank] = 1  # write
    elif warp == 1:
        if flaw == "no wait":
            barrier.arrive()
        else:
            barrier.sync()
        cells[32 + ox.warp.rank] = cells[31 - ox.warp.rank]  # read


@pytest.mark.parametrize("flaw", ["outsider", "late", "no wait"])
def test_a_named_barrier_shows_those_who_wait_what_came_before_an_arrival(flaw):
    assert marks(hand_over, both_ways(hand_over[3, 96], ints, good="", bad=flaw)) == [
        "read",
        "write",
    ]


@ox.kernel(block=64)
def run_ahead(out: ox.Mut, holds_back: bool):
    full, empty = ox.NamedBarrier(64), ox.NamedBarrier(64)
    for _ in range(3):
        if ox.block.rank < 32:
            full.arrive()
            if holds_back:
                empty.sync()
            for _ in range(20):
                ox.warp.sync()
        else:
            full.sync()
            if holds_back:
                empty.arrive()


def test_an_arrival_that_could_count_a_phase_early_is_found_though_it_did_not():
    assert "warp 0 may come to this barrier before" in both_ways(run_ahead[2, 64], ints)


@ox.kernel(block=32)
def among_active(out: ox.Mut, flaw: ox.Const[str]):
    lane = ox.warp.rank
    out[lane] = 1  # write
    if lane % 2:
        group = ox.warp.active()
        if flaw == "vote":
            group.match_any(lane)
        else:
            group.sync()
        seen = out[lane ^ (1 if flaw == "outsider" else 2)]  # read
        out[lane] = group.shuffle_xor(seen, 1)


@pytest.mark.parametrize("flaw", ["vote", "outsider"])
def test_active_lanes_order_only_their_own_and_only_by_sync(flaw):
    report = both_ways(among_active[1, 32], ints, good="", bad=flaw)
    assert marks(among_active, report) == ["read", "write"]


@ox.kernel(block=64, cluster=2)
def visit(out: ox.Mut, omitted: ox.Const[str]):
    cells, i = ox.shared(64, ox.i64), ox.block.rank
    if omitted != "first":
        ox.cluster.sync()
    theirs = ox.cluster.remote(cells, 1 - ox.cluster.block_rank)
    theirs[i] = i  # push
    if omitted != "second":
        ox.cluster.sync()
    else:
        ox.block.sync()
    out[ox.index()] = cells[i]  # read
    out[ox.index()] += theirs[-1 - i]  # pull
    if omitted != "last":
        ox.cluster.sync()


@needs_clusters
@pytest.mark.parametrize(
    ("omitted", "heading", "lines"),
    [
        ("first", "block (1, 0, 0) may not have started", ["push"]),
        ("second", "data race on cells[", ["push", "read"]),
        ("last", "may end with work in flight", ["pull"]),
    ],
)
def test_a_remote_access_needs_a_barrier_on_each_side(omitted, heading, lines):
    report = both_ways(visit.configure(4), ints, good="", bad=omitted)
    assert heading in report.splitlines()[0]
    assert marks(visit, report) == lines


@ox.kernel(block=64, cluster=2)
def in_halves(out: ox.Mut, flaw: ox.Const[str]):
    cells, i = ox.shared(64, ox.i64), ox.block.rank
    theirs = ox.cluster.remote(cells, 1 - ox.cluster.block_rank)
    cells[i] = 0
    ox.cluster.sync()
    if flaw != "late write":
        cells[i] = i  # write
    ox.cluster.arrive()
    if flaw == "late write":
        cells[i] = i  # write
    if flaw != "early read":
        ox.cluster.wait()
    out[ox.index()] = theirs[-1 - i]  # read
    ox.cluster.arrive()
    if flaw != "no last wait":
        ox.cluster.wait()


@needs_clusters
@pytest.mark.parametrize(
    ("flaw", "lines"),
    [
        ("late write", ["read", "write"]),
        ("early read", ["read", "write"]),
        ("no last wait", ["read"]),
    ],
)
def test_a_wait_shows_only_what_came_before_the_arrivals(flaw, lines):
    assert marks(in_halves, both_ways(in_halves.configure(4), ints, good="", bad=flaw)) == lines


@ox.kernel(block=32, cluster=2)
def count_together(out: ox.Mut, scopes: ox.Const[tuple]):
    total, me = ox.shared(1, ox.i32), ox.cluster.block_rank
    if ox.block.rank == 0:
        total[0] = 0
    ox.cluster.sync()
    if me == 0:
        ox.atomic.add(total, 0, 1, scope=scopes[0])  # own
    else:
        ox.atomic.add(ox.cluster.remote(total, 0), 0, 1, scope=scopes[1])  # remote
    ox.cluster.sync()


@needs_clusters
@pytest.mark.parametrize("bad", [("block", "device"), ("cluster", "block")])
def test_the_scope_of_a_shared_atomic_must_include_the_other_block(bad):
    report = both_ways(count_together.configure(4), ints, good=("cluster", "device"), bad=bad)
    assert marks(count_together, report) == ["own", "remote"]
    assert 'scope="block"' in report


@ox.kernel(block=32, cluster=2)
def message(out: ox.Mut, order: ox.Const[str]):
    box = ox.shared(2, ox.i32)
    if ox.block.rank == 0:
        box[:] = 0
    ox.cluster.sync()
    if ox.cluster.rank == 0:
        theirs = ox.cluster.remote(box, 1)
        theirs[0] = 5  # write
        ox.atomic.store(theirs, 1, 1, order, "cluster")
    elif ox.cluster.rank == 32:
        while not ox.atomic.load(box, 1, "acquire", "cluster"):
            pass
        out[ox.block_idx.x] = box[0]  # read
    ox.cluster.sync()


@needs_clusters
def test_a_release_through_remote_memory_reaches_its_owner():
    report = both_ways(message.configure(4), ints, good="release", bad="relaxed")
    assert marks(message, report) == ["read", "write"]
