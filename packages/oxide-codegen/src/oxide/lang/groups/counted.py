"""The CPU's model of a barrier that waits for a fixed number of threads."""

from typing import Any

from oxide.codegen.frontend.primitives import wait_while


def arrive_and_wait(state: Any, threads: int) -> None:
    """`state` has two words: the times that the barrier has opened, and the threads now at it."""
    opened = state[0]
    state[1] += 1
    if state[1] == threads:
        state[:] = opened + 1, 0
    wait_while(state, opened)
