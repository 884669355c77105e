"""A launch under the checker or the debugger, on the CPU's model of the device it would use."""

from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any

from numpy.typing import NDArray

from oxide.runtime.backend import Device, Queue
from oxide.runtime.commands import Geometry
from oxide.runtime.cpu.backend import model_of
from oxide.runtime.errors import LaunchError
from oxide.runtime.interop.adapters import view
from oxide.runtime.launching.loaded_kernel import Config, LoadedKernel, load_kernel
from oxide.runtime.launching.provider import KernelProvider
from oxide.runtime.launching.staging import CheckerStaging
from oxide.runtime.launching.submission import find_lent, launch_and_print, submit, with_lists
from oxide.runtime.scope import LAUNCH_MODE
from oxide.runtime.transfer import host_array


def is_diverted(provider: KernelProvider) -> bool:
    """Whether the checker or the debugger takes a launch of this kernel that is made now."""
    mode = LAUNCH_MODE.get()
    return mode is not None and (mode == "check" or provider._is_interpretable)


class CheckedLaunch:
    """A kernel's instrumented image for one signature, to be called with leaves of that signature.
    Under `rt.debug()` it has an interpreter instead.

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
        self._enqueue = None
        if LAUNCH_MODE.get() == "debug":
            selection, self._interpreter = provider._select_interpreter(signature, leaves, model)
            self._enqueue, self._geometry = self._interpret, geometry
        else:
            selection = provider._select_checked(signature, leaves, model)
            if selection.image.instrumentation is None:
                raise LaunchError(f"kernel {provider.name} gave the checker no instrumented code")
        self._image = image = selection.image
        self._device, self.named_arrays = device, [*map(view, selection.named_arrays)]
        self._kernel = load_kernel(image, model)
        self._config = self._kernel.configure(geometry)

    def __call__(self, leaves: Sequence[Any]) -> None:
        leaves = [*leaves, *self.named_arrays]
        try:
            launch_and_print(self._kernel.print_log, self._device, leaves, self._run)
        except BaseException as error:
            if self._enqueue is not None:
                error.__traceback__ = _from_kernel(error.__traceback__)
            raise

    def _run(self, leaves: Sequence[Any]) -> None:
        (kernel, leaves), device = with_lists(self._kernel, leaves), self._device
        kernel.check_access(leaves)
        lent = find_lent(kernel, leaves, device)
        enqueue = self._enqueue and partial(self._enqueue, kernel)
        run = partial(submit, kernel, self._config, stream=0, lent=lent, enqueue=enqueue)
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

    def _interpret(
        self, kernel: LoadedKernel, config: Config, leaves: Sequence[Any], queue: Queue
    ) -> None:
        """Python lacks a few of a kernel's checks, such as that for an `int`'s overflow. So the
        compiled code then runs on the same data, for its faults alone."""
        kernel.pack(config, leaves, queue)  # TMA may refuse an array.
        written = [host_array(leaves[position]) for position in kernel.written]
        given = [array.copy() for array in written]
        self._interpreter(leaves, self._geometry)
        if not any(site.exception for site in self._image.sites):
            return
        results = [array.copy() for array in written]
        try:
            _restore(written, given)
            kernel.enqueue(config, leaves, queue)
        except Exception as error:
            error.add_note(
                "Python ran every thread without this fault; the compiled kernel has it."
            )
            raise
        finally:
            _restore(written, results)


def _restore(arrays: Sequence[NDArray[Any]], contents: Sequence[NDArray[Any]]) -> None:
    for array, saved in zip(arrays, contents, strict=True):
        array[...] = saved


def _from_kernel(traceback: TracebackType | None) -> TracebackType | None:
    """Skip the launch's own frames, if the exception came from an interpreted kernel's."""
    entry = traceback
    while entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith("oxide."):
        entry = entry.tb_next
    return entry or traceback


class DeferredCheckedLaunch:
    """What a prepared launch runs in place of its own image while it `is_diverted`.

    The instrumented image is compiled when first needed. By then a name that the kernel reads may
    have changed, so `is_current` must first confirm that the source still means the same.

    Args:
        given: The call's own leaves. In a launch, the named arrays follow them.
        is_snapshot: Keep the instrumented launch, with the arrays that it reaches by name.
    """

    def __init__(
        self,
        provider: KernelProvider,
        make: Callable[[Sequence[Any]], CheckedLaunch],
        is_current: Callable[[Sequence[Any]], bool],
        given: Sequence[Any],
        is_snapshot: bool,
    ) -> None:
        self.provider, self._make, self._is_current = provider, make, is_current
        self._count, self._is_snapshot = len(given), is_snapshot
        self._launch = make(given) if is_snapshot and LAUNCH_MODE.get() == "check" else None

    def __call__(self, leaves: Sequence[Any]) -> None:
        given = leaves[: self._count]
        stale = f"a name that kernel {self.provider.name} reads has changed since this launch"
        if LAUNCH_MODE.get() == "debug":
            # The interpreter reads the names as they are now, so it can keep no snapshot.
            if not self._is_current(given):
                raise LaunchError(
                    f"{stale} was bound, so the debugger cannot run it; bind it again"
                )
            self._make(given)(given)
            return
        if (launch := self._launch) is None:
            if not self._is_current(given):
                raise LaunchError(
                    f"{stale} was bound, so the checker cannot rebuild it; "
                    "bind it inside `rt.check()`"
                )
            launch = self._make(given)
            self._launch = launch if self._is_snapshot else None
        launch(given)
