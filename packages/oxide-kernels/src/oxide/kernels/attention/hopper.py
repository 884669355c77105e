"""Attention on Hopper's tensor cores, with a producer and two consumers as in the matmul.

A consumer has 64 queries, and goes through the keys a tile at a time. It starts one tile's scores
together with the last one's weighted values, and takes the softmax while those are being made. The
other consumer's products fill the tensor cores meanwhile, and making them take turns gains nothing.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.attention.online import OnlineSoftmax
from oxide.kernels.attention.recomputing import recompute_rows
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.hopper import consumer_index
from oxide.kernels.matmul.outboxes import WARP_ROWS, PromptOutbox, Scatter

CONSUMERS, STAGES = 2, 2
QUERIES = CONSUMERS * ox.Accumulator.rows
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


class Shape(NamedTuple):
    """A tile has this many `keys`, each padded to `dim`. If `causal`, they are `QUERIES`."""

    keys: int
    dim: int
    causal: bool


class Task(NamedTuple):
    """The queries of one head from `top`, which see `steps` tiles of keys."""

    batch: int
    head: int
    top: int
    steps: int


def count_shares(q: Any, causal: bool) -> int:
    """A causal share is a long task with a short one, so that all take the same time."""
    return int(ox.i64(q.shape[0]) * q.shape[1] * divide_up(q.shape[2], QUERIES * (1 + causal)))


def tasks_of_block(q: ox.Array, k: ox.Array, shape: Shape) -> Iterator[Task]:
    tiles, steps = divide_up(q.shape[2], QUERIES), divide_up(k.shape[2], shape.keys)
    for share in range(ox.block_idx.x, count_shares(q, shape.causal), ox.grid_dim.x):
        matrix, early = divmod(share, max(divide_up(tiles, 1 + shape.causal), 1))
        batch, head = divmod(matrix, max(q.shape[1], 1))
        late = tiles - 1 - early
        for turn in range(1 + (shape.causal and late > early)):
            tile = early if turn else late
            yield Task(batch, head, tile * QUERIES, min(steps, tile + 1) if shape.causal else steps)


class Stream:
    """Tiles of one of the three inputs, on their way from the producer to the consumers."""

    def __init__(self, array: ox.Array, stages: int, shape: tuple[int, int]) -> None:
        self.array, self.tiles = array, ox.Tiles(stages, shape, array.dtype)
        self.pipeline = ox.Pipeline(stages, CONSUMERS, ox.warpgroup)

    def load(self, batch: int, head: int, top: int) -> None:
        with self.pipeline.produce(self.tiles[0].nbytes) as (stage, arrival):
            ox.tma.load(self.tiles[stage], self.array, (batch, head, top, 0), arrival)

    @contextmanager
    def next_tile(self) -> Iterator[ox.Tile]:
        with self.pipeline.consume(sync=False) as stage:
            yield self.tiles[stage]


def produce(queries: Stream, keys: Stream, values: Stream, shape: Shape) -> None:
    """The keys go from last to first, so that only a task's first tile needs a mask."""
    group = max(queries.array.shape[1] // max(keys.array.shape[1], 1), 1)
    for batch, head, top, steps in tasks_of_block(queries.array, keys.array, shape):
        keys.load(batch, head // group, (steps - 1) * shape.keys)
        queries.load(batch, head, top)
        for step in range(steps - 1, 0, -1):
            keys.load(batch, head // group, (step - 1) * shape.keys)
            values.load(batch, head // group, step * shape.keys)
        values.load(batch, head // group, 0)


def consume(
    streams: tuple[Stream, Stream, Stream], out: ox.Mut, rate: Any, shape: Shape, by_tma: bool
) -> None:
    queries, keys, values = streams
    consumer = consumer_index(CONSUMERS)
    scores, total = ox.Accumulator(shape.keys), ox.Accumulator(shape.dim)
    results = PromptOutbox(out, total, consumer, CONSUMERS) if by_tma else Scatter(out, None)
    is_finite = True

    for batch, head, top, steps in tasks_of_block(queries.array, keys.array, shape):
        softmax, row = OnlineSoftmax(scores, rate), top + consumer * scores.rows
        total.update(lambda value, row, col: 0)
        with queries.next_tile() as tile:
            mine = tile.band(consumer, scores.rows)
            with keys.next_tile() as some_keys:
                scores.multiply(mine, some_keys.T, False)
                scores.wait()
            softmax.mask(row, (steps - 1) * shape.keys, keys.array.shape[2], shape.causal)
            softmax.weigh()
            weights = scores.rounded(tile.dtype)
            for _ in range(steps - 1):
                with values.next_tile() as some_values:
                    with keys.next_tile() as some_keys:
                        scores.multiply(mine, some_keys.T, False)
                        total.multiply(weights, some_values)
                        scores.wait(pending=1)
                    factors = softmax.weigh()
                    total.wait()
                weights = scores.rounded(tile.dtype)
                total.update_rows(operator.mul, factors)
        with values.next_tile() as some_values:
            total.multiply(weights, some_values)
            total.wait()
        is_finite &= softmax.normalise(total, out.dtype)
        results.put(total, (batch, head), row, 0)
    results.close()
    if not ox.warp.all(is_finite):
        recompute((queries.array, keys.array, values.array), out, consumer, rate, shape)


def recompute(inputs: tuple[Any, ...], out: ox.Mut, consumer: int, rate: Any, shape: Shape) -> None:
    """For a warp: go over its rows of every task again, once its stores have landed."""
    ox.tma.wait()
    ox.fence_async()
    ox.warp.sync()
    q, k, v = inputs
    group = max(q.shape[1] // max(k.shape[1], 1), 1)
    first = consumer * ox.Accumulator.rows + ox.warpgroup.rank // ox.warp.size * WARP_ROWS
    for batch, head, top, _ in tasks_of_block(q, k, shape):
        shared = head // group
        matrices = q[batch, head], k[batch, shared], v[batch, shared], out[batch, head]
        recompute_rows(matrices, top + first, WARP_ROWS, 0, rate, shape.causal)


@ox.kernel(
    block=(1 + CONSUMERS) * ox.warpgroup.size, min_blocks=1, negative_indices=False, fast_math=True
)
def hopper_attention(
    q: ox.Array,
    k: ox.Array,
    v: ox.Array,
    out: ox.Mut,
    rate: ox.f32,
    shape: ox.Const[Shape],
    by_tma: ox.Const[bool],
) -> None:
    """`rate` is the scale times log2(e). With `by_tma`, TMA can write `out`."""
    assert k.shape[2] > 0
    keys, values = (Stream(x, STAGES, (shape.keys, shape.dim)) for x in (k, v))
    streams = Stream(q, 1, (QUERIES, shape.dim)), keys, values
    ox.grid.wait_for_previous()
    if ox.warpgroup.index_in_block() == 0:
        ox.warpgroup.set_registers(PRODUCER_REGISTERS)
        if ox.block.rank == 0:
            produce(*streams, shape)
    else:
        ox.warpgroup.set_registers(CONSUMER_REGISTERS)
        consume(streams, out, rate, shape, by_tma)
