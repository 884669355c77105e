"""Lowers the operations on groups that are constants on every back end."""

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.writer import Operand

rules = Rules()

HARDWARE_BARRIERS = 16
"""A block has so many. Number 0 is that of `gpu.barrier`."""


@rules("gpu.is_whole")
def _is_whole(lowering: Lowering, op: ir.Op) -> Operand:
    return Operand("i1", "false")


def _pool(op: ir.Op) -> object:
    return op.attributes.get("pool", op)


@rules("gpu.named_barriers")
def _named_barriers(lowering: Lowering, op: ir.Op) -> Operand:
    """The numbers are packed, since a block that uses fewer leaves room for more blocks."""
    users = [user for user in lowering.plan.kernel.body.walk() if user.name == op.name]
    users.sort(key=lambda user: "pool" not in user.attributes)
    counts = {_pool(user): user.attributes["count"] for user in users}
    if sum(counts.values()) >= HARDWARE_BARRIERS:
        raise CompileError(
            f"the kernel needs {sum(counts.values())} named barriers, with one for each warpgroup"
            f" if those call `sync`, and a block has {HARDWARE_BARRIERS - 1}",
            "use some of them again, or use `ox.MBarriers`",
            users[-1].location,
        )
    earlier = list(counts.values())[: list(counts).index(_pool(op))]
    return Operand("i64", str(1 + sum(earlier)))
