"""Atomics, their scopes, and what release and acquire order."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .verdicts import both_ways, marks, report_of, threads


def pair():
    return [np.zeros(1024, np.int32), np.zeros(2, np.int32)]


def passes(launch, *args):
    try:
        with rt.check():
            launch(*args)
    except rt.RaceError:
        return False
    return True


@ox.kernel
def mixed(data: ox.Mut, flag: ox.Mut, how: int):
    if ox.index() != 70:
        ox.atomic.add(flag, 0, 1)  # atomic
    elif how == 0:
        data[0] = ox.atomic.load(flag, 0)
    elif how == 1:
        data[0] = flag[0]  # read
    else:
        flag[0] = 0  # write


@pytest.mark.parametrize(("how", "plain"), [(1, "read"), (2, "write")])
def test_a_plain_access_races_with_atomics(how, plain):
    report = both_ways(mixed[40, 64], pair, good=0, bad=how)
    assert marks(mixed, report) == ["atomic", plain]
    assert "writes it atomically" in report


@ox.kernel(block=32)
def count(flag: ox.Mut, scope: ox.Const[str]):
    ox.atomic.add(flag, 0, 1, scope=scope)


@pytest.mark.needs("cluster")
@pytest.mark.parametrize(("scope", "most"), [("block", 1), ("cluster", 2), ("device", 4)])
def test_an_atomics_scope_must_include_the_other_thread(scope, most):
    for blocks in (1, 2, 4):
        launch = count.configure(blocks, cluster=min(blocks, 2))
        if blocks <= most:
            assert passes(launch, pair()[1], scope)
        else:
            assert f'scope="{scope}" does not include' in report_of(launch, pair()[1], scope)


@ox.kernel(block=64)
def shared_counter(data: ox.Mut, flag: ox.Mut, how: int):
    counter = ox.shared(1, ox.i32)
    if ox.block.rank == 0 and how == 0:
        counter[0] = 0
    elif ox.block.rank == 0 and how == 1:
        ox.atomic.store(counter, 0, 0)
    ox.block.sync()
    ox.atomic.add(counter, 0, 1, scope="block")
    ox.block.sync()
    data[ox.index()] = counter[0]


@pytest.mark.parametrize("cleared", [0, 1])
def test_an_atomic_update_reads_what_it_updates(cleared):
    assert "unwritten" in both_ways(shared_counter[2, 64], pair, good=cleared, bad=2)


@ox.kernel(block=64)
def message(
    data: ox.Mut, flag: ox.Mut, sender: int, receiver: int, orders: ox.Const[tuple[str, ...]]
):
    """An order with a scope after it stands for a fence beside a relaxed atomic."""
    ox.grid.require_resident()
    give, take = [order.split() for order in orders]
    if ox.index() == sender:
        data[0] = 5
        if len(give) > 1:
            ox.fence(*give)
        ox.atomic.store(flag, 0, 1, "relaxed" if len(give) > 1 else give[0])
    if ox.index() == receiver:
        while not ox.atomic.load(flag, 0, "relaxed" if len(take) > 1 else take[0]):
            pass
        if len(take) > 1:
            ox.fence(*take)
        data[1] = data[0]


@pytest.mark.parametrize(
    ("orders", "reach"),
    [
        (("release", "acquire"), 2),
        (("seq_cst", "seq_cst"), 2),
        (("relaxed", "acquire"), 0),
        (("release", "relaxed"), 0),
        (("release device", "acquire device"), 2),
        (("seq_cst system", "acquire"), 2),
        (("acquire device", "acquire"), 0),
        (("release", "release device"), 0),
        (("release block", "acquire"), 1),
        (("release", "acq_rel block"), 1),
    ],
)
def test_a_message_needs_a_release_and_an_acquire_that_reach_each_other(orders, reach):
    for sender, receiver, distance in [(3, 40, 1), (40, 3, 1), (3, 100, 2), (100, 3, 2)]:
        assert passes(message[2, 64], *pair(), sender, receiver, orders) == (distance <= reach)


@ox.kernel(block=1)
def sequence(data: ox.Mut, flag: ox.Mut, updates: bool):
    if ox.index() == 0:
        data[0] = 1  # write
        ox.atomic.store(flag, 0, 1, "release")
    elif ox.index() == 2:
        if ox.atomic.load(flag, 0, "acquire") == 2:
            data[1] = data[0]  # read
    elif updates:
        ox.atomic.add(flag, 0, 1)
    else:
        ox.atomic.store(flag, 0, 2)


def test_an_update_carries_a_release_on_and_a_store_does_not():
    assert marks(sequence, both_ways(sequence[3, 1], pair)) == ["read", "write"]


@ox.kernel(block=1)
def offer(data: ox.Mut, flag: ox.Mut, expected: int):
    if ox.index() == 0:
        data[0] = 1  # write
        ox.atomic.compare_exchange(flag, 0, expected, 1, "release")
    else:
        ox.atomic.load(flag, 0, "acquire")
        data[1] = data[0]  # read


def test_a_failed_compare_exchange_releases_nothing():
    assert marks(offer, both_ways(offer[2, 1], pair, good=0, bad=9)) == ["read", "write"]


@ox.kernel
def locked(data: ox.Mut, lock: ox.Mut, early: bool):
    while ox.atomic.compare_exchange(lock, 0, 0, 1, "acquire"):
        pass
    if early:
        ox.atomic.store(lock, 0, 0, "release")
    data[0] += 1
    if not early:
        ox.atomic.store(lock, 0, 0, "release")


def test_a_lock_covers_only_what_comes_before_its_release():
    assert "data[0]" in both_ways(locked[300, 40], pair, good=False, bad=True)


@ox.kernel(block=64)
def last_block(bins: ox.Mut, ticket: ox.Mut, careless: int):
    ox.atomic.add(bins, ox.block.rank % 4, 1)  # count
    if ox.block_idx.x != careless:
        ox.block.sync()
    if ox.block.rank == 0 and ox.atomic.add(ticket, 0, 1, "acq_rel") == ox.grid_dim.x - 1:
        ticket[1] = sum(bins[:4])  # total


@pytest.mark.parametrize("careless", [0, 250, 498])
def test_the_one_block_in_hundreds_that_did_not_release_all_is_found(careless):
    report = both_ways(last_block[500, 64], pair, good=-1, bad=careless)
    assert marks(last_block, report) == ["count", "total"]
    assert [block for block, _ in threads(report)] == [careless, 499]


@ox.kernel(block=64)
def gather(data: ox.Mut, ticket: ox.Mut, give: ox.Const[str], take: ox.Const[str]):
    """Every thread fences, and one takes the block's ticket."""
    is_last = ox.shared(1, ox.i32)
    data[ox.index()] = 1  # write
    if give != "none":
        ox.fence(give)
    ox.block.sync()
    if ox.block.rank == 0:
        is_last[0] = ox.atomic.add(ticket, 0, 1) == ox.grid_dim.x - 1
    ox.block.sync()
    if is_last[0]:
        if take != "none":
            ox.fence(take)
        ox.atomic.add(ticket, 1, data[ox.block.rank * 7])  # read


@pytest.mark.parametrize(
    "bad",
    [("none", "seq_cst"), ("seq_cst", "none"), ("release", "seq_cst"), ("seq_cst", "acquire")],
)
def test_only_a_sequential_fence_reaches_its_atomic_through_a_barrier(bad):
    assert passes(gather[16, 64], *pair(), "seq_cst", "seq_cst")
    assert marks(gather, report_of(gather[16, 64], *pair(), *bad)) == ["read", "write"]


@ox.kernel
def reset_by_last(data: ox.Mut, ticket: ox.Mut, resetter: int):
    ox.fence()
    number = ox.atomic.add(ticket, 0, 1)  # take
    ox.fence()
    if number == resetter:
        ticket[0] = 0  # reset


@pytest.mark.parametrize(("blocks", "size"), [(200, 1), (3, 40)])
def test_the_last_to_take_a_ticket_may_reset_the_counter(blocks, size):
    last = blocks * size - 1
    report = both_ways(reset_by_last[blocks, size], pair, good=last, bad=last - 1)
    assert marks(reset_by_last, report) == ["reset", "take"]


@ox.kernel(block=1)
def clear_flag(data: ox.Mut, flag: ox.Mut, cleared: int):
    if ox.index() == 0:
        ox.fence()
        ox.atomic.store(flag, 1, 1)  # unread
        ox.atomic.store(flag, 0, 1)
    else:
        while not ox.atomic.load(flag, 0):
            pass
        ox.fence()
        flag[cleared] = 0  # clear


def test_a_write_after_a_fence_is_ordered_only_where_it_was_read():
    report = both_ways(clear_flag[2, 1], pair, good=0, bad=1)
    assert marks(clear_flag, report) == ["clear", "unread"]
