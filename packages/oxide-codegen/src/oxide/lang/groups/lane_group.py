"""The collectives of any group of one warp's lanes: votes, shuffles, reductions and scans."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    asm,
    assume_uniform,
    call_site_id,
    constant,
    expect,
    is_convergent,
    map_numbers,
    model_state,
    rendezvous,
)
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Union
from oxide.lang.dtypes import Integer, f32, f64, i32, i64, low_word, u8, u16, u32, u64
from oxide.lang.groups import ranks
from oxide.lang.groups.ranks import MAX_WARPS, WARP_SIZE
from oxide.lang.hardware import target
from oxide.lang.maths import popcount
from oxide.runtime.errors import DeadlockError, RaceError

T = TypeVar("T")

_UNSIGNED = {1: u8, 2: u16, 4: u32}


def with_unified_types(value: T) -> T:
    """`value` with each number in one type that holds all its cases, so that threads agree."""
    return map_numbers(lambda number: number, value)  # type: ignore[no-any-return]


def map_registers(move: Callable[[Any], Any], value: T) -> T:
    """Apply `move`, a `u32` shuffle, to each 32 bits of a number, tuple or frozen dataclass."""
    return map_numbers(lambda number: _map_number(move, number), value)  # type: ignore[no-any-return]


def registers_of(value: Any) -> list[u32]:
    """The bits of all the numbers in `value`."""
    words = []

    def note(word: u32) -> u32:
        words.append(word)
        return word

    map_registers(note, value)
    return words


def _map_number(move: Callable[[Any], Any], number: Any) -> Any:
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


_OPERATORS = {
    "add": (operator.add, np.add),
    "mul": (operator.mul, np.multiply),
    "min": (min, np.minimum, np.fmin),
    "max": (max, np.maximum, np.fmax),
    "and": (operator.and_, np.bitwise_and),
    "or": (operator.or_, np.bitwise_or),
    "xor": (operator.xor, np.bitwise_xor),
}


def _operator_name(op: Any, value: Any) -> str | None:
    if isinstance(value, Union):
        return None
    # A ufunc makes a Python number a NumPy one, but a collective's scratch memory has one type.
    is_typed = python_type(value) in (i32, u32, i64, u64, f32, f64)
    if not is_typed and (python_type(value) not in (int, float) or isinstance(op, np.ufunc)):
        return None
    return next(
        (name for name, ops in _OPERATORS.items() if any(op is known for known in ops)), None
    )


@primitive
def is_builtin_op(cx: Context, op: Any, value: Any) -> bool:
    """Whether `value` is one 4- or 8-byte number, and `op` a cheap builtin that cannot fault."""
    return _operator_name(op, value) is not None


@primitive
def is_order_independent(cx: Context, op: Any, value: Any) -> bool:
    """Whether each lane may combine the values in an order of its own, with the same outcome.

    Not so for floats, nor for signed sums and products, whose overflow an index would notice.
    """
    name = _operator_name(op, value)
    if name in ("add", "mul"):
        return python_type(value) in (u32, u64)
    return name is not None and python_type(value) in (int, i32, u32, i64, u64)


@primitive
def redux_operation(cx: Context, op: Any, value: Any) -> str | None:
    """The operation and the type of the `redux` instruction that does `op`, if there is one."""
    name = _operator_name(op, value)
    if name in (None, "mul") or python_type(value) not in (i32, u32):
        return None
    letter = "b" if name in ("and", "or", "xor") else "s" if python_type(value) is i32 else "u"
    return f"{name}.{letter}32"


class VoteGroup(ABC):
    """Lanes that synchronise and vote. Lanes that have exited do not count."""

    def sync(self) -> None:
        """Wait for the group, and see its members' writes to memory (`__syncwarp`)."""
        if target.is_gpu:
            asm("bar.warp.sync $0;", self._mask())
        else:
            rendezvous(self._mask(), 0, 0)
            self._record_sync()

    def ballot(self, predicate: Any) -> int:
        """An `int` whose bit `r` is set if `predicate` is true in the member of rank `r`."""
        return self._by_rank(self._vote(predicate))

    def any(self, predicate: Any) -> bool:
        """Whether `predicate` is true in some member."""
        return bool(self._vote(predicate) != 0)

    def all(self, predicate: Any) -> bool:
        """Whether `predicate` is true in every member."""
        return bool(self._vote(not predicate) == 0)

    def match_any(self, value: Any) -> int:
        """An `int` whose bit `r` is set if the member of rank `r` has the same bits in `value`."""
        words = registers_of(value)
        matching = self._mask() if words else self._vote(True)
        for word in words:
            matching &= self._match(word)
        return self._by_rank(matching)

    def match_all(self, value: Any) -> bool:
        """Whether every member has the same bits in `value`."""
        all_equal = True
        for word in registers_of(value):
            if target.is_gpu:
                template = "{ .reg .b32 lanes; match.all.sync.b32 lanes|$0, $1, $2; }"
                all_equal &= bool(asm(template, word, self._mask(), returns=bool))
            else:
                all_equal &= bool(self._match(word) == self._vote(True))
        return all_equal

    def elect(self) -> bool:
        """Wait for the group, and give `True` in one member: the same one for the same members."""
        if target.is_gpu and target.has("cluster"):
            return bool(asm("elect.sync _|$0, $1;", self._mask(), returns=bool))
        present = self._vote(True)
        return bool(present & -present == u32(1) << u32(ranks.lane()))

    @abstractmethod
    def _mask(self) -> u32:
        """The members, as a bit for each lane of the warp."""

    @abstractmethod
    def _by_rank(self, lanes: u32) -> int:
        """Convert a mask of lanes to a mask of ranks."""

    @abstractmethod
    def _record_sync(self) -> None:
        """Record a `sync` with the checker."""

    @abstractmethod
    def _record_exchange(self) -> Any:
        """Record a shuffle or vote with the checker, which gives the mask of exited lanes."""

    def _vote(self, predicate: Any) -> u32:
        votes: u32
        if target.is_gpu:
            template = "vote.sync.ballot.b32 $0, $1, $2;"
            votes = asm(template, bool(predicate), self._mask(), returns=u32)
        else:
            votes = self._model_exchange(u32(bool(predicate)), ranks.lane())[1]
        return u32(votes & self._mask())

    def _match(self, word: u32) -> Any:
        if target.is_gpu:
            return asm("match.any.sync.b32 $0, $1, $2;", word, self._mask(), returns=u32)
        warps = model_state("matched words", (MAX_WARPS, WARP_SIZE), u32)
        values = warps[ranks.thread_rank() // WARP_SIZE]
        values[ranks.lane()] = word
        present, matching = self._vote(True), u32(0)
        for lane in range(WARP_SIZE):
            matching |= u32(values[lane] == word) << u32(lane)
        # The second vote keeps a lane from writing its next value before all have compared this.
        return matching & present & self._vote(True)

    def _model_exchange(self, word: u32, lane: Integer) -> Any:
        """The CPU's model of a shuffle and a vote. Unlike `sync`, they order no memory accesses."""
        results = rendezvous(self._mask(), word, lane)
        absent = self._record_exchange()
        if hooks.is_checking():
            expect(
                absent >> lane & 1 == 0,
                DeadlockError,
                f"lane {lane} of the warp has returned, so a shuffle from it gives any value",
            )
        return results


class LaneGroup(VoteGroup):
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
        value = self.shuffle(value, rank)
        if constant(rank) and constant(self._members()) and self._members() == self._span():
            # So a branch on it, as on a warp's role, needs no participation check.
            value = map_numbers(lambda number: assume_uniform(number, self._span()), value)
        return value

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
        return self._run_collective(LaneGroup._all_reduce, op, value)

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
        self._check_participation()
        return self._redux(op, with_unified_types(value))

    def scan(self, op: Callable[[T, T], T], value: T) -> T:
        """The values up to and including this member's, combined as in `reduce`."""
        return self._run_collective(LaneGroup._scan, op, value)

    def exclusive_scan(self, op: Callable[[T, T], T], value: T, identity: Any) -> T:
        """The values before this member's, combined as in `reduce`; `identity` in the first."""
        earlier = self.shuffle_up(self.scan(op, value), 1)
        return earlier if self.rank > 0 else identity

    @abstractmethod
    def _members(self) -> int:
        """The number of members."""

    @abstractmethod
    def _span(self) -> int:
        """The constant size of the aligned group of lanes that contains all the members."""

    @abstractmethod
    def _distances(self) -> tuple[int, ...]:
        """The shuffle distances of a tree reduction: the powers of two below the largest size."""

    @abstractmethod
    def _exchange(self, value: T, mode: str, operand: Integer, source: int) -> T:
        """Shuffle from rank `source`, which is what `shfl` computes from `mode` and `operand`."""

    @abstractmethod
    def _prefers_redux(self) -> bool:
        """Whether `redux.sync` is faster than shuffles for this group."""

    def _run_collective(self, algorithm: Callable[..., T], op: Callable[[T, T], T], value: T) -> T:
        """Run the method `algorithm`, after the participation check."""
        self._check_participation()
        return algorithm(self, op, with_unified_types(value))

    def _all_reduce(self, op: Callable[[T, T], T], value: T) -> T:
        count = self._members()
        if self._uses_redux(op, value):
            return self._reduce_to_first(op, value, count)
        if constant(count) and count == self._span() and is_order_independent(op, value):
            for distance in unroll(self._distances()):
                value = op(value, self.shuffle_xor(value, distance))
            return value
        return self._exchange(self._reduce_to_first(op, value, count), "idx", 0, 0)

    def _uses_redux(self, op: Any, value: Any) -> bool:
        has_instruction = target.has("redux") and redux_operation(op, value) is not None
        return target.is_gpu and has_instruction and self._prefers_redux()

    def _redux(self, op: Any, value: T) -> T:
        template = f"redux.sync.{redux_operation(op, value)} $0, $1, $2;"
        return asm(template, value, self._mask(), returns=type(value))  # type: ignore[no-any-return]

    def _reduce_to_first(self, op: Callable[[T, T], T], value: T, count: int) -> T:
        """Reduce the first `count` members' values into the first member.

        Any later members must hold the value of member `count - 1`.
        """
        if self._uses_redux(op, value):
            is_idempotent = not redux_operation(op, value).startswith(("add", "xor"))
            counts = is_idempotent or self.rank < count
            return self._redux(op, value if counts else type(value)(0))  # type: ignore[call-arg]
        # Without the predicate, the last lanes compute garbage, which is harmless and never used.
        needs_no_predicate = constant(count) and count & count - 1 == 0 and is_builtin_op(op, value)
        for distance in unroll(self._distances()):
            if constant(count) and distance >= count:
                break
            later = self.shuffle_down(value, distance)
            if needs_no_predicate or self.rank + distance < count:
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

    def _check_participation(self) -> None:
        if not is_convergent(lanes=self._span()):
            self._count_participants()

    def _count_participants(self) -> None:
        voters = self._vote(True)
        present = popcount(voters)
        expect(
            present == self._members(),
            DeadlockError,
            f"only {present} of a group's lanes reached this collective",
        )
        # The vote would also count lanes that are at another collective.
        site = call_site_id()
        if hooks.is_checking():
            # One shuffle checks both the call site and the loop iteration, unless one differs.
            if self._all_equal(site ^ low_word(hooks.iteration_hash()), voters):
                return
            expect(
                not self._all_equal(site, voters),
                RaceError,
                "divergent collective: a group's lanes are in different iterations of a loop",
            )
        expect(
            self._all_equal(site, voters),
            DeadlockError,
            "a group's lanes are at different collectives",
        )

    def _all_equal(self, word: u32, voters: u32) -> bool:
        return bool(self._vote(self._exchange(word, "idx", 0, 0) == word) == voters)
