"""The CPU device reports threads that would wait for ever, and only those."""

import inspect
import re

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


def split_warp(flag: ox.Mut):
    if ox.block.rank < 8:
        ox.warp.sync()  # 8 wait
    else:
        ox.block.sync()  # 120 wait


def missing_arrival(flag: ox.Mut):
    barrier = ox.MBarriers(1, arrivals=129)[0]
    barrier.arrive()
    barrier.wait(0)  # 128 wait


def missing_bytes(flag: ox.Mut):
    barrier = ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        barrier.arrive(expect_bytes=16)
    barrier.wait(0)  # 128 wait


def polled_for_ever(flag: ox.Mut):
    barrier = ox.MBarriers(1)[0]
    while not barrier.test(0):  # 128 wait
        pass


def never_released(flag: ox.Mut):
    pipeline = ox.Pipeline(2, consumers=1)
    if ox.block.rank == 0:
        for _ in range(3):
            with pipeline.produce(0):  # 1 wait
                pass


def short_warpgroup(flag: ox.Mut):
    if ox.block.rank > 0:
        ox.warpgroup.sync()  # 127 wait


def flag_never_set(flag: ox.Mut):
    if ox.block.rank == 0:
        while ox.atomic.load(flag, 0) == 0:  # 1 wait
            pass
    ox.block.sync()  # 127 wait


def lock_never_released(flag: ox.Mut):
    while ox.atomic.exchange(flag, 0, 1) == 1:  # 127 wait
        pass


def on_cpu(function, flag):
    ox.kernel(block=128)(function).configure(1, device=rt.device("cpu"))(flag)


@pytest.mark.parametrize(
    "function",
    [
        split_warp,
        missing_arrival,
        missing_bytes,
        polled_for_ever,
        never_released,
        short_warpgroup,
        flag_never_set,
        lock_never_released,
    ],
)
def test_the_report_counts_the_threads_at_each_line(function):
    with pytest.raises(rt.DeadlockError) as caught:
        on_cpu(function, np.zeros(1, np.int32))
    lines, first = inspect.getsourcelines(function)
    marks = {n: re.search(r"# (\d+) wait", line) for n, line in enumerate(lines, first)}
    reported = re.findall(r"test_deadlocks\.py:(\d+) in \w+: (\d+) thread", str(caught.value))
    assert dict(reported) == {str(n): mark[1] for n, mark in marks.items() if mark}


def test_a_wait_that_gives_up_is_no_deadlock():
    def patient(flag: ox.Mut):
        tries = 0
        while ox.atomic.load(flag, 0) == 0 and tries < 1000:
            tries += 1
        ox.atomic.add(flag, 1, tries)

    flag = np.zeros(2, np.int32)
    on_cpu(patient, flag)
    assert flag[1] == 128 * 1000


def test_a_wait_for_a_slow_thread_is_no_deadlock():
    def slow(flag: ox.Mut):
        if ox.block.rank >= 96:
            for _ in range(1000):
                ox.warp.sync()
            ox.atomic.store(flag, 0, 1)
        while ox.atomic.load(flag, 0) == 0:
            pass
        ox.atomic.add(flag, 1, 1)

    flag = np.zeros(2, np.int32)
    on_cpu(slow, flag)
    assert flag[1] == 128
