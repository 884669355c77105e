"""The grid: every thread of a launch."""

from collections.abc import Iterator

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.primitives import asm, barrier, grid_barrier, own, require
from oxide.lang import atomic
from oxide.lang.dtypes import Integer, i32
from oxide.lang.groups import ranks
from oxide.lang.hardware import target
from oxide.lang.memory import shared

# The barrier's first word counts the blocks that have arrived, and above them the completed rounds.
# The second is a copy of the rounds, so that polling does not contend with arrivals.
_ARRIVALS, _ROUNDS = 0, 1
_ROUND = 1 << 32


def _sync_and_elect() -> bool:
    """Wait for the block's running threads, and give `True` in one of them."""
    rank = ranks.thread_rank()
    if barrier(rank == 0):
        return rank == 0
    chosen = shared(1, i32)
    atomic.store(chosen, 0, rank, scope="block")
    barrier()
    return bool(atomic.load(chosen, 0, scope="block") == rank)


def _sync_blocks() -> None:
    words, blocks = grid_barrier(), ranks.block_count()
    rounds, earlier = divmod(atomic.add(words, _ARRIVALS, 1, "acq_rel"), _ROUND)
    hooks.reached_grid_barrier(earlier, hooks.iteration_hash())
    if earlier == blocks - 1:
        atomic.add(words, _ARRIVALS, _ROUND - blocks)
        atomic.store(words, _ROUNDS, rounds + 1, "release")
    else:
        while atomic.load(words, _ROUNDS, "acquire") == rounds:
            pass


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

    def stride(self, n: Integer) -> Iterator[int]:
        """A grid-stride loop over `range(n)`. Each index may index a `Disjoint`."""
        for i in range(self.rank, n, self.size):
            yield own(i, "grid", 0, 1, 3)

    def sync(self) -> None:
        """Wait for every block, and see all their threads' writes to memory.

        A thread that has returned counts as arrived, but each block must have one that has not.
        The launch is cooperative, and raises `LaunchError` if the blocks do not all fit.
        """
        self.require_resident()
        if _sync_and_elect():
            _sync_blocks()
        barrier()

    def require_resident(self) -> None:
        """Require all blocks to be co-resident, so that any of them may wait for any other.

        The launch is then cooperative, and raises `LaunchError` if the blocks do not all fit.
        """
        require("cooperative")

    def wait_for_previous(self) -> None:
        """Programmatic dependent launch: wait here for the stream's previous kernel.

        The kernel may then start while that one is ending, so its prologue, such as initialising
        mbarriers, overlaps it. Raises `CompileError` if the prologue touches an argument's
        elements, or if a thread could skip this call. Before Hopper it does nothing.
        """
        is_possible = target.has("early_start")
        require("early_start", is_possible)
        if is_possible and target.is_gpu:
            # In this order, so that the next kernel overlaps only this one.
            asm("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;")


grid = Grid()
"""Every thread of the launch."""
