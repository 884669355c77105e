"""The warp, its tiles (as in cooperative groups), and the group of its active lanes."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    asm,
    call_site_id,
    constant,
    expect,
    is_convergent,
    model_state,
    rendezvous,
    wait_while,
)
from oxide.lang.dtypes import Integer, low_word, u32
from oxide.lang.groups import ranks
from oxide.lang.groups.lane_group import LaneGroup, is_builtin_op, map_registers, with_unified_types
from oxide.lang.groups.ranks import MAX_WARPS, WARP_SIZE
from oxide.lang.hardware import target
from oxide.lang.maths import popcount
from oxide.runtime.errors import DeadlockError, RaceError

T = TypeVar("T")


def converged_lanes() -> Any:
    """`activemask`: a bit for each lane that runs this call together with this one.

    In the CPU's model, they are the lanes that get here before the first of them is resumed.
    """
    if target.is_gpu:
        return asm("activemask.b32 $0;", returns=u32)
    warp, lane = ranks.thread_rank() // WARP_SIZE, ranks.lane()
    arrived = model_state(None, (MAX_WARPS,), u32)
    masks = model_state("converged lanes", (MAX_WARPS, WARP_SIZE), u32)[warp]
    arrived[warp] |= u32(1) << u32(lane)
    masks[lane] = 0
    wait_while(model_state("zero", (), u32), 1)
    if not masks[lane]:
        for other in range(WARP_SIZE):
            if arrived[warp] >> u32(other) & 1:
                masks[other] = arrived[warp]
        arrived[warp] = 0
    return masks[lane]


@dataclass(frozen=True)
class ActiveLanes(LaneGroup):
    """What `ox.warp.active()` gives: a coalesced group, whose members never change."""

    _lanes: u32

    @property
    def rank(self) -> int:
        """The number of members in lower lanes."""
        return self._below(u32(ranks.lane()))

    @property
    def size(self) -> int:
        """The number of members."""
        return popcount(self._lanes)

    def _below(self, lane: u32) -> int:
        return popcount(self._lanes & (u32(1) << lane) - u32(1))

    def _members(self) -> int:
        return self.size

    def _mask(self) -> u32:
        return self._lanes

    def _span(self) -> int:
        return WARP_SIZE

    def _distances(self) -> tuple[int, ...]:
        return 1, 2, 4, 8, 16

    def _by_rank(self, lanes: u32) -> int:
        bits = u32(0)
        while lanes:
            lower = (lanes & -lanes) - u32(1)
            bits |= u32(1) << u32(popcount(self._lanes & lower))
            lanes &= lanes - u32(1)
        return int(bits)

    def _record_sync(self) -> None:
        hooks.synced_with_lanes(int(self._lanes))

    def _record_exchange(self) -> Any:
        return hooks.exchanged_with_lanes(int(self._lanes))

    def _prefers_redux(self) -> bool:
        return True

    def _lane_of(self, rank: int) -> u32:
        """The highest lane with no more than `rank` members below it."""
        lane = u32(0)
        for step in unroll(reversed(self._distances())):
            if self._below(lane + u32(step)) <= rank:
                lane += u32(step)
        return lane

    def _exchange(self, value: T, mode: str, operand: Integer, source: int) -> T:
        lane = self._lane_of(source) if 0 <= source < self.size else low_word(ranks.lane())

        def move(word: u32) -> Any:
            if not target.is_gpu:
                return self._model_exchange(word, int(lane))[0]
            template = f"shfl.sync.idx.b32 $0, $1, $2, {WARP_SIZE - 1}, $3;"
            return asm(template, word, lane, self._lanes, returns=u32)

        return map_registers(move, value)


_EVERY_LANE = u32(ranks.WHOLE_WARP)
_LANES_AT_SITE = (
    "{ .reg .b32 first; .reg .pred same; shfl.sync.idx.b32 first, $1, 0, 31, -1;"
    " setp.eq.b32 same, first, $1; vote.sync.ballot.b32 $0, same, -1; }"
)


@dataclass(frozen=True)
class Lanes(LaneGroup):
    """The class of `ox.warp` and its tiles.

    In a block that is not a multiple of `size`, the last group has fewer members.
    """

    size: int
    """The number of lanes: a constant."""

    @property
    def rank(self) -> int:
        """This thread's lane in the group."""
        return ranks.thread_rank() % self.size

    def index(self) -> int:
        """This group's index in the grid. With one from `stride`, it may index a `Disjoint`."""
        return ranks.group_index(f"lanes{self.size}", ranks.group_in_grid(self.size))

    def index_in_block(self) -> int:
        """This group's index in its block, which the compiler knows to be uniform in it."""
        return ranks.group_in_block(self.size)

    def stride(self, n: Integer) -> Iterator[int]:
        """This thread's share of `range(n)`."""
        return ranks.group_stride(f"lanes{self.size}", self.rank, n, self._members())

    def tile(self, size: int) -> "Lanes":
        """This thread's part, when the group is cut into parts of `size` adjacent lanes.

        Raises `CompileError` unless `size` is a constant power of two.
        """
        size = operator.index(size)
        if not constant(size) or size < 1 or self.size % size:
            raise CompileError(f"a tile's size must be a constant power of two up to {self.size}")
        return Lanes(size)

    def active(self) -> ActiveLanes:
        """The members that happen to be running this call together, as a group. It waits for none.

        Only this thread is sure to be one of them, and each of them gets the same group.
        """
        return ActiveLanes(converged_lanes() & self._mask())

    def _run_collective(self, algorithm: Callable[..., T], op: Callable[[T, T], T], value: T) -> T:
        is_proven, value = is_convergent(lanes=self.size), with_unified_types(value)
        # A tile may use the full mask only if the other tiles are here, since one may wait for it.
        may_use_full_mask = target.is_gpu and 1 < self.size < WARP_SIZE and is_builtin_op(op, value)
        if may_use_full_mask and converged_lanes() == _EVERY_LANE:
            return algorithm(_ConvergedTile(self.size), op, value)
        if not is_proven:
            self._count_participants()
        return algorithm(self, op, value)

    @property
    def _bits(self) -> int:
        return self.size.bit_length() - 1

    def _span(self) -> int:
        return self.size

    def _distances(self) -> tuple[int, ...]:
        return tuple(1 << step for step in range(self._bits))

    def _members(self) -> int:
        threads = ranks.block_size()
        if constant(threads) and threads % self.size == 0:
            return self.size
        return min(self.size, threads - self.index_in_block() * self.size)

    def _first_lane(self) -> int:
        return 0 if self.size == WARP_SIZE else ranks.thread_rank() & (WARP_SIZE - self.size)

    def _mask(self) -> u32:
        return low_word(((1 << self.size) - 1) << self._first_lane())

    def _by_rank(self, lanes: u32) -> int:
        return int(lanes >> low_word(self._first_lane()))

    def _record_sync(self) -> None:
        hooks.synced_with(self._bits)

    def _record_exchange(self) -> Any:
        return hooks.exchanged_with(self._bits)

    def _prefers_redux(self) -> bool:
        """A warp's tiles would take turns at it, whereas they shuffle all at once."""
        return self.size == WARP_SIZE

    def _exchange(self, value: T, mode: str, operand: Integer, source: int) -> T:
        # `shfl` clamps the source lane in the same way, but reads only five bits of its operand.
        if not (target.is_gpu and constant(operand) and 0 <= operand < self.size):
            mode, operand = "idx", source if 0 <= source < self._members() else self.rank
        limit = (WARP_SIZE - self.size) << 8 | (0 if mode == "up" else self._members() - 1)

        def move(word: u32) -> Any:
            if not target.is_gpu:
                return self._model_exchange(word, self._first_lane() + operand)[0]
            operands = word, low_word(operand), low_word(limit), self._mask()
            return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, $3, $4;", *operands, returns=u32)

        return map_registers(move, value)


@dataclass(frozen=True)
class _ConvergedTile(Lanes):
    """A tile of a converged warp, which shuffles with the full mask. For a mask that differs
    between lanes, ptxas adds a `match` and a `redux` to test for convergence."""

    def _members(self) -> int:
        return self.size

    def _mask(self) -> u32:
        return _EVERY_LANE


warp = Lanes(WARP_SIZE)
"""This thread's warp."""


def check_full_warp() -> bool:
    """The participation check of an `.aligned` instruction, which all 32 lanes must run together.

    Raises `DeadlockError` if they do not. A thread that runs on after that fault must skip the
    instruction, whose behaviour would be undefined. Provably convergent code pays nothing.
    """
    if is_convergent(lanes=WARP_SIZE) and ranks.block_size() % WARP_SIZE == 0:
        return True
    # Comparing call sites finds the lanes that are at the check of another instruction.
    site = call_site_id()
    if target.is_gpu:
        lanes = asm(_LANES_AT_SITE, site, returns=u32)
    elif hooks.is_checking():
        lanes = warp._vote(True)
    else:
        lanes = rendezvous(_EVERY_LANE, rendezvous(_EVERY_LANE, site, 0)[0] == site, 0)[1]
    is_full = bool(lanes == _EVERY_LANE)
    problem = f"this needs all 32 lanes of a warp at the same call, and had {lanes:#010x}"
    expect(is_full, DeadlockError, problem)
    if hooks.is_checking():
        here = site ^ low_word(hooks.iteration_hash())
        expect(
            warp.shuffle(here, 0) == here,
            RaceError,
            "divergent use of the tensor cores: a warp's lanes are at different calls, or in"
            " different iterations of a loop",
        )
    return is_full
