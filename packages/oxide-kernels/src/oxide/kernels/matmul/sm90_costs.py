"""The constants of `cost_model`, which `tests/benchmarks/fit_matmul.py` fits to timings."""

from typing import NamedTuple


class Costs(NamedTuple):
    """In nanoseconds on an H100. A line is 128 bytes of an operand, and a K tile has one line for
    each row of A and each column of B."""

    launch: float = 1880
    cluster_launch: float = 152
    """More, for a launch with clusters."""
    tile: float = 616
    """For each output tile: the pipeline's drain, and finding the next."""
    mma: float = 0.0144
    """For each accumulator, in each K tile."""
    throttling: float = 0.0046
    """That much more if every SM is busy, since the clock then falls."""
    mma_rows: float = 0.0727
    """For each row of the tile, since every wgmma reads its part of A again."""
    f64_mma: float = 0.0667
    f64_line: float = 0.25
    """More, for each line of f64, which the warps load into their registers."""
    f64_alone: float = 1.17
    """The factor for a tile with one consumer, whose warps must hide their own latency."""

    line_received: float = 0.879
    """For each line that reaches a CTA."""
    request: float = 0.798
    """For each line that a CTA requests of L2 itself."""
    piece_received: float = 0.132
    piece_requested: float = 1
    piece_served: float = 0.468
    """A line comes in pieces if it straddles cache lines or its panel is narrow. Each piece after
    the first counts as so many lines."""
    odd_pitch: float = 0.396
    """For L2 a line counts as this many more, if lines are an odd multiple of 16 bytes apart."""
    instruction: float = 19.5
    """For each TMA instruction."""
    l2: float = 1.21
    """For each line that L2 serves, if every SM requests one."""
    latency: float = 764
    """Of a load. The stages that are in flight share it."""
    zero_fill: float = 0.377
    """For each line of a tile that lies beyond K."""

    realigned_line: float = 2.38
    """For each line that the consumers realign."""
    realigning: float = 77.3
    """For each K tile in which they realign any."""
    realigned_tile: float = 407
    """For each output tile, with any."""
    copied_byte: float = 0.00072
    """For each byte of an operand that is copied first."""
    copied_line: float = 0.0465
    """And for each of its rows or columns, which are padded and so end in partial sectors."""
    copy_launch: float = 2500

    dram: float = 0.000347
    """For each byte of A and B."""
    shared_byte: float = 0.0000986
    """More, for each byte that several clusters load, since it must reach both halves of L2."""
    cut_byte: float = 0.0000911
    """More, for each byte of a cache line that lies partly in each of two tiles."""
    dram_store: float = 0.000358
    """For each byte of C."""
    stored_byte: float = 0.0126
    """For each byte of a tile. That overlaps the next tile's mainloop."""
    straddled_store: float = 0.535
    """A byte of C counts as up to this many more, the less its lines are aligned."""
    tma_store: float = 0.0105
    """For each 16 bits of a tile, with the TMA-store epilogue or a wider dtype. That is serial."""
    buffer_wait: float = 202
    """For each subtile that has to wait for a buffer."""
    exposed_store: float = 0.00658
    """More than `tma_store`, with over two consumers."""
    scalar_store: float = 0.136
    """Likewise for a transposed result with unaligned rows."""
    sector_store: float = 0.0149
    """Likewise for each byte of any other result with unaligned rows."""
    sector_start: float = 1340
    """Once for such a result, since that epilogue is long."""
    sector_row: float = 4.75
    """And for each row of such a tile, unless the next tile completes its sectors."""

    cluster_reduction: float = 254
    """For each tile, with split-K in a cluster."""
    cluster_partial: float = 0.06
    """For each partial sum that a CTA sends or receives."""
    cluster_traffic: float = 0.152
    """That much more if every SM does."""
    next_cluster: float = 2960
    """For each wave of those clusters after the first."""
    workspace_reduction: float = 3140
    """For the second launch, with split-K of the last wave."""
    workspace_store: float = 0.0281
    """For each partial sum that one CTA stores."""
    workspace_partial: float = 0.0012
    """For each partial sum in the workspace."""
    workspace_result: float = 0.00173
    """For each element of C that the second launch stores."""

    load_overlap: float = 5.97
    """The limits on a K tile's loads are combined by the p-norm of this order: a soft maximum."""
    overlap: float = 4.69
    """Likewise for those loads and the tensor cores, and for a mainloop and earlier stores."""
    dram_overlap: float = 4.81
    """Likewise for a CTA's time and the DRAM's."""
    ramp: float = 2740
    """Up to this much of those two overlaps nothing, at the start and at the end."""


COSTS = Costs()
