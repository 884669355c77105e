"""A kernel together with its geometry, ready to be called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from oxide.runtime.abi import Dim3
from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.backend import Queue
from oxide.runtime.hardware import Device
from oxide.runtime.launching.geometry import Geometry
from oxide.runtime.launching.packing import ParameterBuffer
from oxide.runtime.launching.plan import PLANS, Plan, make_plan
from oxide.runtime.launching.printing import launch_and_print
from oxide.runtime.launching.submission import find_lent, sole_library, submit
from oxide.runtime.streams import SCOPE, current_device

if TYPE_CHECKING:
    from oxide.runtime.launching.launchable import Launchable


class Launch:
    """A reusable launch, from `kernel.over(...)`, `kernel[...]` or `kernel.configure(...)`."""

    __slots__ = ("_device", "_geometry", "_kernel", "_stream")

    def __init__(
        self, kernel: Launchable, geometry: Geometry, stream: Any, device: Device | None
    ) -> None:
        self._kernel = kernel
        self._geometry = geometry
        self._stream = stream
        self._device = device

    @property
    def grid(self) -> Dim3:
        """The number of blocks along x, y and z."""
        return self._geometry.grid

    @property
    def block(self) -> Dim3:
        """The number of threads in a block along x, y and z."""
        return self._geometry.block

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the kernel. The call waits only if it borrows host arrays, prints, or is on the CPU.

        A call that waits also raises the exception of a thread that failed.

        Raises:
            TypeError: The arguments do not suit the kernel.
            LaunchError: The geometry or an array cannot be used; nothing has run.
            AliasError: A `Disjoint` argument overlaps another argument, or itself.
        """
        prepared = self._prepare(args, kwargs)
        if prepared is not None:
            _launch(*prepared, self._stream)

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """Check and pack the arguments once, and return a function that launches with them.

        The function keeps the arrays alive. Each call chooses its stream, and borrows host
        arrays, afresh. Raises as calling the launch does.
        """
        prepared = self._prepare(args, kwargs)
        if prepared is None:
            return lambda: None
        return _bind(*prepared, self._stream)

    def prepare(self, /, *args: Any, **kwargs: Any) -> Callable[..., None]:
        """Fix all but the arrays, and return a function that launches with others in their place.

        The function takes an `ArrayView` for each array among the arguments, in order, and skips
        the search for a specialisation. It keeps none of the arrays given here alive. It raises
        `TypeError` for a view whose `spec` differs, and otherwise as calling the launch does.
        """
        leaves = self._kernel.describe(args, kwargs)[1]
        given = [at for at, leaf in enumerate(leaves) if type(leaf) is ArrayView]
        prepared = self._prepare(args, kwargs)
        if prepared is None:
            return lambda *views: None
        plan, config, fixed = prepared
        specs = [(at, fixed[at].spec) for at in given]
        for at in given:
            fixed[at] = None

        def launch(*views: ArrayView) -> None:
            leaves = fixed.copy()
            for (at, spec), view in zip(specs, views, strict=True):
                if (found := view.spec) is not spec and found != spec:
                    raise TypeError(f"{plan.subject(at)} was prepared as {spec}, not {found}")
                leaves[at] = view
            _launch(plan, config, leaves, self._stream)

        return launch

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Plan, Any, list[Any]] | None:
        kernel, geometry, device = self._kernel, self._geometry, self._device
        signature, leaves = kernel.describe(args, kwargs)
        if geometry.is_empty:
            return None
        if device is None:
            for leaf in leaves:
                if type(leaf) is ArrayView and (device := leaf._origin.device) is not None:
                    break
            else:
                device = current_device()
        image = kernel.select(signature, leaves, device)
        plan = PLANS.get((id(image), device)) or make_plan(image, device)
        config = plan.configs.get(geometry) or plan.configure(geometry)
        return plan, config, leaves

    def __repr__(self) -> str:
        return f"<Launch of {self._kernel.name}: grid={self.grid}, block={self.block}>"


def _launch(plan: Plan, config: Any, leaves: list[Any], stream: Any) -> None:
    if plan.print_log is not None:
        launch = partial(_check_and_submit, plan, config, stream)
        launch_and_print(plan.print_log, plan.device, leaves, launch)
    elif stream is not None or SCOPE.get() is not None or not plan.shortcut(leaves, config):
        _check_and_submit(plan, config, stream, leaves)


def _check_and_submit(plan: Plan, config: Any, stream: Any, leaves: list[Any]) -> None:
    plan.check_access(leaves)
    submit(plan, config, leaves, stream, find_lent(plan, leaves), plan.pack)


def _bind(plan: Plan, config: Any, leaves: list[Any], stream: Any) -> Callable[[], None]:
    if plan.print_log is not None:
        return lambda: _launch(plan, config, leaves, stream)
    plan.check_access(leaves)
    lent = find_lent(plan, leaves)
    library = sole_library(plan, leaves) if stream is None else None
    launch = plan.program.launch
    # One buffer for each queue, because each has its own fault claim.
    buffers: dict[Queue, ParameterBuffer] = {}

    def packed(values: Sequence[Any], queue: Queue) -> ParameterBuffer:
        if queue not in buffers:
            buffers[queue] = plan.pack(values, queue, plan.new_buffer())
        return buffers[queue]

    def bound() -> None:
        if library is not None and SCOPE.get() is None:
            queue: Any = library.library_queue()
            launch(config, queue, buffers.get(queue) or packed(leaves, queue))
        else:
            submit(plan, config, leaves, stream, lent, packed)

    if not lent:
        packed(leaves, plan.device._backend.default_queue)
    return bound
