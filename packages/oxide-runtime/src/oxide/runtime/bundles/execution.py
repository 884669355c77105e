"""Runs a prebuilt function's schedule on real arrays: staging, memory, launches and results."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam, KernelImage
from oxide.runtime.abi.parameters import ALLOCATION_ALIGNMENT
from oxide.runtime.arrays.copying import copy
from oxide.runtime.arrays.creation import as_result, empty, factory_like, zeros
from oxide.runtime.arrays.device_array import assign
from oxide.runtime.backend import Device
from oxide.runtime.bundles.schedule import (
    Buffer,
    Group,
    Number,
    Region,
    Schedule,
    Step,
    dense_layout,
    inverse,
    order_of,
)
from oxide.runtime.bundles.selection import satisfies
from oxide.runtime.commands import Geometry
from oxide.runtime.errors import AliasError, BundleError, LaunchError
from oxide.runtime.interop.adapters import try_view, view
from oxide.runtime.launching.launch import Launch, Launchable
from oxide.runtime.launching.loaded_kernel import LOADED, load_kernel, start_loading
from oxide.runtime.launching.provider import Selection
from oxide.runtime.launching.routine import Routine
from oxide.runtime.layout import Layout, Shape
from oxide.runtime.storage import Storage
from oxide.runtime.views import ArrayView

_BYTE = np.dtype(np.uint8)
_NOWHERE = Storage(None)

UNUSUAL: Any = object()
"""Nothing has run, and the call must take the general path."""


class PrebuiltImage(Launchable):
    """A kernel that a program has chosen. Its arguments are its leaves."""

    def __init__(self, image: KernelImage) -> None:
        super().__init__()
        self.name, self.image, self._selection = image.name, image, Selection(image)
        self.params = image.params_without_log

    def describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        return None, list(args)

    def select_image(
        self,
        signature: Any,
        leaves: Sequence[Any],
        device: Device,
        geometry: Geometry,
        any_shape: bool,
    ) -> Selection:
        return self._selection


def allocate_like(
    like: ArrayView | None, device: Device, shape: Shape, dtype: Any, zeroed: bool = False
) -> ArrayView:
    """A new array of the library of `like`, or with none a `DeviceArray`."""
    if like is None:
        return view((zeros if zeroed else empty)(shape, dtype, device))
    return view(factory_like(like, shape, dtype, zeroed)())


class _Slot(NamedTuple):
    """A result that is an array: its place among the arguments, stored arrays and allocations."""

    position: int
    is_new: bool = False
    axes: Shape | None = None
    """How to transpose the allocation, which is in C order."""


class Execution:
    """A schedule, for arrays of some forms on a device. The second run records a `Routine`.

    Making it raises if any launch would be refused, so that nothing is left half done.
    """

    def __init__(
        self,
        name: str,
        schedule: Schedule,
        arrays: Sequence[ArrayView],
        device: Device,
        stored_array: Callable[[int, Device, ArrayView | None], ArrayView],
    ) -> None:
        self.schedule, self._name, self._device = schedule, name, device
        self._written = [at for at, buffer in enumerate(schedule.arguments) if buffer.is_written]
        self._staged = [
            at
            for at, (array, buffer) in enumerate(zip(arrays, schedule.arguments, strict=True))
            if not _is_laid_out(array, buffer.layout) or (device.is_gpu and array.device is None)
        ]
        self._stored = [stored_array(at, device, self._like(arrays)) for at in schedule.stored]
        self._stored_owners = [array.owner for array in self._stored]
        given = [*schedule.arguments, *schedule.stored.values()]
        self._places = {buffer: (at, 0) for at, buffer in enumerate(given)}
        """For each buffer, the slot of the array that holds it, and its offset there."""
        self._given, self._steps = len(given), list(schedule.steps)
        self._allocations: list[tuple[Shape, Any, bool]] = []
        self._result = self._place_result(schedule.result, {})
        self._results = len(self._allocations)
        self._place_temporaries()
        images = {step.kernel.image: None for step in self._steps if step.kernel is not None}
        for image in [each for each in images if (id(each), device) not in LOADED][1:]:
            start_loading(image, device)
        for kernel, geometry, operands in self._steps:
            if kernel is not None and geometry is not None:
                load_kernel(kernel.image, device).configure(geometry)
                _check_operands(kernel, operands)
        self._runs = itertools.count()
        self._routine: Routine | None = None

    def _like(self, arrays: Sequence[ArrayView]) -> ArrayView | None:
        """The array whose library allocates. Its allocator knows that library's streams."""
        return next((each for each in arrays if each.device or not self._device.is_gpu), None)

    def _allocate(self, buffer: Buffer, shape: Shape, dtype: Any) -> None:
        self._places[buffer] = self._given + len(self._allocations), 0
        self._allocations.append((shape, dtype, buffer.zeroed))

    def _place_result(self, result: Any, known: dict[Region, _Slot]) -> Any:
        """Each array of the result is a whole argument, or else an allocation of its own."""
        if type(result) is Group:
            return result._replace(parts=[self._place_result(part, known) for part in result.parts])
        if type(result) is not Region:
            return result
        if result not in known:
            buffer, offset, layout = result
            if (
                buffer in self.schedule.arguments
                and not offset
                and layout.is_equivalent(buffer.layout)
            ):
                return _Slot(self._places[buffer][0])
            order = order_of(layout)
            dense = dense_layout(layout.dtype, layout.shape, order)
            is_whole = layout.is_equivalent(dense) and dense.nbytes == buffer.layout.nbytes
            if buffer in self._places or not is_whole:
                buffer = Buffer(dense)
                self._steps.append(Step(None, None, [Region(buffer, 0, dense), result]))
            self._allocate(buffer, tuple(dense.shape[axis] for axis in order), dense.dtype)
            axes = None if order == tuple(sorted(order)) else inverse(order)
            known[result] = _Slot(self._places[buffer][0], True, axes)
        return known[result]

    def _place_temporaries(self) -> None:
        """They share one allocation, in which those that are never live together overlap."""
        shared = []
        for buffer in self.schedule.allocations:
            if buffer not in self._places and buffer.last_use >= 0:
                if buffer.zeroed:
                    self._allocate(buffer, (buffer.layout.nbytes,), _BYTE)
                else:
                    shared.append(buffer)
        slot, total = self._given + len(self._allocations), 0
        live: list[tuple[int, int, int]] = []
        for buffer in sorted(shared, key=lambda buffer: buffer.first_use):
            size = buffer.layout.nbytes + -buffer.layout.nbytes % ALLOCATION_ALIGNMENT
            live, start = sorted(each for each in live if each[2] >= buffer.first_use), 0
            for low, high, _ in live:
                if start + size <= low:
                    break
                start = max(start, high)
            live.append((start, start + size, buffer.last_use))
            self._places[buffer], total = (slot, start), max(total, start + size)
        if shared:
            self._allocations.append(((total,), _BYTE, False))

    def repeat_if_usual(self, arrays: Sequence[Any], numbers: list[Any]) -> Any:
        """Do the work by the routine's fast path, on the caller's own arrays, or give `UNUSUAL`."""
        given, routine = [*arrays, *self._stored_owners], self._routine
        made = None if routine is None else routine.repeat_if_usual([*given, *numbers])
        return UNUSUAL if made is None else _built(self._result, given + made, numbers, None)

    def run(self, arrays: list[ArrayView], numbers: list[Any]) -> Any:
        """Do the work, and give the function's result."""
        result = self.repeat_if_usual([array.owner for array in arrays], numbers)
        if result is not UNUSUAL:
            return result
        self._check_access(arrays)
        given, routine = [*arrays, *self._stored], self._routine
        made = routine.repeat([*given, *numbers]) if routine else self._run_anew(given, numbers)
        first = arrays[0] if arrays else None
        if first is not None and first.device is None and self._device.is_gpu:
            made[: self._results] = [_copy_like(first, each) for each in made[: self._results]]
        return _built(self._result, [*map(_owner_if_whole, given), *made], numbers, first)

    def _check_access(self, arrays: Sequence[ArrayView]) -> None:
        for at in self._written:
            array = arrays[at]
            subject = f"function {self._name} writes an argument of shape {array.shape}"
            if array.readonly:
                raise LaunchError(f"{subject}, which is read-only")
            others = (*arrays[:at], *arrays[at + 1 :])
            if array.overlaps_itself or any(map(array.overlaps, others)):
                raise AliasError(f"{subject}, which overlaps itself or another argument")

    def _run_anew(self, given: list[ArrayView], numbers: list[Any]) -> list[Any]:
        device, like = self._device, self._like(given[: len(self.schedule.arguments)])
        is_usual = given and not self._staged and all(array.device for array in given)
        if next(self._runs) and is_usual:
            routine = Routine([*map(_owner_if_whole, given)], numbers=numbers)
            made = [routine.empty(*each) for each in self._allocations]
            self._perform(routine.views, routine.numbers, routine.launch, routine.copy)
            routine.finish()
            self._routine = routine
            return [array.owner for array in made]

        allocate, slots = partial(allocate_like, like, device), list(given)
        for at in self._staged:
            layout = self.schedule.arguments[at].layout
            slots[at] = allocate(layout.shape, layout.dtype)._with(layout)
            copy(slots[at], given[at])
        made = [allocate(*each) for each in self._allocations]
        self._perform(slots + made, numbers, lambda launch, *args: launch(*args), assign)
        for at in self._staged:
            if at in self._written:
                copy(given[at], slots[at])
        return [array.owner for array in made]

    def _perform(
        self,
        slots: Sequence[ArrayView],
        numbers: Sequence[Any],
        launch: Callable[..., None],
        copy: Callable[..., None],
    ) -> None:
        def value(operand: Any) -> Any:
            if type(operand) is not Region:
                return numbers[operand.position] if type(operand) is Number else operand
            slot, start = self._places[operand.buffer]
            whole = slots[slot]
            address = whole.address + start + operand.offset
            return ArrayView(address, operand.layout, whole._storage, whole.owner)

        has_device = any(array.device for array in slots)
        for kernel, geometry, operands in self._steps:
            if kernel is None or geometry is None:
                copy(*map(value, operands))
            else:
                is_placed = has_device and Region in map(type, operands)
                device = None if is_placed else self._device
                launch(Launch(kernel, geometry, None, device), *map(value, operands))


def _built(result: Any, slots: list[Any], numbers: Sequence[Any], first: ArrayView | None) -> Any:
    """With `first`, new arrays are given as its library would give them."""
    if type(result) is Group:
        return result.make([_built(part, slots, numbers, first) for part in result.parts])
    if type(result) is not _Slot:
        return numbers[result.position] if type(result) is Number else result
    array = slots[result.position]
    if result.axes is not None:
        array = getattr(array, "permute", array.transpose)(result.axes)
    return as_result(array, first) if first and result.is_new else array


def _copy_like(host: ArrayView, array: Any) -> Any:
    made = factory_like(host, tuple(array.shape), view(array).dtype, zeroed=False)()
    copy(made, array)
    return made


def _is_laid_out(array: ArrayView, layout: Layout) -> bool:
    return array._layout.is_equivalent(layout) and not array.address % VECTOR_BYTES


def _owner_if_whole(array: ArrayView) -> Any:
    whole = try_view(array.owner)
    return (
        array.owner
        if whole and (whole.address, whole.form) == (array.address, array.form)
        else array
    )


def _check_operands(kernel: PrebuiltImage, operands: Sequence[Any]) -> None:
    for param, operand in zip(kernel.params, operands, strict=True):
        if type(param) is ArrayParam:
            array, spec = ArrayView(operand.offset, operand.layout, _NOWHERE, None), param.spec
            if (array.dtype, array.ndim) != (spec.dtype, spec.ndim) or not satisfies(array, spec):
                raise BundleError(f"kernel {kernel.name} was not built for its `{param.name}`")
