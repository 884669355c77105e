"""Another block's shared memory, and the halves of the cluster's barrier."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

needs_clusters = pytest.mark.needs("cluster")


def pass_round(x: ox.Array, out: ox.Mut):
    """Reads the next block's tile in several ways, and writes to that of the one before."""
    tile, inbox, i = ox.shared((4, 32), x.dtype), ox.shared(128, x.dtype), ox.block.rank
    me, blocks, row = ox.cluster.block_rank, ox.cluster.blocks, out[ox.cluster.index()]
    tile[:, i] = x[ox.cluster.index(), me, :, i]
    ox.cluster.sync()
    theirs = ox.cluster.remote(tile, (me + 1) % blocks)
    row[me, 0, :, i] = theirs[:, -1 - i]
    row[me, 1, :, i] = ox.cluster.remote(tile[::-1].T, (me + 1) % blocks)[i]
    vector = ox.load_vector(theirs.reshape(128), 4 * i, 4)
    ox.store_vector(ox.cluster.remote(inbox, (me - 1) % blocks), 4 * i, vector)
    ox.cluster.sync()
    row[me, 2, :, i] = inbox.reshape(4, 32)[:, i]


@pytest.mark.parametrize(
    ("cluster", "grid", "dtype"),
    [
        (1, 2, ox.f32),
        pytest.param(4, 8, ox.f32, marks=needs_clusters),
        pytest.param((2, 3), (2, 6), ox.i16, marks=needs_clusters),
    ],
    ids=str,
)
def test_a_remote_array_is_an_ordinary_one(cluster, grid, dtype):
    x = np.random.default_rng(0).integers(0, 999, (2, np.prod(cluster), 4, 32)).astype(dtype)
    out = np.zeros((*x.shape[:2], 3, 4, 32), dtype)
    ox.kernel(block=32, cluster=cluster)(pass_round).configure(grid)(x, out)
    following = np.roll(x, -1, axis=1)
    expected = following[..., ::-1], following[:, :, ::-1], np.roll(x, -2, axis=1)
    assert_array_equal(out, np.stack(expected, axis=2))


@needs_clusters
def test_remote_vectors_are_single_instructions():
    x, out = np.zeros((1, 2, 4, 32), ox.f32), np.zeros((1, 2, 3, 4, 32), ox.f32)
    ptx = ox.kernel(block=32, cluster=2)(pass_round).compile(x, out, target="sm_90a").ptx
    assert "ld.shared::cluster.v" in ptx
    assert "st.shared::cluster.v" in ptx


@needs_clusters
@pytest.mark.parametrize("dtype", [ox.u32, ox.i64, ox.f16, ox.bf16, ox.f32, ox.f64])
def test_a_histogram_spread_over_a_cluster(dtype):
    @ox.kernel(block=32, cluster=4)
    def histogram(x: ox.Array, out: ox.Mut):
        bins, i = ox.dynamic_shared(dtype).reshape(2, 32), ox.block.rank
        bins[:, i] = 0
        ox.cluster.sync()
        for at in ox.cluster.stride(len(x)):
            owner = ox.cluster.remote(bins, x[at] // 32)
            ox.atomic.add(owner, (0, x[at] % 32), 1, scope="cluster")
            ox.atomic.max(owner, (1, x[at] % 32), at % 199, order="acq_rel")
        ox.cluster.sync()
        out[:, ox.cluster.rank] = bins[:, i]

    x, out = np.random.default_rng(1).integers(0, 128, 2000), np.zeros((2, 128), dtype)
    histogram.configure(4, shared_bytes=64 * out.itemsize)(x, out)
    greatest = np.zeros(128)
    np.maximum.at(greatest, x, np.arange(2000) % 199)
    assert_array_equal(out.astype(float), [np.bincount(x, minlength=128), greatest])


@needs_clusters
@pytest.mark.parametrize("dtype", [ox.i32, ox.i64, ox.u64])
def test_no_update_is_lost_when_a_whole_cluster_contends(dtype):
    atomic = ox.atomic
    updates = [atomic.add, atomic.min, atomic.max, atomic.and_, atomic.or_, atomic.xor]
    references = [np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor]

    @ox.kernel(block=32, cluster=4)
    def contend(x: ox.Array, out: ox.Mut, taken: ox.Mut):
        cells = ox.shared(7, dtype)
        if ox.block.rank < 7:
            cells[ox.block.rank] = out[ox.block.rank]
        ox.cluster.sync()
        for n, update in ox.unroll(enumerate([*updates, atomic.exchange])):
            old = update(ox.cluster.remote(cells, 2), n, x[n, ox.cluster.rank])
        taken[ox.cluster.rank] = old
        ox.cluster.sync()
        if ox.cluster.block_rank == 2 and ox.block.rank < 7:
            out[ox.block.rank] = cells[ox.block.rank]

    limits, random = np.iinfo(dtype), np.random.default_rng(2)
    x = random.integers(limits.min, limits.max, (7, 129), dtype)
    x[4] = dtype(1) << (np.arange(129) % limits.bits).astype(dtype)
    x[3] = ~x[4]
    out, taken = x[:, 128].copy(), np.zeros(128, dtype)
    contend.configure(4)(x, out, taken)
    assert list(out[:6]) == [f.reduce(x[n], dtype=dtype) for n, f in enumerate(references)]
    assert sorted([*taken, out[6]]) == sorted(x[6])


@pytest.mark.parametrize("blocks", [1, pytest.param(2, marks=needs_clusters)])
def test_the_rank_is_checked(blocks):
    @ox.kernel(block=32, cluster=blocks)
    def visit(rank: int):
        cells = ox.shared(64, ox.i32)
        ox.cluster.sync()
        ox.cluster.remote(cells, rank)[ox.cluster.rank] = 1
        ox.cluster.sync()

    for rank in (-1, blocks):
        with pytest.raises(IndexError, match=f"no block of rank {rank}"):
            visit.configure(blocks)(rank), rt.synchronize()


@needs_clusters
@pytest.mark.parametrize("blocks", [1, 3])
def test_the_wait_may_come_a_pass_after_the_arrival(blocks):
    @ox.kernel(block=48, cluster=blocks)
    def rotate(out: ox.Disjoint, steps: int):
        cell, i, value = ox.shared(48, ox.i64), ox.block.rank, int(ox.index())
        following = ox.cluster.remote(cell, (ox.cluster.block_rank + 1) % blocks)
        ox.cluster.arrive()
        for _ in range(steps):
            ox.cluster.wait()
            cell[i] = value
            # Each warp in its own way.
            if i < 32:
                ox.cluster.sync()
            else:
                ox.cluster.arrive()
                ox.cluster.wait()
            value = following[i - 1]
            ox.cluster.arrive()
        ox.cluster.sync()
        out[ox.index()] = value

    out = np.zeros((2, blocks, 48), np.int64)
    rotate.configure(2 * blocks)(out.reshape(-1), 5)
    assert_array_equal(out, np.roll(np.arange(out.size).reshape(out.shape), (-5, 5), (1, 2)))


@needs_clusters
def test_a_wait_needs_an_arrival():
    @ox.kernel(block=32, cluster=2)
    def wait(arrives: bool):
        if arrives:
            ox.cluster.arrive()
        ox.cluster.wait()

    wait.configure(2)(True)
    with pytest.raises(rt.DeadlockError, match="needs an `arrive"):
        wait.configure(2)(False), rt.synchronize()


@pytest.mark.parametrize(
    ("misuse", "blocks", "target", "message"),
    [
        (lambda x: ox.cluster.sync(), 2, "sm_80", "cluster.*sm_80|sm_80.*cluster"),
        (lambda x: ox.cluster.arrive(), 1, "sm_89", "cluster, which sm_89 lacks"),
        (lambda x: ox.cluster.remote(x, 0), 2, "sm_90a", "not global ones"),
        (lambda x: ox.cluster.remote(np.zeros(2), 0), 1, "cpu", "not local ones"),
        (lambda x: ox.cluster.remote(ox.shared(1, int), 0.5), 2, "cpu", "TypeError"),
    ],
)
def test_misuse_is_refused(misuse, blocks, target, message):
    @ox.kernel(cluster=blocks)
    def run(x: ox.Mut):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32), target=target)


@needs_clusters
def test_only_a_kernel_that_a_fault_could_end_unevenly_has_the_exit_guard():
    @ox.kernel(block=32, cluster=2)
    def visit(x: ox.Mut, may_skip: ox.Const[bool]):
        cells = ox.shared(32, ox.i32)
        ox.cluster.sync()
        ox.cluster.remote(cells, 1 - ox.cluster.block_rank)[ox.block.rank] = 1
        if not may_skip or x[ox.block_idx.x]:
            ox.cluster.sync()

    plain, guarded = (visit.compile(ox.spec(ox.i32), s, target="sm_90a").ptx for s in (False, True))
    assert "%clock" not in plain
    assert guarded.index("%clock") < guarded.index("st.shared::cluster") < guarded.rindex("DELAY")
