"""TMA in one to five dimensions, its reductions, its runs, and its copies across a cluster."""

import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

from .matrices import cells

pytestmark = [pytest.mark.usefixtures("assembled"), pytest.mark.needs("tma")]


def numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def fetched(memory, nbytes, x, corner):
    arrival = ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        ox.tma.prefetch(x, corner, memory)
        arrival.arrive(expect_bytes=nbytes)
        ox.tma.load(memory, x, corner, arrival)
    arrival.wait(0)
    return memory


def finish():
    ox.tma.commit()
    ox.tma.wait()


def window(x, corner, shape):
    shape = (1,) * (x.ndim - len(shape)) + shape
    return x[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]


@pytest.mark.parametrize(
    ("shape", "box", "corner", "to"),
    [
        ((100,), (12,), (92,), (4,)),
        ((9, 20), (4, 8), (-1, 16), (7, 0)),
        ((5, 6, 16), (3, 2, 8), (3, -1, -4), (0, 5, 12)),
        ((3, 4, 5, 12), (2, 12), (2, 1, 4, 0), (1, 3, 0, 8)),
        ((3, 2, 4, 3, 8), (2, 2, 3, 2, 4), (2, 0, -1, 1, 4), (0, 1, 2, 2, 0)),
    ],
)
def test_a_box_goes_in_and_out_of_a_shared_array(shape, box, corner, to):
    @ox.kernel(block=32)
    def move(x: ox.Array, corner, to, seen: ox.Mut, out: ox.Mut):
        memory = fetched(ox.shared(box, x.dtype), math.prod(box) * x.itemsize, x, corner)
        ox.block.sync()
        for i in ox.block.stride(memory.size):
            seen[i] = memory.reshape(-1)[i]
        if ox.block.rank == 0:
            ox.tma.store(out, to, memory)
            finish()

    x, seen, out = numbers(shape, "f4"), np.ones(math.prod(box), "f4"), np.full(shape, -1, "f4")
    move[1, 32](x, corner, to, seen, out)
    loaded = window(np.pad(x, (4, 12)), np.add(corner, 4), box)
    assert_array_equal(seen, loaded.ravel())
    expected = np.pad(np.full(shape, -1, "f4"), (0, 12))
    window(expected, to, box)[:] = loaded
    assert_array_equal(out, window(expected, (0,) * x.ndim, shape))


@pytest.mark.parametrize(("order", "line_bytes"), [("C", 128), ("F", 64), ("C", 32), ("F", 16)])
def test_a_tile_is_a_part_of_one_head_of_one_batch(order, line_bytes):
    @ox.kernel(block=64)
    def read(x: ox.Array, batch: int, head: int, out: ox.Mut):
        heads = x.transpose(0, 2, 1, 3) if order == "C" else x.transpose(0, 2, 3, 1)
        tile = ox.Tiles(2, (64, 64), x.dtype, order, ox.Swizzle(line_bytes))[1]
        fetched(tile, tile.nbytes, heads, (batch, head, 8, 16))
        for at in cells(tile):
            out[at] = tile[at]

    x, out = numbers((2, 70, 3, 72), ox.bf16), np.ones((64, 64), ox.bf16)
    read[1, 64](x, 1, 2, out)
    matrix = x[1, :, 2] if order == "C" else x[1, :, 2].T
    assert_array_equal(out, np.pad(matrix, (0, 64))[8:72, 16:80])


def test_a_box_that_is_not_aligned_in_shared_memory_raises():
    @ox.kernel(block=32)
    def read(x: ox.Array, stage: int, out: ox.Mut):
        out[ox.block.rank] = fetched(ox.shared((4, 16), x.dtype)[stage], 64, x, (0,))[3]

    x, out = numbers(16, "f4"), np.zeros(32, "f4")
    with pytest.raises(ValueError, match="multiple of 128"):
        read[1, 32](x, 1, out)
    read[1, 32](x, 2, out)
    assert (out == x[3]).all()


def test_each_shared_array_is_placed_where_a_box_may_start():
    @ox.kernel(block=4)
    def read(x: ox.Array, out: ox.Mut):
        boxes = ox.shared(4, x.dtype), ox.shared(12, x.dtype), ox.shared(4, x.dtype)
        for n in ox.unroll(range(3)):
            out[n, ox.block.rank] = fetched(boxes[n], 4 * boxes[n].size, x, (4 * n,))[ox.block.rank]

    x, out = numbers(16, "f4"), np.zeros((3, 4), "f4")
    read[1, 4](x, out)
    assert_array_equal(out.ravel(), x[:12])


BITS, HALVES = [ox.i32, ox.u32, ox.u64], [ox.f16, ox.bf16]
BITWISE = {operator.and_: np.bitwise_and, operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor}
REDUCTIONS = [
    *[(operator.add, np.add, dtype) for dtype in [*BITS, *HALVES, ox.f32]],
    *[(min, np.minimum, dtype) for dtype in [*BITS, *HALVES, ox.i64]],
    *[(max, np.maximum, dtype) for dtype in [*BITS, *HALVES, ox.i64]],
    *[(op, reference, dtype) for op, reference in BITWISE.items() for dtype in BITS],
]


@ox.kernel(block=32)
def combine(op: ox.Const[object], x: ox.Array, box: ox.Mut, run: ox.Mut):
    memory = fetched(ox.shared((2, 16), x.dtype), 32 * x.itemsize, x, (ox.block_idx.x, 0, 0))
    if ox.block.rank == 0:
        ox.tma.reduce(op, box, (0, 0), memory)
        ox.tma.reduce_run(op, run, memory[1])
        finish()


@pytest.mark.parametrize(("op", "reference", "dtype"), REDUCTIONS)
def test_blocks_reduce_into_one_box_and_one_run(op, reference, dtype):
    x = (numbers((6, 2, 16), int) - 50).astype(dtype)
    box, run = x[5].copy(), x[5, 1].copy()
    combine[5, 32](op, x, box, run)
    assert_array_equal(box, reference.reduce(x, dtype=dtype))
    assert_array_equal(run, box[1])


@pytest.mark.parametrize("op", BITWISE)
def test_only_a_bulk_copy_of_i64_has_bitwise_reductions(op):
    @ox.kernel(block=1)
    def combine_run(x: ox.Array, run: ox.Mut):
        ox.tma.reduce_run(op, run, fetched(ox.shared(16, x.dtype), 128, x, (0,)))
        finish()

    x = numbers((2, 2, 16), ox.i64) - 50
    run = x[0, 0].copy()
    combine_run[1, 1](x[1, 0], run)
    assert_array_equal(run, op(x[0, 0], x[1, 0]))
    with pytest.raises(ox.CompileError, match="uint64, not on int64"):
        combine[1, 32](op, x, x[0].copy(), run)


@pytest.mark.parametrize(("op", "reference"), [(min, np.fmin), (max, np.fmax)])
def test_min_and_max_prefer_a_number_to_a_nan(op, reference):
    x = numbers((3, 2, 16), ox.f16)
    x[0, :, 0] = x[2, :, 1] = x[:, :, 2] = np.nan
    box, run = x[2].copy(), x[2, 1].copy()
    combine[2, 32](op, x, box, run)
    assert_array_equal(box, reference.reduce(x))
    assert_array_equal(run, box[1])


@pytest.mark.parametrize("dtype", [ox.f64, ox.i64])
def test_a_bulk_store_and_a_bulk_reduction(dtype):
    @ox.kernel(block=1)
    def double(x: ox.Array, start: int, out: ox.Mut):
        memory = fetched(ox.shared(16, x.dtype), 128, x, (0,))
        ox.tma.store_run(out[start : start + 16], memory)
        finish()
        ox.tma.reduce_run(operator.add, out[2:18], memory)
        finish()

    x, out = numbers(16, dtype), np.zeros(20, dtype)
    with pytest.raises(ValueError, match="16-byte"):
        double[1, 1](x, 1, np.zeros(20, dtype))
    double[1, 1](x, 2, out)
    assert_array_equal(out, np.pad(2 * x, 2))


@pytest.mark.parametrize("as_run", [False, True])
def test_a_load_fills_the_blocks_of_one_column_of_a_cluster(as_run):
    @ox.kernel(block=32, cluster=(2, 2))
    def share(x: ox.Array, out: ox.Mut):
        memory, arrival, rank = ox.shared(32, x.dtype), ox.MBarriers(1)[0], ox.cluster.block_rank
        if ox.block.rank == 0:
            arrival.arrive(expect_bytes=128)
            if rank < 2 and as_run:
                ox.tma.load_run(memory, x[rank], arrival, multicast=(rank, rank + 2))
            elif rank < 2:
                ox.tma.load(memory, x, (rank, 0), arrival, multicast=(rank, rank + 2))
        arrival.wait(0)
        out[rank, ox.block.rank] = memory[ox.block.rank]
        ox.cluster.sync()

    x, out = numbers((2, 32), "i4"), np.zeros((4, 32), "i4")
    share.configure((2, 2))(x, out)
    assert_array_equal(out, x[[0, 1, 0, 1]])


@ox.kernel(block=32, cluster=4)
def pass_on(x: ox.Array, distance: int, out: ox.Mut):
    mine, theirs, arrival = ox.shared(32, x.dtype), ox.shared(32, x.dtype), ox.MBarriers(1)[0]
    mine[ox.block.rank] = x[ox.index()]
    ox.fence_async()
    ox.block.sync()
    if ox.block.rank == 0:
        to = (ox.cluster.block_rank + distance) % 4 if distance < 4 else distance
        arrival.arrive(expect_bytes=128, block=to)
        ox.tma.send_run(theirs, mine, arrival, to)
    arrival.wait(0)
    out[ox.index()] = theirs[ox.block.rank]
    ox.cluster.sync()


def test_a_bulk_copy_is_sent_to_the_next_block_with_an_arrival_there():
    x, out = numbers(256, "i4"), np.zeros(256, "i4")
    for distance, error in [(0, ValueError), (4, IndexError)]:
        with pytest.raises(error):
            pass_on.configure(8)(x, distance, out)
    pass_on.configure(8)(x, 1, out)
    assert_array_equal(out.reshape(2, 4, 32), np.roll(x.reshape(2, 4, 32), 1, axis=1))


def test_an_array_that_no_tensor_map_can_describe_is_refused_before_the_launch():
    @ox.kernel(block=32)
    def read(x: ox.Array):
        fetched(ox.shared((2, 4), x.dtype), 32, x, (0, 0, 0))

    with pytest.raises(rt.LaunchError, match="axis 1 has a stride of 24 bytes"):
        read[1, 32](rt.zeros((4, 2, 6), ox.f32))


def load(memory, x, corner=(0, 0), **options):
    ox.tma.load(memory, x, corner, ox.MBarriers(1)[0], **options)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: load(ox.shared((2, 2, 4), ox.f32), x), "at least as many axes"),
        (lambda x: load(ox.shared((2, 3), ox.f32), x), "not 12 bytes"),
        (lambda x: load(ox.shared((2, 260), ox.f32), x), "at most 256"),
        (lambda x: load(ox.shared((4, 8), ox.f32)[:, :4], x), "contiguous shared array"),
        (lambda x: load(np.zeros((4, 8), ox.f32), x), "contiguous shared array"),
        (lambda x: load(ox.shared(4, ox.f32), x, (0,)), "each of 2 axes"),
        (lambda x: load(ox.shared(4, ox.f32), x, multicast=len(x) > 1), "must be a constant"),
        (lambda x: load(ox.shared(4, ox.f32), x, multicast=()), "at least one block"),
        (lambda x: ox.tma.reduce(min, x, (0, 0), ox.shared(4, ox.f32)), "not on float32"),
        (lambda x: ox.tma.reduce(operator.mul, x, (0, 0), ox.shared(4, ox.f32)), "reduces with"),
        (lambda x: ox.tma.store_run(x[0], x[1]), "from a 1-d shared array"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Mut):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32, 2, order="C"), target="sm_90a")
