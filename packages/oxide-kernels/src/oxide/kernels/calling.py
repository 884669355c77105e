"""What every library call does around its kernels: results, `out`, host arrays and variants."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import oxide.runtime as rt
from oxide.kernels import remembering
from oxide.kernels.copying import copy
from oxide.kernels.dtypes import DType
from oxide.kernels.operands import as_result, operand, output
from oxide.kernels.work import Shape, Work

Variant = Callable[..., None]
"""Takes a `Work`, a view of each input, and one of each result, which is not empty.

It must be right for any strides: those of a host array's stand-in are not the ones planned for.
"""

_LIST: Any = object()


class Job(NamedTuple):
    """What a call has to make, and the ways in which it can."""

    results: Sequence[tuple[Shape, DType]]
    variants: Mapping[str, Variant]
    """By name, all that suit these shapes and dtypes. The first is the default."""
    in_place: bool = False
    """The result may be the very same view as the input."""


Planner = Callable[..., Job]
"""Takes the device, the inputs' views, the dtype of `out` or `None`, and the call's options."""


def variants(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[str, ...]:
    """The names that `variant=` may take in `function(*args, **kwargs)`, with the default first.

    Nothing runs. Raises as that call does. The names may change between releases.
    """
    names: tuple[str, ...] = function(*args, **kwargs, variant=_LIST)
    return names


def call(
    plan: Planner,
    arrays: Mapping[str, Any],
    out: Any,
    variant: str | None,
    *options: Any,
    repeatable: bool = True,
) -> Any:
    """Give `out`, the one result, or a tuple of several.

    A call that is `repeatable` has no function of the user's among its options. Its launches then
    follow from the options and the arrays' forms, and are recorded.
    """
    raw = [*arrays.values()] if out is None else [*arrays.values(), out]
    described = plan, variant, out is None, options
    if repeatable and (made := remembering.repeat_if_usual(described, raw)) is not None:
        return out if out is not None else made[0] if len(made) == 1 else tuple(made)

    inputs = [operand(array, name) for name, array in arrays.items()]
    target = None if out is None else output(out)
    given = inputs if target is None else [*inputs, target]
    overlaps = target is not None and any(map(target.overlaps, inputs))
    key = remembering.key_of(described, raw, given) if repeatable and not overlaps else None
    if known := remembering.recall(key):
        made = known.routine.repeat(given)[: known.results]
        return out if target is not None else _finished(made, inputs[0])

    device = next((view.device for view in given if view.device), None) or rt.current_device()
    for name, view in zip([*arrays, "out"], given, strict=False):
        if view.device not in (None, device) and (device.is_gpu or view.device.is_gpu):
            raise rt.LaunchError(f"`{name}` is on {view.device}, but another array is on {device}")
    job = plan(device, inputs, None if target is None else target.dtype, *options)
    if target is not None and target.shape != (shape := job.results[0][0]):
        raise ValueError(f"`out` has shape {target.shape}, but the result has shape {shape}")
    if variant is _LIST:
        return tuple(job.variants)
    compute = _chosen(job, variant)

    routine = None if key is None else rt.Routine(raw)
    if routine is not None:
        inputs, results = routine.views[: len(inputs)], routine.views[len(inputs) :]
        results = results or [routine.empty(*result) for result in job.results]
    elif target is None:
        results = [rt.view(rt.empty_like(inputs[0], *result)) for result in job.results]
    else:
        results = [target]
    made = [result.owner for result in results] if target is None else []
    if device.is_gpu and any(view.device is None for view in [*inputs, *results]):
        _through_device(device, compute, inputs, results, job)
    else:
        is_safe = not overlaps or (job.in_place and _is_same(results[0], inputs[0]))
        _fill(Work(device, _home(given), routine), compute, inputs, results, job, is_safe)
    if routine is not None:
        remembering.remember(key, raw, routine, len(made))
    return out if target is not None else _finished(made, inputs[0])


def _home(views: Sequence[rt.ArrayView]) -> rt.ArrayView | None:
    return next((view for view in views if view.device is not None), None)


def _chosen(job: Job, variant: str | None) -> Variant:
    if variant is None:
        return next(iter(job.variants.values()))
    if variant not in job.variants:
        raise ValueError(
            f"there is no variant {variant!r} for these arguments; choose from {list(job.variants)}"
        )
    return job.variants[variant]


def _fill(
    work: Work,
    compute: Variant,
    inputs: Sequence[rt.ArrayView],
    results: Sequence[rt.ArrayView],
    job: Job,
    is_safe: bool,
) -> None:
    """The result is staged if it has another dtype, or if writing it could spoil an input."""
    if not results[0].size:
        return
    if is_safe and results[0].dtype == job.results[0][1]:
        compute(work, *inputs, *results)
        return
    staged = work.scratch(*job.results[0])
    compute(work, *inputs, staged)
    copy(work, staged, results[0])


def _through_device(
    device: rt.Device,
    compute: Variant,
    inputs: Sequence[rt.ArrayView],
    results: Sequence[rt.ArrayView],
    job: Job,
) -> None:
    """Host arrays cross once, where each launch by itself would carry them there and back."""
    moved = [view if view.device else _stand_in(view, device, True) for view in inputs]
    written = [view if view.device else _stand_in(view, device, False) for view in results]
    is_safe = not any(map(written[0].overlaps, moved))
    _fill(Work(device, _home(moved)), compute, moved, written, job, is_safe)
    for result, stand_in in zip(results, written, strict=True):
        if stand_in is not result:
            rt.copy(result, stand_in)


def _stand_in(host: rt.ArrayView, device: rt.Device, filled: bool) -> rt.ArrayView:
    """Device memory with the axes in the same order, and broadcast along the same ones."""
    single = host[(*(slice(None if stride else 1) for stride in host.strides), ...)]
    order = sorted(range(host.ndim), key=lambda axis: -abs(single.strides[axis]))
    memory = rt.view(rt.empty([single.shape[axis] for axis in order], host.dtype, device))
    memory = memory.transpose([order.index(axis) for axis in range(host.ndim)])
    if filled:
        rt.copy(memory, single)
    return memory.broadcast_to(host.shape)


def _is_same(first: rt.ArrayView, second: rt.ArrayView) -> bool:
    return first.address == second.address and first.form == second.form


def _finished(made: Sequence[Any], first: rt.ArrayView) -> Any:
    if len(made) == 1:
        return as_result(made[0], first)
    return tuple(as_result(result, first) for result in made)
