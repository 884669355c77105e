"""Selects a prebuilt kernel's code for a call: by signature, by target, then by array layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oxide.runtime.abi import ARCHITECTURES, VECTOR_BYTES, Architecture, ArraySpec
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.abi.parameters import SPARE_BYTES
from oxide.runtime.abi.signature import Node
from oxide.runtime.backend import Device
from oxide.runtime.bundles.manifest import StoredKernel, Variant, implies
from oxide.runtime.bundles.signatures import Group, format_node, leaves_of
from oxide.runtime.calls.numbers import number_named
from oxide.runtime.errors import DeviceError, LaunchError
from oxide.runtime.views import ArrayView

_FAMILIES = ("bool", "int", "float")


class Conversion(NamedTuple):
    """A number of the call that must be converted to the stored signature's type."""

    leaf: int
    argument: int
    cls: Any
    changes_family: bool


def match(stored: StoredKernel, call: Sequence[Node]) -> tuple[list[Variant], list[Conversion]]:
    """The variants of the signature that needs fewest conversions; `TypeError` if none fits."""
    held = [signature.nodes for signature in stored.signatures]
    options = [(nodes, _conversions(nodes, call)) for nodes in held if all(map(_fits, nodes, call))]
    if not options:
        raise _mismatch(stored, call)
    best, conversions = min(
        options, key=lambda option: (sum(c.changes_family for c in option[1]), len(option[1]))
    )
    # Signatures that differ only in the layouts that they demand have equal nodes.
    return [v for s in stored.signatures if s.nodes == best for v in s.variants], conversions


def format_signatures(stored: StoredKernel) -> tuple[str, ...]:
    names = stored.reader.signature.parameters
    spelled = (
        ", ".join(
            f"{name}: {format_node(node)}" for name, node in zip(names, each.nodes, strict=True)
        )
        for each in stored.signatures
    )
    return tuple(f"{stored.reader.kernel}({arguments})" for arguments in dict.fromkeys(spelled))


def _fits(wanted: Node, given: Node) -> bool:
    if type(wanted) is not type(given):
        return False
    if isinstance(wanted, ArraySpec) and isinstance(given, ArraySpec):
        return (wanted.dtype, wanted.ndim) == (given.dtype, given.ndim)
    if isinstance(wanted, Group) and isinstance(given, Group):
        is_alike = wanted[:-1] == given[:-1] and len(wanted.parts) == len(given.parts)
        return is_alike and all(map(_fits, wanted.parts, given.parts))
    if isinstance(wanted, str) and isinstance(given, str):
        return _FAMILIES.index(_number(given).family) <= _FAMILIES.index(_number(wanted).family)
    return wanted == given


def _number(name: str) -> Any:
    return number_named(name)


def _conversions(nodes: Sequence[Node], call: Sequence[Node]) -> list[Conversion]:
    owners = [at for at, node in enumerate(nodes) for _ in leaves_of([node])]
    conversions = []
    for leaf, (wanted, given) in enumerate(zip(leaves_of(nodes), leaves_of(call), strict=True)):
        if isinstance(wanted, str) and wanted != given:
            old, new = _number(given), _number(wanted)
            conversions.append(Conversion(leaf, owners[leaf], new.cls, old.family != new.family))
    return conversions


def _mismatch(stored: StoredKernel, call: Sequence[Node]) -> Exception:
    """An error that names the first argument at which the call stops matching every signature."""
    held = [signature.nodes for signature in stored.signatures]
    reaches = [list(map(_fits, nodes, call)).index(False) for nodes in held]
    at = max(reaches)
    wanted = [
        format_node(nodes[at]) for nodes, reach in zip(held, reaches, strict=True) if reach == at
    ]
    options = " or ".join(dict.fromkeys(wanted))
    lines = [
        f"expected {options}, got {format_node(call[at])}; the bundle holds",
        *format_signatures(stored),
    ]
    return stored.reader.blame(at, TypeError("\n  ".join(lines)))


def runnable(variants: Sequence[Variant], device: Device) -> list[Variant]:
    """The variants for `device`, best first. Raises `LaunchError` if there are none."""

    def rank(variant: Variant) -> tuple[Any, ...]:
        contract, chip = variant.image.contract, _chip(variant)
        major, minor = chip.capability
        is_too_large = contract.shared_bytes > device.max_shared_bytes
        is_general = contract.max_blocks is None
        is_ptx = variant.image.format != "cubin"
        return is_too_large, -major, -minor, chip.is_plain, is_general, is_ptx

    found = sorted((variant for variant in variants if _runs_on(variant, device)), key=rank)
    if not found:
        held = ", ".join(dict.fromkeys(_format_target(v.target, v.platform) for v in variants))
        needed = _format_target(device.target, None if device.is_gpu else host_platform())
        raise LaunchError(
            f"kernel {variants[0].image.name} has no code that {device} can run; "
            f"the bundle holds {held}; build it for {needed}"
        )
    return found


def first_loadable(variants: Sequence[Variant], device: Device) -> Variant:
    """The first variant that the driver accepts. Only loading a cubin shows whether it does."""
    for variant in variants[:-1]:
        try:
            if variant.image.format == "cubin":
                device._backend.load(variant.image, device)
        except DeviceError:
            continue
        return variant
    return variants[-1]


def _chip(variant: Variant) -> Architecture:
    return ARCHITECTURES[variant.target.removeprefix("cpu:")]


def _runs_on(variant: Variant, device: Device) -> bool:
    if variant.platform != (None if device.is_gpu else host_platform()):
        return False
    built, actual = _chip(variant), ARCHITECTURES[device.arch]
    if not built.is_plain:
        return built is actual
    if variant.image.format == "cubin" and built.capability[0] != device._capability[0]:
        return False
    return built.capability <= actual.capability


def _format_target(target: str, platform: str | None) -> str:
    return target if platform is None else f"{target} on {platform}"


def satisfies(view: ArrayView, wanted: ArraySpec) -> bool:
    """Whether one array has that layout. An axis of length 1 may have any stride."""
    given, unit = view.spec, wanted.unit_axis
    if implies(given, wanted):
        return True
    if wanted.narrow and not given.narrow:
        return False
    if not view.size:
        # It is passed as the device's spare memory.
        return unit is None or view.shape[unit] * view.dtype.itemsize <= SPARE_BYTES
    is_short = all(axis is None or view.shape[axis] == 1 for axis in (unit, given.unit_axis))
    return is_short and given.aligned


def format_layout(spec: ArraySpec) -> str:
    """What a spec demands, for a message."""
    demands = []
    if spec.unit_axis is not None:
        demands.append(f"adjacent elements along axis {spec.unit_axis}")
    if spec.aligned:
        demands.append(f"an address and other strides that are multiples of {VECTOR_BYTES} bytes")
    if spec.narrow:
        demands.append("offsets that fit 32 bits")
    return ", and ".join(demands)
