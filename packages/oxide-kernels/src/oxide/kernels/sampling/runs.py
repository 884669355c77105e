"""Fills an array with draws from Philox, each of which depends only on its number."""

from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, Unraveller, divide_up
from oxide.kernels.dispatch.operands import flattened
from oxide.kernels.sampling.distributions import Distribution

THREADS = 256
TURNS = 8
"""The most runs for a thread, over which it spreads the cost of the rounds' keys."""
BLOCKS_PER_SM = 8
"""Threads take several runs only once there are so many blocks."""

_WORDS = 4
"""In one of Philox's blocks."""
_STREAM_BITS = 62
"""Of the number of a block in a stream."""


def fill(out: rt.ArrayView, distribution: Distribution, seed: int, offset: int) -> None:
    """Write the draws from number `offset` on, in C order."""
    if not out.size:
        return
    out, per_block = flattened(out), _WORDS // distribution.words
    width = max(VECTOR_BYTES // out.dtype.itemsize, per_block)
    blocks = divide_up(out.size, width * THREADS)
    to_fill = (out.device or rt.current_device()).sm_count * BLOCKS_PER_SM
    first_block, skipped = divmod(offset, per_block)
    fill_runs.configure(max(min(blocks, to_fill), divide_up(blocks, TURNS)))(
        *(out, None if out.ndim == 1 else Unraveller.of(out.shape), distribution),
        *(ox.u64(seed), ox.u64(first_block), ox.u32(skipped), width),
    )


@ox.kernel(block=THREADS, negative_indices=False)
def fill_runs(
    out: ox.Mut,
    places: Unraveller | None,
    distribution: Distribution,
    seed: ox.u64,
    first_block: ox.u64,
    skipped: ox.u32,
    width: ox.Const[int],
) -> None:
    """A run has `width` elements. The first begins `skipped` draws into Philox's `first_block`."""
    ox.grid.wait_for_previous()
    per_block = _WORDS // distribution.words
    blocks = width // per_block

    def draws(block: Any) -> list[Any]:
        # 2**64 draws fill a stream for each of their words, and then begin again.
        stream = (block >> _STREAM_BITS) % distribution.words
        generator = ox.random.Philox(seed, stream, block << 2)
        return [distribution.draw(generator) for _ in ox.unroll(range(per_block))]

    def store(start: int, drawn: tuple[Any, ...]) -> None:
        values = [out.dtype.type(distribution.finish(each)) for each in drawn]
        if places is None:
            ox.store_vector(out, start, values, clip=True)
        else:
            for k in ox.unroll(range(width)):
                if start + k < out.size:
                    out[places.indices(start + k)] = values[k]

    for run in ox.grid_stride(divide_up(out.size, width)):
        block = first_block + ox.u64(run * blocks)
        drawn = tuple(each for k in ox.unroll(range(blocks)) for each in draws(block + k))
        if skipped:
            store(run * width, _window((*drawn, *draws(block + blocks)), skipped, width))
        else:
            store(run * width, drawn)


def _window(values: tuple[Any, ...], start: Any, count: int) -> tuple[Any, ...]:
    """`values[start : start + count]`, for a `start` from 1 to 3, without leaving registers."""
    if len(values) - count < _WORDS or start == 1:
        return values[1 : count + 1]
    return values[2 : count + 2] if start == 2 else values[3 : count + 3]
