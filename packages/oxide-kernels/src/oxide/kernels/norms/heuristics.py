"""How many threads share a row, how much each takes at once, and how they make up blocks."""

from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, divide_up, power_of_two
from oxide.kernels.norms import tuning
from oxide.kernels.norms.monoids import Formula, NarrowLayerNorm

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

    @property
    def row_bytes(self) -> int:
        return int(self.length * self.x.dtype.itemsize)

    @property
    def is_heavy(self) -> bool:
        """Whether it has so much arithmetic for each byte that this rivals the memory's time."""
        return isinstance(self.formula, NarrowLayerNorm)

    @property
    def affine_bytes(self) -> int:
        """What an element's weight and bias take in registers."""
        return sum(a.dtype.itemsize for a in (self.weight, self.bias) if a is not None)


class Sharing(NamedTuple):
    """A row has `members` threads, each of which takes `loads` runs of `width` at once."""

    width: int
    loads: int
    members: int
    threads: int
    """In a block."""
    resident: int
    """The blocks that a multiprocessor must have registers for."""

    @property
    def elements(self) -> int:
        return self.width * self.loads

    def is_filled_by(self, problem: Problem) -> bool:
        return problem.length >= tuning.REGISTER_FILL * self.members * self.elements


def for_registers(problem: Problem) -> Sharing:
    width = 1 if problem.is_ragged else problem.vector
    fit = tuning.REGISTER_ELEMENTS // (width * (4 if problem.formula.real is ox.f64 else 1))
    most, runs = min(fit, tuning.NARROW_LOADS), problem.length // width
    if runs <= most * tuning.ROW_THREADS // 2:
        return _held(problem, width, _fewer(most))
    for loads in [n for n in tuning.REGISTER_LOADS if n < most and width > 1]:
        sharing = _held(problem, width, loads)
        # A heavy thread's share of the merge is too dear for so few elements.
        is_worthwhile = not problem.is_heavy or sharing.elements > tuning.REGISTER_ELEMENTS // 2
        if sharing.members <= tuning.THREADS and is_worthwhile and sharing.is_filled_by(problem):
            return sharing
    whole, three_quarters = _held(problem, width, most), _held(problem, width, most - most // 4)
    return three_quarters if three_quarters.members == whole.members else whole


def _held(problem: Problem, width: int, loads: int) -> Sharing:
    members = power_of_two(divide_up(problem.length // width, loads))
    if width == 1 or members > tuning.WIDE_THREADS:
        threads, elements = tuning.THREADS, tuning.REGISTER_ELEMENTS
    else:
        threads = max(members, power_of_two(divide_up(tuning.BLOCK_VECTORS, loads)), ox.warp.size)
        elements = width * loads
    resident = max(n for most, n in tuning.REGISTER_THREADS.items() if elements <= most)
    if problem.formula.real is ox.f64:
        resident = tuning.WIDE_BLOCKS * tuning.THREADS
    return Sharing(width, loads, members, threads, max(resident // threads, 1))


def suits_registers(problem: Problem, sharing: Sharing) -> bool:
    """Whether they are faster than shared memory."""
    if problem.row_bytes <= tuning.SHORT_BYTES:
        return True
    if not sharing.is_filled_by(problem) or (problem.is_ragged and problem.x.dtype.itemsize == 2):
        return False
    # The more warps wait for one another, the more each must have in flight.
    is_deep = sharing.loads >= tuning.PASS_LOADS
    if problem.is_heavy:
        return sharing.members <= (tuning.THREADS if is_deep else tuning.THREADS // 2)
    return sharing.members <= (sharing.threads if is_deep else tuning.THREADS)


def for_passes(problem: Problem, device: rt.DeviceInfo) -> Sharing:
    width, size = problem.vector, problem.row_bytes
    loads = _pass_loads(problem, width)
    batches = divide_up(problem.length // width, loads)
    to_fill = tuning.THREADS * device.sm_count // problem.rows
    wanted = max(divide_up(size, tuning.PASS_BYTES), min(max(to_fill, tuning.ROW_THREADS), batches))
    members = min(power_of_two(wanted), most_members(device))
    widest = device.max_shared_bytes // tuning.WIDE_BLOCKS - _BOARD_BYTES
    is_wide = tuning.WIDE_ROW_BYTES <= size <= widest and members <= tuning.WIDE_THREADS
    is_cramped = problem.formula.real is ox.f64 or (problem.is_ragged and problem.bias is not None)
    if is_wide and width > 1 and not is_cramped:  # A wide block's threads have fewer registers.
        halved = power_of_two(divide_up(2 * size, tuning.PASS_BYTES))
        members = min(max(members, halved), tuning.WIDE_THREADS)
        return Sharing(width, loads, members, tuning.WIDE_THREADS, tuning.WIDE_BLOCKS)
    return Sharing(width, loads, members, tuning.THREADS, _pass_blocks(problem))


def staged_bytes(problem: Problem, sharing: Sharing, device: rt.DeviceInfo) -> int:
    """The shared memory in which a block would hold its rows, or 0 if it cannot."""
    if problem.vector == 1 or not device.has("async_copy"):
        return 0
    each = divide_up(problem.length // problem.vector, sharing.members)
    size = each * sharing.threads * VECTOR_BYTES
    return size if size <= device.max_shared_bytes - _BOARD_BYTES else 0


def for_columns(problem: Problem, device: rt.DeviceInfo) -> tuple[Sharing, bool]:
    """And whether the threads' registers hold their lines."""
    fills = problem.rows >= tuning.COLUMN_THREADS * tuning.PASS_BLOCKS * device.sm_count
    most = tuning.THREADS // (tuning.COLUMN_THREADS if fills else tuning.FEW_COLUMN_THREADS)
    loads = tuning.NARROW_LOADS
    held = _held(problem, 1, _fewer(loads) if problem.length < loads else loads)
    if held.members <= most:
        return held, True
    return Sharing(1, _pass_loads(problem, 1), most, tuning.THREADS, _pass_blocks(problem)), False


def most_members(device: rt.DeviceInfo) -> int:
    return tuning.THREADS * (tuning.MOST_BLOCKS if device.has("cluster") else 1)


def _fewer(loads: int) -> int:
    return max(loads // 4, 2)


def _pass_loads(problem: Problem, width: int) -> int:
    loads = tuning.PASS_LOADS if width > 1 else tuning.NARROW_LOADS
    is_crowded = problem.affine_bytes > (2 * problem.x.dtype.itemsize if width > 1 else 0)
    return max(loads // 2, 1) if is_crowded else loads


def _pass_blocks(problem: Problem) -> int:
    return tuning.WIDE_BLOCKS if problem.formula.real is ox.f64 else tuning.PASS_BLOCKS
