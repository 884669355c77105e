"""A launch whose image and geometry are chosen, for `bind`, `prepare`, routines and graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from oxide.runtime.backend import Queue
from oxide.runtime.calls.array_lists import with_members
from oxide.runtime.launching.checked import DeferredCheckedLaunch, is_diverted
from oxide.runtime.launching.fast_path import compile_plan
from oxide.runtime.launching.loaded_kernel import Config, LoadedKernel
from oxide.runtime.launching.plan import PlannedLaunch, plan_bound
from oxide.runtime.launching.submission import (
    find_lent,
    launch_general,
    launch_leaves,
    submit,
    with_lists,
)
from oxide.runtime.ordering import Step, perform, retained
from oxide.runtime.scope import LAUNCH_MODE, capturing
from oxide.runtime.views import ArrayView, locations_of, reallocated


class PreparedLaunch(NamedTuple):
    """Takes any leaves that suit the kernel's parameters, with its named arrays last."""

    kernel: LoadedKernel
    config: Config
    stream: Any
    checked: DeferredCheckedLaunch

    def run(self, leaves: Sequence[Any]) -> None:
        """Launch, or do what a capture, the checker or the debugger needs in place of that."""
        if capturing():
            perform(self.step(leaves))
        elif LAUNCH_MODE.get() and is_diverted(self.checked.provider):
            self.checked(leaves)
        else:
            launch_leaves(self.kernel, self.config, leaves, self.stream)

    def step(self, leaves: Sequence[Any]) -> Step:
        """Check the arguments now, and return the launch as a step to perform later."""
        kernel, config, _, checked = self
        # A kernel that prints lacks its log until it is launched, and is checked then.
        prints = kernel.print_log is not None
        given = leaves
        if not prints:
            kernel, leaves = with_lists(kernel, leaves)
            kernel.check_access(leaves)
        lent = [] if prints else find_lent(kernel, leaves, kernel.device)

        def run(queue: Queue) -> None:
            if LAUNCH_MODE.get() and is_diverted(checked.provider):
                checked(given)
            elif prints:
                launch_general(kernel, config, leaves, queue)
            else:
                submit(kernel, config, leaves, queue, lent)

        if prints or lent:
            arrays = [(leaf, True) for leaf in with_members(given) if type(leaf) is ArrayView]
            return Step(kernel.device, arrays, None, run)
        # TMA may refuse an array.
        kernel.pack(config, leaves, kernel.device._backend.default_queue)
        return Step(
            kernel.device, kernel.uses(leaves), partial(kernel.enqueue, config, leaves), run
        )

    def bind(self, leaves: Sequence[Any]) -> Callable[[], None]:
        """Return a function that launches with these leaves, and keeps their memory alive."""
        step, stream = self.step(leaves), self.stream
        step = step._replace(kept=retained(step.uses))
        locations = locations_of(view for view, _ in step.uses)

        def general() -> None:
            for locate, address in locations:
                if locate() != address:
                    raise reallocated()
            perform(step, stream)

        if step.enqueue is None or (plan := plan_bound(step.device, step.uses, stream)) is None:
            return general
        if self.kernel.lists:
            return compile_plan(plan._replace(enqueue=step.enqueue, result=None, fallback=general))
        launch = PlannedLaunch(self.kernel, self.config, leaves)
        return compile_plan(plan._replace(launches=[launch], result=None, fallback=general))
