"""Sees arrays as rows with as few axes as their strides allow, and shares them among threads."""

from typing import Any, NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    Divisor,
    Unraveller,
    divide_up,
    merged_lengths,
    power_of_two,
)
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.quantizing import tuning
from oxide.kernels.quantizing.elementwise import Cut, decode_runs, encode_runs
from oxide.kernels.quantizing.formats import Format
from oxide.kernels.quantizing.one_pass import quantize_blocks
from oxide.kernels.quantizing.scaling import Scale
from oxide.kernels.quantizing.tuning import THREADS
from oxide.kernels.reduction import dispatch as reduction
from oxide.kernels.reduction.axes import Axis, axes_of


class Arrays(NamedTuple):
    """The numbers and their quantised form, in the order that the kernels take them."""

    x: rt.ArrayView
    scales: rt.ArrayView
    values: rt.ArrayView


def fits_one_pass(format: Format, block: int, length: int) -> bool:
    """Whether a block fits in registers, and shares no byte with the next."""
    is_apart = block >= length or block % format.per_byte == 0
    return is_apart and min(block, length) <= THREADS * tuning.MOST_LOADS * tuning.RUN


def in_one_pass(format: Format, block: int, plan: Plan, *views: rt.ArrayView) -> None:
    given = Arrays(*views)
    length = given.x.shape[-1]
    block = min(block, length)
    if length % block == 0:
        x, values = (a.reshape(*given.scales.shape, -1) for a in (given.x, given.values))
        arrays, cut_at = _merged(Arrays(x, given.scales, values), x.ndim - 1), None
    else:
        arrays, cut_at = _merged(given, given.x.ndim - 1), block

    run = max(min(tuning.RUN, power_of_two(block)), format.per_byte)
    runs = divide_up(block, run)
    members = max(divide_up(runs, tuning.LOADS), min(runs, tuning.FEWEST_MEMBERS))
    members = min(power_of_two(members), THREADS)
    plan.launch(
        quantize_blocks.configure(divide_up(arrays.scales.size * members, THREADS)),
        *(*arrays, Unraveller.of(arrays.scales.shape), cut_at),
        *(format, members, divide_up(runs, members), run),
        length % run != 0 or block % run != 0,
    )


def in_two_passes(format: Format, block: int | None, plan: Plan, *views: rt.ArrayView) -> None:
    x, scales, _ = arrays = Arrays(*views)
    if block is None:
        _find_scales(plan, format, x, None, scales)
    else:
        whole = x.shape[-1] // block
        if whole:
            blocks = x[..., : whole * block].reshape(*x.shape[:-1], whole, block)
            _find_scales(plan, format, blocks, -1, scales[..., :whole])
        if whole < scales.shape[-1]:
            _find_scales(plan, format, x[..., whole * block :], -1, scales[..., whole])
    if x.size:
        _by_runs(plan, encode_runs, format, block, arrays, tuning.RUN, tuning.LOADS)


def decode(format: Format, block: int | None, plan: Plan, *views: rt.ArrayView) -> None:
    values, scales, x = views
    run = min(VECTOR_BYTES // x.dtype.itemsize, tuning.RUN)
    arrays = Arrays(x, scales, values)
    _by_runs(plan, decode_runs, format, block, arrays, run, tuning.DECODING_LOADS)


def _find_scales(
    plan: Plan, format: Format, x: rt.ArrayView, axis: Axis, scales: rt.ArrayView
) -> None:
    monoid = Scale((ox.u32(0),), format)
    job = reduction.job(monoid, [x], axes_of(x.shape, axis, False), [np.dtype(ox.f32)])
    next(iter(job.variants.values()))(plan, x, scales)


def _by_runs(
    plan: Plan, kernel: Any, format: Format, block: int | None, given: Arrays, run: int, loads: int
) -> None:
    x, scales, values = given
    if not x.ndim:
        x, values = x[None], values[None]
    length, axes = x.shape[-1], x.ndim - 1
    rows_may_join = length % format.per_byte == 0 and (block is None or length % block == 0)
    arrays = _merged(Arrays(x, scales, values), axes)
    if rows_may_join and _is_flat(arrays):
        arrays = Arrays(*(a.reshape(-1) if a.ndim else a for a in arrays))
    elif block is not None and block >= length:
        arrays, block = arrays._replace(scales=arrays.scales[..., 0]), None

    straddles = block is not None and block % run != 0
    cut = Cut(run, 1 if straddles else loads, arrays.x.shape[-1] % run != 0, straddles)
    runs = Unraveller.of((*arrays.x.shape[:-1], divide_up(arrays.x.shape[-1], run)))
    plan.launch(
        kernel.configure(divide_up(runs.size, THREADS * cut.loads)),
        *(*arrays, runs, None if block is None else Divisor.of(block), format, cut),
    )


def _merged(arrays: Arrays, axes: int) -> Arrays:
    """With one or more in place of the first `axes`. A tensor's one scale stays as it is."""
    lengths = merged_lengths([a for a in arrays if a.ndim], range(axes)) or (1,)
    return Arrays(*(a.reshape(*lengths, *a.shape[axes:]) if a.ndim else a for a in arrays))


def _is_flat(arrays: Arrays) -> bool:
    return all(len(merged_lengths([a], range(a.ndim))) <= 1 for a in arrays)
