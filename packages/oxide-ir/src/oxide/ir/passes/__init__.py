"""The IR's passes, and the order in which they run. A pass turns valid IR into valid IR, in place.

Generic optimisation is left to LLVM. A pass belongs here only if LLVM cannot do its job, or if the
analyses need it done first.
"""

from collections.abc import Callable, Sequence

from oxide.ir.nodes import InvalidIRError, Kernel
from oxide.ir.passes.adjacent_accesses import merge_adjacent_accesses
from oxide.ir.passes.atomics import aggregate_atomics
from oxide.ir.passes.check_elimination import elide_participation_checks, optimize_checks
from oxide.ir.passes.cleanup import eliminate_common_subexpressions, remove_dead_code
from oxide.ir.passes.coarsening import coarsen
from oxide.ir.passes.contraction import contract_fma
from oxide.ir.passes.deferred_exits import defer_exits
from oxide.ir.passes.host_arithmetic import move_arithmetic_to_host
from oxide.ir.passes.load_hoisting import hoist_loads
from oxide.ir.passes.overflow import check_index_overflow, check_int_overflow
from oxide.ir.passes.promotion import promote_locals
from oxide.ir.passes.short_axes import specialize_short_axes
from oxide.ir.verifier import verify

Pass = Callable[[Kernel], None]
"""A function that changes a kernel in place."""

REQUIRED_PASSES: tuple[Pass, ...] = (check_index_overflow, remove_dead_code, check_int_overflow)
"""The passes that are part of a kernel's semantics. With only these, every check remains."""

CHECKER_PASSES: tuple[Pass, ...] = (*REQUIRED_PASSES, promote_locals)
"""The checker's. Promotion drops the loads of an array that a join copied, if nothing uses it."""

DEFAULT_PASSES: tuple[Pass, ...] = (
    *REQUIRED_PASSES,
    promote_locals,
    move_arithmetic_to_host,
    elide_participation_checks,
    contract_fma,
    specialize_short_axes,
    coarsen,
    defer_exits,
    aggregate_atomics,
    eliminate_common_subexpressions,
    optimize_checks,
    remove_dead_code,
    merge_adjacent_accesses,
    hoist_loads,
)
"""What the compiler runs, in order, unless the kernel is for the checker."""

STANDARD_PASSES = DEFAULT_PASSES
"""Stays as it is when a test or an experiment replaces `DEFAULT_PASSES`."""


def run_passes(
    kernel: Kernel, passes: Sequence[Pass] = DEFAULT_PASSES, *, verify_each: bool = True
) -> None:
    """Apply `passes` in order. Raises `InvalidIRError`, naming any pass that broke the IR.

    Without `verify_each`, only the last one's result is verified, which is quicker.
    """
    if verify_each:
        verify(kernel)
    for count, transform in enumerate(passes, 1):
        transform(kernel)
        try:
            if verify_each or count == len(passes):
                verify(kernel)
        except InvalidIRError as error:
            raise InvalidIRError(f"after {transform.__name__}: {error}") from None


__all__ = ["DEFAULT_PASSES", "REQUIRED_PASSES", "Pass", "run_passes"]
