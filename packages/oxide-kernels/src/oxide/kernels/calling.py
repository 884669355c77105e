"""What every library call does around its kernels: results, `out`, variants and recording."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import oxide.runtime as rt
from oxide.kernels import capturing, remembering
from oxide.kernels.filling import Job, Task, Variant
from oxide.kernels.operands import as_result, as_scalars, operand, output
from oxide.kernels.work import green_share

__all__ = ["Job", "Variant", "call", "is_listing", "variants"]

_LIST: Any = object()


Planner = Callable[..., Job]
"""Takes the device, the inputs' views, the dtype of `out` or `None`, and the call's options.

The custom ones come last.
"""


def variants(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[str, ...]:
    """The names that `variant=` may take in `function(*args, **kwargs)`, with the default first.

    Nothing runs. Raises as that call does. The names may change between releases.
    """
    names: tuple[str, ...] = function(*args, **kwargs, variant=_LIST)
    return names


def is_listing(variant: Any) -> bool:
    """Whether `variants` made the call, which then gives names in place of results."""
    return variant is _LIST


def call(
    plan: Planner,
    arrays: Mapping[str, Any],
    out: Any,
    variant: str | None,
    *options: Any,
    custom: tuple[Any, ...] = (),
    cooperative: bool = False,
) -> Any:
    """Give `out`, the one result, or a tuple of several.

    The launches follow from the options and the arrays' forms, and are recorded. Equal `options`
    must mean the same. Those that may not, such as a user's functions and numbers, are `custom`.
    The launches of a `cooperative` call also follow from `Work.multiprocessors`.
    """
    raw = [*arrays.values()] if out is None else [*arrays.values(), out]
    described: Hashable = plan, variant, out is None, options
    captured: Sequence[Any] = ()
    if custom:
        theirs, captured = capturing.take_in(custom, raw)
        described = theirs and (described, theirs)
    if (made := remembering.repeat_if_usual(described, raw)) is not None:
        return out if out is not None else made[0] if len(made) == 1 else tuple(made)

    inputs = [operand(array, name) for name, array in arrays.items()]
    target = None if out is None else output(out)
    given = inputs if target is None else [*inputs, target]
    views = [*given, *map(rt.view, raw[len(given) :])]
    for view in views[len(given) :]:
        capturing.require_no_gradient(view)
    overlaps = target is not None and any(map(target.overlaps, inputs))
    # What a function captures must keep its values until the whole result has been computed.
    may_read_out = target is not None and (
        described is None or any(map(target.overlaps, map(rt.view, captured)))
    )
    key = None
    if not overlaps and (
        not custom or _is_worth_recording(described, raw, views, target, captured)
    ):
        key = remembering.key_of(described, raw, views)
    # The quick repeat above knows only plans for a whole device, and yields if a launch is refused.
    if cooperative and key is not None and (share := green_share(views)):
        key = remembering.key_of((described, share), raw, views)
    if (known := remembering.recall(key)) and (named := known.routine.named_arrays()) is not None:
        for view in named:
            capturing.require_no_gradient(view)
        if target is None or not any(map(target.overlaps, named)):
            made = known.routine.repeat(views)[: known.results]
            return out if target is not None else _finished(made, inputs[0])
        key = None

    device = next((view.device for view in given if view.device), None) or rt.current_device()
    for name, view in zip([*arrays, "out"], given, strict=False):
        if view.device not in (None, device) and (device.is_gpu or view.device.is_gpu):
            raise rt.LaunchError(f"`{name}` is on {view.device}, but another array is on {device}")
    options += as_scalars(custom)
    job = plan(device, inputs, None if target is None else target.dtype, *options)
    if target is not None and target.shape != (shape := job.results[0][0]):
        raise ValueError(f"`out` has shape {target.shape}, but the result has shape {shape}")
    if variant is _LIST:
        return tuple(job.variants)
    compute = _chosen(job, variant)
    if custom:
        compute = partial(capturing.without_gradients, compute)

    routine = None
    if key is not None:
        routine = rt.Routine(raw, follow_names=bool(custom))
        inputs, results = routine.views[: len(inputs)], routine.views[len(inputs) : len(given)]
        results = results or [routine.empty(*result) for result in job.results]
    elif target is None:
        results = [rt.view(rt.empty_like(inputs[0], *result)) for result in job.results]
    else:
        results = [target]
    made = [result.owner for result in results] if target is None else []
    task = Task(device, job, compute, inputs, results, overlaps)
    if custom and target is not None and not may_read_out:
        routine = routine if task.run_unless_named(routine) else None
    else:
        task.run(routine, may_read_out)
    if routine is not None:
        remembering.remember(key, raw, routine, len(made), bool(custom))
    return out if target is not None else _finished(made, inputs[0])


def _is_worth_recording(
    described: Hashable,
    raw: Sequence[Any],
    views: Sequence[rt.ArrayView],
    out: rt.ArrayView | None,
    captured: Sequence[Any],
) -> bool:
    """Whether a call with a user's function is repeated, and could safely be by a routine."""
    # With no elements there may be no launch, to notice a name that changes the result's dtype.
    if described is None or not views[0].size or not remembering.comes_again(described, views):
        return False
    # A key says whether the function captures `out` itself, but not whether a view of it.
    if out is not None and any(view is not out and out.overlaps(view) for view in views):
        return False
    # A routine knows a captured array by its owner, which an `ArrayView` shares with others.
    return not captured or all(view.owner is array for array, view in zip(raw, views, strict=True))


def _chosen(job: Job, variant: str | None) -> Variant:
    if variant is None:
        return next(iter(job.variants.values()))
    if variant not in job.variants:
        raise ValueError(
            f"there is no variant {variant!r} for these arguments; choose from {list(job.variants)}"
        )
    return job.variants[variant]


def _finished(made: Sequence[Any], first: rt.ArrayView) -> Any:
    if len(made) == 1:
        return as_result(made[0], first)
    return tuple(as_result(result, first) for result in made)
