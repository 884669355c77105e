"""mbarriers: barriers in shared memory that count arrivals and asynchronous copies' bytes."""

import operator
from dataclasses import dataclass, replace
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    as_position,
    asm,
    constant,
    expect,
    hints,
    mbarrier_wait,
    require,
    unchecked,
    wait_while,
)
from oxide.lang.dtypes import Integer, i32, i64, low_word, u32, u64
from oxide.lang.groups.block import block
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.memory import fence_async, shared

# The CPU's model keeps two 32-bit words. The first has the phase's parity in bit 0, and above it
# the expected arrivals. The second has the pending arrivals, and above them the pending bytes.
_ARRIVAL_BITS = 11
_MAX_COUNT = (1 << 20) - 1
"""The hardware's limit on a phase's arrivals, and on its bytes."""


@dataclass(frozen=True)
class MBarrier:
    """One mbarrier. A phase completes when all its arrivals have come, and all its expected bytes
    (the transaction count)."""

    _memory: Any
    _scope: str = "block"
    """The scope of its release and acquire: "block" or "cluster"."""

    def arrive(self, expect_bytes: Integer | None = None, *, block: Integer | None = None) -> None:
        """Arrive, and make the phase wait for `expect_bytes` more (`arrive.expect_tx`).

        With `block`, arrive in the cluster's block of that rank, which must not have exited. Raises
        `IndexError` if there is none, and `ValueError` for bytes outside 0 to 2**20 - 1.
        """
        fence_shared_reads()
        self._arrive(expect_bytes, block)

    def _arrive(self, expect_bytes: Integer | None = None, block: Integer | None = None) -> None:
        operands = [] if expect_bytes is None else [_byte_count(expect_bytes)]
        rank = None if block is None else range(cluster.blocks)[block]
        name = f"mbarrier.arrive{'.expect_tx' if operands else ''}"
        count = ", $1" if operands else ""
        if not target.is_gpu:
            barrier = self if rank is None else self._in_block(rank)
            hooks.arrived_at_mbarrier(barrier._memory)
            barrier._account(arrivals=-1, pending_bytes=operands[0] if operands else 0)
        elif block is not None and not has_block(block):
            return
        elif rank is None or cluster.blocks == 1:
            # Only this block can wait here, so its scope is enough.
            asm(f"{name}.shared.b64 _, [$0]{count};", self._memory, *operands)
        else:
            order = self._ordered("release")
            asm(
                f"{{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, ${1 + len(operands)};"
                f" {name}{order}.shared::cluster.b64 _, [there]{count}; }}",
                *(self._memory, *operands, low_word(rank)),
            )

    def arrive_everywhere(self) -> None:
        """Arrive at this barrier in every block of the cluster. None of them may have exited."""
        fence_shared_reads()
        self._arrive_everywhere()

    def _arrive_everywhere(self) -> None:
        for rank in unroll(range(cluster.blocks)):
            self._arrive(block=rank)

    def arrive_after_copies(self) -> None:
        """Arrive, and make the phase also wait for this thread's `ox.cp_async` copies."""
        self._count_copies()
        self.arrive()

    def _count_copies(self) -> None:
        if target.is_gpu:
            asm("cp.async.mbarrier.arrive.shared.b64 [$0];", self._memory)
        else:
            hooks.cp_async_arrived(self._memory)

    def wait(self, parity: Integer) -> None:
        """Wait until the phase whose number has this `parity` (its low bit) is complete.

        Phases count from 0, so on a new barrier `wait(0)` blocks, and `wait(1)` returns at once.
        """
        if not target.is_gpu:
            phase, _ = self._words()
            wait_while(phase, phase[()] & ~1 | i32(i64(parity & 1)))
            hooks.waited_at_mbarrier(self._memory)
            return
        # The back end emits the spin loop, since it needs the watchdog.
        mbarrier_wait(self._memory, low_word(parity & 1), self._scope)

    def test(self, parity: Integer) -> bool:
        """Whether `wait(parity)` would return at once. If so, this counts as that wait."""
        if target.is_gpu:
            name = f"mbarrier.test_wait.parity{self._ordered('acquire')}.shared.b64"
            return bool(
                asm(f"{name} $0, [$1], $2;", self._memory, low_word(parity & 1), returns=bool)
            )
        if self._words()[0][()] & 1 == parity & 1:
            hints.sleep()
            return False
        hooks.waited_at_mbarrier(self._memory)
        return True

    def _ordered(self, order: str) -> str:
        return f".{order}.cluster" if self._scope == "cluster" else ""

    def _in_block(self, rank: int) -> "MBarrier":
        return replace(self, _memory=cluster._in_block(self._memory, rank))

    def _initialize(self, arrivals: int) -> None:
        if target.is_gpu:
            asm(f"mbarrier.init.shared.b64 [$0], {arrivals};", self._memory)
        else:
            hooks.touch(self._memory, writes=True)
            phase, missing = self._words()
            phase[()], missing[()] = arrivals << 1, arrivals

    def _cancel_copy(self, nbytes: int) -> None:
        """Complete the bytes of a copy that a fault prevented, so that waiters do not hang."""
        if target.is_gpu:
            asm("mbarrier.complete_tx.shared.b64 [$0], $1;", self._memory, low_word(nbytes))

    def _words(self) -> tuple[Any, Any]:
        memory = hooks.unwatched(self._memory)
        return unchecked(memory, 0, i32), unchecked(memory, 4, i32)

    def _begin_copy(self) -> None:
        """For the checker: the accesses until `_end_copy` complete only when this phase does."""
        hooks.begin_async_on_mbarrier(self._memory)

    def _end_copy(self, nbytes: int) -> None:
        hooks.end_async()
        self._account(arrivals=0, pending_bytes=-nbytes)

    def _account(self, arrivals: int, pending_bytes: Any) -> None:
        phase, missing = self._words()
        missing[()] += arrivals + (int(pending_bytes) << _ARRIVAL_BITS)
        if missing[()] == 0:
            phase[()] ^= 1
            missing[()] = phase[()] >> 1
            hooks.completed_mbarrier_phase(self._memory)


def fence_shared_reads() -> None:
    """Keep an arrival from overtaking earlier shared loads, whose data TMA could overwrite."""
    if target.is_gpu and target.has("tma"):
        fence_async()


def require_one(barrier: Any) -> None:
    if not isinstance(barrier, MBarrier):
        raise CompileError("a copy counts at one `ox.MBarrier`", "index an `ox.MBarriers` for one")


def has_block(block: Integer) -> bool:
    """Whether the rank exists. A thread runs on after that fault, and must not signal a block."""
    return -cluster.blocks <= int(block) < cluster.blocks


def _byte_count(nbytes: Integer) -> u32:
    target.require("tma")
    nbytes = as_position(nbytes)
    expect(
        (nbytes >= 0) & (nbytes <= _MAX_COUNT), ValueError, f"a phase cannot expect {nbytes} bytes"
    )
    return low_word(nbytes & _MAX_COUNT)


class MBarriers:
    """An array of `count` mbarriers, each of whose phases needs `arrivals` arrivals.

    Every thread of the cluster must construct it together. Raises `CompileError` before sm_80.
    """

    def __init__(self, count: int, arrivals: int = 1) -> None:
        self._make(count, arrivals, "cluster" if cluster.blocks > 1 else "block")
        publish_barriers()

    def _make(self, count: int, arrivals: int, scope: str) -> None:
        target.require("mbarrier")
        if not constant(arrivals) or not 0 < arrivals < 1 << _ARRIVAL_BITS:
            raise CompileError(
                f"`arrivals` must be a constant from 1 to {(1 << _ARRIVAL_BITS) - 1}"
            )
        require("every_thread")
        self._memory, self._spare, self._scope = shared(count, u64), shared(1, u64), scope
        if block.rank == 0:
            for number in range(count):
                self[number]._initialize(int(operator.index(arrivals)))
            if target.is_gpu:
                # `arrive_after_copies` raises the count for a while.
                MBarrier(self._spare)._initialize(_MAX_COUNT // 2)
            if target.has("tma"):
                fence_async()

    def __len__(self) -> int:
        return len(self._memory)

    def __getitem__(self, number: Integer) -> MBarrier:
        memory = self._memory[operator.index(number), ...]
        if target.is_gpu and not -len(self) <= int(number) < len(self):
            # The thread keeps running after that `IndexError`, so it gets a spare. One arrival too
            # many at a barrier that is in use could kill the CUDA context.
            memory = self._spare[0, ...]
        return MBarrier(memory, self._scope)


def publish_barriers() -> None:
    """Synchronise, so that every thread of the cluster sees the barriers initialised."""
    if cluster.blocks > 1:
        cluster.sync()
    else:
        block.sync()
