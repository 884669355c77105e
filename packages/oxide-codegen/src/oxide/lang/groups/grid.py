"""The grid: every thread of a launch."""

from collections.abc import Iterator

from oxide.codegen.frontend.primitives import asm, own, require
from oxide.lang.groups import ranks
from oxide.lang.hardware import target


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

    def wait_for_previous(self) -> None:
        """Let the kernel start while the stream's previous one is ending, and wait for that here.

        What comes before, such as making barriers, then overlaps it. Raises `CompileError` if that
        touches an argument's elements, or if a thread could skip this call. Before Hopper it does
        nothing, and the kernel starts as usual.
        """
        is_possible = target.has("early_start")
        require("early_start", is_possible)
        if is_possible and target.is_gpu:
            # In this order, so that the next kernel overlaps only this one.
            asm("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;")


grid = Grid()
