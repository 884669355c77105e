"""The warpgroup: four consecutive warps, which issue Hopper's wgmma together."""

from collections.abc import Iterator

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import (
    asm,
    constant,
    declared_block,
    is_convergent,
    model_state,
    named_barriers,
    require,
)
from oxide.lang.dtypes import Integer, low_word, u32
from oxide.lang.groups import ranks
from oxide.lang.groups.barriers import arrive_and_wait
from oxide.lang.groups.warp import check_full_warp
from oxide.lang.hardware import target
from oxide.runtime.abi import MAX_THREADS

_SIZE = 128
_MAX_PER_BLOCK = MAX_THREADS // _SIZE
_REGISTER_COUNTS = range(24, 257, 8)
_REGISTERS_PER_BLOCK = 65536


class Warpgroup:
    """The class of `ox.warpgroup`. The kernel must declare a block that is a multiple of 128,
    or `stride`, `sync` and `set_registers` raise `CompileError`."""

    size = _SIZE
    """The number of threads: 128."""
    _bits = _SIZE.bit_length() - 1

    @property
    def rank(self) -> int:
        """This thread's position in its warpgroup."""
        return ranks.thread_rank() % _SIZE

    def index(self) -> int:
        """This warpgroup's index in the grid. With one from `stride`, it may index a `Disjoint`."""
        return ranks.group_index("warpgroup", ranks.group_in_grid(_SIZE))

    def stride(self, n: Integer) -> Iterator[int]:
        """This thread's share of `range(n)`."""
        self._require_multiple()
        return ranks.group_stride("warpgroup", self.rank, n, _SIZE)

    def index_in_block(self) -> int:
        """This warpgroup's index in its block. A branch on it needs no participation check."""
        return ranks.group_in_block(_SIZE)

    def sync(self) -> None:
        """Wait for all 128 threads, and see their writes to memory."""
        self._require_all_threads()
        first = named_barriers(ranks.block_size() // _SIZE, pool="warpgroups")
        if target.is_gpu:
            number = low_word(first + self.index_in_block())
            # `bar.sync` is `.aligned`: all lanes of a warp must come to the same instruction.
            if is_convergent(lanes=ranks.WARP_SIZE):
                asm(f"bar.sync $0, {_SIZE};", number)
            else:
                asm(f"barrier.sync $0, {_SIZE};", number)
            return
        self._model_barrier("warpgroup barriers")
        hooks.synced_with(self._bits)

    def set_registers(self, count: int) -> None:
        """`setmaxnreg`: give each thread `count` registers, trading with the other warpgroups.

        All warpgroups call it, each at the start of its own branch, and together may not ask for
        more than the block began with. The kernel must declare `min_blocks=1`. Raises
        `CompileError` without the feature "setmaxnreg", or unless `count` is a constant multiple of
        8 from 24 to 256, and `DeadlockError` if a thread of the warpgroup is missing.
        """
        target.require("setmaxnreg")
        self._require_all_threads()
        if not constant(count) or count not in _REGISTER_COUNTS:
            raise CompileError("a register count must be a constant multiple of 8 from 24 to 256")
        if self._check_participation() and target.is_gpu:
            at_entry = _REGISTERS_PER_BLOCK // ranks.block_size() // 8 * 8
            asm(f"setmaxnreg.{'inc' if count > at_entry else 'dec'}.sync.aligned.u32 {count};")

    def _check_participation(self) -> bool:
        """As `check_full_warp`, for an instruction that all four warps must run.

        Only the CPU device finds a whole warp missing, since on a GPU that would take a barrier.
        """
        is_full = check_full_warp()
        if not target.is_gpu and not is_convergent(lanes=_SIZE):
            self._model_barrier(None)
        return is_full

    def _model_barrier(self, name: str | None) -> None:
        """For a model: wait for all 128 threads, ordering no accesses. With no `name`, each call
        site has its own barrier."""
        arrive_and_wait(model_state(name, (_MAX_PER_BLOCK, 2), u32)[self.index_in_block()], _SIZE)

    def _require_all_threads(self) -> None:
        self._require_multiple()
        require("every_thread")

    def _require_multiple(self) -> None:
        if declared_block() is None or ranks.block_size() % _SIZE:
            raise CompileError(
                f"warpgroups need a block that is a multiple of {_SIZE} threads",
                "declare it, as in `@ox.kernel(block=256)`",
            )


warpgroup = Warpgroup()
"""This thread's warpgroup: four adjacent warps."""
