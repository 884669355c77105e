"""The call frame: what every library function does around its kernels.

`call` runs all the steps. `variants` and `plan_call` stop it early, so that nothing runs.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import oxide.runtime as rt
from oxide.kernels.dispatch import plan_cache
from oxide.kernels.dispatch.dtypes import DType, DTypeCheck, require_real
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import (
    as_scalars,
    operand,
    output,
    require_no_gradient,
)
from oxide.kernels.dispatch.plan import (
    Allocator,
    Candidates,
    KernelCall,
    Pack,
    Plan,
    Planner,
    Variant,
    asking_for,
    is_same,
)

T = TypeVar("T")
Views = Sequence[rt.ArrayView]

_SURELY_NARROW = 2**30
"""A 1-d array of fewer real numbers has the `spec` of any other."""
_LIST_VARIANTS: Any = object()
_DRY_RUN: ContextVar[Plan | None] = ContextVar("dry_run", default=None)


class Outputs(tuple[Any, ...]):
    """An `out` of several arrays. The planner gets a tuple of their dtypes."""


class _Listed(BaseException):
    """Carries the variants' names past whatever the library function does with its result."""


def variants(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[str, ...]:
    """The names that `variant=` may take in `function(*args, **kwargs)`, with the default first.

    Nothing runs. Raises as that call does. The names may change between releases.
    """
    try:
        function(*args, **kwargs, variant=_LIST_VARIANTS)
    except _Listed as listed:
        return listed.args
    raise TypeError(f"{function!r} does not pass `variant` to a function of the library")


def plan_call(
    device: rt.DeviceInfo, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Plan, Any]:
    """Plan `function(*args, **kwargs)` for `device`, which need not be present, and run nothing.

    `function` is a library function, or calls any number of them. Its arrays may be placeholders.
    Gives one plan for all of the calls, and the function's result, whose arrays are placeholders.
    """
    plan = Plan(device)
    token = _DRY_RUN.set(plan)
    try:
        return plan, function(*args, **kwargs)
    finally:
        _DRY_RUN.reset(token)


def is_dry_run() -> bool:
    """Whether `plan_call` is running the caller, whose arrays then have no values."""
    return _DRY_RUN.get() is not None


def new_output(shape: Shape, dtype: DType, device: rt.Device | str | None) -> Any:
    """An array to pass as the `out` of a call that has no input."""
    return (
        rt.empty(shape, dtype, device) if _DRY_RUN.get() is None else rt.placeholder(shape, dtype)
    )


def call(
    planner: Planner,
    arrays: Mapping[str, Any],
    out: Any,
    variant: str | None,
    *options: Any,
    custom: tuple[Any, ...] = (),
    cooperative: bool = False,
    numbers: Sequence[Any] = (),
    require: DTypeCheck = require_real,
    length: int | None = None,
) -> Any:
    """Run a library call, and give `out`, or the outputs as the planner packs them.

    Args:
        arrays: The inputs, by the names that error messages give them. With none, `out` is needed.
        options: For the planner, and part of the plan cache's key: equal ones must mean the same.
        custom: Options for which `==` is not enough, such as a user's functions and numbers.
        cooperative: The grid must be resident all at once. The planner's `sm_count` is then the
            number of SMs that the stream can use, which is lower in a green context.
        numbers: Integers and floats that only kernels see, as `Plan.numbers`. They may change from
            call to call with no new plan, so only their types are in the key.
        require: Checks the dtype of each array that is not of a real one.
        length: Of each 1-d output, of real numbers, of a call with no `out`. It may change with no
            new plan. So the planner gives an upper bound as that shape, and its variants see only
            the bound. Their kernels must take such an output whole, and read its length.
    """
    raw, is_several = [*arrays.values()], type(out) is Outputs
    places = () if out is None else plan_cache.places_in(raw, out if is_several else (out,))
    key: Hashable = planner, variant, places, is_several, options
    if length is not None:
        # Kernels are compiled apart for arrays that are empty, or too long for 32-bit offsets.
        kind = length > 0 if length < _SURELY_NARROW else rt.placeholder(length, bool).spec
        key, numbers = (key, kind), [*numbers, length]
    if numbers:
        key = key, *map(type, numbers)
    captured: Sequence[Any] | None = None
    if custom:
        key, captured = plan_cache.key_with_functions(key, custom, raw)
    dry_run, is_traced = _DRY_RUN.get(), rt.symbolic.is_tracing()
    if dry_run is None and not is_traced:
        result = plan_cache.run_fast_path(key, raw, numbers, bool(custom))
        if result is not None:
            return result if out is None else out

    frame = _Frame(arrays, out, raw, places, numbers, key is not None, captured, require, length)
    lookup, replayed = None, None
    made: Sequence[Any]
    if dry_run is None and not is_traced and frame.is_cacheable():
        lookup = plan_cache.Lookup(
            key, raw, numbers, frame.views, frame.outs, captured, cooperative
        )
        replayed = lookup.replay()
    if replayed is not None:
        made, pack = replayed
    elif dry_run is not None:
        selection = frame.select(dry_run.device, planner, options + as_scalars(custom), variant)
        made, pack = frame.append(selection, dry_run), selection.candidates.pack
    elif is_traced:
        work = partial(frame.record, planner, options + as_scalars(custom), variant)
        key = key and (key, *numbers)
        made, pack = rt.symbolic.subroutine(work, key, frame.views, any_shape=not custom)
    else:
        device = frame.device()
        info = device.info
        if cooperative:
            info = replace(info, sm_count=rt.multiprocessors(*frame.operands, device=device))
        selection = frame.select(info, planner, options + as_scalars(custom), variant)
        made, pack = frame.run(selection, device, lookup), selection.candidates.pack
    if out is not None:
        return out
    return pack([rt.as_result(array, frame.inputs[0]) for array in made])


class _Selection(NamedTuple):
    """The variant that a call will use, with what its planner said."""

    device: rt.DeviceInfo
    candidates: Candidates
    variant: Variant
    has_bounds: bool
    """The call has a `length`, of which the planner has given only an upper bound."""

    def outputs(self, length: Any) -> list[tuple[Any, DType]]:
        """The shape and the dtype of each output to allocate."""
        return [
            (length if self.has_bounds and len(shape) == 1 else shape, dtype)
            for shape, dtype in self.candidates.outputs
        ]

    def must_stage(self, inputs: Views, outputs: Views) -> bool:
        """Whether the outputs go through workspace: to be converted, or to spare an input."""
        found = self.candidates
        in_place = len(inputs) if found.is_elementwise else int(found.in_place)
        for out, (_, dtype) in zip(outputs, found.outputs, strict=True):
            if out.dtype != dtype:
                return True
            for place, x in enumerate(inputs):
                if out.overlaps(x) and (place >= in_place or not is_same(out, x)):
                    return True
        return False

    def launches(
        self,
        inputs: Views,
        outputs: Views,
        numbers: Sequence[Any],
        staged: bool,
        allocate: Allocator,
    ) -> list[KernelCall]:
        """Plan for these arrays' layouts, and bind the plan to them."""
        if not any(view.size for view in outputs):
            return []
        plan, arrays = Plan(self.device, numbers), [*inputs, *outputs]
        placeholders = [*map(rt.placeholder_like, arrays)]
        if self.has_bounds:
            placeholders[len(inputs) :] = itertools.starmap(rt.placeholder, self.candidates.outputs)
        if staged:
            pairs = [*zip(placeholders[len(inputs) :], self.candidates.outputs, strict=True)]
            stages = [plan.workspace(out.shape, dtype) for out, (_, dtype) in pairs]
            self.variant(plan, *placeholders[: len(inputs)], *stages)
            for stage, (out, _) in zip(stages, pairs, strict=True):
                plan.copy(stage, out)
        else:
            self.variant(plan, *placeholders)
        return plan.bind(placeholders, arrays, allocate)


class _Frame:
    """The checked arrays of one call, and the steps that depend on where they lie.

    Attributes:
        operands: The inputs, and then those arrays of `out` that are not among them.
        outs: The arrays of `out`, if it is given.
        views: The operands, and then the arrays that a user's function captures.
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        out: Any,
        raw: Sequence[Any],
        places: Sequence[int],
        numbers: Sequence[Any],
        knows_captures: bool,
        captured: Sequence[Any] | None,
        require: DTypeCheck,
        length: int | None,
    ) -> None:
        self._length = length
        self.inputs = [operand(array, name, require) for name, array in arrays.items()]
        outs = {place: output(raw[place], require) for place in places}
        self.operands = [*self.inputs, *(outs[at] for at in outs if at >= len(self.inputs))]
        self.outs = [self.operands[place] for place in places]
        self._places, self._numbers, self._is_several = places, numbers, type(out) is Outputs
        if self._is_several and not places:
            raise ValueError("`out` is an empty tuple")
        if any(a.overlaps(b) for a, b in itertools.combinations(self.outs, 2)):
            raise ValueError("the arrays of `out` share memory")
        self.views = [*self.operands, *map(rt.view, raw[len(self.operands) :])]
        for view in self.views[len(self.operands) :]:
            require_no_gradient(view)
        self._names, self._has_functions = [*arrays, *["out"] * len(outs)], captured is not None
        # What a function captures must keep its values until the whole output has been computed.
        self._captures_out = any(
            not knows_captures or any(map(each.overlaps, map(rt.view, captured or ())))
            for each in self.outs
        )

    def is_cacheable(self) -> bool:
        return not plan_cache.overlaps_others(self.outs, self.inputs)

    def device(self) -> rt.Device:
        """Where the call runs. Host arrays go to any device, and all CPU devices share memory."""
        places = [view.device for view in self.operands]
        device = next(filter(None, places), None) or rt.current_device()
        for name, place in zip(self._names, places, strict=False):
            if place is not None and place is not device and (device.is_gpu or place.is_gpu):
                raise rt.LaunchError(f"`{name}` is on {place}, but another array is on {device}")
        return device

    def select(
        self, device: rt.DeviceInfo, planner: Planner, options: tuple[Any, ...], name: str | None
    ) -> _Selection:
        dtypes = tuple(out.dtype for out in self.outs)
        wanted = dtypes if self._is_several else dtypes[0] if dtypes else None
        candidates = planner(device, [*map(rt.placeholder_like, self.inputs)], wanted, *options)
        for out, (shape, _) in zip(self.outs, candidates.outputs, strict=False):
            if out.shape != self.outs[0].shape:
                raise ValueError(f"`out` has arrays of shapes {self.outs[0].shape} and {out.shape}")
            if out.shape != shape and not (candidates.is_elementwise and _fills(shape, out.shape)):
                raise ValueError(f"`out` has shape {out.shape}, but the result has shape {shape}")
        return _Selection(
            device, candidates, chosen(candidates.variants, name), self._length is not None
        )

    def append(self, selection: _Selection, plan: Plan) -> list[Any]:
        """Append the call to a dry run's `plan`, and give placeholders for its outputs."""
        outputs = self.outs or [rt.placeholder(*each) for each in selection.outputs(self._length)]
        staged = self._captures_out or selection.must_stage(self.inputs, outputs)
        plan.launches += selection.launches(
            self.inputs, outputs, self._numbers, staged, plan.workspace
        )
        return outputs

    def record(
        self, planner: Planner, options: tuple[Any, ...], name: str | None
    ) -> tuple[list[Any], Pack]:
        """Plan and launch while `ox.build` traces the call, and give the new outputs."""
        device = rt.current_device()
        with asking_for(name):
            selection = self.select(device.info, planner, options, name)
        allocate = _allocator(device, None, None)
        outputs = self.outs or [allocate(*each, False) for each in selection.candidates.outputs]
        staged = self._captures_out or selection.must_stage(self.inputs, outputs)
        for launch, args in selection.launches(
            self.inputs, outputs, self._numbers, staged, allocate
        ):
            launch(*args)
        return [] if self.outs else outputs, selection.candidates.pack

    def run(
        self, selection: _Selection, device: rt.Device, lookup: plan_cache.Lookup | None
    ) -> list[Any]:
        """Launch, store the plan if the cache wants it, and give the new outputs."""
        routine = None if lookup is None else lookup.recorder()
        operands = self.operands if routine is None else routine.views
        inputs, outputs = operands[: len(self.inputs)], [operands[at] for at in self._places]
        allocate = _allocator(device, inputs[0] if inputs else None, routine)
        length = routine.numbers[-1] if routine and selection.has_bounds else self._length
        outputs = outputs or [allocate(*each, False) for each in selection.outputs(length)]
        made = [] if self.outs else [view.owner for view in outputs]
        try:
            self._launch(selection, device, inputs, outputs, routine, self._captures_out)
        except rt.AliasError:
            if not (self._has_functions and self.outs) or self._captures_out:
                raise
            # The user's function reads `out` through a global name. That shows only once its
            # kernel has been compiled, but no earlier launch writes `out`.
            self._launch(selection, device, inputs, outputs, None, True)
        else:
            if lookup is not None and routine is not None:
                lookup.store(routine, len(made), selection.candidates.pack)
        return made

    def _launch(
        self,
        selection: _Selection,
        device: rt.Device,
        inputs: Views,
        outputs: Views,
        routine: rt.Routine | None,
        staged: bool,
    ) -> None:
        written = outputs
        if device.is_gpu:
            # Host arrays cross once, where each launch by itself would copy them there and back.
            inputs = [view if view.device else on_device(view, device, True) for view in inputs]
            written = [view if view.device else on_device(view, device, False) for view in outputs]
        staged = staged or selection.must_stage(inputs, written)
        like = next((view for view in [*inputs, *written] if view.device), None)
        allocate = _allocator(device, like, routine)
        numbers = self._numbers if routine is None else routine.numbers
        launches = selection.launches(inputs, written, numbers, staged, allocate)
        if routine is not None and device.is_gpu and len(launches) > 1:
            for launch, args in launches:
                routine.compile(launch, *args)
        for launch, args in launches:
            if self._has_functions:
                launch = launch.checking_named(require_no_gradient)
                for out in written if self.outs and not staged else ():
                    launch = launch.apart_from(out)
            if routine is None:
                launch(*args)
            else:
                routine.launch(launch, *args)
        for host, copy in zip(outputs, written, strict=True):
            if copy is not host:
                rt.copy(host, copy)


def _fills(shape: Shape, whole: Shape) -> bool:
    """Whether `shape` broadcasts to `whole`."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(length in (1, wanted) for length, wanted in pairs)


def chosen(known: Mapping[str, T], name: str | None) -> T:
    """The variant that a call has named, or else the first."""
    if name is _LIST_VARIANTS:
        raise _Listed(*known)
    if name is None:
        return next(iter(known.values()))
    if name not in known:
        raise ValueError(
            f"there is no variant {name!r} for these arguments; choose from {list(known)}"
        )
    return known[name]


def _allocator(
    device: rt.Device, like: rt.ArrayView | None, routine: rt.Routine | None
) -> Allocator:
    """It uses the library that `like` is from, whose allocator knows its streams and graphs."""

    def allocate(shape: Shape, dtype: DType, zeroed: bool) -> rt.ArrayView:
        if like is None:
            return rt.view((rt.zeros if zeroed else rt.empty)(shape, dtype, device))
        return rt.view((rt.zeros_like if zeroed else rt.empty_like)(like, shape, dtype))

    return allocate if routine is None else routine.empty


def on_device(host: rt.ArrayView, device: rt.Device, upload: bool) -> rt.ArrayView:
    """Device memory with the axes in the same order, and broadcast along the same ones."""
    single = host[(*(slice(None if stride else 1) for stride in host.strides), ...)]
    order = sorted(range(host.ndim), key=lambda axis: -abs(single.strides[axis]))
    memory = rt.view(rt.empty([single.shape[axis] for axis in order], host.dtype, device))
    memory = memory.transpose([order.index(axis) for axis in range(host.ndim)])
    if upload:
        rt.copy(memory, single)
    return memory.broadcast_to(host.shape)
