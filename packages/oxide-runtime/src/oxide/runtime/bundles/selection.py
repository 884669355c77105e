"""Selects prebuilt code for a call: by signature, by target, then by array layout."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from oxide.runtime.abi import ARCHITECTURES, VECTOR_BYTES, Architecture, ArraySpec
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.abi.parameters import SPARE_BYTES
from oxide.runtime.abi.signature import Node
from oxide.runtime.backend import Device
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.bundles.manifest import Stored, Variant, implies
from oxide.runtime.bundles.program import Code, Program
from oxide.runtime.bundles.signatures import (
    Group,
    format_node,
    has_object_constant,
    leaves_of,
    stored_signature,
)
from oxide.runtime.calls.numbers import converted, number_named
from oxide.runtime.errors import DeviceError, LaunchError
from oxide.runtime.views import ArrayView

T = TypeVar("T")
Imaged = TypeVar("Imaged", Variant, Code)

_KEPT_CALLS = 1024
_FAMILIES = ("bool", "int", "float")


class Conversion(NamedTuple):
    """A number of the call that must be converted to the stored signature's type."""

    leaf: int
    argument: int
    cls: Any
    changes_family: bool


class Match(Generic[T]):
    """What is known of the calls that have one stored signature."""

    __slots__ = ("choice", "conversions", "is_guardable")

    def __init__(self, choice: T, conversions: Sequence[Conversion], is_guardable: bool) -> None:
        self.choice, self.conversions, self.is_guardable = choice, conversions, is_guardable


class Matcher(Generic[T]):
    """Matches calls to stored signatures. `choose(nodes, variants)` makes what is kept of each."""

    def __init__(self, stored: Stored, choose: Callable[[tuple[Node, ...], list[Any]], T]) -> None:
        self._stored, self._choose = stored, choose
        self._known = BoundedCache[tuple[Node, ...], Match[T]](_KEPT_CALLS)

    def describe(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Match[T], list[Any]]:
        """The call's own signature, its match, and its leaves in the stored signature's types."""
        reader = self._stored.reader
        signature, leaves = reader.describe(args, kwargs)
        if (match := self._known.get(signature)) is None:
            nodes = stored_signature(reader, signature)
            if (match := self._known.get(nodes)) is None:
                variants, conversions = _match(self._stored, nodes)
                # A bundle matches an object by its fields, but a live signature may by identity.
                is_guardable = not any(map(has_object_constant, nodes))
                match = Match(self._choose(nodes, variants), conversions, is_guardable)
            self._known.put(signature if match.is_guardable else nodes, match)
        for leaf, argument, cls, _ in match.conversions:
            try:
                leaves[leaf] = converted(cls, leaves[leaf])
            except OverflowError as error:
                raise reader.blame(argument, error) from None
        return signature, match, leaves


def _match(stored: Stored, call: Sequence[Node]) -> tuple[list[Any], list[Conversion]]:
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


def format_signatures(stored: Stored) -> tuple[str, ...]:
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


def _mismatch(stored: Stored, call: Sequence[Node]) -> Exception:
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


def runnable(variants: Sequence[Imaged], device: Device) -> list[Imaged]:
    """The variants for `device`, best first. Raises `LaunchError` if there are none."""

    def rank(variant: Imaged) -> tuple[Any, ...]:
        contract, chip = variant.image.contract, _chip(variant)
        major, minor = chip.capability
        is_too_large = contract.shared_bytes > device.max_shared_bytes
        is_general = contract.max_blocks is None
        is_ptx = variant.image.format != "cubin"
        return is_too_large, -major, -minor, chip.is_plain, is_general, is_ptx

    found = [v for v in variants if _runs_on(v, device, v.image.format == "cubin")]
    if not found:
        raise _no_code(f"kernel {variants[0].image.name}", variants, device)
    return sorted(found, key=rank)


def best_programs(programs: Sequence[Program], device: Device, name: str) -> list[Program]:
    """The programs of the best target for `device`. Raises `LaunchError` if there are none."""

    def rank(program: Program) -> tuple[Any, ...]:
        chip = _chip(program)
        return chip.max_shared_bytes <= device.max_shared_bytes, chip.capability, not chip.is_plain

    found = [program for program in programs if _runs_on(program, device, is_cubin=False)]
    if not found:
        raise _no_code(f"function {name}", programs, device)
    target = max(found, key=rank).target
    return [program for program in found if program.target == target]


def _no_code(subject: str, held: Sequence[Variant | Code | Program], device: Device) -> LaunchError:
    targets = ", ".join(dict.fromkeys(_format_target(each.target, each.platform) for each in held))
    needed = _format_target(device.target, None if device.is_gpu else host_platform())
    return LaunchError(
        f"{subject} has no code that {device} can run; "
        f"the bundle holds {targets}; build it for {needed}"
    )


def first_loadable(variants: Sequence[Imaged], device: Device) -> Imaged:
    """The first variant that the driver accepts. Only loading a cubin shows whether it does."""
    for variant in variants[:-1]:
        try:
            if variant.image.format == "cubin":
                device._backend.load(variant.image, device)
        except DeviceError:
            continue
        return variant
    return variants[-1]


def _chip(variant: Variant | Code | Program) -> Architecture:
    return ARCHITECTURES[variant.target.removeprefix("cpu:")]


def _runs_on(variant: Variant | Code | Program, device: Device, is_cubin: bool) -> bool:
    if variant.platform != (None if device.is_gpu else host_platform()):
        return False
    built, actual = _chip(variant), ARCHITECTURES[device.arch]
    if not built.is_plain:
        return built is actual
    if is_cubin and built.capability[0] != device._capability[0]:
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
