"""A kernel together with its geometry, ready to be called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from oxide.runtime.abi import Dim3, KernelImage
from oxide.runtime.backend import Device
from oxide.runtime.commands import SINGLE, Geometry
from oxide.runtime.errors import AliasError
from oxide.runtime.interop.adapters import view
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.binding import bound_launch, launch_step
from oxide.runtime.launching.checked import CheckedLaunch, CheckedTwin
from oxide.runtime.launching.plan import PLANS, Plan, make_plan
from oxide.runtime.launching.submission import launch_anyhow
from oxide.runtime.ordering import perform
from oxide.runtime.scope import CHECKING, SCOPE, capturing, current_device
from oxide.runtime.views import ArrayView

if TYPE_CHECKING:
    from oxide.runtime.launching.launchable import Launchable


class Launch:
    """A reusable launch, from `kernel.over(...)`, `kernel[...]` or `kernel.configure(...)`."""

    __slots__ = ("_device", "_geometry", "_kernel", "_named_checks", "_stream")

    def __init__(
        self, kernel: Launchable, geometry: Geometry, stream: Any, device: Device | None
    ) -> None:
        self._kernel = kernel
        self._geometry = geometry
        self._stream = stream
        self._device = device
        self._named_checks: tuple[Callable[[ArrayView], object], ...] = ()

    @property
    def kernel(self) -> Launchable:
        """The kernel that is launched."""
        return self._kernel

    @property
    def grid(self) -> Dim3:
        """The number of blocks along x, y and z."""
        return self._geometry.grid

    @property
    def block(self) -> Dim3:
        """The number of threads in a block along x, y and z."""
        return self._geometry.block

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the kernel. The call waits only if it borrows host arrays or prints, or is on the
        CPU device's default stream.

        A call that waits also raises the exception of a thread that failed.

        Raises:
            TypeError: The arguments do not suit the kernel.
            LaunchError: The geometry or an array cannot be used; nothing has run.
            AliasError: A `Disjoint` argument overlaps another argument, or itself.
            RaceError: Under `rt.check()`, the checker found a mistake.
        """
        kernel, geometry = self._kernel, self._geometry
        if self._device is None and self._stream is None and not kwargs and not CHECKING.get():
            for repeater in kernel._express.repeaters.get(geometry, ()):
                if repeater(args):
                    return

        signature, leaves = kernel._describe(args, kwargs)
        if geometry.is_empty:
            return
        if capturing():
            perform(launch_step(*self._prepare(signature, leaves, False), leaves))
            return
        device = self._device or _device_of(leaves)
        if CHECKING.get():
            checked = CheckedLaunch(kernel, signature, leaves, geometry, device)
            self._check_named(checked.hidden)
            checked(leaves)
            return
        image = self._select(signature, leaves, device, False)
        plan = PLANS.get((id(image), device)) or make_plan(image, device)
        config = plan.configs.get(geometry) or plan.configure(geometry)
        _launch(plan, config, leaves, self._stream)
        if self._device is None and self._stream is None and not kwargs:
            express = kernel._express
            if key := express.wants(args, leaves, geometry, plan):
                repeat = kernel._repeat(signature, device, image)
                express.learn(key, args, leaves, plan, config, repeat)

    def apart_from(self, array: Any) -> Launch:
        """Return a like launch, which refuses a kernel that reaches any of `array` by name.

        It raises `AliasError` before anything runs. This is for a caller who passes on another's
        function, and so cannot know which arrays the kernel reads.
        """
        return self.checking_named(partial(_require_apart, self._kernel.name, view(array)))

    def checking_named(self, check: Callable[[ArrayView], object]) -> Launch:
        """Return a like launch, which first calls `check` with each array that it reaches by name.

        `check` refuses one by raising, and then nothing runs.
        """
        launch = Launch(self._kernel, self._geometry, self._stream, self._device)
        launch._named_checks = *self._named_checks, check
        return launch

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """Check and pack the arguments once, and return a function that launches with them.

        The function keeps the arrays alive. Each call chooses its stream, and borrows host
        arrays, afresh. Raises as calling the launch does.
        """
        signature, leaves = self._kernel._describe(args, kwargs)
        if self._geometry.is_empty:
            return lambda: None
        plan, config, checked = self._prepare(signature, leaves, False)
        step = launch_step(plan, config, checked, leaves)
        return untraced(bound_launch(plan, config, step, leaves, self._stream))

    def prepare(self, /, *args: Any, **kwargs: Any) -> Callable[..., None]:
        """Fix all but the arrays, and return a function that launches with others in their place.

        The function takes an `ArrayView` for each array among the arguments, in order, and skips
        the search for a specialisation. It keeps none of the arrays given here alive. It raises
        `TypeError` for a view whose `spec` differs, and otherwise as calling the launch does.
        """
        signature, fixed = self._kernel._describe(args, kwargs)
        if self._geometry.is_empty:
            return lambda *views: None
        count = len(fixed)
        launch = self._replayer(*self._prepare(signature, fixed, True), fixed, count)

        def launch_if_live(*views: ArrayView) -> None:
            for each in views:
                if each._storage.may_move:
                    each._validated()
            launch(*views)

        return untraced(launch_if_live)

    def _replayer(
        self, plan: Plan, config: Any, checked: CheckedTwin, leaves: list[Any], count: int
    ) -> Callable[..., None]:
        """A function that takes a view for each array among the first `count` leaves."""
        fixed, stream = leaves.copy(), self._stream
        specs = [(at, fixed[at].spec) for at in range(count) if type(fixed[at]) is ArrayView]
        for at, _ in specs:
            fixed[at] = None

        def launch(*views: ArrayView) -> None:
            leaves = fixed.copy()
            for (at, spec), each in zip(specs, views, strict=True):
                if (found := each.spec) is not spec and found != spec:
                    raise TypeError(f"{plan.subject(at)} was prepared as {spec}, not {found}")
                leaves[at] = each
            if capturing():
                perform(launch_step(plan, config, checked, leaves))
            elif CHECKING.get():
                checked(leaves)
            else:
                _launch(plan, config, leaves, stream)

        return launch

    def _prepare(
        self, signature: Any, leaves: list[Any], any_shape: bool
    ) -> tuple[Plan, Any, CheckedTwin]:
        return self._prepare_image(signature, leaves, any_shape, True)[1:]

    def _prepare_image(
        self, signature: Any, leaves: list[Any], any_shape: bool, is_snapshot: bool
    ) -> tuple[KernelImage, Plan, Any, CheckedTwin]:
        kernel, geometry, given = self._kernel, self._geometry, leaves.copy()
        device = self._device or _device_of(leaves)
        image = self._select(signature, leaves, device, any_shape)
        plan = PLANS.get((id(image), device)) or make_plan(image, device)
        config = plan.configs.get(geometry) or plan.configure(geometry)

        def is_current(leaves: Sequence[Any]) -> bool:
            return kernel._select(signature, list(leaves), device, geometry, any_shape) is image

        twin = CheckedTwin(kernel, signature, given, geometry, device, is_current, is_snapshot)
        return image, plan, config, twin

    def _select(
        self, signature: Any, leaves: list[Any], device: Device, any_shape: bool
    ) -> KernelImage:
        count = len(leaves)
        image = self._kernel._select(signature, leaves, device, self._geometry, any_shape)
        if len(leaves) > count:
            self._check_named(leaves[count:])
        return image

    def _check_named(self, named: Sequence[ArrayView]) -> None:
        for check in self._named_checks:
            for array in named:
                check(array)

    def __repr__(self) -> str:
        geometry = self._geometry
        options = {
            "cluster": None if geometry.cluster == SINGLE else geometry.cluster,
            "shared_bytes": geometry.shared_bytes or None,
            "stream": self._stream,
            "device": self._device and f"'{self._device}'",
        }
        given = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"<Launch of {self._kernel.name}: grid={self.grid}, block={self.block}{given}>"


def _require_apart(kernel: str, array: ArrayView, named: ArrayView) -> None:
    if array.overlaps(named):
        raise AliasError(f"kernel {kernel} reaches an array by name that overlaps {array}")


def _device_of(leaves: list[Any]) -> Device:
    for leaf in leaves:
        if type(leaf) is ArrayView and (device := leaf._storage.device) is not None:
            return device
    return current_device()


def _launch(plan: Plan, config: Any, leaves: list[Any], stream: Any) -> None:
    is_usual = stream is None and plan.print_log is None and SCOPE.get() is None
    if not (is_usual and plan.shortcut(leaves, config)):
        launch_anyhow(plan, config, leaves, stream)
