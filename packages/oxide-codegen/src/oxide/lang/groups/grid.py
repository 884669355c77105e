"""The grid: every thread of a launch."""

from collections.abc import Iterator

from oxide.codegen.frontend.primitives import own, require
from oxide.lang.groups import ranks


class Grid:
    """The class of `ox.grid`."""

    @property
    def rank(self) -> int:
        """This thread's position in the launch, block by block."""
        return ranks.block_rank() * ranks.block_size() + ranks.thread_rank()

    @property
    def size(self) -> int:
        """The number of threads."""
        return ranks.block_count() * ranks.block_size()

    def index(self) -> int:
        """Zero: a launch has one grid."""
        return 0

    def stride(self, n: int) -> Iterator[int]:
        """This thread's share of `range(n)`. Each opens a `Disjoint`."""
        for i in range(self.rank, n, self.size):
            yield own(i, "grid", 0, 1, 3)

    def require_resident(self) -> None:
        """Have all blocks run at once, so that any of them may wait for any other.

        The launch is then cooperative, and raises `LaunchError` if the blocks do not all fit.
        """
        require("cooperative")


grid = Grid()
