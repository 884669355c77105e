"""The values that any group of one warp's lanes can exchange and combine."""

import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import asm, call_number, constant, expect, is_whole
from oxide.lang.dtypes import Integer, low_word, u32
from oxide.lang.groups.operators import ignores_order, is_plain, redux_operation
from oxide.lang.groups.votes import Voters
from oxide.lang.groups.words import in_one_type
from oxide.lang.hardware import target
from oxide.lang.maths import popcount
from oxide.runtime.errors import DeadlockError, RaceError

T = TypeVar("T")


class LaneGroup(Voters):
    """Lanes of one warp, every one of which must make the same calls.

    Values are numbers, tuples or frozen dataclasses.
    """

    @property
    @abstractmethod
    def rank(self) -> int:
        """This thread's position among the members, which are in the order of their lanes."""

    def shuffle(self, value: T, lane: Integer) -> T:
        """The `value` of the member whose rank is `lane`. Raises `IndexError` if there is none."""
        lane = operator.index(lane)
        expect((lane >= 0) & (lane < self._members()), IndexError, f"the group has no lane {lane}")
        return self._exchange(value, "idx", lane, lane)

    def broadcast(self, value: T, rank: Integer) -> T:
        """The `value` of the member with that `rank`. Raises `IndexError` if there is none."""
        return self.shuffle(value, rank)

    def shuffle_up(self, value: T, distance: Integer) -> T:
        """The `value` of the member `distance` ranks lower, or this thread's if there is none."""
        return self._exchange(value, "up", distance, self.rank - operator.index(distance))

    def shuffle_down(self, value: T, distance: Integer) -> T:
        """The `value` of the member `distance` ranks higher, or this thread's if there is none."""
        return self._exchange(value, "down", distance, self.rank + operator.index(distance))

    def shuffle_xor(self, value: T, mask: Integer) -> T:
        """The `value` of the member of rank `rank ^ mask`, or this thread's if there is none."""
        return self._exchange(value, "bfly", mask, self.rank ^ operator.index(mask))

    def reduce(self, op: Callable[[T, T], T], value: T) -> T:
        """All members' values combined by an associative `op` in rank order, in every member.

        Raises `DeadlockError` if a member is missing.
        """
        return self._collect(LaneGroup._total, op, value)

    def redux(self, op: Callable[[T, T], T], value: T) -> T:
        """As `reduce`, and always by the chip's one instruction for it.

        Raises `CompileError` before sm_80, and unless `value` is an i32 or a u32 and `op` is `min`,
        `max`, or `operator`'s `add`, `and_`, `or_` or `xor`.
        """
        target.require("redux")
        if redux_operation(op, value) is None:
            raise CompileError(
                "redux takes an i32 or a u32, and min, max, or operator's add, and_, or_ or xor",
                "`reduce` takes any value and operator",
            )
        if not target.is_gpu:
            return self.reduce(op, value)
        self._expect_everyone()
        return self._redux(op, in_one_type(value))

    def scan(self, op: Callable[[T, T], T], value: T) -> T:
        """The values up to and including this member's, combined as in `reduce`."""
        return self._collect(LaneGroup._scan, op, value)

    def exclusive_scan(self, op: Callable[[T, T], T], value: T, identity: Any) -> T:
        """The values before this member's, combined as in `reduce`; `identity` in the first."""
        earlier = self.shuffle_up(self.scan(op, value), 1)
        return earlier if self.rank > 0 else identity

    @abstractmethod
    def _members(self) -> int:
        """How many there are."""

    @abstractmethod
    def _span(self) -> int:
        """The constant length of the aligned run of lanes in which the members lie."""

    @abstractmethod
    def _distances(self) -> tuple[int, ...]:
        """The powers of two below the most members that there can be."""

    @abstractmethod
    def _exchange(self, value: T, mode: str, operand: Integer, source: int) -> T:
        """The value of rank `source`, which is what `shfl` makes of `mode` and `operand`."""

    @abstractmethod
    def _prefers_redux(self) -> bool:
        """Whether that instruction is faster than shuffles."""

    def _collect(self, how: Callable[..., T], op: Callable[[T, T], T], value: T) -> T:
        """Run the method `how`, from which no member may be missing."""
        self._expect_everyone()
        return how(self, op, in_one_type(value))

    def _total(self, op: Callable[[T, T], T], value: T) -> T:
        count = self._members()
        if self._folds_at_once(op, value):
            return self._fold(op, value, count)
        if constant(count) and count == self._span() and ignores_order(op, value):
            for distance in unroll(self._distances()):
                value = op(value, self.shuffle_xor(value, distance))
            return value
        return self._exchange(self._fold(op, value, count), "idx", 0, 0)

    def _folds_at_once(self, op: Any, value: Any) -> bool:
        has_instruction = target.has("redux") and redux_operation(op, value) is not None
        return target.is_gpu and has_instruction and self._prefers_redux()

    def _redux(self, op: Any, value: T) -> T:
        template = f"redux.sync.{redux_operation(op, value)} $0, $1, $2;"
        return asm(template, value, self._mask(), returns=type(value))  # type: ignore[no-any-return]

    def _fold(self, op: Callable[[T, T], T], value: T, count: int) -> T:
        """For the first member, the first `count` members' values combined.

        Any others must have the value of the last of those.
        """
        if self._folds_at_once(op, value):
            is_idempotent = not redux_operation(op, value).startswith(("add", "xor"))
            counts = is_idempotent or self.rank < count
            return self._redux(op, value if counts else type(value)(0))  # type: ignore[call-arg]
        # What the lanes near the end then compute is of no use, but does no harm either.
        is_free = constant(count) and count & count - 1 == 0 and is_plain(op, value)
        for distance in unroll(self._distances()):
            if constant(count) and distance >= count:
                break
            later = self.shuffle_down(value, distance)
            if is_free or self.rank + distance < count:
                value = op(value, later)
        return value

    def _scan(self, op: Callable[[T, T], T], value: T, count: int | None = None) -> T:
        """A scan of all members, or of the first `count`."""
        for distance in unroll(self._distances()):
            if count is not None and constant(count) and distance >= count:
                break
            earlier = self.shuffle_up(value, distance)
            if (self.rank >= distance) & (count is None or self.rank < count):
                value = op(earlier, value)
        return value

    def _expect_everyone(self) -> None:
        if not is_whole(lanes=self._span()):
            self._count_members()

    def _count_members(self) -> None:
        voters = self._vote(True)
        present = popcount(voters)
        expect(
            present == self._members(),
            DeadlockError,
            f"only {present} of a group's lanes reached this collective",
        )
        # The vote would also count lanes that are at another collective.
        here = u32(call_number())
        if hooks.is_checking():
            # One exchange serves unless something is wrong.
            if self._is_alike(here ^ low_word(hooks.current_pass()), voters):
                return
            expect(
                not self._is_alike(here, voters),
                RaceError,
                "divergent collective: a group's lanes are in different passes of a loop",
            )
        expect(
            self._is_alike(here, voters),
            DeadlockError,
            "a group's lanes are at different collectives",
        )

    def _is_alike(self, word: u32, voters: u32) -> bool:
        return bool(self._vote(self._exchange(word, "idx", 0, 0) == word) == voters)
