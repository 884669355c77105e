"""The interface between the runtime and whatever supplies a kernel's code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from oxide.runtime.abi import Dim3, KernelImage, ShapeGuard
from oxide.runtime.backend import Device
from oxide.runtime.calls.guards import ArgumentGuards
from oxide.runtime.commands import Geometry
from oxide.runtime.errors import LaunchError


class Selection:
    """An image that a provider has chosen, and the conditions under which it stays right.

    A plan refers to it weakly, so the provider must keep it for as long as it keeps the image.

    Attributes:
        image: The same object whenever it is the same code, since that is loaded only once.
        named_arrays: The arrays that the kernel reaches by name. They follow the call's leaves.
        shape_guards: What the code assumes of the leaves and the geometry.
        is_current: Says whether the names that the kernel read still have the same values.
            `None` if the image can never be out of date.
        is_reusable: Whether all calls with this signature that pass those tests may take it.
    """

    __slots__ = (
        "__weakref__",
        "image",
        "is_current",
        "is_reusable",
        "named_arrays",
        "shape_guards",
    )

    def __init__(
        self,
        image: KernelImage,
        named_arrays: Sequence[Any] = (),
        shape_guards: Sequence[ShapeGuard] = (),
        is_current: Callable[[], bool] | None = None,
        is_reusable: bool = True,
    ) -> None:
        self.image, self.named_arrays, self.shape_guards = image, named_arrays, shape_guards
        self.is_current, self.is_reusable = is_current, is_reusable


Interpreter = Callable[[Sequence[Any], Geometry], None]
"""Runs a launch in Python. It gets a leaf for each of an image's `params`, in host memory."""


class KernelProvider(ABC):
    """Turns a call's arguments into a `KernelImage`. The runtime does the rest of a launch.

    Attributes:
        name: The kernel's name, for messages.
        block: The declared block shape, which is the default of `over` and `configure`.
        cluster: The declared cluster shape, likewise.
    """

    name: str
    block: Dim3 | None = None
    cluster: Dim3 | None = None
    _is_interpretable = False
    """Whether it has `_select_interpreter`. If not, it runs compiled under `rt.debug()` too."""

    @abstractmethod
    def describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """Split a call into a signature, which the other methods get, and a new list of leaves.

        The leaves are the run-time values: `ArrayView`s, and Python or NumPy numbers.
        """

    def _describe_launch(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Any]]:
        """As `describe_call`, for a caller that also takes lists of arrays as tables."""
        return self.describe_call(args, kwargs)

    def _retry_for(
        self, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Callable[[], Any]], Any] | None:
        """If a call raised `error`, and its lists have another form: what repeats it in that."""
        return None

    @abstractmethod
    def select_image(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: Device,
        geometry: Geometry,
        any_shape: bool,
    ) -> Selection:
        """Choose the code to run on `device`.

        The leaves, followed by the named arrays, must match the image's `params` one to one: each
        array satisfies its `ArraySpec`, and each number is in range for its dtype. With
        `any_shape`, the image must also be right for all other arrays of those specs.
        """

    def select_checked_image(self, signature: Any, device: Device) -> Selection:
        """Choose an image with `instrumentation`, for any launch under the checker.

        Raises `LaunchError` if there is none, which is the default.
        """
        raise LaunchError(
            f"the checker cannot see into kernel {self.name}, which is prebuilt; "
            "check the kernel that it was built from, or launch this outside `rt.check()`"
        )

    def _select_checked(self, signature: Any, leaves: Sequence[Any], device: Device) -> Selection:
        """For a provider whose code may depend on the lengths of these leaves."""
        return self.select_checked_image(signature, device)

    def _select_interpreter(
        self, signature: Any, leaves: Sequence[Any], device: Device
    ) -> tuple[Selection, Interpreter]:
        """For a launch under `rt.debug()`: the image that the launch is checked against, and what
        runs in place of its code."""
        raise NotImplementedError

    def guard_arguments(
        self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ArgumentGuards | None:
        """Return guards that only calls with this signature pass, given the same array layouts.

        Such calls then take the fast path, and skip the methods above. By default none does.
        """
        return None
