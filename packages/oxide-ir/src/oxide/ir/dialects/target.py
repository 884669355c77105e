"""The `target` dialect: assembly for the GPU, and the scheduler's primitives for the CPU.

A hardware feature is written twice in the kernel language, once over each half of this dialect.
"""

from oxide.ir.dialects.definition import define, leading_pointer, require, signature
from oxide.ir.nodes import Op
from oxide.ir.types import GENERIC, I64, SHARED, U32


@define(
    "target.asm",
    attributes=("template", "effects", "writes"),
    writes=lambda op: [op.operands[position] for position in op.attributes["writes"]],
)
def _asm(op: Op) -> None:
    """PTX, in which `$0`, `$1`... name the results and then the operands. With `tied`, that many
    final operands share their registers with the results. Without `effects`, it may be moved."""
    tied = op.attributes.get("tied", 0)
    require(tied <= min(len(op.operands), len(op.results)), "ties more values than it has")
    pairs = zip(op.operands[len(op.operands) - tied :], op.results, strict=False)
    require(all(a.type is b.type for a, b in pairs), "tied values must have one type")


@define("target.state", attributes=("name", "bytes"), removable=True)
def _state(op: Op) -> None:
    """Memory for a hardware model: one zeroed piece for each block and `name`."""
    signature(op, [], [GENERIC])


@define("target.shared_pointer", pure=True)
def _shared_pointer(op: Op) -> None:
    """The pointer to an address in the block's shared memory."""
    signature(op, [I64], [SHARED])


@define("target.wait")
def _wait(op: Op) -> None:
    """Lets other threads run until the word at the pointer differs from the second operand."""
    signature(op, [leading_pointer(op), U32], [])


@define("target.rendezvous")
def _rendezvous(op: Op) -> None:
    """Takes a lane mask, a value and a lane, and waits for the warp's live lanes in the mask.
    Gives that lane's value, and the mask of the lanes whose value is not zero."""
    signature(op, [U32, U32, U32], [U32, U32])


@define("target.other_block", pure=True)
def _other_block(op: Op) -> None:
    """The same place of shared memory or state, a number of blocks further on in the cluster."""
    pointer = leading_pointer(op)
    signature(op, [pointer, I64], [pointer])
