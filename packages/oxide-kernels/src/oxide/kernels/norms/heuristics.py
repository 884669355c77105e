"""Plans softmax or a norm: a row's memory and threads, and the CTA. Constants affect only speed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.block import ColumnGroup, Group, RowGroup
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    FastUnravel,
    ceil_div,
    maximum,
    minimum,
    next_power_of_2,
)
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.norms.monoids import HalfLayerNorm, RowStatistics
from oxide.kernels.norms.rows import one_pass_norm, two_pass_norm

THREADS = 256
"""In a CTA, unless its rows suit another size. Each is a power of two, and at least a warp."""
WIDE_THREADS = 512
"""In a CTA that then has a whole row, which is faster than sharing the row in a cluster."""
MOST_CTAS = 8
"""In a cluster: a power of two."""

# one_pass_norm
RESIDENT_THREADS = {8: 2048, 16: 1536, 32: 1024}
"""On an SM, by the most elements that each holds. This limits their registers, except on a chip
that cannot hold so many threads."""
REGISTER_ELEMENTS = max(RESIDENT_THREADS)
"""The most that a thread keeps of a row in registers. In f64 it is a quarter, or they spill."""
REGISTER_LOADS = (2, 3, 4, 6)
"""The vectors that a thread takes if it can: fewer are faster, and many rows are 3 * 2**n long."""
CTA_VECTORS = 256
"""What a CTA holds if its rows are short. Smaller CTAs cannot be started fast enough."""
REGISTER_FILL = 0.8
"""A row that would leave its threads emptier goes to shared memory, unless it is short."""
SHORT_BYTES = 512
"""Rows up to this size stay in registers, however they are aligned."""
NARROW_LOADS = 16
"""The most loads that a thread has in flight, if they are single elements."""
ROW_THREADS = 8
"""A row that would have fewer threads gives each less, so that a load takes whole sectors."""
WEIGHT_BYTES = 48
"""The weights and biases that a thread has in flight while its registers hold a row."""

# two_pass_norm
PASS_CTAS = 3
"""On an SM, so that some load while others compute."""
WIDE_CTAS = 2
"""The same if they have `WIDE_THREADS`, and in f64, whose `exp` and division need registers."""
PASS_LOADS = 4
"""The vectors that a thread has in flight."""
PASS_BYTES = 256
"""A row gets enough threads to leave each this much, if the rows fill the device."""
WIDE_ROW_BYTES = 32 * 1024
"""From this size, a row that a wide CTA can hold gets one, and half `PASS_BYTES` a thread."""

# Rows that run across memory
COLUMN_THREADS = 32
"""The fewest that a CTA takes side by side."""
FEW_COLUMN_THREADS = 8
"""The same if the CTAs would not fill the device. With fewer neighbours, a `RowGroup` is used."""

_REDUCTION_BYTES = 8 * 1024
"""Shared memory that is left for the all-reduce."""


class Problem(NamedTuple):
    """Rows along the last axis of `x` and `out`, neither of which is empty."""

    monoid: RowStatistics
    x: rt.ArrayView
    weight: rt.ArrayView | None
    bias: rt.ArrayView | None
    out: rt.ArrayView

    @property
    def length(self) -> int:
        return self.x.shape[-1]

    @property
    def rows(self) -> int:
        return self.x.size // self.length

    @property
    def row_bytes(self) -> int:
        itemsize: int = self.x.dtype.itemsize
        return self.length * itemsize

    @property
    def width(self) -> int:
        """The elements in a vector: 1 unless those of a row are adjacent and would fill one."""
        itemsize: int = self.x.dtype.itemsize
        is_packed = self.x.strides[-1] == self.out.strides[-1] == itemsize
        return VECTOR_BYTES // itemsize if is_packed and self.row_bytes >= VECTOR_BYTES else 1

    @property
    def is_ragged(self) -> bool:
        """Whether some row starts or ends within a vector."""
        is_whole = self.x.spec.aligned and self.out.spec.aligned and not self.length % self.width
        return self.width > 1 and not is_whole

    @property
    def is_f64(self) -> bool:
        return self.monoid.real is ox.f64

    @property
    def is_compute_heavy(self) -> bool:
        """Whether it has so much arithmetic for each byte that this rivals the memory's time."""
        return isinstance(self.monoid, HalfLayerNorm)

    @property
    def affine_bytes(self) -> int:
        """What an element's weight and bias take in registers."""
        return sum(a.dtype.itemsize for a in (self.weight, self.bias) if a is not None)


class Config(NamedTuple):
    """A row has `row_threads`, each of which has `loads` vectors of `width` in flight."""

    width: int
    loads: int
    row_threads: int
    cta_threads: int
    min_ctas: int
    """The CTAs that an SM must have registers for."""

    @property
    def elements(self) -> int:
        return self.width * self.loads

    def is_filled_by(self, problem: Problem) -> bool:
        return problem.length >= REGISTER_FILL * self.row_threads * self.elements

    def fits(self, device: rt.DeviceInfo) -> bool:
        return self.row_threads <= maximum(self.cta_threads, _most_row_threads(device))


def _by_registers(plan: Plan, problem: Problem) -> None:
    config = _register_config(problem)
    if config.fits(plan.device):
        _launch_one_pass(plan, problem, RowGroup, config)
    else:
        _by_passes(plan, problem)  # The strides are not those that were planned for.


def _by_shared(plan: Plan, problem: Problem) -> None:
    config = _two_pass_config(problem, plan.device)
    _launch_two_pass(plan, problem, RowGroup, config, _staged_bytes(problem, config, plan.device))


def _by_passes(plan: Plan, problem: Problem) -> None:
    _launch_two_pass(plan, problem, RowGroup, _two_pass_config(problem, plan.device))


def _by_columns(plan: Plan, problem: Problem) -> None:
    fills = problem.rows >= COLUMN_THREADS * PASS_CTAS * plan.device.sm_count
    most = THREADS // (COLUMN_THREADS if fills else FEW_COLUMN_THREADS)
    loads = _fewer(NARROW_LOADS) if problem.length < NARROW_LOADS else NARROW_LOADS
    if (config := _held(problem, 1, loads)).row_threads <= most:
        _launch_one_pass(plan, problem, ColumnGroup, config)
    else:
        config = Config(1, _pass_loads(problem, 1), most, THREADS, _pass_ctas(problem))
        _launch_two_pass(plan, problem, ColumnGroup, config)


Method = Callable[[Plan, Problem], None]

VARIANTS: dict[str, Method] = {
    "registers": _by_registers,
    "shared": _by_shared,
    "passes": _by_passes,
    "columns": _by_columns,
}


def variants_for(problem: Problem, device: rt.DeviceInfo) -> dict[str, Method]:
    """Those of `VARIANTS` that can hold these rows, with the fastest first."""
    held = _register_config(problem)
    names = ["registers", "shared"] if _suits_registers(problem, held) else ["shared", "registers"]
    if not held.fits(device):
        names.remove("registers")
    if not _staged_bytes(problem, _two_pass_config(problem, device), device):
        names.remove("shared")
    *_, across, along = map(abs, problem.x.strides)
    has_neighbours = problem.x.shape[-2] >= FEW_COLUMN_THREADS
    is_across = 0 < across < along and (has_neighbours or problem.length <= NARROW_LOADS)
    names = ["columns", *names, "passes"] if is_across else [*names, "passes", "columns"]
    return {name: VARIANTS[name] for name in names}


def _register_config(problem: Problem) -> Config:
    width = 1 if problem.is_ragged else problem.width
    most = minimum(REGISTER_ELEMENTS // (width * (4 if problem.is_f64 else 1)), NARROW_LOADS)
    if problem.length // width <= most * ROW_THREADS // 2:
        return _held(problem, width, _fewer(most))
    for loads in [n for n in REGISTER_LOADS if n < most and width > 1]:
        config = _held(problem, width, loads)
        # Where arithmetic is the limit, the all-reduce costs too much for so few elements.
        is_worthwhile = not problem.is_compute_heavy or config.elements > REGISTER_ELEMENTS // 2
        if config.row_threads <= THREADS and is_worthwhile and config.is_filled_by(problem):
            return config
    whole, three_quarters = _held(problem, width, most), _held(problem, width, most - most // 4)
    return three_quarters if three_quarters.row_threads == whole.row_threads else whole


def _held(problem: Problem, width: int, loads: int) -> Config:
    """With as many threads as it takes to hold a row in `loads` vectors each."""
    row_threads = next_power_of_2(ceil_div(problem.length // width, loads))
    if width == 1 or row_threads > WIDE_THREADS:
        threads, elements = THREADS, REGISTER_ELEMENTS
    else:
        threads = maximum(row_threads, next_power_of_2(ceil_div(CTA_VECTORS, loads)), ox.warp.size)
        elements = width * loads
    resident = max(n for most, n in RESIDENT_THREADS.items() if elements <= most)
    if problem.is_f64:
        resident = WIDE_CTAS * THREADS
    return Config(width, loads, row_threads, threads, maximum(resident // threads, 1))


def _suits_registers(problem: Problem, config: Config) -> bool:
    """Whether they are faster than shared memory."""
    if problem.row_bytes <= SHORT_BYTES:
        return True
    if not config.is_filled_by(problem) or (problem.is_ragged and problem.x.dtype.itemsize == 2):
        return False
    # The more warps wait for one another, the more loads each must have in flight.
    is_deep = config.loads >= PASS_LOADS
    if problem.is_compute_heavy:
        return config.row_threads <= (THREADS if is_deep else THREADS // 2)
    return config.row_threads <= (config.cta_threads if is_deep else THREADS)


def _two_pass_config(problem: Problem, device: rt.DeviceInfo) -> Config:
    width, size = problem.width, problem.row_bytes
    loads = _pass_loads(problem, width)
    tiles = ceil_div(problem.length // width, loads)
    to_fill = THREADS * device.sm_count // problem.rows
    wanted = maximum(ceil_div(size, PASS_BYTES), minimum(maximum(to_fill, ROW_THREADS), tiles))
    row_threads = minimum(next_power_of_2(wanted), _most_row_threads(device))
    widest = device.max_shared_bytes // WIDE_CTAS - _REDUCTION_BYTES
    is_wide = WIDE_ROW_BYTES <= size <= widest and row_threads <= WIDE_THREADS
    # A wide CTA's threads have fewer registers.
    would_spill = problem.is_f64 or (problem.is_ragged and problem.bias is not None)
    if is_wide and width > 1 and not would_spill:
        doubled = next_power_of_2(ceil_div(2 * size, PASS_BYTES))
        row_threads = minimum(maximum(row_threads, doubled), WIDE_THREADS)
        return Config(width, loads, row_threads, WIDE_THREADS, WIDE_CTAS)
    return Config(width, loads, row_threads, THREADS, _pass_ctas(problem))


def _staged_bytes(problem: Problem, config: Config, device: rt.DeviceInfo) -> int:
    """The shared memory in which a CTA would hold its rows, or 0 if it cannot."""
    if problem.width == 1 or not device.has("async_copy"):
        return 0
    each = ceil_div(problem.length // problem.width, config.row_threads)
    size = each * config.cta_threads * VECTOR_BYTES
    return size if size <= device.max_shared_bytes - _REDUCTION_BYTES else 0


def _most_row_threads(device: rt.DeviceInfo) -> int:
    return THREADS * (MOST_CTAS if device.has("cluster") else 1)


def _fewer(loads: int) -> int:
    return maximum(loads // 4, 2)


def _pass_loads(problem: Problem, width: int) -> int:
    loads = PASS_LOADS if width > 1 else NARROW_LOADS
    would_spill = problem.affine_bytes > (2 * problem.x.dtype.itemsize if width > 1 else 0)
    return maximum(loads // 2, 1) if would_spill else loads


def _pass_ctas(problem: Problem) -> int:
    return WIDE_CTAS if problem.is_f64 else PASS_CTAS


def _launch_one_pass(plan: Plan, problem: Problem, group: type[Group], config: Config) -> None:
    width, loads = config.width, config.loads
    most = maximum(WEIGHT_BYTES // (width * maximum(problem.affine_bytes, 4)), 1)
    # For the same number of rounds of stores, equal rounds take the fewest registers.
    stores = ceil_div(loads, ceil_div(loads, most)) if problem.affine_bytes else most
    _launch(plan, one_pass_norm, problem, group, config, (width, loads, stores))


def _launch_two_pass(
    plan: Plan, problem: Problem, group: type[Group], config: Config, staged_bytes: int = 0
) -> None:
    is_ragged, is_staged = config.width > 1 and problem.is_ragged, staged_bytes > 0
    misalignment = rt.symbolic.cast(ox.u8, problem.x.address % VECTOR_BYTES) if is_ragged else None
    bypasses_l1 = is_staged and problem.affine_bytes > 0 and (problem.is_compute_heavy or is_ragged)
    settings = misalignment, config.width, config.loads, is_staged, bypasses_l1
    _launch(plan, two_pass_norm, problem, group, config, settings, staged_bytes)


def _launch(
    plan: Plan,
    body: Callable[..., None],
    problem: Problem,
    group: type[Group],
    config: Config,
    settings: tuple[object, ...],
    shared_bytes: int = 0,
) -> None:
    row_threads, threads = config.row_threads, config.cta_threads
    kernel = _kernel(body, *map(int, (threads, ceil_div(row_threads, threads), config.min_ctas)))
    ctas = ceil_div(problem.rows * row_threads, threads)
    levels = rt.symbolic.cast(ox.u8, (minimum(row_threads, threads) - 1).bit_length())
    plan.launch(
        kernel.configure(ctas, shared_bytes=shared_bytes),
        *(*problem, FastUnravel.of(problem.x.shape[:-1]), group(levels), *settings),
    )


@functools.cache
def _kernel(body: Callable[..., None], threads: int, cluster: int, min_ctas: int) -> ox.Kernel:
    return hand_tuned(
        block=threads,
        cluster=cluster if cluster > 1 else None,
        min_blocks=min_ctas,
        fast_math=True,
        # A lane would fuse its own product into an all-reduce, and so get a different centre.
        fma=False,
    )(body)
