"""`Launchable`, the base class of kernels, and `Launch`, a kernel together with its geometry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from oxide.runtime import discovery
from oxide.runtime.abi import Dim3
from oxide.runtime.backend import Device
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.calls.array_lists import ArrayList, Leaves, with_members
from oxide.runtime.commands import SINGLE, Geometry
from oxide.runtime.errors import AliasError, LaunchError
from oxide.runtime.interop.adapters import view
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.checked import CheckedLaunch, DeferredCheckedLaunch, is_diverted
from oxide.runtime.launching.fast_path import PlanCache
from oxide.runtime.launching.geometry import Extent, geometry_of, geometry_over, is_plain
from oxide.runtime.launching.loaded_kernel import load_kernel
from oxide.runtime.launching.plan import plan_kernel_call
from oxide.runtime.launching.prepared import PreparedLaunch
from oxide.runtime.launching.provider import KernelProvider, Selection
from oxide.runtime.launching.submission import launch_leaves
from oxide.runtime.ordering import perform
from oxide.runtime.scope import LAUNCH_MODE, capturing, current_device
from oxide.runtime.streams import Stream, as_stream
from oxide.runtime.symbolic import TRACER
from oxide.runtime.views import ArrayView

_MUTABLE_EXTENTS = frozenset({list, np.ndarray})
_KEPT_LAUNCHES = 256


class Launchable(KernelProvider):
    """A provider of code, with the three ways to launch it: `over`, `[...]` and `configure`."""

    def __init__(self) -> None:
        self._plans = PlanCache()
        """By geometry."""
        self._launches = BoundedCache[Any, Launch](_KEPT_LAUNCHES)
        """What `[grid, block]` has given."""

    def over(
        self,
        shape: Extent,
        block: Extent | None = None,
        *,
        stream: Any = None,
        device: Device | str | None = None,
    ) -> Launch:
        """Return a launch with at least one thread for each element of `shape`.

        `shape` is a count, or up to three lengths in array order, so its last runs along x. `block`
        is in (x, y, z) order; by default it is the declared one, or whole warps. Raises
        `LaunchError` if no GPU can take the geometry, or `stream` is not on `device`.
        """
        geometry = geometry_over(
            _hashable(shape), self.block if block is None else _hashable(block), self.cluster
        )
        if stream is None and device is None:
            return Launch(self, geometry, None, None)
        return self._placed(geometry, stream, device)

    def __getitem__(self, key: tuple[Any, ...]) -> Launch:
        """As `configure`, from `[grid, block]`, then optionally a stream and shared bytes."""
        is_cached = TRACER.get() is None
        try:
            launch = self._launches.get(key) if is_cached else None
            # A float may equal an integer, and must still be refused.
            if launch is not None and type(key[0]) is not float is not type(key[1]):
                return launch
        except TypeError:
            pass
        if type(key) is not tuple or not 2 <= len(key) <= 4:
            raise TypeError(
                f"write {self.name}[grid, block], optionally followed by a stream and shared bytes"
            )
        if len(key) == 2:
            try:
                launch = Launch(self, geometry_of(key[0], key[1], self.cluster, 0), None, None)
            except TypeError:
                pass  # `configure` takes lists too, and explains what it cannot take
            else:
                return self._launches.put(key, launch) if is_cached and is_plain(key) else launch
        grid, block, stream, shared_bytes = key + (None, 0)[len(key) - 2 :]
        return self.configure(grid, block, None, shared_bytes, stream)

    def configure(
        self,
        grid: Extent,
        block: Extent | None = None,
        cluster: Extent | None = None,
        shared_bytes: int = 0,
        stream: Any = None,
        device: Device | str | None = None,
    ) -> Launch:
        """Return a launch with an explicit geometry, each part in CUDA's (x, y, z) order.

        `stream` is an `rt.Stream`, a stream of PyTorch or CuPy, or 0 for the default stream.

        Raises:
            TypeError: A length is not an integer, or no block is given or declared.
            LaunchError: No GPU can take the geometry, or `stream` is not on `device`.
        """
        if block is None and (block := self.block) is None:
            raise TypeError(f"kernel {self.name} declares no block, so the launch must give one")
        if cluster is None:
            cluster = self.cluster
        geometry = geometry_of(_hashable(grid), _hashable(block), _hashable(cluster), shared_bytes)
        if stream is None and device is None:
            return Launch(self, geometry, None, None)
        return self._placed(geometry, stream, device)

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `TypeError`: a kernel needs a geometry before it can be called."""
        raise TypeError(
            f"kernel {self.name} needs to know how many threads to run; write one of\n"
            f"  {self.name}.over(n)(...)\n"
            f"  {self.name}[grid, block](...)\n"
            f"  {self.name}.configure(grid, block, ...)(...)"
        )

    def _placed(self, geometry: Geometry, stream: Any, device: Device | str | None) -> Launch:
        target = None if device is None else discovery.device(device)
        if not isinstance(stream, Stream):
            return Launch(self, geometry, as_stream(stream), target)
        if target is not None and not target._shares_memory_with(stream.device):
            raise LaunchError(f"the launch is on {target}, but its stream is on {stream.device}")
        return Launch(self, geometry, stream, target or stream.device)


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
        if tracer := TRACER.get():
            tracer.call(self, args, kwargs)
            return
        if has_plans := self._device is None and self._stream is None and not self._named_checks:
            for fast_path in kernel._plans.get(geometry, ()):
                if fast_path(args, kwargs):
                    return

        try:
            signature, leaves = kernel._describe_launch(args, kwargs)
            if geometry.is_empty:
                return
            if capturing():
                perform(self._prepare(signature, leaves)[1].step(leaves))
                return
            device = self._device or device_of(leaves)
            if LAUNCH_MODE.get() and is_diverted(kernel):
                checked = CheckedLaunch(kernel, signature, geometry, device, leaves)
                self._check_named(checked.named_arrays)
                checked(leaves)
                return
            selection = self._select(signature, leaves, device, False)
            loaded = load_kernel(selection.image, device)
            launch_leaves(loaded, loaded.configure(geometry), leaves, self._stream)
            retry = None
        except Exception as error:
            if (retry := kernel._retry_for(error, args, kwargs)) is None:
                raise
        if retry is not None:  # Here, so that its own exception has no context.
            retry(partial(self, *args, **kwargs))
            return
        if not has_plans:
            return
        call = geometry, id(selection), *call_outline(args, kwargs, leaves)
        if kernel._plans.is_worth_planning(call):
            guards = kernel.guard_arguments(signature, args, kwargs)
            plan = guards and plan_kernel_call(guards, selection, loaded, geometry, leaves)
            kernel._plans.add(geometry, call, plan)

    def apart_from(self, array: Any) -> Launch:
        """Return a copy of the launch that refuses a kernel that reaches any of `array` by name.

        It raises `AliasError` before anything runs. This is for a library that passes on its user's
        function, and so cannot know which arrays the kernel reads.
        """
        return self.checking_named(partial(_require_apart, self._kernel.name, view(array)))

    def checking_named(self, check: Callable[[ArrayView], object]) -> Launch:
        """Return a copy of the launch that first calls `check` on each array reached by name.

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
        try:
            return self._bind(args, kwargs)
        except Exception as error:
            if (retry := self._kernel._retry_for(error, args, kwargs)) is None:
                raise
        return retry(partial(self._bind, args, kwargs))  # type: ignore[no-any-return]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], None]:
        kernel, tracer = self._kernel, TRACER.get()
        signature, leaves = (kernel.describe_call if tracer else kernel._describe_launch)(
            args, kwargs
        )
        if self._geometry.is_empty:
            return lambda: None
        if tracer:
            return partial(tracer.launch, self, signature, leaves)
        return untraced(self._prepare(signature, leaves)[1].bind(leaves))

    def prepare(self, /, *args: Any, **kwargs: Any) -> Callable[..., None]:
        """Fix all but the arrays, and return a function that launches with others in their place.

        The function takes an `ArrayView` for each array among the arguments, in order, and skips
        the search for a specialisation. It keeps none of the arrays given here alive. It raises
        `TypeError` for a view whose `spec` differs, and otherwise as calling the launch does.
        """
        signature, fixed = self._kernel.describe_call(args, kwargs)
        if self._geometry.is_empty:
            return lambda *views: None
        specs = [(at, leaf.spec) for at, leaf in enumerate(fixed) if type(leaf) is ArrayView]
        if tracer := TRACER.get():
            run: Callable[[list[Any]], None] = partial(
                tracer.launch, self, signature, any_shape=True
            )
            subject: Callable[[int], str] = "the array at position {} of the call".format
        else:
            prepared = self._prepare(signature, fixed, any_shape=True)[1]
            run, subject = prepared.run, prepared.kernel.subject
        for at, _ in specs:
            fixed[at] = None

        def launch(*views: ArrayView) -> None:
            leaves = fixed.copy()
            for (at, spec), each in zip(specs, views, strict=True):
                if (found := each.spec) is not spec and found != spec:
                    raise TypeError(f"{subject(at)} was prepared as {spec}, not {found}")
                leaves[at] = each._validated() if each._storage.may_move else each
            run(leaves)

        return untraced(launch)

    def _prepare(
        self, signature: Any, leaves: list[Any], any_shape: bool = False, is_snapshot: bool = True
    ) -> tuple[Selection, PreparedLaunch]:
        """Choose the device and the image, and append the kernel's named arrays to `leaves`."""
        kernel, geometry, count = self._kernel, self._geometry, len(leaves)
        device = self._device or device_of(leaves)
        selection = self._select(signature, leaves, device, any_shape)
        image = selection.image
        loaded = load_kernel(image, device)
        config = loaded.configure(geometry)

        def is_current(given: Sequence[Any]) -> bool:
            return kernel.select_image(signature, given, device, geometry, any_shape).image is image

        make = partial(CheckedLaunch, kernel, signature, geometry, device)
        checked = DeferredCheckedLaunch(kernel, make, is_current, leaves[:count], is_snapshot)
        return selection, PreparedLaunch(loaded, config, self._stream, checked)

    def _select(
        self, signature: Any, leaves: list[Any], device: Device, any_shape: bool
    ) -> Selection:
        selection = self._kernel.select_image(signature, leaves, device, self._geometry, any_shape)
        if selection.named_arrays:
            self._check_named(named := [*map(view, selection.named_arrays)])
            leaves += named
        return selection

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


def device_of(leaves: Sequence[Any]) -> Device:
    """The device of a launch that names none: its first device array's, else the current one."""
    for leaf in leaves:
        array = leaf.members[0] if type(leaf) is ArrayList else leaf
        if type(array) is ArrayView and (device := array._storage.device) is not None:
            return device
    return current_device()


def call_outline(
    args: Sequence[Any], kwargs: dict[str, Any], leaves: Sequence[Any] = ()
) -> tuple[Any, ...]:
    """A cheap key that calls of one signature share if the same plan would probably take them."""
    layouts = [leaf._layout for leaf in leaves if type(leaf) is ArrayView]
    if type(leaves) is Leaves:
        layouts += [one._layout for one in with_members(leaves)[len(leaves) :]]
    keywords = (*kwargs, *map(type, kwargs.values())) if kwargs else ()
    return *map(type, args), *keywords, *layouts


def _require_apart(kernel: str, array: ArrayView, named: ArrayView) -> None:
    if array.overlaps(named):
        raise AliasError(f"kernel {kernel} reaches an array by name that overlaps {array}")


def _hashable(extent: Any) -> Any:
    return tuple(extent) if type(extent) in _MUTABLE_EXTENTS else extent
