"""The base class of kernels, which gives them the three ways to launch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from oxide.runtime import discovery
from oxide.runtime.abi import Dim3, KernelImage
from oxide.runtime.backend import Device
from oxide.runtime.commands import Geometry
from oxide.runtime.errors import LaunchError
from oxide.runtime.launching.geometry import Extent, geometry_of, geometry_over, is_plain
from oxide.runtime.launching.launch import Launch
from oxide.runtime.launching.quick.express import Express
from oxide.runtime.launching.quick.repeater import Repeat
from oxide.runtime.streams import Stream, as_stream

_MUTABLE_EXTENTS = frozenset({list, np.ndarray})
_KEPT_LAUNCHES = 256


class Launchable(ABC):
    """Something that turns arguments into a `KernelImage`; the runtime does the rest.

    Attributes:
        name: The kernel's name, for messages.
        block: The declared block shape, which is the default of `over` and `configure`.
        cluster: The declared cluster shape, likewise.
    """

    name: str
    block: Dim3 | None = None
    cluster: Dim3 | None = None

    @abstractmethod
    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """Split a call into a signature, which is passed on to `_select`, and a new list of leaves.

        The leaves are the run-time values: `ArrayView`s, and Python or NumPy numbers.
        """

    @abstractmethod
    def _select(
        self, signature: Any, leaves: list[Any], device: Device, geometry: Geometry, any_shape: bool
    ) -> KernelImage:
        """Return the image to run on `device`, the same object whenever it is the same code.

        This may append to `leaves`. Afterwards they must match `image.params` one to one, with
        each array satisfying its `ArraySpec` and each number in range for its dtype.
        With `any_shape`, the image must also be right for all other arrays of those specs.
        """

    def _select_checked(self, signature: Any, leaves: list[Any], device: Device) -> KernelImage:
        """As `_select`, but return an image with `instrumentation`, for the checker on the CPU.

        Raises:
            LaunchError: There is none, which is the default.
        """
        raise LaunchError(
            f"the checker cannot see into kernel {self.name}, which is prebuilt; "
            "check the kernel that it was built from, or launch this outside `rt.check()`"
        )

    def _repeat(self, signature: Any, device: Device, image: KernelImage) -> Repeat | None:
        """Say when a later call may take `image` and skip the methods above: by default never.

        That needs each leaf to be a whole argument, with a number only converted to its dtype.
        """
        return None

    def _follow(
        self, signature: Any, device: Device, image: KernelImage
    ) -> Callable[[], Sequence[Any] | None]:
        """Return a function that gives the arrays which `_select` appended to the leaves, or `None`
        once `image` is out of date. By default there are none, and it never is."""
        return tuple

    @cached_property
    def _express(self) -> Express:
        return Express()

    @cached_property
    def _launches(self) -> dict[Any, Launch]:
        return {}

    def over(
        self,
        shape: Extent,
        block: Extent | None = None,
        *,
        stream: Any = None,
        device: Device | str | None = None,
    ) -> Launch:
        """Return a launch with at least one thread for each element of `shape`.

        `shape` is a count, or up to three lengths in array order, so its last runs along x.
        `block` is in (x, y, z) order; by default it is the declared one, or whole warps.

        Raises:
            LaunchError: No GPU can take the geometry, or `stream` is not on `device`.
        """
        geometry = geometry_over(
            _hashable(shape), self.block if block is None else _hashable(block), self.cluster
        )
        if stream is None and device is None:
            return Launch(self, geometry, None, None)
        return self._placed(geometry, stream, device)

    def __getitem__(self, key: tuple[Any, ...]) -> Launch:
        """Return the launch `[grid, block]`, `[grid, block, stream]` or with shared bytes last.

        Raises as `configure` does.
        """
        try:
            launch = self._launches[key]
            if type(key[0]) is not float is not type(key[1]):  # It may equal an integer.
                return launch
        except (KeyError, TypeError):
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
                if len(self._launches) >= _KEPT_LAUNCHES:
                    self._launches.clear()
                if is_plain(key):
                    self._launches[key] = launch
                return launch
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


def _hashable(extent: Any) -> Any:
    return tuple(extent) if type(extent) in _MUTABLE_EXTENTS else extent
