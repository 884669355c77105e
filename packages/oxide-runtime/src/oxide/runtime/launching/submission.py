"""The general launch, which takes any mixture of arrays on any stream."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from oxide.runtime.backend import Device, Queue
from oxide.runtime.errors import LaunchError
from oxide.runtime.launching.loan import Loan
from oxide.runtime.launching.plan import Plan
from oxide.runtime.launching.printing import launch_and_print
from oxide.runtime.ordering import choose_queue, in_order


def launch_anyhow(plan: Plan, config: Any, leaves: Sequence[Any], stream: Any) -> None:
    """Check the arrays, launch, and write out what the kernel prints."""
    if plan.print_log is None:
        _check_and_submit(plan, config, stream, leaves)
    else:
        launch = partial(_check_and_submit, plan, config, stream)
        launch_and_print(plan.print_log, plan.device, leaves, launch)


def find_lent(plan: Plan, leaves: Sequence[Any], device: Device) -> list[int]:
    """Return the positions of the host arrays. Raise `LaunchError` for one on another device."""
    lent = []
    for position in plan.arrays:
        home = leaves[position]._storage.device
        if home is None:
            lent.append(position)
        elif home is not device and not home._shares_memory_with(device):
            raise LaunchError(
                f"{plan.subject(position)} is on {home}, but the launch is on {device}; "
                f"move it with rt.asarray(x, device='{device}')"
            )
    return lent


def submit(
    plan: Plan, config: Any, leaves: Sequence[Any], stream: Any, lent: Sequence[int]
) -> None:
    """Launch with arrays that have been checked. If some are lent, wait and bring them back."""
    uses = plan.uses(leaves)
    queue = choose_queue(plan.device, uses, stream)
    for position in plan.written:
        leaves[position]._mark_written()
    if not lent:
        in_order(queue, uses, partial(enqueue, plan, config, leaves))
        return
    loan = None
    try:
        loan = Loan(plan, leaves, lent, queue)
        in_order(queue, plan.uses(loan.leaves), partial(enqueue, plan, config, loan.leaves))
        queue.drain()
    except BaseException:
        # The queue may still be using the caller's memory, and this wait may be interrupted too.
        queue.keep_alive((leaves, loan))
        queue.drain()
        raise
    loan.settle()


def enqueue(plan: Plan, config: Any, leaves: Sequence[Any], queue: Queue) -> None:
    """Give a queue the bare launch."""
    plan.program.launch(config, queue, plan.pack(leaves, queue))


def _check_and_submit(plan: Plan, config: Any, stream: Any, leaves: Sequence[Any]) -> None:
    plan.check_access(leaves)
    submit(plan, config, leaves, stream, find_lent(plan, leaves, plan.device))
