"""A launch under the race checker, on the CPU's model of the device that it would have used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from oxide.runtime.backend import Device
from oxide.runtime.commands import Geometry
from oxide.runtime.cpu.backend import model_of
from oxide.runtime.errors import LaunchError
from oxide.runtime.launching.plan import PLANS, make_plan
from oxide.runtime.launching.printing import launch_and_print
from oxide.runtime.launching.staging import Staging
from oxide.runtime.launching.submission import find_lent, submit
from oxide.runtime.scope import CHECKING

if TYPE_CHECKING:
    from oxide.runtime.launching.launchable import Launchable


class CheckedLaunch:
    """A kernel's instrumented image for one signature, to be called with leaves of that signature.

    Raises:
        LaunchError: The kernel has no such image, or cannot take the geometry.
    """

    def __init__(
        self,
        kernel: Launchable,
        signature: Any,
        leaves: Sequence[Any],
        geometry: Geometry,
        device: Device,
    ) -> None:
        model, extended = model_of(device), list(leaves)
        self._image = image = kernel._select_checked(signature, extended, model)
        if image.instrumentation is None:
            raise LaunchError(f"kernel {image.name} gave the checker no instrumented code")
        self._device, self.hidden = device, extended[len(leaves) :]
        self._plan = plan = PLANS.get((id(image), model)) or make_plan(image, model)
        self._config = plan.configs.get(geometry) or plan.configure(geometry)

    def __call__(self, leaves: Sequence[Any]) -> None:
        plan, leaves = self._plan, [*leaves, *self.hidden]
        if plan.print_log is None:
            self._run(leaves)
        else:
            launch_and_print(plan.print_log, self._device, leaves, self._run)

    def _run(self, leaves: Sequence[Any]) -> None:
        plan, device = self._plan, self._device
        plan.check_access(leaves)
        lent = find_lent(plan, leaves, device)
        run = partial(submit, plan, self._config, stream=0, lent=lent)
        if not device.is_gpu:
            run(leaves)
            return
        for position in plan.written:
            if position not in lent:
                leaves[position]._mark_written()
        staging = Staging(plan, leaves, device)
        try:
            run(staging.leaves)
        finally:
            staging.settle()


class CheckedTwin:
    """What a bound or prepared launch runs in place of its image while launches are checked.

    It is compiled when first needed, and so must make sure that it is still the same kernel.
    With `is_kept` it is a snapshot from then on, and holds the arrays that it reaches by name.
    """

    def __init__(
        self,
        kernel: Launchable,
        signature: Any,
        leaves: Sequence[Any],
        geometry: Geometry,
        device: Device,
        is_current: Callable[[Sequence[Any]], bool],
        is_kept: bool,
    ) -> None:
        self._kernel, self._signature, self._count = kernel, signature, len(leaves)
        self._geometry, self._device, self._is_current = geometry, device, is_current
        self._is_kept = is_kept
        self._launch = self._make(leaves) if is_kept and CHECKING.get() else None

    def __call__(self, leaves: Sequence[Any]) -> None:
        given = leaves[: self._count]
        if (launch := self._launch) is None:
            if not self._is_current(given):
                raise LaunchError(
                    f"a name that kernel {self._kernel.name} reads has changed since this launch "
                    "was bound, so the checker cannot rebuild it; bind it inside `rt.check()`"
                )
            launch = self._make(given)
            self._launch = launch if self._is_kept else None
        launch(given)

    def _make(self, leaves: Sequence[Any]) -> CheckedLaunch:
        return CheckedLaunch(self._kernel, self._signature, leaves, self._geometry, self._device)
