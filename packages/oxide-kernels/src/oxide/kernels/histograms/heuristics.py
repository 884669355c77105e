"""Plans a histogram: its table, its windows and its grid. Constants affect only speed."""

from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.heuristics import device_reduce
from oxide.kernels.collective.layout import rows_of
from oxide.kernels.dispatch.dtypes import is_float
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    FastUnravel,
    ceil_div,
    maximum,
    minimum,
    round_up,
)
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.histograms.binning import Rule
from oxide.kernels.histograms.kernels import (
    MOST_CELLS,
    THREADS,
    Config,
    Limits,
    count_bins,
    prepare_bins,
)
from oxide.kernels.histograms.sums import ExactSums, Exponents, IntegerSums, Sums
from oxide.kernels.histograms.tables import BYTE_VALUES, LANES, direct_cells, direct_words

VECTOR_LOADS = 4
"""The loads that a thread has in flight, if they are vectors. At most 4."""
NARROW_LOADS = 16
"""The same for single elements."""

ALONE_ELEMENTS = 2**16
ALONE_BINS = 2**14
ALONE_WEIGHTS = 2**14
ALONE_WEIGHTED_BINS = 2**8
"""One CTA takes up to so many in about the time of a second launch."""
CTA_ELEMENTS = 8 * THREADS
"""The fewest that are worth another CTA, and so another table."""

TABLE_BYTES = 192 * 1024
"""The most for a table. The rest of the SM's memory is L1, which holds the loads in flight."""
_RESERVED_BYTES = 1024
"""For the collectives."""
FEW_COPIES = 4
"""Of a small input's table, which takes longer to clear and flush than to fill."""
SMALL_TABLE = 4096
"""So many bins always get a direct table, and more do if each CTA has as many elements."""
SHARED_PASSES = 6
SHARED_PASS_BYTES = 24
"""Direct tables beat global atomics up to so many passes, and bytes read for each element."""

CACHE_ENTRIES = 8192
ELEMENTS_PER_ENTRY = 8
"""Between a cache's flushes. With sorted keys, their bins should fill only part of it."""
SAMPLED_REPEATS = 16
"""Of 32 adjacent elements. If so many share a bin, one cached pass beats several windows."""
L2_BYTES = 20 * 2**20
"""The totals that stay in L2 while the input streams through it."""
L2_PASS_BYTES = 32
"""Passes with windows in L2 beat atomics that miss it, until they read more for an element."""

WORKSPACE_RATIO = 64
LEAST_WORKSPACE_BYTES = 4 * 2**20
"""The cells of weighted sums take that share of the input, or this much if it is more."""
FULL_SPAN_COPIES = 4
"""If so many copies fit with cells for every exponent, the weights are not read for their span."""

LEAST_GUESS = 4096
GUESS_RATIO = 64
WEIGHTED_GUESS = 256
"""The bins of `bincount`'s first pass: a share of the elements, or fewer for weights."""


class Problem(NamedTuple):
    """What is counted."""

    inputs: tuple[rt.ArrayView, ...]
    """The elements, and their weights if they have any."""
    bins: int
    """An upper bound: the kernel takes the length of its output."""

    @property
    def size(self) -> int:
        return self.inputs[0].size

    @property
    def is_weighted(self) -> bool:
        return len(self.inputs) > 1

    @property
    def element_bytes(self) -> int:
        return sum(x.dtype.itemsize for x in self.inputs)

    @property
    def is_alone(self) -> bool:
        if self.is_weighted:
            return self.bins <= ALONE_WEIGHTED_BINS and bool(self.size <= ALONE_WEIGHTS)
        return self.bins <= ALONE_BINS and bool(self.size <= ALONE_ELEMENTS)

    @property
    def shared_passes(self) -> int:
        # A weight takes several global atomics.
        allowed = SHARED_PASS_BYTES * (2 if self.is_weighted else 1)
        return min(SHARED_PASSES, allowed // self.element_bytes)

    def ctas(self, device: rt.DeviceInfo) -> int:
        wanted = ceil_div(self.size, CTA_ELEMENTS)
        if self.is_weighted:  # A thread rounds each sum.
            wanted = maximum(wanted, ceil_div(self.bins, THREADS))
        return 1 if self.is_alone else minimum(wanted, device.sm_count)

    def table_cells(self, device: rt.DeviceInfo) -> int:
        """The most in a direct table."""
        return direct_cells(_table_words(device) // len(self.inputs))


def tables_for(device: rt.DeviceInfo, problem: Problem) -> list[str]:
    """The variants, with the fastest first."""
    bins, names = problem.bins, ["shared", "cached"]
    if bins > problem.table_cells(device) * problem.shared_passes or (
        bins > SMALL_TABLE and bins * problem.ctas(device) > problem.size
    ):
        names.reverse()
    return ["bytes", *names] if problem.element_bytes == 1 else names


def guessed_bins(device: rt.DeviceInfo, problem: Problem) -> int:
    """As many as `bincount` can count at no cost, in the pass that finds the greatest element."""
    if problem.is_weighted:
        return WEIGHTED_GUESS
    if problem.element_bytes == 1:
        return BYTE_VALUES
    share = problem.size // max(GUESS_RATIO, device.sm_count)
    return min(max(share, LEAST_GUESS), problem.table_cells(device))


def launch_histogram(
    plan: Plan, table: str, problem: Problem, rule: Rule, out: rt.ArrayView, summary: rt.ArrayView
) -> None:
    """Add the launches that fill `out`, and `summary` with the edges or the greatest element."""
    if not problem.size or not problem.bins:
        _prepare(plan, rule, out, summary)
        return
    sums: Sums | None = None
    totals, cells, window = out, 1, MOST_CELLS
    if problem.is_weighted:
        sums, cells = _sums(plan, problem, out)
        room = maximum(
            problem.size * problem.element_bytes // WORKSPACE_RATIO, LEAST_WORKSPACE_BYTES
        )
        window = minimum(minimum(room, L2_BYTES) // 8, problem.bins * cells)
        totals = plan.workspace((window,), ox.i64)
    elif ceil_div(8 * problem.bins, L2_BYTES) * problem.element_bytes <= L2_PASS_BYTES:
        window = L2_BYTES // 8
    if not problem.is_alone:
        _prepare(plan, rule, totals, summary)

    rows = rows_of(problem.inputs, tuple(range(problem.inputs[0].ndim)), any_order=True)
    inputs, width = tuple(x[0] for x in rows.inputs), VECTOR_BYTES // rows.itemsize
    has_vectors = all(x.spec.aligned and x.spec.unit_axis == x.ndim - 1 for x in inputs)
    if not has_vectors or (len(rows.reduced) > 1 and rows.reduced[-1] % width):
        width = 1
    loads = (VECTOR_LOADS if width > 1 else NARROW_LOADS) // len(inputs)
    direct = minimum(problem.table_cells(plan.device), window)
    words = _shared_words(plan.device, table, problem, cells)
    tiles = (
        words // (len(inputs) + 1) * ELEMENTS_PER_ENTRY // (THREADS * loads * width * len(inputs))
    )
    one_pass = {"shared": direct, "cached": window}.get(table, problem.bins)
    samples = sums is None and problem.bins > one_pass
    plan.launch(
        count_bins.configure(problem.ctas(plan.device), shared_bytes=4 * words),
        *(inputs, FastUnravel.of(rows.reduced), rule, sums, totals, out, summary),
        Limits(direct, window, problem.shared_passes, tiles, SAMPLED_REPEATS),
        Config(table, width, loads, samples, problem.is_alone),
    )


def _prepare(plan: Plan, rule: Rule, totals: rt.ArrayView, summary: rt.ArrayView) -> None:
    ctas = ceil_div(maximum(totals.size, summary.size), THREADS)
    plan.launch(
        prepare_bins.configure(minimum(ctas, 2 * plan.device.sm_count)), rule, totals, summary
    )


def _sums(plan: Plan, problem: Problem, out: rt.ArrayView) -> tuple[Sums, int]:
    """How to add the weights, and the most cells that a bin can need."""
    if not is_float(out.dtype):
        return IntegerSums(), 1
    weights = problem.inputs[1]
    sums = ExactSums(weights.dtype.type(0), None)
    cells, copies = sums.adder().cells, 1 if problem.is_alone else FULL_SPAN_COPIES
    if problem.bins * cells * copies <= problem.table_cells(plan.device):
        return sums, cells
    found = plan.workspace((3,), ox.u32)
    parts = (found[k, ...] for k in range(3))
    device_reduce(plan, Exponents(), weights, tuple(range(weights.ndim)), *parts)
    return sums._replace(exponents=found), cells


def _table_words(device: rt.DeviceInfo) -> int:
    return min(TABLE_BYTES, device.max_shared_bytes - _RESERVED_BYTES) // 4


def _shared_words(device: rt.DeviceInfo, table: str, problem: Problem, cells: int) -> int:
    """The kernel fits its table to this."""
    if table == "bytes":
        return 0
    planes = len(problem.inputs)
    words = CACHE_ENTRIES * (planes + 1)
    if table == "shared":
        one, copies = (
            planes * direct_words(problem.bins * cells),
            FEW_COPIES if problem.is_alone else LANES,
        )
        while copies > 1 and one * copies > _table_words(device) and cells == 1:
            copies //= 2
        words = one * copies
    return min(round_up(words, 4 * planes), _table_words(device))
