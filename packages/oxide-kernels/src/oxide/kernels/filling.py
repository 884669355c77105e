"""Runs a planned call, by way of other memory where its own arrays will not do."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.copying import copy
from oxide.kernels.dtypes import DType
from oxide.kernels.work import Shape, Work

Variant = Callable[..., None]
"""Takes a `Work`, a view of each input, and one of each result, which is not empty.

It must be right for any strides: those of a host array's stand-in are not the ones planned for.
"""


class Job(NamedTuple):
    """What a call has to make, and the ways in which it can."""

    results: Sequence[tuple[Shape, DType]]
    variants: Mapping[str, Variant]
    """By name, all that suit these shapes and dtypes. The first is the default."""
    in_place: bool = False
    """The result may be the very same view as the input."""


class Task(NamedTuple):
    """A job, with its variant and its arrays."""

    device: rt.Device
    job: Job
    compute: Variant
    inputs: Sequence[rt.ArrayView]
    results: Sequence[rt.ArrayView]
    overlaps: bool
    """The result overlaps an input."""

    def run(self, routine: rt.Routine | None, may_read_out: bool) -> None:
        """`may_read_out` says that a user's function may read the memory of the result."""
        device, job, compute, inputs, results, overlaps = self
        if device.is_gpu and any(view.device is None for view in [*inputs, *results]):
            _through_device(self, may_read_out)
            return
        is_safe = not overlaps or (job.in_place and _is_same(results[0], inputs[0]))
        work = Work(device, _home([*inputs, *results]), routine)
        _fill(work, compute, inputs, results, job, is_safe and not may_read_out)

    def run_unless_named(self, routine: rt.Routine | None) -> bool:
        """Run, but start again without `routine` and say no if a function reaches `out` by name.

        That shows only when its kernel has been compiled, but no earlier launch writes `out`.
        """
        try:
            self._replace(compute=partial(_apart, self.compute)).run(routine, False)
        except rt.AliasError:
            self.run(None, True)
            return False
        return True


def _apart(compute: Variant, work: Work, *views: rt.ArrayView) -> None:
    compute(work.apart_from(views[-1]), *views)


def _home(views: Sequence[rt.ArrayView]) -> rt.ArrayView | None:
    return next((view for view in views if view.device is not None), None)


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


def _through_device(task: Task, may_read_out: bool) -> None:
    """Host arrays cross once, where each launch by itself would carry them there and back."""
    device, job, compute, inputs, results, _ = task
    moved = [view if view.device else _stand_in(view, device, True) for view in inputs]
    written = [view if view.device else _stand_in(view, device, False) for view in results]
    is_safe = not may_read_out and not any(map(written[0].overlaps, moved))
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
