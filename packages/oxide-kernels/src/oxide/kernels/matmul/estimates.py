"""How long the Hopper matmul takes with each of many tilings, worked out for all at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide.kernels.dispatch.indexing import VECTOR_BYTES
from oxide.kernels.matmul.tilings import LINE_BYTES, STAGING_COLS, Tiling

_LEAST_STEPS = 4
"""For a part of the depth."""
_TAIL_WAVES = np.arange(4)[:, None]
"""The last wave may be cut into parts that fill this many, where none means that it is not."""
_HOST_WITH_TAIL = 16_000
"""A call with scratch memory and a second launch takes no less."""


class Costs(NamedTuple):
    """In nanoseconds, fitted on an H200. A step takes 128 bytes of depth, which is a line."""

    start: float = 1700
    cluster: float = 600
    tile: float = 880
    step: float = 7
    tensor_cores: float = 0.0172
    """For each element of a tile, in each step."""
    power: float = 0.0052
    """So much more if every multiprocessor is busy, since the clock then falls."""
    received: float = 1.04
    """For each line that reaches a block."""
    fetched: float = 0.153
    """For each that it fetches itself."""
    cache: float = 0.0046
    """For each that any block fetches."""
    latency: float = 1.7
    """For each line of one step's fetch, which all the stages but one have to cover."""
    straddling: float = 1.26
    """A line that lies across two of the cache's counts for so much more."""
    odd_vectors: float = 1.38
    """And so much more again if lines are an odd number of vectors apart."""
    byte: float = 0.000155
    """For each of the operands and the result."""
    relayed: float = 0.056
    """For each element of a tile whose shape or order keeps TMA from storing it."""
    split: float = 600
    split_sum: float = 0.05
    """For each partial sum in a cluster."""
    tail: float = 3100
    tail_sum: float = 0.0018
    """For each partial sum in scratch memory."""
    many_parts: float = 64
    """With this many that is doubled, since few threads are then left to add them."""
    overlap: float = 10
    """The costs of a step run side by side, and are combined by the norm of this order."""
    memory_overlap: float = 2.2
    """Likewise for the time of all the steps and that of the bytes."""


COSTS = Costs()


class Table:
    """The numbers of some tilings, as arrays."""

    def __init__(self, tilings: Sequence[Tiling], multiprocessors: int) -> None:
        self.multiprocessors = multiprocessors
        self.rows, self.cols, self.stacked, self.split, self.together = (
            np.array([getattr(tiling, name) for tiling in tilings], float)
            for name in ("rows", "cols", "stacked", "split", "blocks_per_multiprocessor")
        )
        self.stages = np.array([tiling.stages(by_tma=False) for tiling in tilings], float)
        """The fewest that each may have, since the way out is not yet known."""
        self.area, self.cluster = self.rows * self.cols, self.stacked * self.split
        self.room = np.array([tiling.clusters_on(multiprocessors) for tiling in tilings], float)


class Sizes(NamedTuple):
    matrices: int
    rows: int
    cols: int
    steps: int
    nbytes: int
    alignments: tuple[int, int]
    """Of the lines of each operand."""
    is_transposed: bool


def estimate(table: Table, sizes: Sizes) -> tuple[list[float], list[float], list[int]]:
    """For each tiling: its time, its time with the best tail, and that tail's parts, or 1."""
    most = np.where(table.split > 1, 1, max(sizes.steps // _LEAST_STEPS, 1))
    parts = np.clip(_TAIL_WAVES * table.room // _spans(table, sizes)[1], 1, most)
    parts = np.ceil(sizes.steps / np.ceil(sizes.steps / parts))  # Any more would be empty.
    found = times(table, sizes, parts, COSTS)
    best = np.where(parts > 1, found, np.inf).argmin(0), np.arange(len(most))
    return found[0].tolist(), found[best].tolist(), parts[best].astype(int).tolist()


def times(table: Table, sizes: Sizes, parts: Any, costs: Costs) -> Any:
    spans, last = _spans(table, sizes)
    whole = (spans - last) / table.room * table.together
    cut = np.ceil(last * parts * table.together / table.room)
    steps = np.ceil(sizes.steps / table.split)
    steps_in_turn = whole * steps + cut * np.ceil(steps / parts)
    busy = spans * table.cluster * steps / steps_in_turn

    is_relayed = (table.cols % STAGING_COLS > 0) | sizes.is_transposed
    tile = costs.tile + costs.relayed * table.area * is_relayed
    tile += (table.split > 1) * (costs.split + costs.split_sum * table.split * table.area)
    tiles = np.ceil((whole + cut) / table.together)
    computing = steps_in_turn * _step(table, sizes, busy, costs) + tiles * tile
    time = _overlapped(costs.memory_overlap, computing, costs.byte * sizes.nbytes)
    time += costs.start + costs.cluster * (table.cluster > 1)
    each = costs.tail_sum * (1 + parts / costs.many_parts)
    tail = costs.tail + each * parts * last * table.cluster * table.area
    return np.where(parts > 1, np.maximum(time + tail, _HOST_WITH_TAIL), time)


def _spans(table: Table, sizes: Sizes) -> tuple[Any, Any]:
    """How many there are, and how many of them in the last wave."""
    down = np.ceil(sizes.rows / (table.rows * table.stacked))
    spans = sizes.matrices * down * np.ceil(sizes.cols / table.cols)
    return spans, (spans - 1) % table.room + 1


def _step(table: Table, sizes: Sizes, busy: Any, costs: Costs) -> Any:
    """With so many multiprocessors `busy`."""
    left, right = (
        1 + costs.straddling * (1 - each / LINE_BYTES) + costs.odd_vectors * (each == VECTOR_BYTES)
        for each in sizes.alignments
    )
    fetched = np.minimum(table.rows, sizes.rows) * left
    fetched += np.minimum(table.cols, sizes.cols) * right / table.stacked
    step = _overlapped(
        costs.overlap,
        costs.tensor_cores * table.area,
        costs.received * (table.rows + table.cols) + costs.fetched * fetched,
        costs.cache * busy * fetched,
        costs.latency * fetched / (table.stages - 1),
    )
    return step + costs.step + costs.power * table.area * busy / table.multiprocessors


def _overlapped(order: float, *times: Any) -> Any:
    return sum(time**order for time in times) ** (1 / order)
