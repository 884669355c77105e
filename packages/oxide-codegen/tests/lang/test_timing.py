"""Sleep and clocks."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

CLOCKS = pytest.mark.parametrize("clock", [ox.clock, ox.global_timer])
ZERO = np.zeros(1, np.int32)


@ox.kernel(block=64)
def back_off(flag: ox.Mut, is_set: bool):
    delay = 8
    if ox.block.rank == 63 and is_set:
        for _ in range(2000):
            ox.nanosleep(10)
        ox.atomic.store(flag, 0, 1)
    while ox.atomic.load(flag, 0) == 0:
        for _ in range(2000 if ox.block.rank == 0 else 1):
            ox.nanosleep(delay)
        delay += 1
    ox.atomic.add(flag, 1, 1)


def test_a_spin_loop_that_sleeps_ends_when_its_flag_is_set():
    flag = np.zeros(2, np.int32)
    back_off[1, 64](flag, True)
    assert flag[1] == 64


@ox.kernel(block=64)
def sleep_for_ever(flag: ox.Mut, is_set: bool):
    while flag[0] == 0:
        ox.nanosleep(100)


@pytest.mark.parametrize("kernel", [back_off, sleep_for_ever])
def test_one_whose_flag_is_never_set_is_a_deadlock(kernel):
    with pytest.raises(rt.DeadlockError, match="64 thread"):
        kernel.configure(1, device=rt.device("cpu"))(np.zeros(2, np.int32), False)


@ox.kernel
def take_turns(count: ox.Mut, order: ox.Disjoint):
    i = ox.index()
    for turn in range(3):
        order[i, turn] = ox.atomic.add(count, 0, 1)
        ox.nanosleep(2**40 if turn else -1)


def test_on_the_cpu_device_others_run_meanwhile():
    order = np.zeros((4, 3), np.int32)
    take_turns.configure(1, 4, device=rt.device("cpu"))(np.zeros(1, np.int32), order)
    assert (order.max(axis=0)[:-1] < order.min(axis=0)[1:]).all()


def test_sleep_is_no_barrier():
    @ox.kernel
    def hopeful(x: ox.Mut):
        if ox.block.rank == 0:
            x[0] = 1
        ox.nanosleep(1000)
        if ox.block.rank == 1:
            x[1] = x[0]

    with rt.check(), pytest.raises(rt.RaceError):
        hopeful[1, 2](np.zeros(2))


@ox.kernel
def read_times(clock, times: ox.Disjoint):
    i = ox.index()
    times[i, 0], times[i, 1] = clock(), clock()
    while ox.atomic.load(ZERO, 0) == 0 and clock() < times[i, 1] + 3_000_000:
        ox.nanosleep(100)
    times[i, 2] = clock()


@CLOCKS
def test_a_clock_never_goes_back_and_a_wait_for_it_is_no_deadlock(clock):
    times = np.zeros((2, 3), np.int64)
    read_times[1, 2](clock, times)
    assert (np.diff(times) >= [0, 3_000_000]).all()


@CLOCKS
def test_no_reading_is_merged_or_hoisted(clock):
    @ox.kernel
    def read(out: ox.Disjoint):
        i = ox.index()
        out[i] = -clock() + clock()

    @ox.kernel
    def watch(out: ox.Disjoint):
        start, passes = clock(), 1
        while clock() == start:
            passes += 1
        out[ox.index()] = passes

    register = "%clock64" if clock is ox.clock else "%globaltimer"
    assert read.compile(ox.spec(ox.i64), target="sm_90a").ptx.count(register) == 2
    out = np.zeros(1, np.int64)
    watch[1, 1](out)
    assert out[0] >= 1


def test_a_duration_is_an_integer():
    @ox.kernel
    def run():
        ox.nanosleep(0.5)

    with pytest.raises(ox.CompileError, match="integer"):
        run.compile(target="cpu")
