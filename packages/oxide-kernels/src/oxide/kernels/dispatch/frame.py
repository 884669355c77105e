"""The call frame: what every library function does around its kernels.

`call` checks the operands, looks in the plan cache, plans on a miss, allocates the outputs and the
workspace, and launches. `variants` and `plan_call` stop it early, so that nothing runs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import oxide.runtime as rt
from oxide.kernels.dispatch import plan_cache
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import (
    as_result,
    as_scalars,
    operand,
    output,
    require_no_gradient,
)
from oxide.kernels.dispatch.plan import Candidates, KernelCall, Plan, Planner, Variant

Views = Sequence[rt.ArrayView]

_LIST_VARIANTS: Any = object()
_DRY_RUN: ContextVar[Plan | None] = ContextVar("dry_run", default=None)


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


def call(
    planner: Planner,
    arrays: Mapping[str, Any],
    out: Any,
    variant: str | None,
    *options: Any,
    custom: tuple[Any, ...] = (),
    cooperative: bool = False,
) -> Any:
    """Run a library call, and give `out`, the one output, or a tuple of several.

    Args:
        arrays: The inputs, by the names that error messages give them.
        options: For the planner, and part of the plan cache's key: equal ones must mean the same.
        custom: Options for which `==` is not enough, such as a user's functions and numbers.
        cooperative: The grid must be resident all at once. The planner's `sm_count` is then the
            number of SMs that the stream can use, which is lower in a green context.
    """
    raw = [*arrays.values()] if out is None else [*arrays.values(), out]
    key: Hashable = planner, variant, out is None, options
    captured: Sequence[Any] | None = None
    if custom:
        key, captured = plan_cache.key_with_functions(key, custom, raw)
    dry_run = _DRY_RUN.get()
    if dry_run is None and (made := plan_cache.repeat_if_usual(key, raw)) is not None:
        return out if out is not None else made[0] if len(made) == 1 else tuple(made)

    inputs = [operand(array, name) for name, array in arrays.items()]
    given = [] if out is None else [output(out)]
    operands = [*inputs, *given]
    views = [*operands, *map(rt.view, raw[len(operands) :])]
    for view in views[len(operands) :]:
        require_no_gradient(view)

    lookup = None
    if dry_run is None and not (given and any(map(given[0].overlaps, inputs))):
        lookup = plan_cache.Lookup(
            key, raw, views, given[0] if given else None, captured, cooperative
        )
        if (made := lookup.replay()) is not None:
            return out if given else _results(made, inputs)

    if dry_run is None:
        device = _common_device([*arrays, "out"], operands)
        info = device.info
        if cooperative:
            info = replace(info, sm_count=rt.multiprocessors(*operands, device=device))
    else:
        info = dry_run.device
    layouts = [*map(rt.placeholder_like, inputs)]
    candidates = planner(
        info, layouts, given[0].dtype if given else None, *options, *as_scalars(custom)
    )
    if given and given[0].shape != (shape := candidates.outputs[0][0]):
        raise ValueError(f"`out` has shape {given[0].shape}, but the result has shape {shape}")
    # What a function captures must keep its values until the whole output has been computed.
    reads_out = bool(given) and (
        key is None or any(given[0].overlaps(rt.view(array)) for array in captured or ())
    )
    frame = _Frame(info, candidates, _chosen(candidates, variant), bool(custom), reads_out)

    if dry_run is not None:
        outputs = given or [rt.placeholder(*each) for each in candidates.outputs]
        dry_run.launches += frame.launches(inputs, outputs, dry_run.workspace)
        return out if given else _results(outputs, inputs)

    routine = None if lookup is None else lookup.recorder()
    if routine is not None:
        inputs, given = routine.views[: len(inputs)], routine.views[len(inputs) : len(operands)]
    allocate = partial(_allocate, device, inputs[0]) if routine is None else routine.empty
    outputs = given or [allocate(*each, False) for each in candidates.outputs]
    made = [] if given else [view.owner for view in outputs]
    try:
        frame.run(device, inputs, outputs, routine, may_be_named=bool(custom and given))
    except rt.AliasError:
        if not (custom and given) or reads_out:
            raise
        # The user's function reads `out` through a global name. That shows only once its kernel
        # is compiled, but no earlier launch writes `out`.
        frame._replace(reads_out=True).run(device, inputs, outputs, None, may_be_named=False)
    else:
        if lookup is not None and routine is not None:
            lookup.store(routine, len(made))
    return out if given else _results(made, inputs)


class _Frame(NamedTuple):
    """A call whose variant is chosen."""

    info: rt.DeviceInfo
    candidates: Candidates
    variant: Variant
    has_functions: bool
    reads_out: bool
    """A user's function may read the memory of `out`."""

    def launches(
        self, inputs: Views, outputs: Views, allocate: Callable[[Shape, DType, bool], rt.ArrayView]
    ) -> list[KernelCall]:
        """Plan for these arrays' layouts, and bind the plan to them."""
        if not any(view.size for view in outputs):
            return []
        plan, arrays = Plan(self.info), [*inputs, *outputs]
        placeholders = [*map(rt.placeholder_like, arrays)]
        if self._writes_directly(inputs, outputs[0]):
            self.variant(plan, *placeholders)
        else:
            staged = plan.workspace(*self.candidates.outputs[0])
            self.variant(plan, *placeholders[:-1], staged)
            plan.copy(staged, placeholders[-1])
        return plan.bind(placeholders, arrays, allocate)

    def run(
        self,
        device: rt.Device,
        inputs: Views,
        outputs: Views,
        routine: rt.Routine | None,
        may_be_named: bool,
    ) -> None:
        """With `may_be_named`, raises `AliasError` if a kernel reads `out` by a global name."""
        written = outputs
        if device.is_gpu:
            # Host arrays cross once, where each launch by itself would copy them there and back.
            inputs = [view if view.device else _on_device(view, device, True) for view in inputs]
            written = [view if view.device else _on_device(view, device, False) for view in outputs]
        # The allocator of an array's own library knows its streams and graphs.
        like = next((view for view in [*inputs, *written] if view.device), None)
        allocate = partial(_allocate, device, like) if routine is None else routine.empty
        guards_output = may_be_named and self._writes_directly(inputs, written[0])
        for launch, args in self.launches(inputs, written, allocate):
            if self.has_functions:
                launch = launch.checking_named(require_no_gradient)
            if guards_output:
                launch = launch.apart_from(written[0])
            if routine is None:
                launch(*args)
            else:
                routine.launch(launch, *args)
        for host, copy in zip(outputs, written, strict=True):
            if copy is not host:
                rt.copy(host, copy)

    def _writes_directly(self, inputs: Views, out: rt.ArrayView) -> bool:
        """If not, the output is staged: `out` has another dtype, or writing it spoils an input."""
        if self.reads_out or out.dtype != self.candidates.outputs[0][1]:
            return False
        if not any(map(out.overlaps, inputs)):
            return True
        return self.candidates.in_place and _placement(out) == _placement(inputs[0])


def _placement(view: rt.ArrayView) -> Hashable:
    return view.address, view.dtype, view.shape, view.strides


def _common_device(names: Sequence[str], operands: Views) -> rt.Device:
    device = next((view.device for view in operands if view.device), None) or rt.current_device()
    for name, view in zip(names, operands, strict=False):
        if view.device not in (None, device) and (device.is_gpu or view.device.is_gpu):
            raise rt.LaunchError(f"`{name}` is on {view.device}, but another array is on {device}")
    return device


def _chosen(candidates: Candidates, name: str | None) -> Variant:
    known = candidates.variants
    if name is _LIST_VARIANTS:
        raise _Listed(*known)
    if name is None:
        return next(iter(known.values()))
    if name not in known:
        raise ValueError(
            f"there is no variant {name!r} for these arguments; choose from {list(known)}"
        )
    return known[name]


def _allocate(
    device: rt.Device, like: rt.ArrayView | None, shape: Shape, dtype: DType, zeroed: bool
) -> rt.ArrayView:
    if like is None:
        return rt.view((rt.zeros if zeroed else rt.empty)(shape, dtype, device))
    return rt.view((rt.zeros_like if zeroed else rt.empty_like)(like, shape, dtype))


def _on_device(host: rt.ArrayView, device: rt.Device, upload: bool) -> rt.ArrayView:
    """Device memory with the axes in the same order, and broadcast along the same ones."""
    single = host[(*(slice(None if stride else 1) for stride in host.strides), ...)]
    order = sorted(range(host.ndim), key=lambda axis: -abs(single.strides[axis]))
    memory = rt.view(rt.empty([single.shape[axis] for axis in order], host.dtype, device))
    memory = memory.transpose([order.index(axis) for axis in range(host.ndim)])
    if upload:
        rt.copy(memory, single)
    return memory.broadcast_to(host.shape)


def _results(made: Sequence[Any], inputs: Views) -> Any:
    results = tuple(as_result(array, inputs[0]) for array in made)
    return results[0] if len(results) == 1 else results
