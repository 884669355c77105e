"""Launches whose arguments are fixed: those of `bind`, and the steps of a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oxide.runtime.backend import PER_THREAD_STREAM, Queue
from oxide.runtime.launching.checked import CheckedTwin
from oxide.runtime.launching.plan import Plan
from oxide.runtime.launching.submission import enqueue, find_lent, launch_anyhow, submit
from oxide.runtime.ordering import Step, choose_queue, lasting, perform
from oxide.runtime.scope import CHECKING, SCOPE
from oxide.runtime.storage import Storage
from oxide.runtime.views import locations_of, reallocated

_MAX_STARTERS = 64


def launch_step(plan: Plan, config: Any, checked: CheckedTwin, leaves: Sequence[Any]) -> Step:
    """Check the arguments now, and return the launch as a step."""
    # A kernel that prints lacks its log until it is launched, and is checked then.
    prints = plan.print_log is not None
    if not prints:
        plan.check_access(leaves)
    lent = [] if prints else find_lent(plan, leaves, plan.device)

    def run(queue: Queue) -> None:
        if CHECKING.get():
            checked(leaves)
        elif prints:
            launch_anyhow(plan, config, leaves, queue)
        else:
            submit(plan, config, leaves, queue, lent)

    if prints or lent:
        arrays = [(leaf, True) for leaf in leaves if hasattr(leaf, "_storage")]
        return Step(plan.device, arrays, None, run)
    plan.pack(leaves, plan.device._backend.default_queue)
    return Step(plan.device, plan.uses(leaves), partial(enqueue, plan, config, leaves), run)


def bound_launch(
    plan: Plan, config: Any, step: Step, leaves: Sequence[Any], stream: Any
) -> Callable[[], None]:
    """Return a function that performs the step. Where the last launch on the same stream has left
    nothing to order, it only calls the driver."""
    step = step._replace(kept=lasting(step.uses))
    uses = [(view._storage, written) for view, written in step.uses]
    storages = list(dict(uses))
    locations = locations_of(view for view, _ in step.uses)
    starters: dict[Any, Callable[[], tuple[int]]] = {}
    is_checking, scope = CHECKING.get, SCOPE.get

    def learn(key: Any, queue: Queue) -> None:
        if len(starters) >= _MAX_STARTERS:
            starters.clear()
        buffer = plan.pack(leaves, queue, plan.new_buffer())
        starters[key] = plan.program.bind(config, queue, buffer)

    def general() -> None:
        for locate, address in locations:
            if locate() != address:
                raise reallocated()
        perform(step, stream)

    def with_library(library: Storage, handle: Callable[[], int]) -> Callable[[], None]:
        targets = tuple(view.owner for view, written in step.uses if written)
        mark = library.write_marker(targets)

        def launch() -> None:
            for locate, address in locations:
                if locate() != address:
                    raise reallocated()
            if scope() is not None or is_checking():
                perform(step)
                return
            start = starters.get(handle())
            if start is None or start()[0]:
                queue: Any = perform(step)
                if all(library.record_stream(view.owner, queue) for view, _ in step.uses):
                    learn(handle(), queue)
            elif mark:
                mark(targets)

        return launch

    def with_own_memory(usual: Queue) -> Callable[[], None]:
        def launch() -> None:
            block = scope()
            if is_checking() or (block is not None and block.graph is not None):
                perform(step, stream)
                return
            queue = usual if block is None else choose_queue(plan.device, (), stream)
            for storage, written in uses:
                if not storage.is_ordered_on(queue, written):
                    break
            else:
                if queue not in starters:
                    learn(queue, queue)
                if (start := starters.get(queue)) is not None and not start()[0]:
                    for storage, written in uses:
                        if not storage.is_ordered_on(queue, written):
                            storage.end_use(queue, written)
                    return
            perform(step, stream)

        return launch

    if step.enqueue is None or stream == PER_THREAD_STREAM:
        return general
    if not any(storage.has_current_stream for storage in storages):
        return with_own_memory(choose_queue(plan.device, (), stream or 0))
    if stream is None and len(storages) == 1:
        return with_library(storages[0], storages[0].current_handle)
    return general
