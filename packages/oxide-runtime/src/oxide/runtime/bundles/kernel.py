"""A prebuilt kernel, which takes the same launch path as a compiled one."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from oxide.runtime.abi import ArrayParam, KernelImage
from oxide.runtime.backend import Device
from oxide.runtime.bundles.manifest import StoredKernel, Variant, implies
from oxide.runtime.bundles.selection import (
    Matcher,
    first_loadable,
    format_layout,
    format_signatures,
    runnable,
    satisfies,
)
from oxide.runtime.calls.guards import ArgumentGuards, guard_call
from oxide.runtime.commands import Geometry
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.fast_path import compile_shape_guards
from oxide.runtime.launching.geometry import size_class, why_untiled
from oxide.runtime.launching.launch import Launchable
from oxide.runtime.launching.provider import Selection


class _Call:
    """What is known of the calls that have one stored signature, layouts included."""

    def __init__(self, nodes: tuple[Any, ...], variants: Sequence[Variant]) -> None:
        self.variants = [each for each in variants if each.image.contract.tiling is None]
        self.coarsened = [
            (each, compile_shape_guards(each.shape_guards, allows_large_grids=True))
            for each in variants
            if each.image.contract.tiling is not None
        ]
        """With the test of each one's shape guards."""
        self.for_shapes = [
            (each, compile_shape_guards(each.shape_guards, allows_large_grids=True))
            for each in self.variants
            if each.shape_guards
        ]
        """Likewise, the other variants that are for one shape of a small array."""
        self.selections: dict[tuple[Device, bool], Selection] = {}
        """By device and by whether the grid is large, where the arrays' specs alone decide."""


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
        self._matcher = Matcher(stored, _Call)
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
        signature, match, leaves = self._matcher.describe(args, kwargs)
        return (signature, match), leaves

    def select_image(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: Device,
        geometry: Geometry,
        any_shape: bool,
    ) -> Selection:
        call: _Call = signature[1].choice
        if call.coarsened and (tiled := _coarsened(call, leaves, device, geometry, any_shape)):
            return self._selection(tiled, device)
        if (known := call.selections.get((device, geometry.is_large))) is not None:
            return known
        misfits = [variant for variant, passes in call.for_shapes if not passes(leaves, geometry)]
        if len(misfits) == len(call.variants):
            shapes = ", ".join(str(leaf.shape) for leaf in leaves if hasattr(leaf, "spec"))
            raise TypeError(
                f"kernel {self.name} computes with small arrays, and the bundle was built for"
                f" other lengths of their axes; got shapes {shapes}"
            )
        variants = runnable([v for v in call.variants if not any(v is m for m in misfits)], device)
        # If none allows the grid, the launch itself says so.
        variants = [v for v in variants if _allows(v, geometry)] or variants
        if suited := [v for v in variants if _unsuited(v, leaves, any_shape=True) is None]:
            known = self._selection(suited, device)
            if not call.for_shapes:
                call.selections[device, geometry.is_large] = known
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
        (nodes, match), reader = signature, self._reader
        return (
            guard_call(reader, reader.signature, nodes, args, kwargs)
            if match.is_guardable
            else None
        )

    def _selection(self, variants: Sequence[Variant], device: Device) -> Selection:
        variant = first_loadable(variants, device)
        if (key := (variant.image, device)) not in self._selections:
            arrays = [snapshot.on(device) for snapshot in variant.snapshots]
            self._selections.setdefault(key, Selection(variant.image, arrays, variant.shape_guards))
        return self._selections[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._bundle, self.name)

    def __repr__(self) -> str:
        parameters = ", ".join(self._reader.signature.parameters)
        return f"<prebuilt kernel {self.name}({parameters}) for {', '.join(self.targets)}>"


def _coarsened(
    call: _Call, leaves: Sequence[Any], device: Device, geometry: Geometry, any_shape: bool
) -> list[Variant]:
    """The coarsened variants that suit a launch, for the device's best target, best first."""
    found = [
        variant
        for variant, passes in call.coarsened
        if _gains(variant, geometry)
        and _allows(variant, geometry)
        and not (any_shape and _guards_layouts(variant))
        and _unsuited(variant, leaves, any_shape) is None
        and passes(leaves, geometry)
    ]
    if not found:
        return found
    ranked = runnable([*call.variants, *found], device)
    return [v for v in ranked if v.image.contract.tiling and v.target == ranked[0].target]


def _gains(variant: Variant, geometry: Geometry) -> bool:
    """Whether the launch can be tiled so, and has enough threads to fill a GPU if it is."""
    tiling, size = variant.image.contract.tiling, size_class(geometry)
    assert tiling is not None
    is_enough = (
        size is not None
        and size.lanes >= math.prod(tiling.tile)
        and all(map(operator.ge, geometry.threads, map(operator.mul, *tiling)))
    )
    return (is_enough or variant.any_size) and why_untiled(geometry, tiling) is None


def _guards_layouts(variant: Variant) -> bool:
    kinds = {quantity.kind for guard in variant.shape_guards for quantity, _ in guard.terms}
    return not kinds <= {"value", "grid", "block"}


def _allows(variant: Variant, geometry: Geometry) -> bool:
    limit = variant.image.contract.max_blocks
    return limit is None or math.prod(geometry.grid) <= limit


def _unsuited(variant: Variant, leaves: Sequence[Any], any_shape: bool) -> Any:
    """The first parameter, with its array, whose layout the variant cannot take; else `None`."""
    for param, leaf in zip(variant.image.params_without_log, leaves, strict=False):
        if isinstance(param, ArrayParam) and not (
            implies(leaf.spec, param.spec) if any_shape else satisfies(leaf, param.spec)
        ):
            return param, leaf
    return None
