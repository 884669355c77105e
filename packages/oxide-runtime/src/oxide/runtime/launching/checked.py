"""A launch under the race checker, on the CPU's model of the device that it would have used."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oxide.runtime.backend import Device
from oxide.runtime.commands import Geometry
from oxide.runtime.cpu.backend import model_of
from oxide.runtime.errors import LaunchError
from oxide.runtime.interop.adapters import view
from oxide.runtime.launching.loaded_kernel import load_kernel
from oxide.runtime.launching.provider import KernelProvider
from oxide.runtime.launching.staging import CheckerStaging
from oxide.runtime.launching.submission import find_lent, launch_and_print, submit
from oxide.runtime.scope import CHECKING


class CheckedLaunch:
    """A kernel's instrumented image for one signature, to be called with leaves of that signature.

    Raises `LaunchError` if the kernel has no such image, or cannot take the geometry.
    """

    def __init__(
        self,
        provider: KernelProvider,
        signature: Any,
        geometry: Geometry,
        device: Device,
        leaves: Sequence[Any],
    ) -> None:
        model = model_of(device)
        selection = provider._select_checked(signature, leaves, model)
        self._image = image = selection.image
        if image.instrumentation is None:
            raise LaunchError(f"kernel {image.name} gave the checker no instrumented code")
        self._device, self.named_arrays = device, [*map(view, selection.named_arrays)]
        self._kernel = load_kernel(image, model)
        self._config = self._kernel.configure(geometry)

    def __call__(self, leaves: Sequence[Any]) -> None:
        leaves = [*leaves, *self.named_arrays]
        launch_and_print(self._kernel.print_log, self._device, leaves, self._run)

    def _run(self, leaves: Sequence[Any]) -> None:
        kernel, device = self._kernel, self._device
        kernel.check_access(leaves)
        lent = find_lent(kernel, leaves, device)
        run = partial(submit, kernel, self._config, stream=0, lent=lent)
        if not device.is_gpu:
            run(leaves)
            return
        for position in kernel.written:
            if position not in lent:
                leaves[position]._mark_written()
        staging = CheckerStaging(kernel, leaves, device)
        try:
            run(staging.leaves)
        finally:
            staging.copy_back()


class DeferredCheckedLaunch:
    """What a prepared launch runs in place of its own image while launches are checked.

    The instrumented image is compiled when first needed. By then a name that the kernel reads may
    have changed, so `is_current` must first confirm that the source still means the same.

    Args:
        given: The call's own leaves. In a launch, the named arrays follow them.
        is_snapshot: Keep the instrumented launch, with the arrays that it reaches by name.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[Sequence[Any]], CheckedLaunch],
        is_current: Callable[[Sequence[Any]], bool],
        given: Sequence[Any],
        is_snapshot: bool,
    ) -> None:
        self._name, self._make, self._is_current = name, make, is_current
        self._count, self._is_snapshot = len(given), is_snapshot
        self._launch = make(given) if is_snapshot and CHECKING.get() else None

    def __call__(self, leaves: Sequence[Any]) -> None:
        given = leaves[: self._count]
        if (launch := self._launch) is None:
            if not self._is_current(given):
                raise LaunchError(
                    f"a name that kernel {self._name} reads has changed since this launch "
                    "was bound, so the checker cannot rebuild it; bind it inside `rt.check()`"
                )
            launch = self._make(given)
            self._launch = launch if self._is_snapshot else None
        launch(given)
