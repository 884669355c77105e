"""A persistent, warp-specialised matmul for Hopper's tensor cores.

A block stays on its multiprocessor and takes tiles of the result in turn. Its first warpgroup
streams slices of the operands into a ring of shared buffers, through TMA. Each of the others
multiplies them into 64 rows of the tile. TMA reads zeros beyond the operands' edges, so ragged
sizes need no code until the sums leave.
"""

import functools
from collections.abc import Callable
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import FP8
from oxide.kernels.matmul import tails
from oxide.kernels.matmul.batches import broadcast
from oxide.kernels.matmul.outboxes import Outbox, Partials, PromptOutbox, Scatter, scatter
from oxide.kernels.matmul.relay import Relay
from oxide.kernels.matmul.residuals import prefetcher
from oxide.kernels.matmul.ring import Ring, multiply, multiply_f64, multiply_fp8
from oxide.kernels.matmul.schedule import count_spans, tasks_of_block
from oxide.kernels.matmul.tilings import Tiling

REGISTERS, TIGHT_REGISTERS = (56, 224), (40, 232)
"""Of the producer and of each of two consumers. fp8, f64 and a wide relay need all there are."""


def produce(a: ox.Array, b: ox.Array, c: ox.Mut, ring: Ring, tail: Any) -> None:
    for batch, row, col, first_step, steps, _ in tasks_of_block(c, ring, tail):
        of_a, of_b = broadcast(batch, a), broadcast(batch, b)
        for step in range(first_step, first_step + steps):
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
    for task in tasks_of_block(c, ring, None):
        total = ox.WarpAccumulator(shape, ox.f64)
        multiply_f64(total, ring, (row, col))
        scatter(c[(*task.batch, ...)], epilogue, total, task.row + row, task.col + col)


def consume(
    c: ox.Mut, epilogue: Any, residuals: Any, ring: Ring, partials: Any, tail: Any, way: str
) -> None:
    tiling, dtype = ring.tiling, ring.a[0].dtype
    consumer = consumer_index(tiling.consumers)
    if dtype == ox.f64:
        consume_f64(c, epilogue, ring, consumer)
        return
    total = ox.Accumulator(tiling.cols, sum_type(dtype))
    results: Any
    is_full = dtype in FP8
    if way == "tma":
        results = (PromptOutbox if is_full else Outbox)(c, total, consumer, tiling.consumers)
    elif way == "scatter":
        results = Scatter(c, epilogue)
    else:
        results = Relay(c, epilogue, tiling, total.dtype, consumer, way, is_full)
    for batch, row, col, _, steps, slot in tasks_of_block(c, ring, tail):
        top = row + consumer * total.rows
        if dtype in FP8:
            multiply_fp8(total, ring, consumer, steps)
        else:
            multiply(total, ring, consumer, steps, results, prefetcher(residuals, ring, top, col))
        if partials is not None:
            if ox.cluster.block_rank:
                partials.send(total, consumer)
                break
            partials.add_to(total, consumer)
        if tail is not None and slot >= 0:
            tails.leave(total, tail, slot, tiling, consumer, way)
        else:
            results.put(total, batch, top, col)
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
    way: ox.Const[str],
    residuals: tuple[Any, ...] = (),
    tail: Any = None,
) -> None:
    """`orders` has a "C" or an "F" for each operand. `way` says how sums get to `c`: by "tma", by
    "scatter", or by a relay in the order "C" or "F"."""
    assert a.shape[-1] == b.shape[-2] > 0
    assert c.shape[-2:] == (a.shape[-2], b.shape[-1])
    ring = Ring(a, b, tiling, orders, tiling.stages(by_tma=way == "tma"))
    partials = Partials(tiling, sum_type(a.dtype)) if tiling.split > 1 else None
    is_tight = a.dtype in (*FP8, ox.f64) or (way != "tma" and tiling.cols > 208)
    registers = TIGHT_REGISTERS if is_tight else REGISTERS
    ox.grid.wait_for_previous()
    if ox.warpgroup.index_in_block() == 0:
        if tiling.consumers > 1:
            ox.warpgroup.set_registers(registers[0])
        if ox.block.rank == 0:
            produce(a, b, c, ring, tail)
    else:
        if tiling.consumers > 1:
            ox.warpgroup.set_registers(registers[1])
        consume(c, epilogue, residuals, ring, partials, tail, way)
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


def launch_for(tiling: Tiling, c: Any, multiprocessors: int, parts: int = 1) -> rt.Launch:
    """A cluster that splits the depth has room for one tile's sums, and so takes no other."""
    clusters = count_spans(c, tiling) * parts
    if tiling.split == 1:
        clusters = min(clusters, tiling.clusters_on(multiprocessors))
    return kernel_for(tiling).configure(clusters * tiling.cluster)
