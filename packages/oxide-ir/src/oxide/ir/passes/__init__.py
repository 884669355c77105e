"""Transformations. A pass takes valid IR to valid IR, in place.

Generic optimisation is left to LLVM; a pass belongs here if LLVM cannot do its job, or if the
analyses need it done first.
"""

from collections.abc import Callable, Sequence

from oxide.ir.errors import InvalidIRError
from oxide.ir.nodes import Kernel
from oxide.ir.passes.dead_code import remove_dead_code
from oxide.ir.verifier import verify

Pass = Callable[[Kernel], None]

DEFAULT_PASSES: tuple[Pass, ...] = (remove_dead_code,)


def run_passes(kernel: Kernel, passes: Sequence[Pass] = DEFAULT_PASSES) -> None:
    """Apply `passes` in order. Raises `InvalidIRError`, naming any pass that broke the IR."""
    verify(kernel)
    for transform in passes:
        transform(kernel)
        try:
            verify(kernel)
        except InvalidIRError as error:
            raise InvalidIRError(f"after {transform.__name__}: {error}") from None


__all__ = ["DEFAULT_PASSES", "Pass", "remove_dead_code", "run_passes"]
