"""Attention for Hopper: persistent and warp-specialised, with TMA and wgmma."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.attention.schedulers import QueryTile, gqa_group, head_at, persistent_tiles
from oxide.kernels.attention.softmax import OnlineSoftmax, recompute_rows
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import WARP_M, Epilogue, EpilogueContext
from oxide.kernels.gemm.pipeline import MAX_REGISTERS, warp_specialize

CONSUMERS, STAGES = 2, 2
TILE_M = CONSUMERS * ox.Accumulator.rows


class Config(NamedTuple):
    """A tile has `tile_n` keys, which must be `TILE_M` if `causal`. Heads are padded to `dim`."""

    tile_n: int
    dim: int
    causal: bool


class TilePipeline:
    """Brings tiles of Q, K or V from the producer to the consumers."""

    def __init__(self, array: ox.Array, stages: int, shape: tuple[int, int]) -> None:
        self.array, self.stages = array, ox.Tiles(stages, shape, array.dtype)
        self.pipeline = ox.Pipeline(stages, CONSUMERS, ox.warpgroup)

    def load(self, batch: int, head: int, row: int) -> None:
        with self.pipeline.produce(self.stages[0].nbytes) as (stage, barrier):
            ox.tma.load(self.stages[stage], self.array, (batch, head, row, 0), barrier)

    @contextmanager
    def next_tile(self) -> Iterator[ox.Tile]:
        with self.pipeline.consume(sync=False) as stage:
            yield self.stages[stage]


@hand_tuned(block=(1 + CONSUMERS) * ox.warpgroup.size, min_blocks=1, fast_math=True)
def attention_sm90(
    q: ox.Array,
    k: ox.Array,
    v: ox.Array,
    out: ox.Mut,
    scale_log2: ox.f32,
    config: ox.Const[Config],
    epilogue_type: type[Epilogue],
) -> None:
    """Warp roles:

    - One thread of warpgroup 0 is the producer. It loads key tiles from last to first, so that only
      the first that a consumer sees needs a mask.
    - Warpgroups 1 and 2 are consumers, with 64 queries each. A consumer issues Q K^T for one key
      tile together with P V for the one before, and computes the softmax while P V runs. The other
      consumer keeps the tensor cores busy meanwhile; ping-pong barriers between them gain nothing.

    There are three pipelines: Q with one stage, and K and V with two each.
    """
    assert k.shape[2] > 0
    tile_n, dim, causal = config
    keys, values = (TilePipeline(x, STAGES, (tile_n, dim)) for x in (k, v))
    queries = TilePipeline(q, 1, (TILE_M, dim))
    tiles = partial(persistent_tiles, q, k, TILE_M, tile_n, causal)

    def produce() -> None:
        group = gqa_group(q, k)
        for batch, head, first_query, key_tiles in tiles():
            keys.load(batch, head // group, (key_tiles - 1) * tile_n)
            queries.load(batch, head, first_query)
            for tile in range(key_tiles - 1, 0, -1):
                keys.load(batch, head // group, (tile - 1) * tile_n)
                values.load(batch, head // group, tile * tile_n)
            values.load(batch, head // group, 0)

    def consume(consumer: int) -> None:
        scores, acc = ox.Accumulator(tile_n), ox.Accumulator(dim)
        context = EpilogueContext(out, lambda at: out[at], GemmConfig(TILE_M, dim), consumer)
        epilogue, is_finite = epilogue_type(context, acc), True
        for batch, head, first_query, key_tiles in tiles():
            softmax, m = OnlineSoftmax(scores, scale_log2), first_query + consumer * scores.rows
            acc.update(lambda value, row, col: 0)
            with queries.next_tile() as q_tile:
                q_rows = q_tile.band(consumer, scores.rows)
                with keys.next_tile() as k_tile:
                    scores.multiply(q_rows, k_tile.T, False)
                    scores.wait()
                softmax.mask(m, (key_tiles - 1) * tile_n, k.shape[2], causal)
                softmax.update()
                weights = scores.rounded(q.dtype)
                for _ in range(key_tiles - 1):
                    with values.next_tile() as v_tile:
                        with keys.next_tile() as k_tile:
                            scores.multiply(q_rows, k_tile.T, False)
                            acc.multiply(weights, v_tile)
                            scores.wait(pending=1)
                        rescale = softmax.update()
                        acc.wait()
                    weights = scores.rounded(q.dtype)
                    acc.update_rows(operator.mul, rescale)
            with values.next_tile() as v_tile:
                acc.multiply(weights, v_tile)
                acc.wait()
            is_finite &= softmax.normalise(acc, out.dtype)
            epilogue.store((batch, head), m, 0)
        epilogue.close()
        if not ox.warp.all(is_finite):
            recompute(consumer, tiles())

    def recompute(consumer: int, work: Iterator[QueryTile]) -> None:
        """A warp goes over its rows of every tile again, once its stores have landed."""
        ox.tma.wait()
        ox.fence_async()
        ox.warp.sync()
        m = consumer * ox.Accumulator.rows + ox.warpgroup.rank // ox.warp.size * WARP_M
        for batch, head, first_query, _ in work:
            matrices = head_at(q, k, v, out, batch, head)
            recompute_rows(matrices, first_query + m, WARP_M, 0, scale_log2, causal)

    warp_specialize(produce, consume, MAX_REGISTERS)
