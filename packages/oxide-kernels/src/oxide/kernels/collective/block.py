"""In kernels: which threads share a row, and how they merge their summaries."""

from dataclasses import dataclass
from typing import Any

import oxide.lang as ox
from oxide.kernels.norms.monoids import Among, Formula, Operator, alone

_WARP_LEVELS = 5


@dataclass(frozen=True)
class Along:
    """Adjacent threads share a row: part of a warp, some warps, or all of a cluster's blocks."""

    levels: ox.u8
    """A block has `2**levels` of them."""

    @property
    def _blocks(self) -> int:
        return ox.cluster.blocks

    @property
    def _shift(self) -> int:
        if self._blocks > 1:
            return (ox.block.size - 1).bit_length()
        return int(self.levels & 15)  # A bound that the compiler can see keeps the indices narrow.

    @property
    def size(self) -> int:
        return self._blocks << self._shift

    @property
    def row(self) -> int:
        if self._blocks > 1:
            return ox.block_idx.x // self._blocks
        return (ox.block_idx.x * ox.block.size + ox.block.rank) >> self._shift

    @property
    def member(self) -> int:
        return ox.cluster.rank if self._blocks > 1 else ox.block.rank & (self.size - 1)

    def turn(self, number: int) -> int:
        """`number // size`: how many runs its thread has before that one."""
        return number >> self._shift + (self._blocks - 1).bit_length()

    def announce(self) -> None:
        """Comes before `merge`, which writes to other blocks and so must know them to be there."""
        if self._blocks > 1:
            ox.cluster.arrive()

    def in_block(self) -> "InBlock":
        return InBlock(self.levels)

    def merge(self, formula: Formula, summary: Any) -> Any:
        """The summary of the whole row. Every thread of the cluster calls this."""
        summary = formula.merge([summary], _among_lanes(self._shift, ox.warp.size))
        if self._shift > _WARP_LEVELS or self._blocks > 1:
            summary = self._merge_warps(formula, summary)
        return summary

    def _merge_warps(self, formula: Formula, summary: Any) -> Any:
        """Each warp posts its summary to every block, and then merges all of its row's."""
        blocks, lane = self._blocks, ox.warp.rank
        warps = blocks * ox.block.size // ox.warp.size
        board = ox.shared((warps, len(summary)), formula.real)
        if blocks == 1:
            warp, levels = ox.warp.index_in_block(), self._shift - _WARP_LEVELS
            if lane == 0:
                ox.store_vector(board[warp], 0, summary)
            ox.block.sync()
            places = [(warp ^ (lane & (self.size - 1) >> _WARP_LEVELS)) % warps]
        else:
            ox.cluster.wait()
            if lane < blocks:
                theirs = ox.cluster.remote(board, lane)
                ox.store_vector(theirs[self.member // ox.warp.size], 0, summary)
            ox.cluster.sync()
            levels = (warps - 1).bit_length()
            places = [(first + lane) % warps for first in range(0, warps, ox.warp.size)]
        parts = [_read(board[at], summary) for at in places]
        return formula.merge(parts, _among_lanes(levels, min(warps, ox.warp.size)))


@dataclass(frozen=True)
class InBlock(Along):
    """Those threads of a row that are in one block, by themselves."""

    @property
    def _blocks(self) -> int:
        return 1

    def sync(self) -> None:
        """Comes before a `merge` in a loop, which must not overwrite the last one's board."""
        if self._shift > _WARP_LEVELS:
            ox.block.sync()

    def any(self, condition: bool) -> bool:
        """Whether `condition` holds for any thread that takes part in the same `merge`."""
        return ox.block.any(condition) if self._shift > _WARP_LEVELS else ox.warp.any(condition)


@dataclass(frozen=True)
class Across:
    """Adjacent threads have adjacent rows, for rows that run across memory."""

    levels: ox.u8
    """`2**levels` threads of one block share a row."""

    @property
    def size(self) -> int:
        return 1 << int(self.levels & 15)

    @property
    def _rows(self) -> int:
        return ox.block.size >> int(self.levels & 15)

    @property
    def _place(self) -> int:
        return ox.block.rank & (self._rows - 1)

    @property
    def row(self) -> int:
        return ox.block_idx.x * self._rows + self._place

    @property
    def member(self) -> int:
        return ox.block.rank * self.size // ox.block.size

    def announce(self) -> None:
        """One block needs no notice."""

    def in_block(self) -> "Across":
        return self

    def sync(self) -> None:
        ox.block.sync()

    def any(self, condition: bool) -> bool:
        return ox.block.any(condition)

    def merge(self, formula: Formula, summary: Any) -> Any:
        """The summary of the whole row. Every thread of the block calls this."""
        board = ox.shared((ox.block.size, len(summary)), formula.real)
        ox.store_vector(board[ox.block.rank], 0, summary)
        ox.block.sync()
        whole = _read(board[self._place], summary)
        for member in range(1, self.size):
            theirs = _read(board[(member * self._rows + self._place) % ox.block.size], summary)
            whole = formula.merge([whole, theirs], alone)
        return whole


Team = Along | Across


def _among_lanes(levels: int, most: int) -> Among:
    """Groups of `2**levels` lanes, or of `most`. Operators commute, so all get the same bits."""

    def among(op: Operator, number: Any) -> Any:
        for level in ox.unroll(range((most - 1).bit_length())):
            other = ox.warp.shuffle_xor(number, 1 << level)
            number = op(number, other) if level < levels else number
        return number

    return among


def _read(place: Any, like: Any) -> Any:
    return type(like)(*ox.load_vector(place, 0, len(like)))
