"""The ways to run softmax or a norm, how their threads share a row, and which way suits best."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.indexing import Unraveller
from oxide.kernels.norms import tuning
from oxide.kernels.norms.formulas import Formula
from oxide.kernels.norms.passes import in_passes
from oxide.kernels.norms.registers import in_registers
from oxide.kernels.norms.teams import Across, Along
from oxide.kernels.sizes import VECTOR_BYTES, divide_up, power_of_two
from oxide.kernels.work import Work

_BOARD_BYTES = 8 * 1024
"""Shared memory that is left for the warps' summaries."""


class Problem(NamedTuple):
    """Rows along the last axis of `x` and `out`, neither of which is empty."""

    formula: Formula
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
    def vector(self) -> int:
        """The elements in one, or 1 unless those of a row are adjacent and would fill it."""
        itemsize: int = self.x.dtype.itemsize
        is_packed = self.x.strides[-1] == self.out.strides[-1] == itemsize
        return (
            VECTOR_BYTES // itemsize if is_packed and self.length * itemsize >= VECTOR_BYTES else 1
        )

    @property
    def is_ragged(self) -> bool:
        """Whether some row starts or ends within a vector."""
        is_whole = self.x.spec.aligned and self.out.spec.aligned and not self.length % self.vector
        return self.vector > 1 and not is_whole


def by_registers(work: Work, problem: Problem) -> None:
    width, loads, members = _register_share(problem)
    if members > _most_members(work.device):
        by_passes(work, problem)  # The strides are not those that were planned for.
        return
    _launch(work, in_registers, problem, Along, members, width, loads, _stores(problem, width))


def by_shared(work: Work, problem: Problem) -> None:
    _by_passes(work, problem, _staged_bytes(problem, work.device))


def by_passes(work: Work, problem: Problem) -> None:
    _by_passes(work, problem, 0)


def _by_passes(work: Work, problem: Problem, staged_bytes: int) -> None:
    width, members = problem.vector, _pass_members(problem, work.device)
    misalignment = ox.u8(problem.x.address % VECTOR_BYTES) if problem.is_ragged else None
    settings = misalignment, width, _pass_loads(problem, width), staged_bytes > 0
    _launch(work, in_passes, problem, Along, members, *settings, shared_bytes=staged_bytes)


def by_columns(work: Work, problem: Problem) -> None:
    fills = problem.rows >= tuning.COLUMN_THREADS * tuning.PASS_BLOCKS * work.device.sm_count
    most = tuning.THREADS // (tuning.COLUMN_THREADS if fills else tuning.FEW_COLUMN_THREADS)
    loads = tuning.NARROW_LOADS
    if problem.length < loads:
        loads = _fewer(loads)
    members = power_of_two(divide_up(problem.length, loads))
    if members <= most:
        _launch(work, in_registers, problem, Across, members, 1, loads, _stores(problem, 1))
    else:
        _launch(work, in_passes, problem, Across, most, None, 1, _pass_loads(problem, 1), False)


Way = Callable[[Work, Problem], None]


def ways_for(problem: Problem, device: rt.Device) -> dict[str, Way]:
    """By name, with the best first."""
    width, loads, members = _register_share(problem)
    fits = {
        "registers": members <= _most_members(device),
        "shared": _staged_bytes(problem, device) > 0,
        "passes": True,
        "columns": True,
    }
    is_full = problem.length >= tuning.REGISTER_FILL * members * loads * width
    suits_registers = problem.length * problem.x.dtype.itemsize <= tuning.SHORT_BYTES or (
        members <= tuning.REGISTER_MEMBERS and is_full and not problem.is_ragged
    )
    names = ["registers", "shared"] if suits_registers else ["shared", "registers"]
    names = ["columns", *names, "passes"] if _is_across(problem) else [*names, "passes", "columns"]
    return {name: WAYS[name] for name in names if fits[name]}


WAYS: dict[str, Way] = {
    "registers": by_registers,
    "shared": by_shared,
    "passes": by_passes,
    "columns": by_columns,
}


def _is_across(problem: Problem) -> bool:
    """Whether neighbouring threads had better take neighbouring rows."""
    *_, across, along = map(abs, problem.x.strides)
    has_neighbours = problem.x.shape[-2] >= tuning.FEW_COLUMN_THREADS
    return 0 < across < along and (has_neighbours or problem.length <= tuning.NARROW_LOADS)


def _register_share(problem: Problem) -> tuple[int, int, int]:
    """The width of a run, the runs that a thread holds, and the threads that hold a row."""
    width = 1 if problem.is_ragged else problem.vector
    fit = tuning.REGISTER_ELEMENTS // (width * (4 if problem.formula.real is ox.f64 else 1))
    loads, runs = min(fit, tuning.NARROW_LOADS), problem.length // width
    if runs <= loads * tuning.ROW_THREADS // 2:
        return width, _fewer(loads), power_of_two(divide_up(runs, _fewer(loads)))
    members, three_quarters = power_of_two(divide_up(runs, loads)), loads - loads // 4
    # Many models are three times a power of two wide.
    return width, three_quarters if runs <= members * three_quarters else loads, members


def _fewer(loads: int) -> int:
    return max(loads // 4, 2)


def _stores(problem: Problem, width: int) -> int:
    return max(tuning.WEIGHT_BYTES // (width * max(_affine_bytes(problem), 4)), 1)


def _affine_bytes(problem: Problem) -> int:
    """What an element's weight and bias take in registers."""
    return sum(a.dtype.itemsize for a in (problem.weight, problem.bias) if a is not None)


def _pass_loads(problem: Problem, width: int) -> int:
    loads = tuning.PASS_LOADS if width > 1 else tuning.NARROW_LOADS
    is_heavy = _affine_bytes(problem) > (2 * problem.x.dtype.itemsize if width > 1 else 0)
    return max(loads // 2, 1) if is_heavy else loads


def _pass_members(problem: Problem, device: rt.Device) -> int:
    size = problem.length * problem.x.dtype.itemsize
    runs = problem.length // problem.vector
    batches = divide_up(runs, _pass_loads(problem, problem.vector))
    to_fill = tuning.THREADS * device.sm_count // problem.rows
    wanted = max(divide_up(size, tuning.PASS_BYTES), min(max(to_fill, tuning.ROW_THREADS), batches))
    return min(power_of_two(wanted), _most_members(device))


def _staged_bytes(problem: Problem, device: rt.Device) -> int:
    """The shared memory in which a block would hold its rows, or 0 if it cannot."""
    if problem.vector == 1 or not device.has("async_copy"):
        return 0
    each = divide_up(problem.length // problem.vector, _pass_members(problem, device))
    size = each * tuning.THREADS * VECTOR_BYTES
    return size if size <= device.max_shared_bytes - _BOARD_BYTES else 0


def _most_members(device: rt.Device) -> int:
    return tuning.THREADS * (tuning.MOST_BLOCKS if device.has("cluster") else 1)


def _launch(
    work: Work,
    body: Callable[..., None],
    problem: Problem,
    team: type[Along] | type[Across],
    members: int,
    *settings: Any,
    shared_bytes: int = 0,
) -> None:
    threads = tuning.THREADS
    resident = tuning.REGISTER_BLOCKS if body is in_registers else tuning.PASS_BLOCKS
    if problem.formula.real is ox.f64:
        resident = min(resident, 2)  # Its exponential and its division need more registers.
    kernel = _kernel(body, threads, divide_up(members, threads), resident)
    launch = kernel.configure(divide_up(problem.rows * members, threads), shared_bytes=shared_bytes)
    levels = ox.u8((min(members, threads) - 1).bit_length())
    work.launch(launch, *problem, Unraveller.of(problem.x.shape[:-1]), team(levels), *settings)


@functools.cache
def _kernel(body: Callable[..., None], threads: int, blocks: int, resident: int) -> Any:
    return ox.kernel(
        body,
        block=threads,
        cluster=blocks if blocks > 1 else None,
        min_blocks=resident,
        negative_indices=False,
        fast_math=True,
        # A lane would fuse its own product into a merge, and so disagree with others on a centre.
        fma=False,
    )
