"""Which of a prebuilt kernel's signatures a call means."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import Node
from oxide.runtime.bundles.contents import StoredKernel, Variant
from oxide.runtime.bundles.signatures import Group, leaves_of, spell
from oxide.runtime.calls.numbers import number_named

_FAMILIES = ("bool", "int", "float")


class Conversion(NamedTuple):
    """A number that the signature has as another type."""

    leaf: int
    argument: int
    cls: Any
    changes_family: bool


def match(stored: StoredKernel, call: Sequence[Node]) -> tuple[list[Variant], list[Conversion]]:
    """The variants of the signature that converts least. Raises `TypeError` if none fits."""
    held = [signature.nodes for signature in stored.signatures]
    options = [(nodes, _conversions(nodes, call)) for nodes in held if all(map(_fits, nodes, call))]
    if not options:
        raise _mismatch(stored, call)
    best, conversions = min(
        options, key=lambda option: (sum(c.changes_family for c in option[1]), len(option[1]))
    )
    # Signatures that differ only in the layouts that they demand have equal nodes.
    return [v for s in stored.signatures if s.nodes == best for v in s.variants], conversions


def spell_signatures(stored: StoredKernel) -> tuple[str, ...]:
    names = stored.reader.signature.parameters
    spelled = (
        ", ".join(f"{name}: {spell(node)}" for name, node in zip(names, each.nodes, strict=True))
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
    """Blames the first argument that no signature takes together with those before it."""
    held = [signature.nodes for signature in stored.signatures]
    reaches = [list(map(_fits, nodes, call)).index(False) for nodes in held]
    at = max(reaches)
    wanted = [spell(nodes[at]) for nodes, reach in zip(held, reaches, strict=True) if reach == at]
    lines = [
        f"expected {' or '.join(dict.fromkeys(wanted))}, got {spell(call[at])}; the bundle holds",
        *spell_signatures(stored),
    ]
    return stored.reader.blame(at, TypeError("\n  ".join(lines)))
