"""A prebuilt kernel, which takes the same launch path as a compiled one."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from oxide.runtime.abi import ArrayParam, KernelImage
from oxide.runtime.backend import Device
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.bundles.manifest import StoredKernel, Variant, implies
from oxide.runtime.bundles.selection import (
    first_loadable,
    format_layout,
    format_signatures,
    match,
    runnable,
    satisfies,
)
from oxide.runtime.bundles.signatures import has_object_constant, stored_signature
from oxide.runtime.calls.guards import ArgumentGuards, guard_call
from oxide.runtime.calls.numbers import converted
from oxide.runtime.commands import Geometry
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.launch import Launchable
from oxide.runtime.launching.provider import Selection

_KEPT_CALLS = 1024


class _Call:
    """What is known of the calls that have one stored signature, layouts included."""

    def __init__(self, kernel: StoredKernel, nodes: tuple[Any, ...]) -> None:
        self.variants, self.conversions = match(kernel, nodes)
        self.selections: dict[tuple[Device, bool], Selection] = {}
        """By device and by whether the grid is large, where the arrays' specs alone decide."""
        # A bundle matches an object by its fields, but a live signature may key it by identity.
        self.is_guardable = not any(map(has_object_constant, nodes))


@untraced
class BundledKernel(Launchable):
    """A kernel of a bundle. Launch it with `over`, `[grid, block]` or `configure`, as any other.

    A call raises `TypeError` unless one of `signatures` takes its arguments, and `LaunchError` on
    a device that none of `targets` runs on.
    """

    def __init__(self, stored: StoredKernel, bundle: Any) -> None:
        super().__init__()
        self.name, self.block, self.cluster = stored.reader.kernel, stored.block, stored.cluster
        self._stored, self._reader, self._bundle = stored, stored.reader, bundle
        self._calls = BoundedCache[tuple[Any, ...], _Call](_KEPT_CALLS)
        self._selections: dict[tuple[KernelImage, Device], Selection] = {}

    @property
    def signatures(self) -> tuple[str, ...]:
        """The arguments that it was built for, as text."""
        return format_signatures(self._stored)

    @property
    def targets(self) -> tuple[str, ...]:
        """What it was built for, such as `sm_80` or `cpu:sm_90a`."""
        return tuple(dict.fromkeys(v.target for s in self._stored.signatures for v in s.variants))

    def describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        signature, leaves = self._reader.describe(args, kwargs)
        if (call := self._calls.get(signature)) is None:
            nodes = stored_signature(self._reader, signature)
            call = self._calls.get(nodes) or _Call(self._stored, nodes)
            self._calls.put(signature if call.is_guardable else nodes, call)
        for leaf, argument, cls, _ in call.conversions:
            try:
                leaves[leaf] = converted(cls, leaves[leaf])
            except OverflowError as error:
                raise self._reader.blame(argument, error) from None
        return (signature, call), leaves

    def select_image(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: Device,
        geometry: Geometry,
        any_shape: bool,
    ) -> Selection:
        call: _Call = signature[1]
        if (known := call.selections.get((device, geometry.is_large))) is not None:
            return known
        variants = runnable(call.variants, device)
        # If none allows the grid, the launch itself says so.
        variants = [v for v in variants if _allows(v, geometry)] or variants
        if suited := [v for v in variants if _unsuited(v, leaves, any_shape=True) is None]:
            known = call.selections[device, geometry.is_large] = self._selection(suited, device)
            return known
        if suited := [v for v in variants if _unsuited(v, leaves, any_shape) is None]:
            return self._selection(suited, device)
        param, view = _unsuited(variants[-1], leaves, any_shape)
        raise TypeError(
            f"argument `{param.name}` of kernel {self.name}: the bundle was built for "
            f"{format_layout(param.spec)}; got shape {view.shape} and strides {view.strides} "
            f"at {view.address:#x}"
        )

    def guard_arguments(
        self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ArgumentGuards | None:
        (nodes, call), reader = signature, self._reader
        return (
            guard_call(reader, reader.signature, nodes, args, kwargs) if call.is_guardable else None
        )

    def _selection(self, variants: Sequence[Variant], device: Device) -> Selection:
        variant = first_loadable(variants, device)
        if (key := (variant.image, device)) not in self._selections:
            arrays = [snapshot.on(device) for snapshot in variant.snapshots]
            self._selections.setdefault(key, Selection(variant.image, arrays))
        return self._selections[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._bundle, self.name)

    def __repr__(self) -> str:
        parameters = ", ".join(self._reader.signature.parameters)
        return f"<prebuilt kernel {self.name}({parameters}) for {', '.join(self.targets)}>"


def _allows(variant: Variant, geometry: Geometry) -> bool:
    limit = variant.image.contract.max_blocks
    return limit is None or math.prod(geometry.grid) <= limit


def _unsuited(variant: Variant, leaves: Sequence[Any], any_shape: bool) -> Any:
    """The first parameter, with its array, whose layout the variant cannot take; else `None`."""
    for param, leaf in zip(variant.params, leaves, strict=False):
        if isinstance(param, ArrayParam) and not (
            implies(leaf.spec, param.spec) if any_shape else satisfies(leaf, param.spec)
        ):
            return param, leaf
    return None
