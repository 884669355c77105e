"""Choosing a launch's stream, and ordering it with the other streams that use its arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from oxide.runtime.arrays.origin import Origin
from oxide.runtime.backend import Queue
from oxide.runtime.errors import LaunchError
from oxide.runtime.hardware import Device
from oxide.runtime.launching.lending import Loan
from oxide.runtime.launching.packing import ParameterBuffer
from oxide.runtime.launching.plan import Plan
from oxide.runtime.streams import Stream, enclosing_queue

Pack = Callable[[Sequence[Any], Queue], ParameterBuffer]


def sole_library(plan: Plan, leaves: Sequence[Any]) -> Origin | None:
    """Return the library that owns all the arrays, if launches go to its current stream.

    A launch there needs no ordering, and the library's allocator keeps the memory safe.
    """
    if not plan.arrays:
        return None
    origin: Origin = leaves[plan.arrays[0]]._origin
    for position in plan.arrays:
        if leaves[position]._origin is not origin:
            return None
    return origin if origin.picks_stream and origin.device is plan.device else None


def find_lent(plan: Plan, leaves: Sequence[Any], device: Device) -> list[int]:
    """Return the positions of the host arrays. Raise `LaunchError` for one on another device."""
    lent = []
    for position in plan.arrays:
        home = leaves[position]._origin.device
        if home is None:
            lent.append(position)
        elif home is not device and not home._shares_memory_with(device):
            raise LaunchError(
                f"{plan.subject(position)} is on {home}, but the launch is on {device}; "
                f"move it with rt.asarray(x, device='{device}')"
            )
    return lent


def submit(
    plan: Plan, config: Any, leaves: Sequence[Any], stream: Any, lent: Sequence[int], pack: Pack
) -> None:
    """Launch with any mixture of arrays. If some are lent, wait and bring them back."""
    queue = _choose_queue(plan, leaves, stream)
    if not lent:
        _launch_in_order(plan, config, leaves, queue, pack(leaves, queue))
        return
    try:
        loan = Loan(plan, leaves, lent, queue)
        _launch_in_order(plan, config, loan.leaves, queue, plan.pack(loan.leaves, queue))
    except BaseException:
        # Uploads may still be reading the caller's memory.
        queue.drain()
        raise
    loan.settle()


def _choose_queue(plan: Plan, leaves: Sequence[Any], stream: Any) -> Queue:
    if isinstance(stream, Stream):
        return stream._queue
    if stream is not None:
        return plan.device._backend.queue_for(stream)
    queue = enclosing_queue(plan.device)
    if queue is not None:
        return queue
    for position in plan.arrays:
        origin = leaves[position]._origin
        if origin.picks_stream:
            queue = origin.library_queue()
            break
    return queue or plan.device._backend.default_queue


def _launch_in_order(
    plan: Plan, config: Any, leaves: Sequence[Any], queue: Queue, buffer: ParameterBuffer
) -> None:
    partners: list[Queue] = []
    needs_holding = False
    for position in plan.arrays:
        origin = leaves[position]._origin
        needs_holding |= origin.needs_holding
        partner = origin.enter(queue, position in plan.written)
        if partner is not None and partner is not queue and partner not in partners:
            partners.append(partner)
    for partner in partners:
        queue.follow(partner)
    plan.program.launch(config, queue, buffer)
    # This also stops a library's stream-ordered allocator from reusing the memory too early.
    for partner in partners:
        partner.follow(queue)
    if needs_holding:
        queue.hold(leaves)
