"""A warp, or a tile of one: lanes that exchange values through registers."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import asm, constant, expect, map_numbers, rendezvous
from oxide.lang.dtypes import low_word, u8, u16, u32, u64
from oxide.lang.groups import ranks
from oxide.lang.groups.ranks import WARP_SIZE
from oxide.lang.hardware import target
from oxide.lang.maths import popcount
from oxide.runtime.errors import DeadlockError

T = TypeVar("T")

_UNSIGNED = {1: u8, 2: u16, 4: u32}


def _by_words(move: Callable[[Any], Any], number: Any) -> Any:
    """Move a number of any type with a function that moves a `u32`."""
    cls = type(number)
    if cls is bool or cls is np.bool_:
        return cls(move(u32(number)))
    typed = np.dtype(cls).type(number)
    if typed.itemsize == 8:
        bits = typed.view(u64)
        moved: Any = u64(move(u32(bits >> 32))) << 32 | u64(move(u32(bits)))
    else:
        unsigned = _UNSIGNED[typed.itemsize]
        moved = unsigned(move(u32(typed.view(unsigned))))
    return cls(moved.view(typed.dtype))


@dataclass(frozen=True)
class Lanes:
    """The class of `ox.warp` and its tiles.

    Every member must make the same calls. Values are numbers, tuples or frozen dataclasses.
    In a block that is not a multiple of `size`, the last group has fewer members.
    """

    size: int
    """The number of lanes: a constant."""

    @property
    def rank(self) -> int:
        """This thread's lane in the group."""
        return ranks.thread_rank() % self.size

    def index(self) -> int:
        """Which group of the grid this is. With `stride`, it opens a `Disjoint`."""
        return ranks.group_index(f"lanes{self.size}", ranks.index_of_part(self.size))  # type: ignore[no-any-return]

    def index_in_block(self) -> int:
        """Which group of its block this is."""
        return ranks.thread_rank() // self.size

    def stride(self, n: int) -> Iterator[int]:
        """This thread's share of `range(n)`."""
        return ranks.group_share(f"lanes{self.size}", self.rank, n, self._members())

    def tile(self, size: int) -> "Lanes":
        """This thread's part, when the group is cut into parts of `size` adjacent lanes."""
        if not constant(size) or size < 1 or self.size % size:
            raise CompileError(f"a tile's size must be a constant power of two up to {self.size}")
        return Lanes(size)

    def sync(self) -> None:
        """Wait for the group, and see its members' writes to memory."""
        if target.is_gpu:
            asm("bar.warp.sync $0;", self._mask())
        else:
            rendezvous(self._mask(), 0, 0)
            hooks.synced_with(self._bits)

    def ballot(self, predicate: Any) -> int:
        """An `int` whose bit `r` is set if `predicate` is true in the member of rank `r`."""
        if target.is_gpu:
            votes = asm(
                "vote.sync.ballot.b32 $0, $1, $2;", bool(predicate), self._mask(), returns=u32
            )
        else:
            votes = self._modelled(u32(bool(predicate)), self._first_lane() + self.rank)[1]
        return int((votes & self._mask()) >> low_word(self._first_lane()))

    def any(self, predicate: Any) -> bool:
        """Whether `predicate` is true in some member."""
        return self.ballot(predicate) != 0

    def all(self, predicate: Any) -> bool:
        """Whether `predicate` is true in every member."""
        return self.ballot(not predicate) == 0

    def shuffle(self, value: T, lane: int) -> T:
        """The `value` of the member whose rank is `lane`. Raises `IndexError` if there is none."""
        lane = operator.index(lane)
        expect((lane >= 0) & (lane < self._members()), IndexError, f"the group has no lane {lane}")
        return self._exchange(value, "idx", lane, lane)

    def broadcast(self, value: T, rank: int) -> T:
        """The `value` of the member with that `rank`. Raises `IndexError` if there is none."""
        return self.shuffle(value, rank)

    def shuffle_up(self, value: T, distance: int) -> T:
        """The `value` of the member `distance` ranks lower, or this thread's if there is none."""
        return self._exchange(value, "up", distance, self.rank - operator.index(distance))

    def shuffle_down(self, value: T, distance: int) -> T:
        """The `value` of the member `distance` ranks higher, or this thread's if there is none."""
        return self._exchange(value, "down", distance, self.rank + operator.index(distance))

    def shuffle_xor(self, value: T, mask: int) -> T:
        """The `value` of the member of rank `rank ^ mask`, or this thread's if there is none."""
        return self._exchange(value, "bfly", mask, self.rank ^ operator.index(mask))

    def reduce(self, op: Callable[[T, T], T], value: T) -> T:
        """All members' values combined by an associative `op` in rank order, in every member.

        Raises `DeadlockError` if a member is missing.
        """
        self._expect_everyone()
        for distance in unroll(self._distances()):
            later = self.shuffle_down(value, distance)
            if self.rank + distance < self._members():
                value = op(value, later)
        return self.shuffle(value, 0)

    def scan(self, op: Callable[[T, T], T], value: T) -> T:
        """The values up to and including this member's, combined as in `reduce`."""
        self._expect_everyone()
        return self._scan(op, value, self.size)

    def exclusive_scan(self, op: Callable[[T, T], T], value: T, identity: T) -> T:
        """The values before this member's, combined as in `reduce`; `identity` in the first."""
        earlier = self.shuffle_up(self.scan(op, value), 1)
        return earlier if self.rank > 0 else identity

    def _scan(self, op: Callable[[T, T], T], value: T, count: int) -> T:
        """A scan of the first `count` members."""
        for distance in unroll(self._distances()):
            if constant(count) and distance >= count:
                break
            earlier = self.shuffle_up(value, distance)
            if (self.rank >= distance) & (self.rank < count):
                value = op(earlier, value)
        return value

    def _modelled(self, word: u32, lane: int) -> Any:
        """A shuffle and a vote in one. Unlike `sync`, they promise nothing about writes."""
        results = rendezvous(self._mask(), word, lane)
        absent = hooks.exchanged_with(self._bits)
        if hooks.is_checking():
            expect(
                absent >> lane & 1 == 0,
                DeadlockError,
                f"lane {lane} of the warp has returned, so a shuffle from it gives any value",
            )
        return results

    @property
    def _bits(self) -> int:
        return self.size.bit_length() - 1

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

    def _expect_everyone(self) -> None:
        present = popcount(u32(self.ballot(True)))
        expect(
            present == self._members(),
            DeadlockError,
            f"only {present} of a group's lanes reached this collective",
        )

    def _exchange(self, value: T, mode: str, operand: int, source: int) -> T:
        # The instruction applies the same rule itself, but reads only five bits of its operand.
        if not (target.is_gpu and constant(operand) and 0 <= operand < self.size):
            mode, operand = "idx", source if 0 <= source < self._members() else self.rank
        limit = (WARP_SIZE - self.size) << 8 | (0 if mode == "up" else self._members() - 1)

        def move(word: u32) -> Any:
            if not target.is_gpu:
                return self._modelled(word, self._first_lane() + operand)[0]
            operands = word, low_word(operand), low_word(limit), self._mask()
            return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, $3, $4;", *operands, returns=u32)

        return map_numbers(lambda number: _by_words(move, number), value)  # type: ignore[no-any-return]


warp = Lanes(WARP_SIZE)
