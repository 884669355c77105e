"""Vector clocks for millions of agents, as tries that share their parts.

A clock is an `int`. One that is not negative is the same time for every key below it, which is how
a barrier covers a warp or a block in one slot. A negative one is minus the address of a `_Node`.
A join walks only the parts that differ, so it is cheap between threads that synchronise often.

The top digit of a key is a view, and the rest is an agent.
"""

from typing import Annotated

from oxide.codegen.checker.routines import Struct, Words, routine
from oxide.codegen.checker.tracking import state
from oxide.codegen.checker.tracking.state import Checker, Thread, report
from oxide.runtime.abi.checking import CHANNEL_BITS, RANK_BITS, Problem

ALL, READS, FENCED = range(3)
"""The views: what is ordered; what has run, so that its reads are over; what has passed a proxy
fence."""

DIGIT_BITS = 4
_SLOTS = 1 << DIGIT_BITS


class _Node(Struct):
    owners: int
    slots: Annotated[Words, _SLOTS]


def _part(clock: int, slot: int) -> int:
    return _Node(-clock).slots[slot] if clock < 0 else clock


def keep(clock: int) -> int:
    """Become one more owner of a clock."""
    if clock < 0:
        _Node(-clock).owners += 1
    return clock


def drop(checker: Checker, clock: int) -> None:
    """Stop being an owner."""
    if clock < 0:
        node = _Node(-clock)
        node.owners -= 1
        if not node.owners:
            _destroy(checker, node)


@routine
def _destroy(checker: Checker, node: _Node) -> None:
    for slot in range(_SLOTS):
        drop(checker, node.slots[slot])
    state.give_back(checker, node.at, _Node.SIZE)


def replaced(checker: Checker, old: int, new: int) -> int:
    """`new`, for the owner of `old` to keep in its place."""
    keep(new)
    drop(checker, old)
    return new


def time_of(checker: Checker, clock: int, view: int, agent: int) -> int:
    clock, shift = _part(clock, view), checker.view_shift
    while clock < 0:
        shift -= DIGIT_BITS
        clock = _Node(-clock).slots[agent >> (shift & 63) & _SLOTS - 1]
    return clock


@routine
def _join(checker: Checker, a: int, b: int) -> int:
    """One of the two if it covers the other, else a new node that has no owner yet."""
    if a == b or not a:
        return b
    if not b:
        return a
    if a > 0 and b > 0:
        return max(a, b)
    node = _Node(state.take(checker, _Node.SIZE))
    is_a = is_b = True
    for slot in range(_SLOTS):
        from_a, from_b = _part(a, slot), _part(b, slot)
        both = from_a
        if from_a != from_b:
            are_times = from_a | from_b >= 0
            both = max(from_a, from_b) if are_times else _join(checker, from_a, from_b)
            is_a, is_b = is_a & (both == from_a), is_b & (both == from_b)
        node.slots[slot] = both
    if is_a | is_b:
        state.give_back(checker, node.at, _Node.SIZE)
        # Always keeping the same of two equals makes clocks share more and more.
        return max(a, b) if is_a & is_b else b if is_b else a
    node.owners = 0
    for slot in range(_SLOTS):
        keep(node.slots[slot])
    return -node.at


@routine
def joined(checker: Checker, owned: int, other: int) -> int:
    """The join, for the owner of the first to keep in its place."""
    return replaced(checker, owned, _join(checker, owned, other))


@routine
def absorbed(checker: Checker, owned: int, other: int) -> int:
    """As `joined`, but in place where it can be: for gathering many small clocks into one."""
    if owned >= 0 or other >= 0 or _Node(-owned).owners > 1:
        return joined(checker, owned, other)
    mine, theirs = _Node(-owned).slots, _Node(-other).slots
    for slot in range(_SLOTS):
        if theirs[slot] and theirs[slot] != mine[slot]:
            mine[slot] = absorbed(checker, mine[slot], theirs[slot])
    return owned


@routine
def joined_as_before(checker: Checker, owned: int, other: int) -> int:
    """As `joined`, but when thread after thread makes the same join, they share one result."""
    if owned == other or not other:
        return owned
    last = checker.last_join
    if last[0] != owned or last[1] != other:
        last[2] = replaced(checker, last[2], _join(checker, owned, other))
        last[0], last[1] = replaced(checker, last[0], owned), replaced(checker, last[1], other)
    return replaced(checker, owned, last[2])


def _unshared(checker: Checker, owned: int) -> _Node:
    if owned < 0 and _Node(-owned).owners == 1:
        return _Node(-owned)
    node = _Node(state.take(checker, _Node.SIZE))
    node.owners = 1
    if owned < 0:
        _Node(-owned).owners -= 1
        for slot in range(_SLOTS):
            node.slots[slot] = keep(_Node(-owned).slots[slot])
    else:
        for slot in range(_SLOTS):
            node.slots[slot] = owned
    return node


@routine
def raised(checker: Checker, owned: int, view: int, agent: int, bits: int, floor: int) -> int:
    """The clock, joined with `floor` for the agents that differ from one in the low `bits` only.

    `floor` is a time, or another clock.
    """
    shift = checker.view_shift
    key = view << shift | agent >> bits << bits
    root = node = _unshared(checker, owned)
    while shift > bits:
        slot = key >> (shift & 63) & _SLOTS - 1
        floor = _part(floor, slot)
        if not floor:
            return -root.at
        child = _unshared(checker, node.slots[slot])
        node.slots[slot] = -child.at
        node, shift = child, shift - DIGIT_BITS
    first = key >> shift & _SLOTS - 1
    for slot in range(first, first + (1 << bits - shift)):
        old, new = node.slots[slot], _part(floor, slot)
        node.slots[slot] = max(old, new) if old | new >= 0 else joined(checker, old, new)
    return -root.at


def with_view(checker: Checker, owned: int, view: int, other: int, its_view: int) -> int:
    """The clock, with a view of another joined into one of its own."""
    part = _part(other, its_view)
    root = _unshared(checker, owned)
    root.slots[view] = joined(checker, root.slots[view], part)
    return -root.at


_LAST_TIME = (1 << 32) - 1


def channel_of(agent: int) -> int:
    return agent >> RANK_BITS & (1 << CHANNEL_BITS) - 1


def tick(thread: Thread) -> int:
    """A time that covers all the thread's accesses so far, and none to come."""
    time = thread.now
    thread.now = time + 1
    if time == _LAST_TIME:
        report(thread.checker, Problem.EXHAUSTED, 0, 0, 0)
    return time


def time_of_access(thread: Thread) -> int:
    return thread.now if thread.acting == thread.agent else thread.acting_time


def is_synced(thread: Thread, agent: int, time: int) -> bool:
    """Whether a block barrier has come between an access and this thread."""
    return ((agent ^ thread.agent) >> RANK_BITS == 0) & (time <= thread.synced)


def is_ordered(thread: Thread, agent: int, time: int, only_read: bool) -> bool:
    """Whether an access comes before all that the thread does from now on, on every schedule."""
    if agent == thread.agent or is_synced(thread, agent, time):
        return True
    if agent == thread.known_agent and time <= thread.known_time:
        return True
    return bool(_is_covered(thread, agent, time, int(only_read)))


@routine
def _is_covered(thread: Thread, agent: int, time: int, only_read: int) -> int:
    checker, clock = thread.checker, thread.clock
    thread.known_agent, thread.known_time = agent, time_of(checker, clock, ALL, agent)
    if time <= thread.known_time:
        return 1
    return int(only_read != 0 and time <= time_of(checker, clock, READS, agent))


def acquire(thread: Thread, clock: int) -> None:
    if thread.clock:
        thread.clock = joined_as_before(thread.checker, thread.clock, clock)
    else:
        thread.clock = keep(clock)


def released(thread: Thread, owned: int) -> int:
    """A clock, with all that the thread has done and learned added to it."""
    checker = thread.checker
    both = joined(checker, owned, thread.clock) if thread.clock else owned
    return raised(checker, both, ALL, thread.agent, 0, tick(thread))
