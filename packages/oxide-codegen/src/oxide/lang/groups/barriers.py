"""Named barriers (`bar.sync`, `bar.arrive`), and the CPU's model of counted barriers."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import (
    asm,
    constant,
    expect,
    model_state,
    named_barriers,
    rendezvous,
    require,
    wait_while,
)
from oxide.codegen.target import HARDWARE_BARRIERS
from oxide.lang.dtypes import low_word, u32
from oxide.lang.groups import ranks
from oxide.lang.groups.ranks import WARP_SIZE
from oxide.lang.hardware import target
from oxide.lang.maths import popcount
from oxide.runtime.abi import MAX_THREADS
from oxide.runtime.errors import DeadlockError, RaceError

_COUNTS = range(WARP_SIZE, MAX_THREADS + 1, WARP_SIZE)


@dataclass(frozen=True)
class NamedBarrier:
    """A named hardware barrier that completes when `threads` threads have arrived, in whole warps.

    Each call site that constructs one gets its own id, however often it runs. A block has 15, less
    one for each warpgroup if those call `sync`. Raises `CompileError` beyond that, or unless
    `threads` is a constant multiple of 32, and `ValueError` if the block has too few warps.
    """

    threads: int
    """How many must arrive."""
    _number: int

    def __init__(self, threads: int) -> None:
        threads = operator.index(threads)
        if not constant(threads) or threads not in _COUNTS:
            raise CompileError(
                f"`threads` must be a constant multiple of {WARP_SIZE} up to {MAX_THREADS}"
            )
        size = ranks.block_size()
        problem = f"a barrier for {threads} threads would never open in a block of {size}"
        if constant(size) and threads - WARP_SIZE >= size:
            raise CompileError(problem)
        expect(threads - WARP_SIZE < size, ValueError, problem)
        object.__setattr__(self, "threads", threads)
        object.__setattr__(self, "_number", named_barriers(1))

    def sync(self) -> None:
        """Arrive, wait until the barrier completes, and see the writes of all who arrived."""
        self._arrive(waits=True)

    def arrive(self) -> None:
        """Arrive without waiting. The warp may not arrive again until the barrier has completed."""
        self._arrive(waits=False)

    def _arrive(self, waits: bool) -> None:
        require("every_thread")
        if target.is_gpu:
            # Not `.aligned`: the lanes may have taken different paths to get here.
            instruction = f"barrier.{'sync' if waits else 'arrive'} $0, $1;"
            # A thread keeps running after the fault for too few warps, and must not wait for them.
            if self.threads - WARP_SIZE < ranks.block_size():
                asm(instruction, low_word(self._number), low_word(self.threads))
            return
        state = model_state("named barriers", (HARDWARE_BARRIERS, 2), u32)[self._number]
        phase = arrive_as_warp(2 * self._number + waits, lambda _: self._count_warp(state))
        if waits:
            wait_while(state, phase)
            hooks.left_barrier(self._number)

    def _count_warp(self, state: Any) -> Any:
        """Count a warp's arrival. `state` has the completed phases, and a bit per arrived warp."""
        warp = ranks.thread_rank() // WARP_SIZE
        is_early = hooks.warp_arrived(self._number)
        phase, bit = state[0], u32(1) << u32(warp)
        is_again = state[1] & bit != 0
        if hooks.is_checking():
            expect(
                (is_early == 0) & ~is_again,
                RaceError,
                f"warp {warp} may come to this barrier before its last phase is over, and be"
                " counted for that one; have it wait for the others first, at a second barrier",
            )
        expect(~is_again, DeadlockError, f"warp {warp} came to this barrier twice before it opened")
        state[1] |= bit
        if popcount(state[1]) * WARP_SIZE == self.threads:
            state[:] = phase + 1, 0
            hooks.completed_barrier(self._number)
        return phase


def arrive_and_wait(state: Any, threads: int) -> None:
    """The model of a counted barrier. `state` has its completed phases, and this one's arrivals."""
    opened = state[0]
    state[1] += 1
    if state[1] == threads:
        state[:] = opened + 1, 0
    wait_while(state, opened)


def arrive_as_warp(instruction: int, arrive: Callable[[int], Any]) -> Any:
    """Hardware counts a warp once all its running lanes have come to the same `instruction`.

    One lane then calls `arrive` with their number while the rest wait, and all get its result.
    """
    present = rendezvous(ranks.WHOLE_WARP, 1, 0)[1]
    leader = popcount((present & -present) - u32(1))
    expect(
        rendezvous(ranks.WHOLE_WARP, instruction, leader)[0] == instruction,
        DeadlockError,
        "the lanes of a warp are at different barriers, which count whole warps",
    )
    result = arrive(popcount(present)) if ranks.lane() == leader else u32(0)
    return rendezvous(ranks.WHOLE_WARP, result, leader)[0]
