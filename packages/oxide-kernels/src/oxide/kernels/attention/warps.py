"""Attention for the tensor cores of sm_80 and later. Each warp has 16 queries in its registers."""

import operator
from typing import Any

import oxide.lang as ox
from oxide.kernels.attention.online import OnlineSoftmax
from oxide.kernels.attention.places import place_of_block
from oxide.kernels.attention.recomputing import recompute_rows
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.matmul.outboxes import scatter

WARPS, ROWS, KEYS, STEP = 4, 16, 64, 16
QUERIES = WARPS * ROWS


@ox.kernel(block=WARPS * ox.warp.size, min_blocks=2, negative_indices=False, fast_math=True)
def warp_attention(
    q: ox.Array,
    k: ox.Array,
    v: ox.Array,
    out: ox.Mut,
    rate: ox.f32,
    dim: ox.Const[int],
    causal: ox.Const[bool],
) -> None:
    """Heads are padded to `dim`. `rate` is the scale times log2(e)."""
    (q, k, v, out), top = place_of_block(q, k, v, out, QUERIES)
    tiles = ox.Tiles(2, (KEYS, dim), q.dtype)
    keys, values, row = tiles[0], tiles[1], ox.warp.index_in_block() * ROWS

    def fetch(tile: ox.Tile, matrix: Any, first: int) -> None:
        ox.cp_async.load(tile, matrix, (first, 0))
        ox.cp_async.commit()

    def receive() -> None:
        """The tile that was fetched is then there, and the other is free."""
        ox.cp_async.wait()
        ox.block.sync()

    fetch(values, q, top)
    fetch(keys, k, 0)
    receive()
    queries = ox.Fragment.left(values, (row, 0), (ROWS, dim))
    scores, total = ox.WarpAccumulator((ROWS, KEYS)), ox.WarpAccumulator((ROWS, dim))
    softmax = OnlineSoftmax(scores, rate)
    steps = divide_up(min(len(k), top + QUERIES) if causal else len(k), KEYS)
    for step in range(steps):
        receive()
        fetch(values, v, step * KEYS)
        scores.update(lambda value, row, col: 0)
        for at in ox.unroll(range(0, dim, STEP)):
            right = ox.Fragment.right(keys.T, (at, 0), (STEP, KEYS))
            scores.multiply(queries.columns(at, STEP), right)
        if step == steps - 1:
            softmax.mask(top + row, step * KEYS, len(k), causal)
        total.update_rows(operator.mul, softmax.weigh())
        weights = scores.rounded(q.dtype)
        receive()
        fetch(keys, k, (step + 1) * KEYS)
        for at in ox.unroll(range(0, KEYS, STEP)):
            total.multiply(
                weights.columns(at, STEP), ox.Fragment.right(values, (at, 0), (STEP, dim))
            )
    ox.cp_async.wait()
    is_finite = softmax.normalise(total, out.dtype)
    scatter(out, None, total, top + row, 0)
    if not ox.warp.all(is_finite):
        ox.warp.sync()
        recompute_rows((q, k, v, out), top + row, ROWS, 0, rate, causal)
