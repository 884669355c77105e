"""The start and the end of the launch, of its waves, of blocks and of threads."""

from oxide.codegen.checker.routines import Words, record_at, routine
from oxide.codegen.checker.tracking import clocks, shadow, state
from oxide.codegen.checker.tracking.accesses import first_rival
from oxide.codegen.checker.tracking.barriers import gathered, group_of, reset_meeting
from oxide.codegen.checker.tracking.clocks import acquire, is_ordered, time_of_access
from oxide.codegen.checker.tracking.state import (
    MEETINGS,
    SCOPES,
    Block,
    Cell,
    Checker,
    Meeting,
    Signal,
    Thread,
    access_of,
    report,
    session,
)
from oxide.runtime.abi import cpu_entry
from oxide.runtime.abi.checking import (
    BLOCK_SHIFT,
    RANK_BITS,
    SESSION,
    SPAN,
    Channel,
    Kind,
    Problem,
)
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

    checker.swept_lanes = Words(state.reserve(checker, resident * shadow.SWEEP_BYTES))
    checker.blocks = state.reserve(checker, resident * Block.SIZE)
    checker.threads = state.reserve(checker, resident * size * Thread.SIZE)
    checker.last_thread = checker.top - Thread.SIZE
    for number in range(resident * size):
        thread, (seat, rank) = Thread(checker.threads + number * Thread.SIZE), divmod(number, size)
        thread.checker, thread.block = checker, Block(checker.blocks + seat * Block.SIZE)
        thread.seat_agent = seat << BLOCK_SHIFT | rank

    checker.shared = shadow.new_region(checker, 0, resident * pitch, int(given["shared_granule"]))
    for number in range(given["span_count"]):
        span = record_at(int(given["spans"]) + number * SPAN.itemsize, SPAN)
        low, high = int(span["low"]), int(span["high"])
        region = shadow.new_region(checker, low, high - low, int(span["granule"]))
        region.next, checker.regions = checker.regions, region


@routine
def _begin_wave(checker: Checker, launch: int, shared: int, pitch: int) -> None:
    if not checker.threads:
        _begin_launch(checker, launch, pitch)
    if session(checker)["report"]["problem"]:
        checker.is_stopped = 1
    checker.first_block += checker.resident
    checker.starting, checker.shared.low = checker.threads, shared
    for seat in range(checker.resident):
        block = Block(checker.blocks + seat * Block.SIZE)
        life = Cell(block.life.at)
        block.running, life.write = checker.block_size, 0
        if life.history:
            shadow.forget(checker, life)
        for number in range(MEETINGS):
            if block.meetings[number]:
                reset_meeting(checker, Meeting(block.meetings[number]))


@routine
def begin_thread(launch: int, shared: int, pitch: int) -> Thread:
    """The scheduler starts the threads of a wave in order, so they need only be counted."""
    given = record_at(int(record_at(launch, LAUNCH)["session"]), cpu_entry.SESSION)
    checker = Checker(int(given["checker"]) + SESSION.itemsize)
    if not checker.starting:
        _begin_wave(checker, launch, shared, pitch)
    thread = Thread(checker.starting)
    checker.starting = 0 if thread.at == checker.last_thread else thread.at + Thread.SIZE
    thread.agent = thread.acting = thread.seat_agent + (checker.first_block << BLOCK_SHIFT)
    clocks.drop(checker, thread.clock)
    thread.now, thread.started_blocks = 1, 0
    thread.clock = thread.synced = thread.known_time = thread.is_served = thread.has_ended = 0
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
            kept[scope] = clocks.replaced(checker, kept[scope], 0)
    for channel in range(Channel.TMA_LOAD):
        thread.groups[channel] = 0
    shadow.drop_signals(checker, thread.barriers)
    thread.barriers, thread.has_state = Signal(0), 0


@routine
def end_thread(thread: Thread, site: int, is_clock_needed: int) -> None:
    """The others may need its clock at a barrier, or when the block ends."""
    thread.has_ended = 1
    if not is_clock_needed:
        thread.clock = clocks.replaced(thread.checker, thread.clock, 0)
    thread.block.running -= 1
    if not thread.block.running:
        _end_block(thread, site)


@routine
def _end_block(thread: Thread, site: int) -> None:
    """A block lasts until its last thread ends, so it is enough that any one of them waited."""
    checker, life = thread.checker, Cell(thread.block.life.at)
    life.write = access_of(thread.agent, site, Kind.END)
    if life.history:
        clock = gathered(checker, *group_of(thread, RANK_BITS))
        acquire(thread, clock)
        clocks.drop(checker, clock)
        unfinished = first_rival(thread, life, 0, -1)
        if unfinished:
            report(checker, Problem.OUTLIVES_BLOCK, unfinished, life.write, 0)


@routine
def need_block(thread: Thread, site: int, block: Block) -> None:
    """What the thread is acting as must be over before `block` ends."""
    checker, life = thread.checker, Cell(block.life.at)
    access = access_of(thread.acting, site, Kind.READ)
    if life.write:
        report(checker, Problem.OUTLIVES_BLOCK, access, life.write, 0)
    shadow.remember(thread, life, access, time_of_access(thread))


@routine
def visit_block(thread: Thread, site: int, address: int) -> None:
    """The block that has this shared memory must have started, and must outlast the access."""
    checker = thread.checker
    seat = (address - checker.shared.low) // checker.pitch
    home = Block(checker.blocks + seat * Block.SIZE)
    if home.at == thread.block.at or checker.is_stopped:
        return
    first, bit = checker.first_block + seat << BLOCK_SHIFT, 1 << seat % checker.cluster_blocks
    if not thread.started_blocks & bit and not _has_heard_from(thread, first):
        start = access_of(first, site, Kind.END)
        report(checker, Problem.PRECEDES_BLOCK, access_of(thread.agent, site, Kind.READ), start, 0)
    thread.started_blocks |= bit
    need_block(thread, site, home)


def _has_heard_from(thread: Thread, first: int) -> bool:
    agents = range(first, first + thread.checker.block_size)
    return any(is_ordered(thread, agent, 1, True) for agent in agents)


@routine
def is_stopped(thread: Thread) -> int:
    return thread.checker.is_stopped
