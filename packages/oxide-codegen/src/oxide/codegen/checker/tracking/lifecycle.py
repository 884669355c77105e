"""Starts and ends the launch, waves, blocks and threads. Checks that a block outlives its use."""

from oxide.codegen.checker.routines import Words, record_at, routine
from oxide.codegen.checker.tracking import clocks, shadow, state
from oxide.codegen.checker.tracking.accesses import find_race
from oxide.codegen.checker.tracking.barriers import group_of, join_of_threads, reset_split_barrier
from oxide.codegen.checker.tracking.clocks import acquire, epoch_of_access, happens_before
from oxide.codegen.checker.tracking.state import (
    NAMED_BARRIERS,
    SCOPES,
    Block,
    Cell,
    Checker,
    SplitBarrier,
    SyncVar,
    Thread,
    access_of,
    report,
    session,
)
from oxide.runtime.abi import cpu_entry
from oxide.runtime.abi.checking import BLOCK_SHIFT, RANK_BITS, SESSION, SPAN, Channel, Kind, Problem
from oxide.runtime.abi.cpu_entry import LAUNCH


def _volume(launch: int, name: str) -> int:
    x, y, z = record_at(launch, LAUNCH)[name]
    return int(x) * int(y) * int(z)


@routine
def _begin_launch(checker: Checker, launch: int, pitch: int) -> None:
    given = session(checker)
    checker.top, checker.limit = checker.at + Checker.SIZE, int(given["limit"])
    checker.scopes = int(given["scopes"])
    checker.has_acquire_fence = int(given["has_acquire_fence"])
    size = checker.block_size = _volume(launch, "block")
    checker.cluster_blocks, checker.pitch = _volume(launch, "cluster"), pitch
    resident = checker.resident = int(record_at(launch, LAUNCH)["resident"])
    checker.first_block = 1 - resident
    while _volume(launch, "grid") << BLOCK_SHIFT >> checker.view_shift:
        checker.view_shift += clocks.DIGIT_BITS

    checker.swept_lanes = Words(state.allocate_zeroed(checker, resident * shadow.SWEEP_BYTES))
    checker.blocks = state.allocate_zeroed(checker, resident * Block.SIZE)
    checker.threads = state.allocate_zeroed(checker, resident * size * Thread.SIZE)
    checker.last_thread = checker.top - Thread.SIZE
    for number in range(resident * size):
        thread, (slot, rank) = Thread(checker.threads + number * Thread.SIZE), divmod(number, size)
        thread.checker, thread.block = checker, Block(checker.blocks + slot * Block.SIZE)
        thread.relative_agent = slot << BLOCK_SHIFT | rank

    checker.shared = shadow.new_region(checker, 0, resident * pitch, int(given["shared_granule"]))
    for number in range(given["span_count"]):
        span = record_at(int(given["spans"]) + number * SPAN.itemsize, SPAN)
        low, high = int(span["low"]), int(span["high"])
        if span["granule"]:
            region = shadow.new_region(checker, low, high - low, int(span["granule"]))
            region.next, checker.regions = checker.regions, region
        if span["unwritten"]:
            found = state.Unwritten(state.allocate_zeroed(checker, state.Unwritten.SIZE))
            found.low, found.size, found.bits = low, high - low, Words(int(span["unwritten"]))
            found.next, checker.unwritten = checker.unwritten, found


@routine
def _begin_wave(checker: Checker, launch: int, shared: int, pitch: int) -> None:
    if not checker.threads:
        _begin_launch(checker, launch, pitch)
    if session(checker)["report"]["problem"]:
        checker.is_stopped = 1
    checker.first_block += checker.resident
    checker.starting, checker.shared.low = checker.threads, shared
    for slot in range(checker.resident):
        block = Block(checker.blocks + slot * Block.SIZE)
        lifetime = Cell(block.lifetime.at)
        block.running, lifetime.write = checker.block_size, 0
        if lifetime.history:
            shadow.clear_history(checker, lifetime)
        for number in range(NAMED_BARRIERS):
            if block.split_barriers[number]:
                reset_split_barrier(checker, SplitBarrier(block.split_barriers[number]))


@routine
def begin_thread(launch: int, shared: int, pitch: int) -> Thread:
    """Set up the next thread, found by a counter, since a wave's threads start in order."""
    given = record_at(int(record_at(launch, LAUNCH)["session"]), cpu_entry.SESSION)
    checker = Checker(int(given["checker"]) + SESSION.itemsize)
    if not checker.starting:
        _begin_wave(checker, launch, shared, pitch)
    thread = Thread(checker.starting)
    checker.starting = 0 if thread.at == checker.last_thread else thread.at + Thread.SIZE
    thread.agent = thread.acting = thread.relative_agent + (checker.first_block << BLOCK_SHIFT)
    clocks.decref(checker, thread.clock)
    thread.epoch, thread.started_blocks = 1, 0
    thread.clock = thread.barrier_epoch = thread.cached_epoch = thread.is_clock_updated = (
        thread.has_ended
    ) = 0
    if thread.has_state:
        _reset(thread)
    return thread


@routine
def _reset(thread: Thread) -> None:
    checker = thread.checker
    for scope in SCOPES:
        for kept in (
            thread.released,
            thread.observed,
            thread.released_by_peers,
            thread.observed_by_peers,
        ):
            kept[scope] = clocks.reassign(checker, kept[scope], 0)
    for channel in range(Channel.TMA_LOAD):
        thread.groups[channel] = 0
    shadow.free_sync_vars(checker, thread.barriers)
    thread.barriers, thread.has_state = SyncVar(0), 0


@routine
def end_thread(thread: Thread, site: int, is_clock_needed: int) -> None:
    """With `is_clock_needed`, keep the thread's clock for a later barrier or the block's exit."""
    thread.has_ended = 1
    if not is_clock_needed:
        thread.clock = clocks.reassign(thread.checker, thread.clock, 0)
    thread.block.running -= 1
    if not thread.block.running:
        _end_block(thread, site)


@routine
def _end_block(thread: Thread, site: int) -> None:
    """Report async work that may outlive the block. A wait by any one of its threads suffices."""
    checker, lifetime = thread.checker, Cell(thread.block.lifetime.at)
    lifetime.write = access_of(thread.agent, site, Kind.END)
    if lifetime.history:
        clock = join_of_threads(checker, *group_of(thread, RANK_BITS))
        acquire(thread, clock)
        clocks.decref(checker, clock)
        unfinished = find_race(thread, lifetime, 0, -1)
        if unfinished:
            report(checker, Problem.OUTLIVES_BLOCK, unfinished, lifetime.write, 0)


@routine
def require_block_alive(thread: Thread, site: int, block: Block) -> None:
    """Require the current access, by the thread or its hardware, to end before `block` exits."""
    checker, lifetime = thread.checker, Cell(block.lifetime.at)
    access = access_of(thread.acting, site, Kind.READ)
    if lifetime.write:
        report(checker, Problem.OUTLIVES_BLOCK, access, lifetime.write, 0)
    shadow.record_access(thread, lifetime, access, epoch_of_access(thread))


@routine
def access_remote_block(thread: Thread, site: int, address: int) -> None:
    """Require the block that owns the remote `address` to have started and outlive the access."""
    checker = thread.checker
    slot = (address - checker.shared.low) // checker.pitch
    home = Block(checker.blocks + slot * Block.SIZE)
    if home.at == thread.block.at or checker.is_stopped:
        return
    first, bit = checker.first_block + slot << BLOCK_SHIFT, 1 << slot % checker.cluster_blocks
    if not thread.started_blocks & bit and not _happens_after_start(thread, first):
        start = access_of(first, site, Kind.END)
        report(checker, Problem.PRECEDES_BLOCK, access_of(thread.agent, site, Kind.READ), start, 0)
    thread.started_blocks |= bit
    require_block_alive(thread, site, home)


def _happens_after_start(thread: Thread, first: int) -> bool:
    agents = range(first, first + thread.checker.block_size)
    return any(happens_before(thread, agent, 1, True) for agent in agents)


@routine
def is_stopped(thread: Thread) -> int:
    return thread.checker.is_stopped
