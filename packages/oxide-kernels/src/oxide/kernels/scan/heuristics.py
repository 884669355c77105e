"""The ways to run a scan, and which of them suits a problem best."""

from collections.abc import Callable

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.tile_status import count_words
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.dispatch.operands import flattened
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.scan import columns, geometry, lines, tuning
from oxide.kernels.scan import rows as waves
from oxide.kernels.scan.problem import Problem
from oxide.kernels.scan.ring import RingShape

_SPARE_BYTES = 1024
"""Shared memory for barriers and alignment."""


def in_waves(plan: Plan, problem: Problem) -> None:
    device, line = plan.device, problem.length if problem.lines > 1 else None
    if (shape := _ring_shape(problem.viewed(flattened), device, line)) is None:
        problem = _with_lines(plan, problem)
        (by_warps if problem.lines >= device.sm_count else by_blocks)(plan, problem)
        return
    problem = problem.viewed(flattened)
    tiles = divide_up(problem.results[0].size, shape.length)
    words = waves.entry_words(problem.rule, line)
    board = plan.workspace((tiles * words,), ox.i64, zeroed=True)
    launch = waves.scan_waves.configure(min(tiles, plan.device.sm_count))
    rule, inputs, results, exclusive, reverse = problem
    reach = divide_up(device.sm_count, ox.warp.size)
    plan.launch(launch, rule, inputs, results, line, board, exclusive, reverse, shape, reach)


def _ring_shape(problem: Problem, device: rt.DeviceInfo, line: int | None) -> RingShape | None:
    """The largest tiles that fit, if any do, in runs no longer than a line."""
    totals = (tuning.STAGES * tuning.WORKERS + 2) * 4 * waves.entry_words(problem.rule, line)
    room = (device.max_shared_bytes - _SPARE_BYTES - totals) // tuning.STAGES
    element = sum(x.dtype.itemsize for x in problem.inputs)
    if room < tuning.WORKERS * ox.warp.size * element:
        return None
    share = min(room, tuning.MAX_TILE_BYTES) // (tuning.WORKERS * ox.warp.size * element)
    share = min(share, tuning.MAX_THREAD_WORDS // count_words(problem.rule.identity))
    width = 1 << max(1, min(tuning.WIDTH, share, line or share)).bit_length() - 1
    by_tma = device.has("tma") and all(map(_suits_tma, problem.inputs))
    return RingShape(max(1, min(tuning.MAX_ROWS, share // width)), width, by_tma)


def _with_lines(plan: Plan, problem: Problem) -> Problem:
    """The same scan, with a copy of each input that no view can flatten."""

    def flat(x: rt.ArrayView) -> rt.ArrayView:
        if x.shape == problem.results[0].shape:
            return x
        plan.copy(x, dense := plan.workspace(x.shape, x.dtype))
        return dense.reshape(-1)

    return problem.viewed(flat)


def _suits_tma(x: rt.ArrayView) -> bool:
    return x.ndim == 1 and x.spec.unit_axis == 0 and x.spec.aligned


def by_warps(plan: Plan, problem: Problem) -> None:
    problem = problem.forwards()
    width = tuning.WIDTH if problem.is_vectorial(-1) else 1
    launch = lines.scan_lines.over(problem.lines * ox.warp.size)
    plan.launch(launch, problem.rule, problem.inputs, problem.results, problem.exclusive, width)


def by_blocks(plan: Plan, problem: Problem) -> None:
    cut = geometry.for_blocks(problem, plan.device)
    rule, inputs, results, exclusive, _ = _in_vectors(problem, cut.shape.vector)
    launch = columns.scan_strips.configure(cut.strips)
    plan.launch(launch, rule, inputs, results, exclusive, cut.shape)


def by_teams(plan: Plan, problem: Problem) -> None:
    blocks = plan.device.sm_count
    if (cut := geometry.for_teams(problem, plan.device, blocks)) is None:
        by_blocks(plan, problem)  # The strips do not fit, or could not all be resident.
        return
    shape, strips, members, reach = cut
    rule, inputs, results, exclusive, _ = problem.forwards()
    entries = 2 * strips * members * count_words(rule.identity) * shape.lanes
    scratch = plan.workspace((entries + columns.COUNTER_WORDS,), ox.i64)
    keeps_pace = strips > 1 and problem.shares_edges
    launch = columns.scan_strips_in_teams.configure((strips, members))
    plan.launch(launch, rule, inputs, results, scratch, exclusive, shape, reach, keeps_pace)


def _in_vectors(problem: Problem, vector: int) -> Problem:
    def grouped(x: rt.ArrayView) -> rt.ArrayView:
        split = x.reshape(*x.shape[:-2], x.shape[-2] // vector, vector, x.shape[-1])
        return split.transpose([*range(x.ndim - 1), x.ndim, x.ndim - 1])

    return problem.forwards().viewed(grouped) if vector > 1 else problem.forwards()


WAYS: dict[str, Callable[[Plan, Problem], None]] = {
    "waves": in_waves,
    "warps": by_warps,
    "blocks": by_blocks,
    "teams": by_teams,
}


def run(plan: Plan, problem: Problem, way: str | None) -> None:
    """Scan in the named way, or the best. Only waves can flatten what no view can."""
    WAYS[(way or best_way(problem, plan.device)) if problem.has_lines else "waves"](plan, problem)


def best_way(problem: Problem, device: rt.DeviceInfo) -> str:
    first, length = problem.results[0], problem.length
    is_along = all(abs(first.strides[-1]) <= abs(stride) for stride in first.strides)
    suits_warps = is_along and (length >= tuning.MIN_WARP_LINE or problem.lines == 1)
    if first.size <= tuning.SMALL_SIZE:
        return "warps" if suits_warps and length <= tuning.SMALL_LINE else "blocks"
    if is_along:
        are_many = problem.lines >= tuning.WARP_LINES_PER_SM * device.sm_count
        is_fast = length >= tuning.MIN_FAST_WARP_LINE and problem.forwards().is_vectorial(-1)
        if all(flattened(x).ndim == 1 for x in problem.views) and not (are_many and is_fast):
            return "waves"
        if suits_warps and (are_many or length <= tuning.SMALL_LINE):
            return "warps"
    if geometry.has_wide_strips(problem, device) or not (
        cut := geometry.for_teams(problem, device, device.sm_count)
    ):
        return "blocks"
    are_few = problem.lines * first.dtype.itemsize < 2 * device.sm_count * tuning.MIN_STRIP_BYTES
    suits_one = (problem.shares_edges or are_few) and length >= tuning.MIN_LONE_LINE
    return "teams" if cut.members >= tuning.MIN_TEAM or suits_one else "blocks"
