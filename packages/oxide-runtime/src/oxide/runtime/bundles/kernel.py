"""A prebuilt kernel, which takes the same launch path as a compiled one."""

import math
import operator
from typing import Any

from oxide.runtime.abi import ArrayParam, KernelImage
from oxide.runtime.backend import Device
from oxide.runtime.bundles.contents import StoredKernel, Variant
from oxide.runtime.bundles.layouts import implies, satisfies, spell_layout
from oxide.runtime.bundles.matching import match, spell_signatures
from oxide.runtime.bundles.signatures import Constant, Group, stored_signature
from oxide.runtime.bundles.targets import first_loadable, runnable
from oxide.runtime.calls.numbers import converted
from oxide.runtime.commands import Geometry
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.launchable import Launchable
from oxide.runtime.launching.quick.repeater import Repeat


class _Call:
    """What is known of the calls that have one set of nodes, layouts included."""

    def __init__(self, kernel: StoredKernel, nodes: tuple[Any, ...]) -> None:
        self.nodes = nodes
        self.variants, self.conversions = match(kernel, nodes)
        self.chosen: dict[tuple[Device, bool], Variant] = {}


@untraced
class BundledKernel(Launchable):
    """A kernel of a bundle. Launch it with `over`, `[grid, block]` or `configure`, as any other.

    A call raises `TypeError` unless one of `signatures` takes its arguments, and `LaunchError` on
    a device that none of `targets` runs on.
    """

    def __init__(self, stored: StoredKernel, bundle: Any) -> None:
        self.name, self.block, self.cluster = stored.reader.kernel, stored.block, stored.cluster
        self._stored, self._reader, self._bundle = stored, stored.reader, bundle
        self._calls: dict[tuple[Any, ...], _Call] = {}

    @property
    def signatures(self) -> tuple[str, ...]:
        """The arguments that it was built for, as text."""
        return spell_signatures(self._stored)

    @property
    def targets(self) -> tuple[str, ...]:
        """What it was built for, such as `sm_80` or `cpu:sm_90a`."""
        return tuple(dict.fromkeys(v.target for s in self._stored.signatures for v in s.variants))

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        nodes, leaves = self._reader.describe(args, kwargs)
        nodes = stored_signature(self._reader, nodes)
        call = self._calls.get(nodes)
        if call is None:
            call = self._calls[nodes] = _Call(self._stored, nodes)
        for leaf, argument, cls, _ in call.conversions:
            try:
                leaves[leaf] = converted(cls, leaves[leaf])
            except OverflowError as error:
                raise self._reader.blame(argument, error) from None
        return call, leaves

    def _select(
        self, signature: Any, leaves: list[Any], device: Device, geometry: Geometry, any_shape: bool
    ) -> KernelImage:
        variant: Variant | None = signature.chosen.get((device, geometry.is_large))
        if variant is None:
            variant = self._choose(signature, leaves, device, geometry, any_shape)
        if variant.snapshots:
            leaves += [snapshot.on(device) for snapshot in variant.snapshots]
        return variant.image

    def _repeat(self, signature: Any, device: Device, image: KernelImage) -> Repeat | None:
        kinds = [*map(type, signature.nodes)]
        positions = tuple(at for at, kind in enumerate(kinds) if kind is not Constant)
        return None if Group in kinds else Repeat(positions, lambda: True)

    def _choose(
        self, call: _Call, leaves: list[Any], device: Device, geometry: Geometry, any_shape: bool
    ) -> Variant:
        variants = runnable(call.variants, device)
        # If none allows the grid, the launch itself says so.
        variants = [v for v in variants if _allows(v, geometry)] or variants
        if suited := [v for v in variants if _unsuited(v, leaves, any_shape=True) is None]:
            variant = call.chosen[device, geometry.is_large] = first_loadable(suited, device)
            return variant
        if suited := [v for v in variants if _unsuited(v, leaves, any_shape) is None]:
            return first_loadable(suited, device)
        param, view = _unsuited(variants[-1], leaves, any_shape)
        raise TypeError(
            f"argument `{param.name}` of kernel {self.name}: the bundle was built for "
            f"{spell_layout(param.spec)}; got shape {view.shape} and strides {view.strides} "
            f"at {view.address:#x}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._bundle, self.name)

    def __repr__(self) -> str:
        parameters = ", ".join(self._reader.signature.parameters)
        return f"<prebuilt kernel {self.name}({parameters}) for {', '.join(self.targets)}>"


def _allows(variant: Variant, geometry: Geometry) -> bool:
    limit = variant.image.contract.max_blocks
    return limit is None or math.prod(geometry.grid) <= limit


def _unsuited(variant: Variant, leaves: list[Any], any_shape: bool) -> Any:
    """The first parameter, with its array, whose layout the variant cannot take; else `None`."""
    for param, leaf in zip(variant.params, leaves, strict=False):
        if isinstance(param, ArrayParam) and not (
            implies(leaf.spec, param.spec) if any_shape else satisfies(leaf, param.spec)
        ):
            return param, leaf
    return None
