"""Attention with `cp.async` and `mma.sync`, for sm_80 and later."""

import operator

import oxide.lang as ox
from oxide.kernels.attention.schedulers import tile_of_cta
from oxide.kernels.attention.softmax import OnlineSoftmax, recompute_rows
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import DirectEpilogue, EpilogueContext

WARPS, WARP_M, TILE_N, MMA_K = 4, 16, 64, 16
TILE_M = WARPS * WARP_M


@hand_tuned(block=WARPS * ox.warp.size, min_blocks=2, fast_math=True)
def attention_sm80(
    q: ox.Array,
    k: ox.Array,
    v: ox.Array,
    out: ox.Mut,
    scale_log2: ox.f32,
    dim: ox.Const[int],
    causal: ox.Const[bool],
) -> None:
    """Each warp keeps 16 queries in its registers. Heads are padded to `dim`.

    K and V have one buffer each: V loads during Q K^T, and the next K during P V.
    """
    head, first_query = tile_of_cta(q, k, v, out, TILE_M)
    buffers = ox.Tiles(2, (TILE_N, dim), q.dtype)
    keys, values, row = buffers[0], buffers[1], ox.warp.index_in_block() * WARP_M

    def load(buffer: ox.Tile, matrix: ox.Array, first: int) -> None:
        ox.cp_async.load(buffer, matrix, (first, 0))
        ox.cp_async.commit()

    def wait() -> None:
        """After this the buffer that was loaded is full, and the other is free."""
        ox.cp_async.wait()
        ox.block.sync()

    load(values, head.q, first_query)
    load(keys, head.k, 0)
    wait()
    queries = ox.Fragment.left(values, (row, 0), (WARP_M, dim))
    scores, acc = ox.WarpAccumulator((WARP_M, TILE_N)), ox.WarpAccumulator((WARP_M, dim))
    softmax, length = OnlineSoftmax(scores, scale_log2), len(head.k)
    key_tiles = ceil_div(min(length, first_query + TILE_M) if causal else length, TILE_N)
    for tile in range(key_tiles):
        wait()
        load(values, head.v, tile * TILE_N)
        scores.update(lambda value, row, col: 0)
        for at in ox.unroll(range(0, dim, MMA_K)):
            right = ox.Fragment.right(keys.T, (at, 0), (MMA_K, TILE_N))
            scores.multiply(queries.columns(at, MMA_K), right)
        if tile == key_tiles - 1:
            softmax.mask(first_query + row, tile * TILE_N, length, causal)
        acc.update_rows(operator.mul, softmax.update())
        weights = scores.rounded(q.dtype)
        wait()
        load(keys, head.k, (tile + 1) * TILE_N)
        for at in ox.unroll(range(0, TILE_N, MMA_K)):
            right = ox.Fragment.right(values, (at, 0), (MMA_K, dim))
            acc.multiply(weights.columns(at, MMA_K), right)
    ox.cp_async.wait()
    is_finite = softmax.normalise(acc, out.dtype)
    context = EpilogueContext(head.out, lambda _: head.out, GemmConfig(TILE_M, dim))
    DirectEpilogue(context, acc).store((), first_query + row, 0)
    if not ox.warp.all(is_finite):
        ox.warp.sync()
        recompute_rows(head, first_query + row, WARP_M, 0, scale_log2, causal)
