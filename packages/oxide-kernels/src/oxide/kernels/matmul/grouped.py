"""`grouped_matmul`: each of the GEMM's three kernels, with the scheduler of `gemm/groups.py`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import ceil_div
from oxide.kernels.dispatch.plan import Candidates, Plan, ranked
from oxide.kernels.gemm import groups, sm90
from oxide.kernels.gemm.config import LINE_BYTES, GemmConfig
from oxide.kernels.gemm.layouts import aligned_operand
from oxide.kernels.gemm.loaders.tma import ClippedTmaLoader
from oxide.kernels.gemm.schedulers import persistent_grid
from oxide.kernels.matmul import rules, simt, sm80
from oxide.kernels.matmul.problem import Gemm, Problem
from oxide.kernels.matmul.variants import tensor_core_operands

GroupedVariant = Callable[[Plan, Gemm, rt.ArrayView], None]

_SM90_CONFIGS = (
    *(GemmConfig(128, n) for n in (256, 192, 128)),
    *(GemmConfig(64, n) for n in (256, 128, 64)),
    GemmConfig(128, 256, multicast=2),
)
_MULTICAST_ROWS, _MULTICAST_GAIN = 768, 1.03
"""Multicast saves power, but a group's last cluster may be half idle. So it needs large groups."""
_MMA_NS, _LINE_NS, _TILE_NS, _DRAM_NS = 0.0233, 1.9, 300, 0.00034
"""On an H100: for each accumulator and each line of a K tile, each tile, and each byte."""


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "highest",
    epilogue: Callable[..., Any] | None = None,
    variant: str | None = None,
) -> Any:
    """Rows `offsets[g]` up to `offsets[g + 1]` of the result are those rows of `a`, times `b[g]`.

    `a` is M x K, `b` has G matrices of K x N, and `offsets` has G + 1 integers, which only the
    device reads. Rows that are in no group are zero. Dtypes and options are those of `matmul`.

    Args:
        epilogue: As for `matmul`. Its `row` counts from the start of `a`, and a fourth parameter
            gets the group.

    Raises:
        ValueError: The shapes do not match; or, as a kernel's fault, the offsets decrease or do
            not lie from 0 to M.
        TypeError: The offsets are not integers, the sums are c128 on sm_75, or as for `matmul`.
    """
    return call(
        plan_grouped_matmul,
        {"a": a, "b": b, "offsets": offsets},
        out,
        variant,
        out_dtype,
        precision,
        custom=() if epilogue is None else (epilogue,),
        require=dtypes.require_number,
    )


def plan_grouped_matmul(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None = None,
    out_dtype: Any = None,
    precision: str = "highest",
    epilogue: Callable[..., Any] | None = None,
) -> Candidates:
    a, b, offsets = inputs
    _check_arguments(a, b, offsets)
    dtype, op, accumulator, tf32, fp8_as_f16 = rules.arithmetic(
        device, a, b, out, out_dtype, precision, epilogue
    )
    problem = Problem.of(device, a[None], b, b.shape[0], accumulator, tf32, fp8_as_f16)

    def rank(sm_count: int, count: int, m: int, n: int, k: int) -> dict[str, GroupedVariant]:
        device = replace(problem.device, sm_count=sm_count)
        timed = _estimates(problem._replace(device=device, batch=count, mnk=(m, n, k)))
        return {name: variant for _, name, variant in sorted(timed, key=lambda each: each[0])}

    def compute(variant: GroupedVariant, plan: Plan, *arrays: rt.ArrayView) -> None:
        a, b, offsets, c = arrays
        variant(plan, Gemm(a[None], b, c[None], op, accumulator, fp8_as_f16), offsets)

    variants = ranked(rank, device.sm_count, problem.batch, *problem.mnk)
    if not variants:
        raise TypeError(
            f"an {device.arch} has too little shared memory for a grouped product in {accumulator}"
        )
    outputs = [((a.shape[0], b.shape[2]), dtype)]
    return Candidates(outputs, {name: partial(compute, each) for name, each in variants.items()})


def _check_arguments(a: rt.ArrayView, b: rt.ArrayView, offsets: rt.ArrayView) -> None:
    if (a.ndim, b.ndim) != (2, 3) or a.shape[1] != b.shape[1]:
        raise ValueError(
            f"`a` must be M x K and `b` must be groups x K x N, not {a.shape} and {b.shape}"
        )
    if offsets.dtype.kind not in "iu":
        raise TypeError(f"`offsets` must hold integers, not {offsets.dtype}")
    if offsets.shape != (b.shape[0] + 1,):
        raise ValueError(
            f"`offsets` needs the start of each of the {b.shape[0]} groups and the end of the last,"
            f" but has shape {offsets.shape}"
        )


def _estimates(problem: Problem) -> Iterator[tuple[float, str, GroupedVariant]]:
    """`problem.batch` counts the groups, and its M the rows of all of them."""
    (m, n, k), dtype = problem.mnk, problem.dtype
    count = max(min(problem.batch, m), 1)
    for config in _SM90_CONFIGS if problem.suits_sm90 else ():
        # fp8 needs three accumulators, and those of f64 are twice as large.
        if config.n <= 128 or (dtype != ox.f64 and dtype not in dtypes.FP8):
            yield _sm90_time(problem, config), f"wgmma-{config.name}", partial(_run_sm90, config)
    batched = problem._replace(mnk=(ceil_div(m, count), n, k), batch=count, suits_split_k=False)
    for kernel in sm80, simt:
        for time, name, variant in kernel.estimates(batched):
            run = partial(_run_one_tile_each, variant, kernel is sm80)
            yield math.inf if problem.suits_sm90 else time, name, run


def _sm90_time(problem: Problem, config: GemmConfig) -> float:
    """The host does not know the groups' sizes, so this is for a typical uneven routing."""
    (m, n, k), itemsize = problem.mnk, problem.dtype.itemsize
    nonempty = problem.batch * m / (problem.batch + m)
    tile_rows, busy_consumers = (
        max(m / height + nonempty / 2, nonempty) for height in (config.m, ox.Accumulator.rows)
    )
    mma = _MMA_NS * ox.Accumulator.rows * config.n * busy_consumers / tile_rows
    tile = k * itemsize / LINE_BYTES * max(mma, _LINE_NS * (config.m + config.n)) + _TILE_NS
    waves = math.ceil(tile_rows * ceil_div(n, config.n) / problem.device.sm_count)
    dram = _DRAM_NS * itemsize * (nonempty * k * n + m * (k + n))
    time = float(((waves * tile) ** 4 + dram**4) ** (1 / 4))
    if config.multicast == 1:
        return time
    return time / _MULTICAST_GAIN if m >= _MULTICAST_ROWS * nonempty else math.inf


def _with_row_major_a(plan: Plan, gemm: Gemm) -> Gemm:
    """For the tensor cores. A group starts at any row, which would misalign a column-major A."""
    dtype = np.dtype(ox.f16) if gemm.fp8_as_f16 else gemm.a.dtype
    return gemm._replace(a=aligned_operand(plan, gemm.a, dtype, "C")[0])


def _run_sm90(config: GemmConfig, plan: Plan, gemm: Gemm, offsets: rt.ArrayView) -> None:
    (a, b, orders), c = tensor_core_operands(plan, _with_row_major_a(plan, gemm)), gemm.c
    scheduler, tiles = groups.schedule(groups.PersistentGroupedScheduler, offsets, plan, c, config)
    epilogue = groups.store_path(config, c, gemm.op, gemm.accumulator)
    launch = sm90.kernel_for(config).configure(persistent_grid(tiles, config, plan.device.sm_count))
    plan.launch(launch, a, b, c, config, partial(ClippedTmaLoader, orders), scheduler, *epilogue)


def _run_one_tile_each(
    variant: Callable[..., None], has_mma: bool, plan: Plan, gemm: Gemm, offsets: rt.ArrayView
) -> None:
    schedule = partial(groups.schedule, groups.GroupedScheduler, offsets)
    variant(plan, _with_row_major_a(plan, gemm) if has_mma else gemm, schedule)
