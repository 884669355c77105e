"""The settings that one kernel is compiled with."""

from dataclasses import dataclass

from oxide.runtime.abi import SMALL_GRID


@dataclass(frozen=True)
class Options:
    """What `@kernel` was given."""

    block: tuple[int, int, int] | None = None
    cluster: tuple[int, int, int] | None = None
    min_blocks: int | None = None
    checks: bool = True
    negative_indices: bool = True
    fma: bool = True
    fast_math: bool = False
    max_blocks: int | None = SMALL_GRID
    """Not a setting: the launch chooses it."""
    is_exported: bool = False
    """Nor is this: C++ calls the code, perhaps from a branch, and with each thread's arguments."""
