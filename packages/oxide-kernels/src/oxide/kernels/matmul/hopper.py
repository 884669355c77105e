"""A persistent, warp-specialised matmul for Hopper's tensor cores.

A block stays on its multiprocessor and takes tiles of the result in turn. Its first warpgroup
streams slices of the operands into a ring of shared buffers, through TMA. Each of the others
multiplies them into 64 rows of the tile. TMA reads zeros beyond the operands' edges and drops what
falls beyond the result's, so ragged sizes need no code.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dtypes import FP8
from oxide.kernels.matmul.batches import Batch, broadcast, count_matrices, split_position
from oxide.kernels.matmul.outboxes import Outbox, Partials, PromptOutbox, Scatter, scatter
from oxide.kernels.matmul.residuals import prefetcher
from oxide.kernels.matmul.ring import Ring, multiply, multiply_f64, multiply_fp8
from oxide.kernels.matmul.tilings import Tiling
from oxide.kernels.matmul.warps import tile_corner, tiles_in

BAND = 16
"""Tiles are taken down bands of this many, so that those in flight share operands in L2."""
REGISTERS, TIGHT_REGISTERS = (56, 224), (40, 232)
"""Of the producer and of each of two consumers. Sums of fp8 and f64 need all that there are."""


def tiles_of_block(c: Any, tiling: Tiling) -> Iterator[tuple[Batch, int, int]]:
    """The matrix and the top left corner of each tile that this block works on."""
    stacked, blocks = tiling.stacked, ox.cluster.blocks
    stack = tiling.rows * stacked, tiling.cols
    each = tiles_in(c.shape, stack)
    for position in range(
        ox.block_idx.x // blocks, count_matrices(c) * each, ox.grid_dim.x // blocks
    ):
        batch, within = split_position(c, position, each)
        row, col = tile_corner(within, c.shape, stack, BAND // stacked)
        yield batch, row + ox.cluster.block_rank % stacked * tiling.rows, col


def produce(a: ox.Array, b: ox.Array, c: ox.Mut, ring: Ring) -> None:
    for batch, row, col in tiles_of_block(c, ring.tiling):
        of_a, of_b = broadcast(batch, a), broadcast(batch, b)
        for step in range(ring.first_step, ring.first_step + ring.steps):
            with ring.pipeline.produce(ring.a[0].nbytes + ring.b[0].nbytes) as (stage, arrival):
                depth, share = step * ring.depth, ring.share_of_b(stage)
                down, across = (
                    ox.cluster.block_rank * part % whole
                    for part, whole in zip(share.shape, ring.b[0].shape, strict=True)
                )
                corner = *of_b, depth + down, col + across
                ox.tma.load(ring.a[stage], a, (*of_a, row, depth), arrival)
                ox.tma.load(share, b, corner, arrival, multicast=ring.is_shared)


def consumer_index(consumers: int) -> int:
    """The broadcast shows the assembler that a warp agrees, so it uses uniform registers."""
    return int(ox.warp.broadcast(ox.u32(ox.warpgroup.index_in_block() - 1), 0) % consumers)


def consume_f64(c: ox.Mut, epilogue: Any, ring: Ring, consumer: int) -> None:
    """Each warp of a consumer has a quarter of its share of the tile."""
    shape = ox.Accumulator.rows // 2, ring.tiling.cols // 2
    down, across = divmod(ox.warpgroup.rank // ox.warp.size, 2)
    row, col = (2 * consumer + down) * shape[0], across * shape[1]
    for batch, top, left in tiles_of_block(c, ring.tiling):
        total = ox.WarpAccumulator(shape, ox.f64)
        multiply_f64(total, ring, (row, col))
        scatter(c[(*batch, ...)], epilogue, total, top + row, left + col)


def consume(
    c: ox.Mut, epilogue: Any, residuals: Any, ring: Ring, partials: Any, by_tma: bool
) -> None:
    tiling, dtype = ring.tiling, ring.a[0].dtype
    consumer = consumer_index(tiling.consumers)
    if dtype == ox.f64:
        consume_f64(c, epilogue, ring, consumer)
        return
    total = ox.Accumulator(tiling.cols, sum_type(dtype))
    outbox = PromptOutbox if dtype in FP8 else Outbox
    results: Any = (
        outbox(c, epilogue, total, consumer, tiling.consumers) if by_tma else Scatter(c, epilogue)
    )
    for batch, row, col in tiles_of_block(c, tiling):
        if dtype in FP8:
            multiply_fp8(total, ring, consumer)
        else:
            top = row + consumer * total.rows
            multiply(total, ring, consumer, results, prefetcher(residuals, ring, top, col))
        if partials is not None:
            if ox.cluster.block_rank:
                partials.send(total, consumer)
                break
            partials.add_to(total, consumer)
        results.put(total, batch, row + consumer * total.rows, col)
        if partials is not None:
            break  # There is room for only one tile's partial sums.
    results.close()


def sum_type(dtype: Any) -> Any:
    return ox.i32 if dtype.kind in "iu" else ox.f32


def hopper_matmul(
    a: ox.Array,
    b: ox.Array,
    c: ox.Mut,
    epilogue: Any,
    tiling: ox.Const[Tiling],
    orders: ox.Const[str],
    by_tma: ox.Const[bool],
    residuals: tuple[Any, ...] = (),
) -> None:
    """`orders` has a "C" or an "F" for each operand. With `by_tma`, TMA can write `c`."""
    assert a.shape[-1] == b.shape[-2] > 0
    assert c.shape[-2:] == (a.shape[-2], b.shape[-1])
    ring = Ring(a, b, tiling, orders)
    partials = Partials(tiling, sum_type(a.dtype)) if tiling.split > 1 else None
    registers = TIGHT_REGISTERS if a.dtype in (*FP8, ox.f64) else REGISTERS
    ox.grid.wait_for_previous()
    if ox.warpgroup.index_in_block() == 0:
        if tiling.consumers > 1:
            ox.warpgroup.set_registers(registers[0])
        if ox.block.rank == 0:
            produce(a, b, c, ring)
    else:
        if tiling.consumers > 1:
            ox.warpgroup.set_registers(registers[1])
        consume(c, epilogue, residuals, ring, partials, by_tma)
    if ox.cluster.blocks > 1:
        ox.cluster.sync()


@functools.cache
def kernel_for(tiling: Tiling, body: Callable[..., None] = hopper_matmul) -> ox.Kernel:
    return ox.kernel(
        body,
        block=(1 + tiling.consumers) * ox.warpgroup.size,
        cluster=tiling.cluster,
        min_blocks=tiling.blocks_per_multiprocessor,
        negative_indices=False,
    )


def launch_for(tiling: Tiling, shape: tuple[int, ...], multiprocessors: int) -> rt.Launch:
    """A cluster that splits the depth has room for one tile's sums, and so takes no other."""
    stacks = math.prod(shape[:-2]) * tiles_in(shape, (tiling.rows * tiling.stacked, tiling.cols))
    if tiling.split == 1:
        stacks = min(stacks, multiprocessors * tiling.blocks_per_multiprocessor // tiling.stacked)
    return kernel_for(tiling).configure(stacks * tiling.cluster)
