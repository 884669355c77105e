"""Operand loaders, which bring the K tiles of A and B from global to shared memory."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.gemm.config import Operands
from oxide.kernels.gemm.layouts import Order
from oxide.kernels.gemm.schedulers import WorkTile

Stages = TypeVar("Stages")
Loader = TypeVar("Loader")
LoaderFactory = Callable[[Operands, int], Loader]


class OperandLoader(Protocol[Stages]):
    """Allocates and fills the pipeline's stages, with zeros for what lies outside the operands.

    The kernel passes its `Operands` and the number of stages. The mainloop sees only the stages, so
    a loader may gather its operands or convert them to another dtype.
    """

    a_stages: Stages
    b_stages: Stages

    @property
    def k_tiles(self) -> int:
        """How many K tiles cover K."""


class ProducerLoader(OperandLoader[ox.Tiles], Protocol):
    """The loader of the warp-specialised kernel, which runs in the producer warpgroup."""

    threads: int
    """How many of that warpgroup's threads take part."""
    extra_arrivals: int = 0
    """At a stage's mbarrier, beyond the one that `produce` makes for each thread."""

    def load(self, work: WorkTile, pipeline: ox.Pipeline) -> None:
        """Produce one stage for each K tile of `work`."""

    def prepare(self, stage: int) -> None:
        """Every consumer thread calls this between waiting for a stage and multiplying it."""
        return


class CooperativeLoader(OperandLoader[Stages], Protocol):
    """The loader of the other kernels, in which every thread both loads and multiplies.

    K tile `k` goes to stage `k % stages`. The mainloop runs ahead, also beyond the last K tile.
    """

    def seek(self, work: WorkTile) -> None:
        """Move to the operands of an output tile."""

    def tail(self, work: WorkTile) -> int:
        """For the SIMT kernel: the length of the last K tile if it is much shorter, or else 0."""
        return 0

    def start(self, k: int) -> None:
        """Issue this thread's loads for K tile `k`."""

    def start_half(self, k: int, half: int) -> None:
        """`start` in two halves, 0 and 1, between which a mainloop may issue MMAs."""
        if half == 0:
            self.start(k)

    def finish(self, k: int) -> None:
        """Wait until this thread's part of K tile `k` is in shared memory."""


class SwizzledStages(OperandLoader[ox.Tiles]):
    """Stages for the tensor cores, each in the order of its own operand."""

    def __init__(self, orders: tuple[Order, Order], operands: Operands, stages: int) -> None:
        a, b, c, config = operands
        self.check_shapes(a, b, c)
        self.a, self.b, self.config, self.tile_k = a, b, config, config.k_bytes // a.itemsize
        self.a_stages = ox.Tiles(stages, (config.m, self.tile_k), a.dtype, orders[0])
        self.b_stages = ox.Tiles(stages, (self.tile_k, config.n), b.dtype, orders[1])

    def check_shapes(self, a: ox.Array, b: ox.Array, c: ox.Array) -> None:
        assert a.shape[-1] == b.shape[-2]

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.a.shape[-1], self.tile_k)


def next_stage(stage: ox.u32, stages: int) -> ox.u32:
    return ox.u32(0) if stage == stages - 1 else stage + 1
