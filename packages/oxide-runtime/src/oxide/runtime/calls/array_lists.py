"""Finds the lists of like arrays in a call, which are passed as a table and not one by one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oxide.runtime.abi import ArraySpec, ListSpec
from oxide.runtime.interop.adapters import try_view


class ArrayList:
    """The leaf for a `ListParam`. The next two are `None` and the number of members."""

    __slots__ = ("members",)

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = members


class Leaves(list[Any]):
    """The leaves of a call whose lists may be tables."""

    shortest: Mapping[type, int]
    """For `list` and for `tuple`, the least length that is passed as a table."""


def read_list(
    items: Sequence[Any], leaves: Leaves, stand_in: Callable[[Any], ArraySpec | None]
) -> ListSpec | None:
    """Append a list's leaves and give its node, if it has enough arrays of one dtype and rank."""
    if len(items) < leaves.shortest[type(items)]:
        return None
    members, specs = [], set()
    for item in items:
        view = try_view(item)
        if (spec := stand_in(item) if view is None else view.spec) is None:
            return None
        members.append(item if view is None else view)
        specs.add(spec)
    if len({spec[:2] for spec in specs}) > 1:
        return None
    dtype, ndim, unit_axis, *_ = next(iter(specs))
    is_alike = all(spec.unit_axis == unit_axis for spec in specs)
    is_aligned = is_alike and all(spec.aligned for spec in specs)
    leaves += ArrayList(members), None, len(members)
    return ListSpec(
        type(items), ArraySpec(dtype, ndim, unit_axis if is_alike else None, is_aligned)
    )


def with_members(leaves: Sequence[Any]) -> list[Any]:
    """The leaves, followed by the members of each list among them."""
    lists = (leaf.members for leaf in leaves if type(leaf) is ArrayList)
    return [*leaves, *(member for members in lists for member in members)]
