"""Launch plans: some allocations and launches, and the guards under which they may be repeated.

A plan is data, and `fast_path.compile_plan` turns it into one Python function. A plan is only made
of work that the general path has checked, and decides nothing: a call that fails a guard goes back
to the general path, which raises any error. docs/architecture.md lists their sources.

The values that a plan works on are its *leaves*, and are known by number. They come from the call's
arguments, from the arrays that kernels reach by name, and from allocations.
"""

import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import VECTOR_BYTES, ShapeGuard
from oxide.runtime.backend import PER_THREAD_STREAM, Device, Queue
from oxide.runtime.calls.guards import FIRST_MEMBER, ArgumentGuards, Guard
from oxide.runtime.commands import Geometry
from oxide.runtime.interop.adapters import layout_guard_for
from oxide.runtime.interop.layout_guards import LayoutGuard
from oxide.runtime.launching.loaded_kernel import Config, LoadedKernel
from oxide.runtime.launching.packing import needs_encoding
from oxide.runtime.launching.provider import Selection
from oxide.runtime.layout import Layout, c_layout
from oxide.runtime.ordering import Ordering, Uses
from oxide.runtime.storage import Storage
from oxide.runtime.views import ArrayView, locations_of

ALLOCATIONS: Any = object()
"""As a plan's `result`, stands for the list of the arrays that it has allocated."""


class Leaf(NamedTuple):
    """The value of one of the plan's leaves."""

    leaf: int


class Region(NamedTuple):
    """A view of the array that is one of the plan's leaves."""

    leaf: int
    offset: int
    layout: Layout | None
    """`None` for the whole of a view whose layout may differ from call to call."""


class VariableLength(NamedTuple):
    """Allocates a 1-d array whose length is one of the plan's leaves."""

    leaf: int
    allocate: Callable[[int], Any]
    first: Layout
    """Of the array that the kernels were chosen for. Any other must have the same `specs`."""

    def layout(self, length: int) -> Layout | None:
        """That of the array of this length, unless it is empty or the kernels do not suit it."""
        layout = c_layout(self.first.dtype, (length,)) if length > 0 else None
        return layout if layout is not None and layout.specs == self.first.specs else None


class PlannedLaunch(NamedTuple):
    """One launch. Whatever is neither a `Leaf` nor a `Region` is a constant."""

    kernel: LoadedKernel
    config: Config | Leaf
    values: Sequence[Any]
    """One for each of the kernel's parameters."""


class ArrayGuards(NamedTuple):
    """Guards for leaves that are the arrays of one library, and must keep their layouts."""

    reader: LayoutGuard
    have_layouts: Callable[..., bool]
    """Takes the arrays, in the order of `alignments`."""
    alignments: Mapping[int, int]
    """For each array, its address modulo the size of a vector."""
    separations: Sequence[tuple[int, int, int, int]] = ()
    """`(i, j, low, high)`: the arrays may overlap if `low < address j - address i < high`."""


class ViewGuards(NamedTuple):
    """Guards for leaves that are `ArrayView`s of any layout: none is empty, all have the storage
    that the plan's ordering expects, and the `disjoint` ones overlap nothing."""

    views: Sequence[int]
    disjoint: Sequence[int]


class ListGuards(NamedTuple):
    """Finds the table for the leaves that are members of lists, and guards against overlaps."""

    members: Sequence[int]
    placement: Callable[[tuple[int, ...]], Any]
    """Gives the `tables.Placement` for the members' addresses."""
    others: Sequence[tuple[int, int, int, bool]]
    """Each other array, the bounds of its span from its address, and whether it is `Disjoint`."""
    offsets: Mapping[int, int]
    """The leaves that are addresses in the table, with their offsets from its start."""


class LaunchPlan(NamedTuple):
    """Guards, then work, then a result."""

    parameters: Sequence[Guard] = ()
    """One for each parameter of the generated function."""
    constants: Sequence[tuple[Any, Guard]] = ()
    """Values that the plan itself holds, each with its guard."""
    selections: Sequence[tuple[weakref.ref[Selection], Sequence[int]]] = ()
    """Each must be alive and current. Its named arrays become the leaves with these numbers."""
    arrays: ArrayGuards | ViewGuards | None = None
    lists: ListGuards | None = None
    conditions: Sequence[tuple[Callable[[], Any], Any]] = ()
    """Functions of state that only the user's objects know, each with what it must give."""
    shape_guards: Sequence[ShapeGuard] = ()
    """Only on the values of leaves, since the plan fixes the layouts and the geometry."""
    ordering: Ordering | None = None
    allocations: Sequence[tuple[int, Callable[[], Any] | VariableLength]] = ()
    launches: Sequence[PlannedLaunch] = ()
    enqueue: Callable[[Queue], None] | None = None
    """Work other than launches, such as a CUDA graph."""
    result: Any = True
    fallback: Callable[[], Any] | None = None
    """What to call if a guard fails. By default the function then returns `None`."""


def plan_kernel_call(
    guards: ArgumentGuards,
    selection: Selection,
    kernel: LoadedKernel,
    geometry: Geometry,
    leaves: Sequence[Any],
) -> LaunchPlan | None:
    """Plan a launch that has just been made, if the fast path can repeat it."""
    given = [*guards.leaves, *selection.named_arrays]
    # With no array among the arguments, the device would depend on the enclosing stream.
    has_device = min((*kernel.arrays, *kernel.lists), default=len(given)) < len(guards.leaves)
    if not has_device or not selection.is_reusable or kernel.print_log is not None:
        return None
    views = {at: leaves[at] for at in kernel.arrays}
    of_lists = {at + word for at in kernel.lists for word in range(3)}
    numbers = [at for at in range(len(leaves)) if at not in views and at not in of_lists]
    if not all(_packs_alike(given[at], leaves[at]) for at in numbers):
        return None
    values: list[Any] = [
        Region(at, 0, leaf._layout) if at in views else Leaf(at) for at, leaf in enumerate(leaves)
    ]
    for at in kernel.lists:
        values[at], values[at + 2] = 0, leaves[at + 2]
    launch = PlannedLaunch(kernel, kernel.configure(geometry), values)
    arrays = {at: given[at] for at in views}
    if kernel.lists:
        plan = _plan_with_lists(launch, arrays, guards.members, leaves)
    else:
        plan = plan_launches([launch], arrays, views, kernel.disjoint)
    named = range(len(guards.leaves), len(leaves))
    return plan and _with_arguments(plan, guards)._replace(
        selections=[(weakref.ref(selection), named)] if named or selection.is_current else (),
        shape_guards=guards_on_values(selection.shape_guards, leaves, geometry, values),
    )


def _plan_with_lists(
    launch: PlannedLaunch, arrays: Mapping[int, Any], members: Sequence[Any], leaves: Sequence[Any]
) -> LaunchPlan | None:
    from oxide.runtime.launching.tables import expanded

    kernel, leaves = expanded(launch.kernel, leaves)
    numbered, shift = dict(enumerate(members, FIRST_MEMBER)), FIRST_MEMBER - kernel.first_member
    views = {at: leaves[at] for at in arrays} | {at: leaves[at - shift] for at in numbered}
    written = {at + shift for at in kernel.written}
    writes = {at: at in written for at in numbered}
    plan = plan_launches([launch], {**arrays, **numbered}, views, launch.kernel.disjoint, writes)
    if plan is None:
        return None
    tables, layouts = kernel.tables(leaves), {at: leaves[at]._layout for at in arrays}
    others = [(at, one.low, one.high, at in kernel.disjoint) for at, one in layouts.items()]
    offsets = {at + 1: offset for at, offset in tables.offsets.items()}
    return plan._replace(lists=ListGuards([*numbered], tables.at, others, offsets))


def plan_launches(
    launches: Sequence[PlannedLaunch],
    arrays: Mapping[int, Any],
    views: Mapping[int, ArrayView],
    exclusive: Collection[int],
    members: Mapping[int, bool] | None = None,
) -> LaunchPlan | None:
    """Plan launches on regions of one library's arrays. The caller adds where those come from.

    Args:
        arrays: The leaves that are existing arrays.
        views: A view of each of those, and of each allocation.
        exclusive: The leaves that may overlap no other.
        members: Those of `arrays` that are in tables, and whether each is written.
    """
    if (guards := _guard_arrays(arrays, views)) is None:
        return None
    storage = views[min(arrays)]._storage
    for kernel, _, values in launches:
        if kernel.device is not storage.device or kernel.print_log is not None:
            return None
        for region in (values[at] for at in kernel.arrays):
            if type(region) is not Region or not (region.layout or views[region.leaf]).size:
                return None
    members = members or {}
    spans = {at: views[at]._layout for at in arrays if at not in members}
    separations = [
        (i, j, spans[i].low - spans[j].high, spans[i].high - spans[j].low)
        for i in spans
        for j in (spans if i in exclusive else ())
        if j != i
    ]
    written = written_leaves(launches) | {at for at in members if members[at]}
    assert storage.device is not None
    ordering = Ordering(storage.device, {at: at in written for at in arrays})
    if guards.reader.has_current_stream:
        mark = storage.write_marker([arrays[at] for at in arrays if at in written])
        ordering = ordering._replace(library=storage, mark=mark, refusals=guards.reader.refusals)
    guards = guards._replace(separations=separations)
    return LaunchPlan(arrays=guards, ordering=ordering, launches=launches)


def plan_views(kernel: LoadedKernel, library: Storage | None) -> LaunchPlan:
    """Plan any launch on one library's arrays, or Oxide's, from its leaves and configuration."""
    count = len(kernel.params)
    leaves = Guard("items", parts=tuple(Guard("leaf", None, at) for at in range(count)))
    values = [Region(at, 0, None) if at in kernel.arrays else Leaf(at) for at in range(count)]
    uses = {at: at in kernel.written for at in kernel.arrays}
    return LaunchPlan(
        parameters=(leaves, Guard("leaf", None, count)),
        arrays=ViewGuards(kernel.arrays, kernel.disjoint),
        ordering=Ordering(kernel.device, uses, library, slow_mark_if="True"),
        launches=[PlannedLaunch(kernel, Leaf(count), values)],
    )


def plan_bound(device: Device, uses: Uses, stream: Any) -> LaunchPlan | None:
    """Plan work whose arrays never change, and are on a device. The caller adds the work."""
    views = [view for view, _ in uses]
    storages = {view._storage for view in views}
    writes = {at: is_written for at, (_, is_written) in enumerate(uses)}
    ordering = Ordering(device, writes, stream=stream, has_fixed_arrays=True)
    if any(storage.has_current_stream for storage in storages):
        library = storages.pop()
        if stream is not None or storages or library.device is not device:
            return None
        written = [view.owner for view, is_written in uses if is_written]
        ordering = ordering._replace(library=library, mark=library.write_marker(written))
        # Nothing guards these arrays, and a tensor can begin to require grad at any time.
        guards = {layout_guard_for(type(owner)) for owner in written}
        if len(guards) == 1 and (guard := guards.pop()) is not None:
            ordering = ordering._replace(slow_mark_if=guard.has_gradient)
    elif stream == PER_THREAD_STREAM:
        return None
    constants = [(view, Guard("leaf", None, at)) for at, view in enumerate(views)]
    return LaunchPlan(constants=constants, conditions=locations_of(views), ordering=ordering)


def plan_choice(guards: ArgumentGuards, leaves: Sequence[Any], choice: object) -> LaunchPlan | None:
    """Plan no work: only give `choice` for calls with these arguments and array layouts."""
    views = {at: leaf for at, leaf in enumerate(leaves) if type(leaf) is ArrayView}
    arrays = _guard_arrays({at: guards.leaves[at] for at in views}, views) if views else None
    return arrays and _with_arguments(LaunchPlan(arrays=arrays, result=choice), guards)


def written_leaves(launches: Sequence[PlannedLaunch]) -> set[int]:
    """The leaves that these launches write any region of."""
    written = (values[at] for kernel, _, values in launches for at in kernel.written)
    return {region.leaf for region in written if type(region) is Region}


def _with_arguments(plan: LaunchPlan, guards: ArgumentGuards) -> LaunchPlan:
    return plan._replace(
        parameters=(guards.args, guards.kwargs),
        constants=guards.defaults,
        conditions=[(condition, True) for condition in guards.conditions],
    )


def _guard_arrays(arrays: Mapping[int, Any], views: Mapping[int, ArrayView]) -> ArrayGuards | None:
    """`None` unless all are of one library and on one device, and none is empty."""
    reader, *others = {layout_guard_for(type(array)) for array in arrays.values()}
    device = views[min(arrays)].device
    if reader is None or others or device is None:
        return None
    for view in views.values():
        storage = view._storage
        if (
            not view.size
            or storage.device is not device
            or storage.has_current_stream != reader.has_current_stream
        ):
            return None
    alignments = {at: views[at].address % VECTOR_BYTES for at in arrays}
    return ArrayGuards(reader, reader.matcher([*arrays.values()]), alignments)


def _packs_alike(given: Any, leaf: Any) -> bool:
    """Whether packing any number of the class of `given` converts it as it was to make `leaf`."""
    if type(given) is type(leaf):
        return True
    dtype = np.dtype(type(leaf))
    is_number = isinstance(given, int | float | np.integer | np.floating)
    return is_number and dtype.kind != "b" and not needs_encoding(dtype)


def guards_on_values(
    guards: Sequence[ShapeGuard],
    leaves: Sequence[Any],
    geometry: Geometry,
    values: Sequence[Any],
    lengths: Mapping[int, int] | None = None,
) -> list[ShapeGuard]:
    """The guards on those of a launch's `values` that are `Leaf`s, with all else folded in.

    `lengths` has the leaf that is the length of each array of a `VariableLength`, by its position.
    """
    folded = []
    for terms, constant in guards:
        left = []
        for quantity, coefficient in terms:
            kind, leaf, axis = quantity
            if kind in ("grid", "block"):
                constant += coefficient * getattr(geometry, kind)[axis]
            elif kind == "misalignment":
                constant += coefficient * (leaves[leaf].address % VECTOR_BYTES)
            elif kind == "pitch_alignment":
                constant += coefficient * math.gcd(leaves[leaf]._layout.steps[axis], VECTOR_BYTES)
            elif kind == "length" and lengths and leaf in lengths:
                left.append((quantity._replace(kind="value", leaf=lengths[leaf]), coefficient))
            elif kind != "value":
                layout = leaves[leaf]._layout
                constant += coefficient * (layout.shape if kind == "length" else layout.steps)[axis]
            elif type(value := values[leaf]) is Leaf:
                left.append((quantity._replace(leaf=value.leaf), coefficient))
            else:
                constant += coefficient * int(value)
        if left:
            folded.append(ShapeGuard(tuple(left), constant))
    return folded
