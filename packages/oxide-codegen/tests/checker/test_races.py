"""Plain accesses, and the barriers that order them."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .verdicts import both_ways, marks, report_of, threads


def ints(count=256):
    return lambda: [np.zeros(count, np.int32)]


@ox.kernel(block=256)
def hand_over(out: ox.Mut, writer: int, reader: int, how: int):
    box = ox.shared((4, 8), ox.i32)
    if ox.block.rank == 0:
        box[2, 5] = 0
    ox.block.sync()
    if ox.block.rank == writer:
        box[2, 5] = 7  # write
    if how == 4:
        ox.warp.tile(4).sync()
    elif how == 32:
        ox.warp.sync()
    elif how == 128:
        ox.warpgroup.sync()
    elif how == 256:
        ox.block.sync()
    if ox.block.rank == reader:
        out[0] = box[2, 5]  # read


@pytest.mark.parametrize("size", [0, 4, 32, 128, 256])
@pytest.mark.parametrize("pair", [(1, 2), (6, 3), (31, 32), (127, 40), (127, 128), (255, 0)])
def test_a_barrier_orders_its_members_and_no_others(pair, size):
    out = np.zeros(1, np.int32)
    if size and pair[0] // size == pair[1] // size:
        with rt.check():
            hand_over[1, 256](out, *pair, size)
        assert out[0] == 7
        return
    report = report_of(hand_over[1, 256], out, *pair, size)
    assert report.startswith("data race on box[2, 5] ")
    assert marks(hand_over, report) == ["read", "write"]
    assert threads(report) == [(0, min(pair)), (0, max(pair))]


@ox.kernel(block=64)
def rotate_twice(out: ox.Mut, sync: bool):
    values, rank = ox.shared(64, ox.i32), ox.block.rank
    for step in range(2):
        values[rank] = step  # write
        ox.block.sync()
        out[ox.index()] += values[(rank + 33) % 64]  # read
        if sync:
            ox.block.sync()


def test_a_write_must_wait_for_the_reads_of_the_previous_iteration():
    assert marks(rotate_twice, both_ways(rotate_twice[4, 64], ints())) == ["read", "write"]


@ox.kernel
def tally(counts: ox.Mut, in_shared: ox.Const[bool]):
    bins = ox.shared(1, ox.i32) if in_shared else counts
    if in_shared and ox.block.rank == 0:
        bins[0] = 0
    ox.block.sync()
    bins[0] += 1


@pytest.mark.parametrize(
    ("grid", "block", "in_shared"), [(1, 2, False), (2, 1, False), (1, 2, True)]
)
def test_an_update_that_races_with_itself_is_pointed_to_atomics(grid, block, in_shared):
    assert "`ox.atomic`" in report_of(tally[grid, block], np.zeros(1, np.int32), in_shared)


def test_a_race_of_two_places_is_pointed_only_to_a_barrier():
    report = report_of(hand_over[1, 256], np.zeros(1, np.int32), 0, 255, 0)
    assert report.endswith("hint: the threads need `ox.block.sync()` between the two")


@ox.kernel(block=96)
def relay(out: ox.Mut, middle: bool):
    rank = ox.block.rank
    if rank == 0:
        out[0] = 1  # write
    ox.warp.tile(2).sync()
    if middle and rank % 32 < 4:
        ox.warp.tile(4).sync()
    if rank == 3:
        out[0] += 1  # update


def test_order_is_transitive():
    assert marks(relay, both_ways(relay[1, 96], ints())) == ["update", "write"]


@ox.kernel(block=1024)
def all_read_and_one_writes(out: ox.Mut, stray: int):
    done, first = ox.MBarriers(1, arrivals=1023)[0], 0
    for _ in range(8):
        first += out[0]  # read
        ox.warp.tile(1).sync()
    if ox.block.rank != stray:
        done.arrive()
    if ox.block.rank == 1:
        done.wait(0)
        out[0] = first  # write


@pytest.mark.parametrize("stray", [0, 2, 500, 1023])
@pytest.mark.needs("mbarrier")
def test_one_unordered_reader_among_a_thousand_is_found(stray):
    report = report_of(all_read_and_one_writes[1, 1024], np.zeros(1, np.int32), stray)
    assert threads(report) == sorted([(0, 1), (0, stray)])
    assert marks(all_read_and_one_writes, report) == ["read", "write"]


@pytest.mark.needs("mbarrier")
def test_a_thousand_ordered_readers_pass():
    out = np.ones(1, np.int32)
    with rt.check():
        all_read_and_one_writes[1, 1024](out, 1)
    assert out[0] == 8


@ox.kernel
def scatter(out: ox.Mut, where: ox.Array):
    out[where[ox.index()]] = 1  # write


def test_two_blocks_far_apart_write_one_element():
    where, out = np.arange(1 << 16), np.zeros(1 << 16, np.int32)
    with rt.check():
        scatter[256, 256](out, where)
    assert out.all()
    where[255 * 256 + 9] = 300
    report = report_of(scatter[256, 256], out, where)
    assert report.startswith("data race on out[300], in kernel scatter")
    assert threads(report) == [(1, 44), (255, 9)]
    assert marks(scatter, report) == ["write", "write"]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64, np.complex64, "u1,<i4,u2"])
def test_neighbouring_elements_do_not_race(dtype):
    where, out = np.arange(64), np.zeros(64, dtype)
    with rt.check():
        scatter[1, 64](out, where)
    where[5] = 6
    assert "out[6]," in report_of(scatter[1, 64], out, where)


@ox.kernel
def copy(source: ox.Array, destination: ox.Mut):
    i = ox.index()
    destination[i] = destination.dtype.type(source[i])  # copy


def test_overlapping_arguments_race_unless_each_thread_keeps_to_its_own():
    x = np.arange(130, dtype=np.int32)
    with rt.check():
        copy[2, 32](x[:64], x[:64])
        copy[2, 32](x[::2], x[1::2])
    report = report_of(copy[2, 32], x[1:], x[:-1])
    assert report.startswith("data race on source[0], which is also destination[1],")


def test_arguments_of_two_widths_race_on_the_byte_that_they_share():
    words = np.zeros(32, np.uint32)
    with rt.check():
        copy[1, 32](words, words.view(np.uint8)[3::4])
    report = report_of(copy[1, 31], words, words.view(np.uint8)[4::4])
    assert "source[1], which is also destination[0]" in report


@ox.kernel
def fill_2d(out: ox.Mut):
    row, col = ox.index_2d()
    out[row, col] = 1
    if (row, col) == (5, 3):
        out[2, 6] = 2


def test_a_report_indexes_a_view_and_places_a_thread_in_two_dimensions():
    report = report_of(fill_2d[(2, 2), (4, 4)], np.zeros((20, 30))[17:1:-2, 3:27:3].T)
    assert "out[2, 6]" in report
    assert "block (1, 0, 0), thread (2, 2, 0)" in report
    assert "block (0, 1, 0), thread (3, 1, 0)" in report


@ox.kernel(block=32)
def vectors(out: ox.Mut, apart: bool):
    words, bytes_ = ox.dynamic_shared(ox.u32), ox.dynamic_shared(ox.u8)
    if ox.block.rank == 0:
        ox.store_vector(words, 0, (1, 2, 3, 4))  # vector
    if ox.block.rank == 1:
        bytes_[16 if apart else 15] = 1  # byte


def test_a_vector_covers_all_its_bytes_and_no_more():
    assert marks(vectors, both_ways(vectors[1, 32, None, 64], ints())) == ["byte", "vector"]


@ox.kernel(block=64)
def half_filled(out: ox.Mut, everywhere: bool):
    cache = ox.shared(64, ox.i32)
    if everywhere or ox.block_idx.x < 2 or ox.block.rank != 40:
        cache[ox.block.rank] = 1
    ox.block.sync()
    out[ox.index()] = cache[63 - ox.block.rank]  # read


def test_what_an_earlier_block_wrote_does_not_count_as_written():
    report = both_ways(half_filled[4, 64], ints())
    assert report.startswith("read of unwritten shared memory, cache[40] ")
    assert (marks(half_filled, report), threads(report)) == (["read"], [(2, 23)])


@ox.kernel(block=64)
def reverse(out: ox.Mut, sync: bool):
    values = ox.shared(64, ox.i32)
    values[ox.block.rank] = 1  # write
    if sync:
        ox.block.sync()
    out[ox.block.rank] = values[63 - ox.block.rank]  # read


def test_a_read_that_runs_before_its_write_is_reported_with_it():
    assert marks(reverse, both_ways(reverse[1, 64], ints())) == ["read", "write"]


@ox.kernel(block=32)
def garbage_index(out: ox.Mut, fill: bool):
    where = ox.shared(32, ox.u32)
    if fill:
        where[ox.block.rank] = ox.block.rank
    out[where[ox.block.rank]] = 1


def test_the_unwritten_read_is_reported_and_not_the_fault_that_follows():
    assert "unwritten" in both_ways(garbage_index[1, 32], ints())
    with rt.check(), pytest.raises(IndexError):
        garbage_index[1, 32](np.zeros(8, np.int32), True)


def wait_for_block():
    ox.block.sync()


@ox.kernel(block=64)
def split(out: ox.Mut, together: bool):
    if together or ox.block.rank < 40:
        wait_for_block()
    else:
        wait_for_block()


@pytest.mark.filterwarnings("ignore:.*only some threads of a block")
def test_one_barrier_reached_by_two_calls_is_divergent():
    report = both_ways(split[1, 64], ints())
    assert report.startswith("divergent barrier")
    first = split.__wrapped__.__code__.co_firstlineno
    assert f":{first + 3} in split" in report
    assert f":{first + 5} in split" in report


@ox.kernel(block=64)
def some_return(out: ox.Mut, sync: bool):
    if ox.block.rank >= 20:
        out[ox.block.rank] = 1  # write
        return
    if sync:
        ox.block.sync()
    out[ox.block.rank] = out[ox.block.rank + 20]  # read


def test_a_thread_that_has_returned_counts_as_arrived():
    assert marks(some_return, both_ways(some_return[1, 64], ints())) == ["read", "write"]


@ox.kernel(block=32)
def after_shuffle(out: ox.Mut, overwrites: bool):
    lane = ox.warp.rank
    out[lane] = lane  # write
    if overwrites:
        ox.warp.sync()
        out[lane] = ox.warp.shuffle_xor(out[lane ^ 1], 1)
    else:
        out[32 + lane] = ox.warp.shuffle_xor(lane, 1) + out[lane ^ 1]  # read


def test_a_shuffle_ends_earlier_reads_but_shows_no_writes():
    assert marks(after_shuffle, both_ways(after_shuffle[1, 32], ints())) == ["read", "write"]


@ox.kernel
def collectives(x: ox.Array, out: ox.Disjoint):
    total = x[ox.index()]
    for _ in range(2):
        total = ox.block.reduce(max, ox.block.scan(max, total))
        total = ox.block.broadcast(ox.block.exclusive_scan(max, total, total), 3)
    out[ox.index()] = total + ox.warp.tile(8).reduce(min, total) + ox.block.all(total > 0)


@pytest.mark.parametrize("size", [5, 100, 1024])
def test_the_collectives_are_free_of_races(size):
    x, out = np.arange(1, 2 * size + 1), np.zeros(2 * size, int)
    with rt.check():
        collectives[2, size](x, out)
    assert out.tolist() == [2 * size + 1] * size + [4 * size + 1] * size


@ox.kernel(block=32, cluster=2)
def across_blocks(out: ox.Mut, partner: int):
    out[ox.index()] = 1  # write
    ox.cluster.sync()
    out[128 + ox.index()] = out[ox.index() ^ 32 * partner]  # read


@pytest.mark.needs("cluster")
def test_a_cluster_barrier_orders_only_its_cluster():
    report = both_ways(across_blocks.configure(4), ints(), good=1, bad=2)
    assert marks(across_blocks, report) == ["read", "write"]
    assert [block for block, _ in threads(report)] == [0, 2]


@ox.kernel(block=64)
def across_the_grid(out: ox.Mut, sync: bool):
    for step in range(3):
        ox.grid.sync()
        other = out[(ox.index() + 100) % ox.grid.size]  # read
        if sync or step < 2:
            ox.grid.sync()
        out[ox.index()] = other + 1  # write


def test_the_grid_barrier_orders_all_blocks():
    assert marks(across_the_grid, both_ways(across_the_grid[4, 64], ints())) == ["read", "write"]


@ox.kernel(block=64)
def spin(flag: ox.Mut, atomically: bool):
    if ox.block.rank == 63:
        ox.atomic.store(flag, 0, 1)  # set
    elif atomically:
        while not ox.atomic.load(flag, 0):
            pass
    else:
        while not flag[0]:  # spin
            pass


def test_a_spin_on_a_plain_read_is_a_race_and_not_a_hang():
    assert marks(spin, both_ways(spin[1, 64], ints())) == ["set", "spin"]


@ox.kernel(block=64)
def busy_spin(flag: ox.Mut, how: ox.Const[str]):
    tries, own = 0, np.zeros(2, ox.i32)
    if ox.block.rank == 63:
        flag[0] = 1  # set
    while not flag[0]:  # spin
        if how == "counts":
            tries += 1
        elif how == "stores":
            flag[1 + ox.block.rank] += 1
        else:
            own[flag[ox.block.rank + 1] & 1] += 1
    flag[1 + ox.block.rank] = tries + own[0]


@pytest.mark.parametrize("how", ["counts", "stores", "keeps"])
def test_so_is_a_spin_that_does_something_meanwhile(how):
    report = report_of(busy_spin[1, 64], np.zeros(65, np.int32), how)
    assert marks(busy_spin, report) == ["set", "spin"]


@ox.kernel(block=64)
def sum_by_shuffles(out: ox.Mut, n: int):
    if ox.index() >= n:
        return
    group, total = ox.warp.tile(8), 1
    if group.any(True):
        for distance in (4, 2, 1):
            total += group.shuffle_down(total, distance)
    out[ox.index()] = total


def test_a_shuffle_from_a_lane_that_has_returned_is_an_error():
    out = np.zeros(64, np.int32)
    with rt.check():
        sum_by_shuffles[1, 64](out, 48)
        assert out[40] == 8
        with pytest.raises(rt.DeadlockError, match=r"lane 15 .* returned.* thread \(43, 0, 0\)"):
            sum_by_shuffles[1, 64](out, 47)
