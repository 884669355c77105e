"""The CPU's model of barriers that wait for a fixed number of threads."""

from collections.abc import Callable
from typing import Any

from oxide.codegen.frontend.primitives import expect, rendezvous, wait_while
from oxide.lang.dtypes import u32
from oxide.lang.groups import ranks
from oxide.lang.maths import popcount
from oxide.runtime.errors import DeadlockError


def arrive_and_wait(state: Any, threads: int) -> None:
    """`state` has two words: the times that the barrier has opened, and the threads now at it."""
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
