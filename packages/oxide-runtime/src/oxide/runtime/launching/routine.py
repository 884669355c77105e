"""Several launches and allocations, recorded on some arrays and repeated on others like them."""

import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from oxide.runtime.abi import ShapeGuard
from oxide.runtime.abi.dtypes import as_dtype
from oxide.runtime.arrays.creation import factory_like, vector_factory_like
from oxide.runtime.arrays.device_array import assign
from oxide.runtime.calls.guards import Guard
from oxide.runtime.calls.numbers import in_range, number_type
from oxide.runtime.commands import Geometry
from oxide.runtime.interop.adapters import view
from oxide.runtime.interop.dynamo import untraced
from oxide.runtime.launching.fast_path import compile_plan, compile_shape_guards
from oxide.runtime.launching.launch import Launch, device_of
from oxide.runtime.launching.plan import (
    ALLOCATIONS,
    LaunchPlan,
    Leaf,
    PlannedLaunch,
    Region,
    VariableLength,
    guards_on_values,
    plan_launches,
    written_leaves,
)
from oxide.runtime.launching.prepared import PreparedLaunch
from oxide.runtime.launching.provider import Selection
from oxide.runtime.layout import ShapeLike, as_shape
from oxide.runtime.views import ArrayView


class _Variable:
    """Stands for one of a routine's numbers. No kernel takes it, so none can get a stale value."""

    leaf: int

    def __new__(cls, leaf: int) -> "_Variable":
        variable = super().__new__(cls)
        variable.leaf = leaf
        return variable


class Routine:
    """What a function does with its arrays, to do again without the function's own host time.

    Call `empty` and `launch` to do the work once, on `views`. Everything but the arrays and
    `numbers` is then fixed, as by `Launch.prepare`. A finished routine keeps no array alive.

    By default, what the kernels reach by name is a snapshot. With `follow_names`, the routine
    reads such arrays afresh, and is not repeated once a name has changed.

    Attributes:
        views: Of the arrays given, and then of those from `empty`.
        numbers: Stand-ins for the numbers given, to pass to `launch` as they are or in tuples.
        repeat_if_usual: A quicker `repeat`, which gives `None` for whatever is unusual. That
            includes other forms, a written array that overlaps another, and a change in whether
            a tensor requires grad. Some of the work may then have been done.

    Raises:
        ValueError: There is no array, or one is on the host.
        TypeError: A number is not an `int`, a `float`, or one of NumPy's integers or real floats.
    """

    def __init__(
        self, arrays: Sequence[Any], *, numbers: Sequence[Any] = (), follow_names: bool = False
    ) -> None:
        views = [*map(view, arrays)]
        if not views or any(each.device is None for each in views):
            raise ValueError("a routine needs arrays that are on a device")
        for cls in map(type, numbers):
            if (kind := number_type(cls)) is None or kind.family in ("bool", "complex"):
                raise TypeError(f"a routine's numbers are integers and real floats, not {cls}")
        # Their leaves are negative, and so apart from the arrays'.
        self._numbers = {~at: in_range(number) for at, number in enumerate(numbers)}
        self.numbers: list[Any] = [*map(_Variable, self._numbers)]
        self._value_guards: list[ShapeGuard] = []
        # A view is traced to its array by its owner, so no two arrays may share one.
        self.views: list[ArrayView] = []
        for each in views:
            is_taken = any(each.owner is earlier.owner for earlier in self.views)
            owner = each._with(each._layout) if is_taken else each.owner
            self.views.append(ArrayView(each.address, each._layout, each._storage, owner))
        self.repeat_if_usual: Callable[[Sequence[Any]], list[Any] | None] = _decline
        self._arrays, self._follows_names = list(arrays), follow_names
        self._forms = [each.form for each in views]
        # The plan's leaves are the arrays given, then allocations and named arrays as they come.
        self._leaves = list(self.views)
        self._allocations: list[tuple[int, Callable[[], Any] | VariableLength]] = []
        self._lengths: dict[int, int] = {}
        """For each allocation whose length is one of the numbers, that number's leaf."""
        self._selections: list[tuple[weakref.ref[Selection], Sequence[int]]] = []
        self._named_forms: dict[int, Hashable] = {}
        self._steps: list[tuple[list[Any], Callable[[list[Any]], None]]] = []
        self._launches: list[PlannedLaunch] = []
        self._is_plannable = True

    def empty(self, shape: ShapeLike, dtype: DTypeLike, zeroed: bool = False) -> ArrayView:
        """Allocate as `empty_like` or `zeros_like` of the first array does.

        `shape` may be one of `numbers` that is an `int`, unless the array is `zeroed`. Launches
        must then take the array whole, and its length may change as long as its `spec` does not.
        """
        allocate: Callable[[], Any] | VariableLength
        if isinstance(shape, _Variable):
            if zeroed or type(length := self._numbers[shape.leaf]) is not int:
                raise ValueError("a length that varies must be an `int`, of an array not `zeroed`")
            make = vector_factory_like(self.views[0], as_dtype(dtype))
            made = view(make(length))
            allocate = VariableLength(shape.leaf, make, made._layout)
            self._lengths[len(self._leaves)] = shape.leaf
        else:
            allocate = factory_like(self.views[0], as_shape(shape), as_dtype(dtype), zeroed)
            made = view(allocate())
        self._allocations.append((len(self._leaves), allocate))
        self._leaves.append(made)
        self.views.append(made)
        return made

    def compile(self, launch: Launch, *args: Any) -> None:
        """Compile what `launch` would with these arguments, and run nothing.

        A GPU's driver assembles the code on another core, while the caller compiles the next.
        """
        marks: list[tuple[Any, int]] = []
        signature, leaves = launch._kernel.describe_call(self._marked(args, marks), {})
        numbers = {id(mark): self._numbers[leaf] for mark, leaf in marks}
        leaves = [numbers.get(id(leaf), leaf) for leaf in leaves]
        if not launch._geometry.is_empty:
            device = launch._device or device_of(leaves)
            launch._select(signature, leaves, device, not self._follows_names)

    def launch(self, launch: Launch, *args: Any) -> None:
        """Launch with arguments whose arrays are `views` or views of those; else `ValueError`."""
        marks: list[tuple[Any, int]] = []
        signature, leaves = launch._kernel.describe_call(self._marked(args, marks), {})
        if launch._geometry.is_empty:
            return
        values = [self._region(leaf) if type(leaf) is ArrayView else leaf for leaf in leaves]
        for mark, leaf in marks:
            place = next((at for at, each in enumerate(leaves) if each is mark), None)
            if place is None:
                raise ValueError("a kernel must take a routine's number at run time, unconverted")
            leaves[place], values[place] = self._numbers[leaf], Leaf(leaf)
        is_snapshot, count = not self._follows_names, len(leaves)
        # One that follows names stands for direct calls, and so takes the image that they do.
        selection, prepared = launch._prepare(signature, leaves, is_snapshot, is_snapshot)
        prepared.run(leaves)
        whole = [(at, x) for at, x in enumerate(values) if type(x) is Region and x.layout is None]
        lengths = {at: self._lengths[region.leaf] for at, region in whole}
        guards = guards_on_values(selection.shape_guards, leaves, launch._geometry, values, lengths)
        self._value_guards += guards
        named = leaves[count:]
        values += named if is_snapshot else self._follow(selection, named)
        run = prepared.run
        if guards:
            holds = compile_shape_guards(selection.shape_guards, True)
            # Without its checks of named arrays, which may keep one of the routine's alive.
            bare = Launch(launch._kernel, launch._geometry, launch._stream, launch._device)
            run = partial(_run_guarded, prepared, holds, bare, signature, count)
        self._steps.append((values, run))
        self._launches.append(PlannedLaunch(prepared.kernel, prepared.config, values))
        self._is_plannable &= launch._stream is None and launch._device is None
        self._is_plannable &= prepared.kernel.print_log is None

    def copy(self, target: ArrayView, source: Any) -> None:
        """Assign a view or a number to a view, as `launch` takes them.

        `repeat_if_usual` then always declines.
        """
        value = self._region(source) if type(source) is ArrayView else source
        if type(source) is _Variable:
            value, source = Leaf(source.leaf), self._numbers[source.leaf]
        self._steps.append(([self._region(target), value], _copy))
        self._is_plannable = False
        _copy([target, source])

    def finish(self) -> None:
        """End the recording, and let go of its arrays."""
        if self._arrays and (plan := self._plan()) is not None:
            self.repeat_if_usual = untraced(compile_plan(plan))
        self._arrays, self.views, self._leaves = [], [], []

    def named_arrays(self) -> list[ArrayView] | None:
        """The arrays that the kernels reach by name, or `None` if the routine is out of date.

        Without `follow_names`, the list is always empty.
        """
        arrays = self._current_named_arrays()
        if arrays is None:
            return None
        # A name's guard lets an array change its lengths in place, but a recording does not.
        views = [*map(view, arrays.values())]
        return views if [each.form for each in views] == [*self._named_forms.values()] else None

    def repeat(self, arrays: Sequence[Any]) -> list[Any]:
        """Do the work on other arrays, and return those that it has allocated.

        Any numbers follow the arrays. Raises `ValueError` if the arrays' forms or the numbers'
        types are not the first ones', or the routine is out of date.
        """
        count = len(arrays) - len(self._numbers)
        leaves: dict[int, Any] = dict(enumerate(map(view, arrays[:count])))
        if [each.form for each in leaves.values()] != self._forms:
            raise ValueError("the arrays differ in form from those of the routine's recording")
        for (leaf, first), number in zip(self._numbers.items(), arrays[count:], strict=True):
            if type(number) is not type(first):
                raise ValueError("the numbers differ in type from those of the routine's recording")
            leaves[leaf] = in_range(number)
        if self._selections:
            if (named := self.named_arrays()) is None:
                raise ValueError("a name that the routine's kernels read has changed")
            leaves.update(zip(self._named_forms, named, strict=True))
        made = []
        for leaf, allocate in self._allocations:
            if isinstance(allocate, VariableLength):
                made.append(allocate.allocate(leaves[allocate.leaf]))
                if view(made[-1])._layout.specs != allocate.first.specs:
                    raise ValueError("an array of this length needs other kernels than the first")
            else:
                made.append(allocate())
            leaves[leaf] = view(made[-1])
        for values, run in self._steps:
            run([_value_of(value, leaves) for value in values])
        return made

    def _marked(self, value: Any, marks: list[tuple[Any, int]]) -> Any:
        """`value` with a new number for each stand-in, by whose identity its leaf is found."""
        if type(value) is _Variable and value in self.numbers:
            cls = type(self._numbers[value.leaf])
            # Small `int`s are shared.
            mark = cls(2**32 + len(marks)) if cls in (int, float) else np.zeros(1, cls)[0]
            marks.append((mark, value.leaf))
            return mark
        if not (self.numbers and isinstance(value, tuple)):
            return value
        items = [self._marked(item, marks) for item in value]
        return value if all(map(operator.is_, items, value)) else tuple.__new__(type(value), items)

    def _region(self, part: ArrayView) -> Region:
        for leaf, whole in enumerate(self._leaves):
            if whole.owner is part.owner and leaf not in self._named_forms:
                if leaf not in self._lengths:
                    return Region(leaf, part.address - whole.address, part._layout)
                if part.address != whole.address or not part._layout.is_equivalent(whole._layout):
                    raise ValueError(
                        "a routine takes only the whole of an array whose length varies"
                    )
                return Region(leaf, 0, None)
        raise ValueError("a routine launches only on its own `views`, and on views of those")

    def _follow(self, selection: Selection, named: Sequence[ArrayView]) -> list[Region]:
        """Make each array that a kernel reaches by name a leaf."""
        leaves = dict(enumerate(named, len(self._leaves)))
        self._leaves += named
        self._named_forms |= {leaf: each.form for leaf, each in leaves.items()}
        # Weakly, since a selection holds its arrays even once their names are rebound.
        if named or selection.is_current is not None:
            self._selections.append((weakref.ref(selection), [*leaves]))
        return [Region(leaf, 0, each._layout) for leaf, each in leaves.items()]

    def _current_named_arrays(self) -> dict[int, Any] | None:
        arrays: dict[int, Any] = {}
        for reference, leaves in self._selections:
            selection = reference()
            if selection is None or not selection.is_reusable:
                return None
            if selection.is_current is not None and not selection.is_current():
                return None
            arrays.update(zip(leaves, selection.named_arrays, strict=True))
        return arrays

    def _plan(self) -> LaunchPlan | None:
        named = self._current_named_arrays()
        if named is None or self.named_arrays() is None or not self._is_plannable:
            return None
        launches = self._launches
        arrays, views = dict(enumerate(self._arrays)) | named, dict(enumerate(self._leaves))
        plan = plan_launches(launches, arrays, views, written_leaves(launches))
        items = *enumerate(self._arrays), *self._numbers.items()
        given = (Guard("leaf", type(item), leaf) for leaf, item in items)
        return plan and plan._replace(
            parameters=[Guard("items", parts=tuple(given))],
            selections=self._selections,
            shape_guards=self._value_guards,
            allocations=self._allocations,
            result=ALLOCATIONS,
        )


def _copy(operands: list[Any]) -> None:
    assign(*operands)


@untraced
def _decline(arrays: Sequence[Any]) -> None:
    return None


def _run_guarded(
    prepared: PreparedLaunch,
    holds: Callable[[Sequence[Any], Geometry], bool],
    launch: Launch,
    signature: Any,
    count: int,
    leaves: list[Any],
) -> None:
    """Numbers that fail a shape guard take the build that a direct call would."""
    if not holds(leaves, launch._geometry):
        del leaves[count:]
        prepared = launch._prepare(signature, leaves, False, False)[1]
    prepared.run(leaves)


def _value_of(value: Any, leaves: Mapping[int, Any]) -> Any:
    if type(value) is not Region:
        return leaves[value.leaf] if type(value) is Leaf else value
    whole = leaves[value.leaf]
    if value.layout is None:
        return whole
    return ArrayView(whole.address + value.offset, value.layout, whole._storage, whole.owner)
