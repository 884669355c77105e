"""In kernels: combines the states of the threads that share a line, in order, into the first's.

Unlike the language's groups, these may have any size at run time, so one kernel serves all shapes.
"""

from collections.abc import Sequence

import oxide.lang as ox
from oxide.kernels.reduction.monoids import Monoid, State
from oxide.kernels.reduction.tuning import THREADS

WARP_LEVELS = 5
"""A meeting is a binary tree, and so many of its levels lie within a warp."""


def meet_in_warp(monoid: Monoid, state: State, member: int, levels: int) -> State:
    """The members are `2**levels` adjacent threads."""
    for level in ox.unroll(range(WARP_LEVELS)):
        if level < levels:
            later = ox.warp.shuffle_down(state, 1 << level)
            if member % (2 << level) == 0:
                state = monoid.combine(state, later)
    return state


def meet_in_block(
    monoid: Monoid, states: Sequence[State], member: int, members: int, spacing: int, met: int = 0
) -> tuple[State, ...]:
    """Each thread brings a state for each of its lines.

    The members are `spacing` threads apart, and have already `met` at so many levels.
    """
    states, lines = tuple(states), range(len(states))
    boxes = [ox.shared((len(states), THREADS), type(number)) for number in monoid.identity]
    for level in range(met, THREADS.bit_length()):
        distance = 1 << level
        if distance >= members:
            break
        place = member & (2 * distance - 1)
        if place == distance:
            for line in ox.unroll(lines):
                for box, number in zip(boxes, states[line], strict=True):
                    box[line, ox.block.rank] = number
        ox.block.sync()
        sender = ox.block.rank + distance * spacing
        if place == 0 and member + distance < members and sender < THREADS:
            later = [tuple(box[line, sender] for box in boxes) for line in lines]
            states = tuple(monoid.combine(states[line], later[line]) for line in lines)
    return states
