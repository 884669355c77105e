"""Faults that could hang a GPU or end its context. `test_faults_on_gpu.py` runs this file.

It runs the scenarios that its arguments name on the default device, and prints a line for each.
"""

import faulthandler
import importlib.util
import operator
import sys
import time
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.gemm import sm90
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import TmaStoreEpilogue
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import PersistentScheduler, count_tiles, persistent_grid

HANG_SECONDS = 20
BLOCKS, THREADS, VICTIM = 4, 128, 37
BEYOND = IndexError, "index 64 is out of bounds for axis 0 with length 64"

SCENARIOS = {}
"""By name: a function, and the hardware feature that it needs."""


def scenario(function, name=None, needs=None):
    SCENARIOS[name or function.__name__] = function, needs


def fails(exception, message, needs=None, **options):
    """Makes a scenario of a kernel that takes 64 zeros."""

    def register(function):
        kernel = ox.kernel(block=THREADS, **options)(function)

        def run():
            with pytest.raises(exception, match=message):
                launch_and_wait(kernel.configure(BLOCKS), rt.zeros(64, ox.i32))

        scenario(run, function.__name__, needs)
        return kernel

    return register


def launch_and_wait(launch, *args):
    launch(*args)
    rt.synchronize()


def read(x, fails_if=None):
    """Zero, or a fault. By default it fails in one thread of the first block."""
    return x[len(x) if (ox.grid.rank == VICTIM if fails_if is None else fails_if) else 63]


class Overdrawn(Exception):
    def __init__(self, account, *, amount):
        super().__init__(f"account {account} lacks {amount:.2f}")


@fails(IndexError, r"index 5 .* axis 1 with length 5 .* block \(0, 0, 0\), thread \(37, 0, 0\)")
def shared_index(x):
    ox.shared((3, 5), ox.i32)[0, 5 if ox.grid.rank == VICTIM else 0] = 1


@fails(IndexError, "index -9 is out of bounds for axis 0 with length 8")
def local_index(x):
    x[0] = np.zeros(8, ox.i32)[-9 if ox.grid.rank == VICTIM else x[63]]


@fails(ZeroDivisionError, "by zero")
def division(x):
    x[0] = 100 // (ox.grid.rank - VICTIM)


@fails(Overdrawn, r"account 37 lacks 18\.50")
def own_exception(x):
    if ox.grid.rank == VICTIM:
        raise Overdrawn(ox.grid.rank, amount=ox.grid.rank / 2)


@fails(*BEYOND)
def before_a_block_barrier(x):
    box = ox.shared(THREADS, ox.i32)
    box[ox.block.rank] = read(x)
    ox.block.sync()
    x[0] = ox.block.reduce(operator.add, box[-1 - ox.block.rank])


@fails(*BEYOND)
def before_a_warp_collective(x):
    value = ox.warp.shuffle_xor(read(x), 1)
    ox.warp.sync()
    x[0] = ox.warp.scan(operator.add, value) + ox.warp.ballot(value)


@fails(*BEYOND)
def inside_a_warp_collective(x):
    x[0] = ox.warp.reduce(lambda a, b: a + b + read(x), x[63])


@fails(*BEYOND)
def before_setting_a_flag(x):
    if ox.grid.rank == VICTIM:
        ox.atomic.store(x, 0, read(x) + 1, "release")
    while ox.atomic.load(x, 0, "acquire") == 0:
        pass


@fails(*BEYOND)
def holding_a_lock(x):
    if ox.warp.rank == VICTIM % 32:
        while ox.atomic.exchange(x, 0, 1, "acquire") == 1:
            pass
        x[1] += read(x)
        ox.atomic.store(x, 0, 0, "release")


@fails(*BEYOND)
def before_ending_a_loop_of_barriers(x):
    value = read(x)
    while not ox.block.any(ox.block.rank == VICTIM and value == 0):
        pass


@fails(*BEYOND)
def one_thread_before_grid_sync(x):
    for step in range(50):
        x[0] = read(x, ox.grid.rank == 0 and step == 3)
        ox.grid.sync()


@fails(*BEYOND)
def whole_block_before_grid_sync(x):
    for step in range(50):
        x[0] = read(x, ox.block_idx.x == 1 and step == 3)
        ox.grid.sync()


@ox.kernel(block=THREADS)
def rotate(x, steps: int, fails_at: int):
    for step in range(steps):
        assert step != fails_at or ox.block_idx.x != 1, "injected"
        value = x[ox.grid.rank - VICTIM]
        ox.grid.sync()
        x[ox.grid.rank] = value
        ox.grid.sync()


def assert_rotated(x, steps):
    assert_array_equal(x.to_numpy(), np.roll(np.arange(BLOCKS * THREADS), VICTIM * steps))


@scenario
def another_streams_work_is_whole():
    """It is the same kernel, and on a GPU it is still waiting at barriers long after the fault."""
    steps = 20_000 if rt.default_device().is_gpu else 20
    failing, other = rt.Stream(), rt.Stream()
    spoiled, whole = (rt.asarray(np.arange(BLOCKS * THREADS)) for _ in range(2))
    launch_and_wait(rotate.configure(BLOCKS), whole, 0, -1)

    def fail_beside_the_other():
        rotate.configure(BLOCKS, stream=other)(whole, steps, -1)
        rotate.configure(BLOCKS, stream=failing)(spoiled, steps, 3)
        failing.synchronize()

    with pytest.raises(AssertionError, match="injected"):
        fail_beside_the_other()
    other.synchronize()
    assert_rotated(whole, steps)


@scenario
def kernels_queued_behind_a_fault_are_whole():
    is_gpu = rt.default_device().is_gpu
    x, ones = rt.asarray(np.arange(BLOCKS * THREADS)), rt.full(2**22 if is_gpu else 99, 1, ox.i32)
    matrix = rt.full((1024, 1024) if is_gpu else (8, 8), 1, ox.f16)
    results = []

    def others():
        rotate.configure(BLOCKS)(x, 100, -1)
        results[:] = ok.cumsum(ones), ok.matmul(matrix, matrix)

    def fail_first():
        whole_block_before_grid_sync.configure(BLOCKS)(rt.zeros(64, ox.i32))
        launch_and_wait(others)

    launch_and_wait(others)
    with pytest.raises(IndexError):
        fail_first()
    # The CPU device raises at the launch, so nothing is ever behind its fault.
    assert_rotated(x, 200 if is_gpu else 100)
    assert_array_equal(results[0].to_numpy(), 1 + np.arange(len(ones)))
    assert_array_equal(results[1].to_numpy(), len(matrix))


@fails(ZeroDivisionError, "by zero")
def before_a_warpgroup_barrier(x):
    x[0] = 100 // (ox.grid.rank - VICTIM)
    ox.warpgroup.sync()
    x[1] = x[0]


@fails(*BEYOND, "mbarrier")
def before_an_arrival(x):
    barrier = ox.MBarriers(1, arrivals=THREADS)[0]
    x[0] = read(x)
    barrier.arrive()
    barrier.wait(0)


@fails(AssertionError, "thread 37 is out", "mbarrier")
def skipping_an_arrival(x):
    barrier = ox.MBarriers(1, arrivals=THREADS)[0]
    for phase in range(10):
        is_in = ox.grid.rank != VICTIM or phase != 2
        assert is_in, f"thread {ox.grid.rank} is out"
        if is_in:
            barrier.arrive()
        barrier.wait(phase)
    ox.block.sync()


@fails(*BEYOND, "mbarrier")
def running_off_the_end_in_a_search(x):
    barrier = ox.MBarriers(1, arrivals=THREADS)[0]
    at = 0
    while ox.grid.rank == VICTIM and x[at] == 0:
        at += 1
    barrier.arrive()
    barrier.wait(0)


@fails(ValueError, "must not be zero", "mbarrier")
def a_range_with_no_step(x):
    barrier = ox.MBarriers(1, arrivals=THREADS)[0]
    for at in range(8, 0, x[63] - (ox.grid.rank != VICTIM)):
        ox.atomic.add(x, at, 1)
    barrier.arrive()
    barrier.wait(0)


@fails(*BEYOND, "mbarrier")
def polling_before_an_arrival(x):
    barrier = ox.MBarriers(1, arrivals=THREADS)[0]
    if ox.grid.rank == VICTIM:
        ox.atomic.store(x, 0, read(x))
    while ox.block.rank == 0 and ox.atomic.load(x, 0) == 0:
        pass
    barrier.arrive()
    barrier.wait(0)


@fails(IndexError, "index 2 is out of bounds for axis 0 with length 2", "tma")
def copying_with_a_barrier_that_is_not_there(x):
    barriers, buffers = ox.MBarriers(2), ox.shared((2, 64), ox.i32)
    if ox.block.rank == 0:
        for stage in range(2):
            barrier = barriers[stage * (2 if ox.block_idx.x == 0 else 1)]
            barrier.arrive(expect_bytes=256)
            ox.tma.load_run(buffers[stage], x, barrier)
    for stage in range(2):
        barriers[stage].wait(0)


@fails(*BEYOND, "cluster", cluster=2)
def before_a_cluster_barrier(x):
    for _ in range(3):
        x[0] = read(x)
        ox.cluster.sync()


def neighbour(cells):
    return ox.cluster.remote(cells, 1 - ox.cluster.block_rank)


@fails(IndexError, "no block of rank 2", "cluster", cluster=2)
def visiting_a_block_that_is_not_there(x):
    cells = ox.shared(1, ox.i32)
    ox.cluster.sync()
    ox.atomic.store(ox.cluster.remote(cells, 2 if ox.grid.rank == VICTIM else 1), 0, 1)
    ox.cluster.sync()


@fails(ValueError, "step 9", "cluster", cluster=2)
def in_every_thread_between_arrival_and_wait(x):
    cells = ox.shared(THREADS, ox.i32)
    for step in range(len(x)):
        ox.cluster.arrive()
        if step == 9:
            raise ValueError(f"step {step}")
        ox.cluster.wait()
        neighbour(cells)[ox.block.rank] = step
    ox.cluster.sync()


@fails(AssertionError, "injected", "cluster", cluster=2)
def before_setting_a_flag_that_another_block_polls(x):
    flag = ox.shared(1, ox.i32)
    ox.atomic.store(flag, 0, 0)
    ox.cluster.sync()
    if ox.cluster.rank == VICTIM:
        assert x[0], "injected"
    while not ox.atomic.load(neighbour(flag), 0):
        pass
    ox.cluster.sync()


@fails(AssertionError, "injected", "cluster", cluster=2)
def skipping_the_last_cluster_barrier(x):
    cells = ox.shared(THREADS, ox.i32)
    ox.cluster.sync()
    stays = x[0] + ox.cluster.block_rank
    assert stays, "injected"
    if stays:
        for step in range(100_000):
            ox.atomic.store(neighbour(cells), ox.block.rank, step)
        ox.cluster.sync()


@fails(*BEYOND)
def before_a_named_barrier(x):
    barrier = ox.NamedBarrier(THREADS)
    for _ in range(3):
        x[0] = read(x)
        barrier.sync()


def stream_through_a_cluster(x, before_release):
    buffers, pipeline = ox.shared((2, 64), ox.i32), ox.Pipeline(2, 1, multicast=True)
    for step in range(len(x)):
        if ox.block.rank == 0:
            with pipeline.produce(256) as (stage, barrier):
                ox.tma.load_run(buffers[stage], x, barrier)
        if before_release(step) and ox.block.rank == VICTIM:
            with pipeline.consume():
                pass
    ox.cluster.sync()


@fails(AssertionError, "injected", "cluster", cluster=2)
def skipping_a_release_in_a_cluster(x):
    def is_awake(step):
        awake = ox.grid.rank != VICTIM or step < 5
        assert awake, "injected"
        return awake

    stream_through_a_cluster(x, is_awake)


@fails(ValueError, "step 9", "cluster", cluster=2)
def in_every_thread_with_copies_in_flight(x):
    def is_early(step):
        if step == 9:
            raise ValueError(f"step {step}")
        return True

    stream_through_a_cluster(x, is_early)


INJECTION = np.zeros(2, np.int64)
"""The warpgroup that fails, and whether it then leaves out a tile."""


class FailingScheduler(PersistentScheduler):
    def tiles(self):
        for number, work in enumerate(super().tiles()):
            is_hit = (ox.block_idx.x, ox.warpgroup.index_in_block(), number) == (1, INJECTION[0], 1)
            assert not is_hit, "injected"
            if not (is_hit and INJECTION[1]):
                yield work


def in_the_matmul(warpgroup, skips, multicast):
    device = rt.default_device()
    rows, cols, blocks = (4096, 4096, device.sm_count) if device.is_gpu else (512, 256, 2)
    depth = 512 if device.is_gpu else 64
    a, b = rt.full((rows, depth), 1, ox.bf16), rt.full((depth, cols), 1, ox.bf16)
    config, c = GemmConfig(128, 256, multicast), rt.empty((rows, cols), ox.bf16)
    grid = persistent_grid(count_tiles(c, config.cluster_tile), config, blocks)
    launch = sm90.kernel_for(config).configure(grid)
    settings = config, partial(TmaLoader, "CC"), FailingScheduler, TmaStoreEpilogue
    INJECTION[:] = warpgroup, skips
    with pytest.raises(AssertionError, match=r"injected .* block \(1, 0, 0\)"):
        launch_and_wait(launch, a, b, c, *settings)
    INJECTION[:], c = -1, rt.zeros((rows, cols), ox.bf16)
    launch(a, b, c, *settings)
    assert (c.to_numpy().astype(np.float32) == depth).all()


for multicast in (1, 2):
    for skips in (False, True):
        for warpgroup, role in enumerate(["producer", "consumer"]):
            name = f"matmul_{role}{'_skipping_a_tile' * skips}{'_in_a_cluster' * (multicast > 1)}"
            scenario(partial(in_the_matmul, warpgroup, skips, multicast), name, "wgmma")


def assert_usable(torch):
    x = rt.asarray(np.arange(BLOCKS * THREADS))
    rotate.configure(BLOCKS)(x, 2, -1)
    assert_rotated(x, 2)
    if torch is not None:
        tensor = torch.arange(BLOCKS * THREADS, device="cuda")
        rotate.configure(BLOCKS)(tensor, 1, -1)
        assert (tensor * 2)[VICTIM + 5].item() == 10


def main(names):
    has_torch = rt.default_device().is_gpu and importlib.util.find_spec("torch")
    torch = importlib.import_module("torch") if has_torch else None
    assert_usable(torch)
    for name in names:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        start, outcome = time.perf_counter(), "ok"
        try:
            SCENARIOS[name][0]()
        except (Exception, pytest.fail.Exception) as error:
            outcome = " ".join(f"{type(error).__name__}: {error}".split())
        # This ends the process if the context is lost, and the rest run in a new one.
        assert_usable(torch)
        print(f"{name}\t{outcome}\t{time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
