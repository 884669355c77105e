"""Plans a scan: which kernel suits it, and the shape of that kernel's tiles.

The constants decide only the speed. Any that keep to the stated limits give right results.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.chained_scan import SCAN_WARPS, STAGES, TileShape
from oxide.kernels.collective.exponents import WideProduct
from oxide.kernels.collective.monoid import Arithmetic
from oxide.kernels.collective.tile_status import count_words
from oxide.kernels.collective.tiles import SECTOR_BYTES
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    ceil_div,
    maximum,
    minimum,
    next_power_of_2,
)
from oxide.kernels.dispatch.operands import flattened
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.scan import columns, rows
from oxide.kernels.scan.columns import SPLIT_THREADS, THREADS, PanelShape
from oxide.kernels.scan.problem import NARROW_BYTES, Problem

WIDTH = 4
"""The most elements in a thread's vector: a power of two, and at most `monoid.CHAIN`."""

# single_pass_scan
MAX_LOADS = 4
"""The vectors that a thread has in a tile."""
MAX_TILE_BYTES = 32 * 1024
MAX_THREAD_WORDS = 32
"""The registers that a thread's partials may take, which also bounds the size of the code."""

# cluster_per_row_scan
CLUSTER_THREAD_WORDS = 32
"""The registers that a thread's part of the row may take."""

# column_scan and split_column_scan
THREAD_BYTES = 128
"""What a thread holds of a tile."""
NARROW_SPLIT_THREAD_BYTES = 176
"""The same in `split_column_scan`, for a narrow panel."""
CTAS_PER_SM = 1
"""Of `split_column_scan`, by default. With 2, one can load while the other waits at a barrier."""
PANELS_PER_SM = 8
"""Panels are made narrower until there are this many, but not below `MIN_PANEL_BYTES`."""
MIN_PANEL_BYTES = 128
WIDE_PANELS_PER_SM = 1.5
"""With this many panels as wide as a CTA, those that share sectors need not be split."""
POLLED_WORDS = 9
"""The most status words that one thread waits for."""
LEAST_POLLS = 3
"""A narrow panel has threads to spare, so each waits for as few CTAs as this."""
WORKSPACE_RATIO = 128
"""The input is about this many times larger than the statuses, or more."""

# The choice of a kernel
SMALL_SIZE = 32 * 1024
"""Up to here the launch costs more than the scan, so a call takes no workspace."""
SMALL_ROW = 4096
"""The most that one warp scans in a small call."""
MAX_CLUSTER_SIZE = 2**17
"""Up to here, a longer row than that goes to one cluster if it fits, and so takes no workspace."""
MIN_WARP_ROW = 32
MIN_FAST_WARP_ROW = 256
WARP_ROWS_PER_SM = 128
"""With this many aligned rows of at least `MIN_FAST_WARP_ROW`, a warp takes each."""
MIN_SPLITS = 2
"""Fewer CTAs to a panel are not worth a workspace and a cooperative launch."""
MIN_UNSPLIT_LENGTH = 1024
"""From this length even one is worth it, if panels share sectors or are too few for the device."""

_SPARE_BYTES = 1024
"""Shared memory for barriers and alignment."""
_REGISTER_BYTES = 4


def launch_scan(plan: Plan, problem: Problem, variant: str) -> None:
    """Scan by one of `VARIANTS`. Only `single_pass_scan` can flatten what no view can."""
    if any(x.shape != problem.results[0].shape for x in problem.inputs):
        variant = "waves"
    VARIANTS[variant](plan, problem)


def _by_fastest(plan: Plan, problem: Problem) -> None:
    _fastest(problem, plan.device)(plan, problem)


def _fastest(problem: Problem, device: rt.DeviceInfo) -> Callable[[Plan, Problem], None]:
    first, length = problem.results[0], problem.length
    is_along = all(abs(first.strides[-1]) <= abs(stride) for stride in first.strides)
    suits_warps = is_along and (length >= MIN_WARP_ROW or problem.rows == 1)
    if length > SMALL_ROW and first.size <= MAX_CLUSTER_SIZE and _suits_clusters(problem, device):
        return _by_clusters
    if first.size <= SMALL_SIZE:
        return _by_warps if suits_warps and length <= SMALL_ROW else _by_columns
    if is_along:
        are_many = problem.rows >= WARP_ROWS_PER_SM * device.sm_count
        is_fast = length >= MIN_FAST_WARP_ROW and problem.forwards().has_vectors(-1)
        if all(flattened(x).ndim == 1 for x in problem.views) and not (are_many and is_fast):
            return _by_single_pass
        if suits_warps and (are_many or length <= SMALL_ROW):
            return _by_warps
    if _has_wide_panels(problem, device) or not (split := _split(problem, device, CTAS_PER_SM)):
        return _by_columns
    are_few = problem.rows * first.dtype.itemsize < 2 * device.sm_count * MIN_PANEL_BYTES
    suits_one = (problem.shares_sectors or are_few) and length >= MIN_UNSPLIT_LENGTH
    if split.splits >= MIN_SPLITS * CTAS_PER_SM or suits_one:
        return functools.partial(_by_split_columns, CTAS_PER_SM)
    return _by_columns


def _by_single_pass(plan: Plan, problem: Problem) -> None:
    device, row_length = plan.device, problem.length if problem.rows > 1 else None
    flat = problem.viewed(flattened)
    words = count_words(rows.segmented_if(problem.monoid, row_length))
    if (shape := _tile_shape(flat, device, row_length, words)) is None:
        problem = _with_flat_copies(plan, problem)
        (_by_warps if problem.rows >= device.sm_count else _by_columns)(plan, problem)
        return
    monoid, inputs, results, exclusive, reverse = flat
    tiles = ceil_div(results[0].size, shape.length)
    plan.launch(
        rows.single_pass_scan.configure(minimum(tiles, plan.device.sm_count)),
        *(
            monoid,
            inputs,
            results,
            row_length,
            plan.workspace((tiles * words,), ox.i64, zeroed=True),
        ),
        *(exclusive, reverse, shape, ceil_div(device.sm_count, ox.warp.size)),
    )


def _tile_shape(
    problem: Problem, device: rt.DeviceInfo, row_length: int | None, words: int
) -> TileShape | None:
    """The largest tiles that fit in shared memory, if any do, with no vector longer than a row."""
    aggregates = (STAGES * SCAN_WARPS + 2) * _REGISTER_BYTES * words
    room = (device.max_shared_bytes - _SPARE_BYTES - aggregates) // STAGES
    least = SCAN_WARPS * ox.warp.size * sum(x.dtype.itemsize for x in problem.inputs)
    if room < least:
        return None
    # Unless it is segmented, a `WideProduct` has no exponent in registers for each element.
    is_light = isinstance(problem.monoid, WideProduct) and row_length is None
    held = 2 if is_light else count_words(problem.monoid)
    each = min(min(room, MAX_TILE_BYTES) // least, MAX_THREAD_WORDS // held)
    width = 1 << max(1, min(WIDTH, each, row_length or each)).bit_length() - 1
    suits_tma = all(
        x.ndim == 1 and x.spec.unit_axis == 0 and x.spec.aligned for x in problem.inputs
    )
    return TileShape(max(1, min(MAX_LOADS, each // width)), width, device.has("tma") and suits_tma)


def _with_flat_copies(plan: Plan, problem: Problem) -> Problem:
    """The same scan, with a copy of each input that no view can flatten."""

    def flat(x: rt.ArrayView) -> rt.ArrayView:
        if x.shape == problem.results[0].shape:
            return x
        plan.copy(x, dense := plan.workspace(x.shape, x.dtype))
        return dense.reshape(-1)

    return problem.viewed(flat)


def _by_warps(plan: Plan, problem: Problem) -> None:
    monoid, inputs, results, exclusive, _ = problem = problem.forwards()
    launch = rows.warp_per_row_scan.over(problem.rows * ox.warp.size)
    plan.launch(launch, monoid, inputs, results, exclusive, WIDTH if problem.has_vectors(-1) else 1)


def _by_clusters(plan: Plan, problem: Problem) -> None:
    if not _fits_cluster(problem, plan.device):
        _by_single_pass(plan, problem)
        return
    monoid, inputs, results, exclusive, _ = problem = problem.forwards()
    launch = rows.cluster_per_row_scan.configure(problem.rows * rows.CLUSTER_CTAS)
    plan.launch(launch, monoid, inputs, results, exclusive, WIDTH, _cluster_loads(problem))


def _cluster_loads(problem: Problem) -> int:
    """The vectors that a thread has room for in its registers."""
    loaded = ceil_div(sum(x.dtype.itemsize for x in problem.inputs), _REGISTER_BYTES)
    return CLUSTER_THREAD_WORDS // (WIDTH * max(loaded, count_words(problem.monoid)))


def _fits_cluster(problem: Problem, device: rt.DeviceInfo) -> bool:
    room = rows.CLUSTER_CTAS * rows.CLUSTER_CTA_THREADS * WIDTH * _cluster_loads(problem)
    is_too_narrow = device.is_gpu and device.sm_count < 2 * rows.CLUSTER_CTAS  # A green context.
    return device.has("cluster") and not is_too_narrow and problem.length <= room


def _suits_clusters(problem: Problem, device: rt.DeviceInfo) -> bool:
    """A cluster refuses a user's function that has a `raise`, as the TMA of a longer scan does."""
    is_long = problem.rows == 1 and problem.length > SMALL_SIZE
    is_allowed = is_long or isinstance(problem.monoid, Arithmetic)
    return is_allowed and _fits_cluster(problem, device) and problem.forwards().has_vectors(-1)


def _by_columns(plan: Plan, problem: Problem) -> None:
    """Panels as wide as still fill the device, and no narrower than their length can use."""
    shape = _panel_shape(problem, THREADS, plan.device.max_shared_bytes, is_split=False)
    width, across = shape.width, THREADS
    vectors = problem.rows // width
    fewest = MIN_PANEL_BYTES // (width * problem.results[0].dtype.itemsize)
    if _has_wide_panels(problem, plan.device):
        fewest = THREADS // width
    while (
        across > max(fewest, 1)
        and vectors < across * plan.device.sm_count * PANELS_PER_SM
        and THREADS // across * shape.depth < problem.length
    ):
        across //= 2
    # Each value is compiled separately, so only a narrow panel has exactly a thread for a column.
    across = shape.across if shape.is_narrow else minimum(across, next_power_of_2(vectors))

    def in_vectors(x: rt.ArrayView) -> rt.ArrayView:
        grouped = x.reshape(*x.shape[:-2], x.shape[-2] // width, width, x.shape[-1])
        return grouped.transpose([*range(x.ndim - 1), x.ndim, x.ndim - 1])

    problem = problem.forwards()
    monoid, inputs, results, exclusive, _ = problem.viewed(in_vectors) if width > 1 else problem
    launch = columns.column_scan.configure(ceil_div(vectors, across))
    plan.launch(launch, monoid, inputs, results, exclusive, shape._replace(across=across))


def _has_wide_panels(problem: Problem, device: rt.DeviceInfo) -> bool:
    """Whether panels can be so wide that they share few sectors, and still fill the device."""
    return problem.shares_sectors and problem.rows / THREADS >= WIDE_PANELS_PER_SM * device.sm_count


def _by_split_columns(ctas_per_sm: int, plan: Plan, problem: Problem) -> None:
    if (split := _split(problem, plan.device, ctas_per_sm)) is None:
        _by_columns(plan, problem)  # The tiles do not fit, or the CTAs could not all be resident.
        return
    shape, panels, splits, polls = split
    monoid, inputs, results, exclusive, _ = problem.forwards()
    words = 2 * panels * splits * count_words(monoid) * shape.across + columns.COUNTER_WORDS
    plan.launch(
        columns.split_column_kernel(ctas_per_sm).configure((panels, splits)),
        *(monoid, inputs, results, plan.workspace((words,), ox.i64), exclusive, shape, polls),
        panels > 1 and problem.shares_sectors,
    )


class _Split(NamedTuple):
    shape: PanelShape
    panels: int
    splits: int
    """The CTAs that share a panel."""
    polls: int


def _split(problem: Problem, device: rt.DeviceInfo, ctas_per_sm: int) -> _Split | None:
    """The panels that keep the most threads busy, if the resident CTAs are enough for any."""
    ctas, threads = ctas_per_sm * device.sm_count, SPLIT_THREADS // ctas_per_sm
    shared_bytes = device.max_shared_bytes // ctas_per_sm - (ctas_per_sm > 1) * _SPARE_BYTES
    shape = _panel_shape(problem, threads, shared_bytes, is_split=True)
    words = count_words(problem.monoid)
    # Each thread has two partials to exchange, and its rows of two tiles.
    if threads * 2 * (1 + shape.depth) * _REGISTER_BYTES * words > shared_bytes:
        return None
    sector = max(1, SECTOR_BYTES // problem.results[0].dtype.itemsize)
    # Each column of each CTA has two statuses, whose words are 8 bytes.
    room = sum(x.size * x.dtype.itemsize for x in problem.inputs) // WORKSPACE_RATIO
    widest = minimum(maximum(room // (16 * words * ctas), 2 * ox.warp.size // ctas_per_sm), threads)
    choose = functools.partial(
        _busiest_panels, shape._replace(across=int(shape.across)), threads, words, sector
    )
    across, polls = rt.symbolic.tabulate(choose, ctas, problem.rows, problem.length, widest)
    split = _split_of(
        shape._replace(across=across), threads, polls, ctas, problem.rows, problem.length
    )
    return split if split.splits else None


def _split_of(
    shape: PanelShape, threads: int, polls: int, ctas: int, count: int, length: int
) -> _Split:
    panels, down = ceil_div(count, shape.across), shape.down(threads)
    splits = minimum(ctas // panels, down * polls, ceil_div(length, down * shape.depth))
    return _Split(shape, panels, splits, polls)


@functools.lru_cache(256)
def _busiest_panels(
    shape: PanelShape,
    threads: int,
    words: int,
    sector: int,
    ctas: int,
    count: int,
    length: int,
    widest: int,
) -> tuple[int, int]:
    """Their width, and the CTAs that each thread must poll."""

    def busy_threads(split: _Split) -> float:
        across = split.shape.across
        # A warp that has parts of two rows of a tile touches more cache lines.
        is_even = across % ox.warp.size == 0 or split.panels == 1
        waste = 1 if is_even else 1.1 + ox.warp.size / across / 4
        return count * split.splits * split.shape.down(threads) / waste

    polls = ceil_div(POLLED_WORDS, words)
    widths = [shape.across] if shape.is_narrow else range(sector, widest + 1, sector)
    splits = (
        _split_of(shape._replace(across=n), threads, polls, ctas, count, length) for n in widths
    )
    best = max(splits, key=busy_threads)
    needed = max(ctas // best.panels, 1)
    if shape.is_narrow:
        needed = max(ceil_div(needed, shape.down(threads)), LEAST_POLLS)
    return best.shape.across, min(polls, needed)


def _panel_shape(problem: Problem, threads: int, shared_bytes: int, is_split: bool) -> PanelShape:
    """Unless the panel is narrow, its `across` is left for the caller to choose."""
    adjacent = problem.adjacent
    partial_bytes = sum(max(field.itemsize, _REGISTER_BYTES) for field in problem.monoid.identity)
    held = max(partial_bytes, sum(x.dtype.itemsize for x in problem.inputs))
    width = min(WIDTH, VECTOR_BYTES // max(x.dtype.itemsize for x in problem.views))
    fits = adjacent > 1 and adjacent % width == 0 and problem.has_vectors(-2)
    if is_split or not (fits and width * held <= THREAD_BYTES // 2):
        width = 1
    depth = max(1, THREAD_BYTES // (width * held))
    is_narrow = adjacent * problem.results[0].dtype.itemsize < NARROW_BYTES
    is_narrow = is_narrow and 4 * problem.length >= threads // (adjacent // width) * depth
    if is_narrow and is_split:
        depth = max(1, NARROW_SPLIT_THREAD_BYTES // held)
    if buffers := 2 if is_split else int(is_narrow):
        # Besides the tiles, shared memory has two partials for each thread to exchange.
        fit = shared_bytes * 7 // 8 // (threads * width * partial_bytes)
        # With an odd depth, the rows of neighbouring threads start in different banks.
        depth = max(1, min(depth, (fit - 2) // buffers - 1)) | 1
    return PanelShape(width, depth, adjacent // width if is_narrow else 0, is_narrow, buffers)


VARIANTS: dict[str, Callable[[Plan, Problem], None]] = {
    "auto": _by_fastest,
    "waves": _by_single_pass,
    "warps": _by_warps,
    "cluster": _by_clusters,
    "blocks": _by_columns,
    "teams": functools.partial(_by_split_columns, 1),
    "half_teams": functools.partial(_by_split_columns, 2),
}
"""The default chooses late, since the fastest kernel depends on the results' strides too."""
