"""Vector clocks, and the happens-before test.

A grid has millions of agents, so a clock is a reference-counted trie that shares subtrees with
other clocks. It is held in an `int`. A non-negative one is a single epoch for every key below it,
which is how a barrier covers a whole warp or block with one slot. A negative one is minus the
address of a `_Node`. A join visits only the subtrees that differ, so it is cheap between threads
that synchronise often.

The top digit of a key selects a *view*, and the rest is the agent. A parameter called `owned` hands
over one reference, and the result comes with one.
"""

from typing import Annotated

from oxide.codegen.checker.routines import Struct, Words, routine
from oxide.codegen.checker.tracking import state
from oxide.codegen.checker.tracking.state import Checker, Thread, report
from oxide.runtime.abi.checking import CHANNEL_BITS, RANK_BITS, Problem

ALL, READS, FENCED = range(3)
"""The views. `ALL`: the agent's accesses that happen before this clock. `READS`: those that have
read, though their writes may not be visible. `FENCED`: those that have passed a proxy fence."""

DIGIT_BITS = 4
_SLOTS = 1 << DIGIT_BITS


class _Node(Struct):
    references: int
    slots: Annotated[Words, _SLOTS]


def _child(clock: int, slot: int) -> int:
    return _Node(-clock).slots[slot] if clock < 0 else clock


def incref(clock: int) -> int:
    if clock < 0:
        _Node(-clock).references += 1
    return clock


def decref(checker: Checker, clock: int) -> None:
    if clock < 0:
        node = _Node(-clock)
        node.references -= 1
        if not node.references:
            _destroy(checker, node)


@routine
def _destroy(checker: Checker, node: _Node) -> None:
    for slot in range(_SLOTS):
        decref(checker, node.slots[slot])
    state.free(checker, node.at, _Node.SIZE)


def reassign(checker: Checker, old: int, new: int) -> int:
    """Take a reference to `new` and give up one to `old`, as in `x = reassign(checker, x, new)`."""
    incref(new)
    decref(checker, old)
    return new


def epoch_of(checker: Checker, clock: int, view: int, agent: int) -> int:
    clock, shift = _child(clock, view), checker.view_shift
    while clock < 0:
        shift -= DIGIT_BITS
        clock = _Node(-clock).slots[agent >> (shift & 63) & _SLOTS - 1]
    return clock


@routine
def _join(checker: Checker, a: int, b: int) -> int:
    """The join: `a` or `b` if it covers the other, else a new node whose reference count is 0."""
    if a == b or not a:
        return b
    if not b:
        return a
    if a > 0 and b > 0:
        return max(a, b)
    node = _Node(state.allocate(checker, _Node.SIZE))
    is_a = is_b = True
    for slot in range(_SLOTS):
        from_a, from_b = _child(a, slot), _child(b, slot)
        both = from_a
        if from_a != from_b:
            are_times = from_a | from_b >= 0
            both = max(from_a, from_b) if are_times else _join(checker, from_a, from_b)
            is_a, is_b = is_a & (both == from_a), is_b & (both == from_b)
        node.slots[slot] = both
    if is_a | is_b:
        state.free(checker, node.at, _Node.SIZE)
        # Always choosing the same one of two equal nodes increases sharing over time.
        return max(a, b) if is_a & is_b else b if is_b else a
    node.references = 0
    for slot in range(_SLOTS):
        incref(node.slots[slot])
    return -node.at


@routine
def join(checker: Checker, owned: int, other: int) -> int:
    """The element-wise maximum of two clocks."""
    return reassign(checker, owned, _join(checker, owned, other))


@routine
def join_in_place(checker: Checker, owned: int, other: int) -> int:
    """As `join`, but modifies `owned` where it is not shared. For gathering many small clocks."""
    if owned >= 0 or other >= 0 or _Node(-owned).references > 1:
        return join(checker, owned, other)
    mine, theirs = _Node(-owned).slots, _Node(-other).slots
    for slot in range(_SLOTS):
        if theirs[slot] and theirs[slot] != mine[slot]:
            mine[slot] = join_in_place(checker, mine[slot], theirs[slot])
    return owned


@routine
def join_memoized(checker: Checker, owned: int, other: int) -> int:
    """As `join`, but remembers the last result, which thread after thread asks for at a barrier."""
    if owned == other or not other:
        return owned
    last = checker.last_join
    if last[0] != owned or last[1] != other:
        last[2] = reassign(checker, last[2], _join(checker, owned, other))
        last[0], last[1] = reassign(checker, last[0], owned), reassign(checker, last[1], other)
    return reassign(checker, owned, last[2])


def _unshared(checker: Checker, owned: int) -> _Node:
    if owned < 0 and _Node(-owned).references == 1:
        return _Node(-owned)
    node = _Node(state.allocate(checker, _Node.SIZE))
    node.references = 1
    if owned < 0:
        _Node(-owned).references -= 1
        for slot in range(_SLOTS):
            node.slots[slot] = incref(_Node(-owned).slots[slot])
    else:
        for slot in range(_SLOTS):
            node.slots[slot] = owned
    return node


@routine
def join_range(checker: Checker, owned: int, view: int, agent: int, bits: int, floor: int) -> int:
    """Join `floor` into one view of a clock, for the agents that differ from `agent` only in their
    low `bits`. `floor` is an epoch, or another clock."""
    shift = checker.view_shift
    key = view << shift | agent >> bits << bits
    root = node = _unshared(checker, owned)
    while shift > bits:
        slot = key >> (shift & 63) & _SLOTS - 1
        floor = _child(floor, slot)
        if not floor:
            return -root.at
        child = _unshared(checker, node.slots[slot])
        node.slots[slot] = -child.at
        node, shift = child, shift - DIGIT_BITS
    first = key >> shift & _SLOTS - 1
    for slot in range(first, first + (1 << bits - shift)):
        old, new = node.slots[slot], _child(floor, slot)
        node.slots[slot] = max(old, new) if old | new >= 0 else join(checker, old, new)
    return -root.at


def join_view(checker: Checker, owned: int, view: int, other: int, its_view: int) -> int:
    """Join the view `its_view` of the clock `other` into the view `view` of `owned`."""
    part = _child(other, its_view)
    root = _unshared(checker, owned)
    root.slots[view] = join(checker, root.slots[view], part)
    return -root.at


_LAST_TIME = (1 << 32) - 1


def channel_of(agent: int) -> int:
    return agent >> RANK_BITS & (1 << CHANNEL_BITS) - 1


def tick(thread: Thread) -> int:
    """End the thread's epoch, which covers all of its past accesses, and return it."""
    time = thread.epoch
    thread.epoch = time + 1
    if time == _LAST_TIME:
        report(thread.checker, Problem.EXHAUSTED, 0, 0, 0)
    return time


def epoch_of_access(thread: Thread) -> int:
    return thread.epoch if thread.acting == thread.agent else thread.acting_epoch


def precedes_barrier(thread: Thread, agent: int, time: int) -> bool:
    """Whether an access by `agent` precedes the last block barrier that it shared with `thread`."""
    return ((agent ^ thread.agent) >> RANK_BITS == 0) & (time <= thread.barrier_epoch)


def happens_before(thread: Thread, agent: int, time: int, only_read: bool) -> bool:
    """Whether an access by `agent` at epoch `time` happens before the thread's next access.

    With `only_read`, it is enough that the access has finished reading.
    """
    if agent == thread.agent or precedes_barrier(thread, agent, time):
        return True
    if agent == thread.cached_agent and time <= thread.cached_epoch:
        return True
    return bool(_is_covered(thread, agent, time, int(only_read)))


@routine
def _is_covered(thread: Thread, agent: int, time: int, only_read: int) -> int:
    checker, clock = thread.checker, thread.clock
    thread.cached_agent, thread.cached_epoch = agent, epoch_of(checker, clock, ALL, agent)
    if time <= thread.cached_epoch:
        return 1
    return int(only_read != 0 and time <= epoch_of(checker, clock, READS, agent))


def acquire(thread: Thread, clock: int) -> None:
    if thread.clock:
        thread.clock = join_memoized(thread.checker, thread.clock, clock)
    else:
        thread.clock = incref(clock)


def release(thread: Thread, owned: int) -> int:
    """Join the thread's clock and its current epoch into `owned`, and start a new epoch."""
    checker = thread.checker
    both = join(checker, owned, thread.clock) if thread.clock else owned
    return join_range(checker, both, ALL, thread.agent, 0, tick(thread))
