"""Lowers checks, and the other operations that every back end resolves at compile time."""

from collections.abc import Sequence

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.llvm.lowering import Lowering, Rules
from oxide.codegen.llvm.writer import Operand
from oxide.codegen.target import HARDWARE_BARRIERS

rules = Rules()


def reported(op: ir.Op) -> list[ir.Value]:
    """The values that a fault at `op` puts in the record."""
    return op.operands[op.name == "check" :]


def _fault(lowering: Lowering, op: ir.Op) -> None:
    out, words = lowering.out, []
    for value in reported(op):
        bits = out.convert("bitcast", lowering.operand(value), f"i{value.type.bits}")
        words.append(out.convert("zext", bits, "i64"))
    lowering.fault(op, words)


def _fault_unless(
    lowering: Lowering,
    op: ir.Op,
    holds: Operand,
    results: Sequence[Operand] = (),
    fallback: Sequence[Operand] = (),
) -> list[Operand]:
    """One branch tests `op` and the checks fused with it. Only a failure tests each in turn."""
    out, fused = lowering.out, lowering.fused_checks.get(op, ())
    conditions = [lowering.operand(check.operands[0]) for check in fused]
    for condition in conditions:
        holds = out.binary("and", holds, condition)
    end = out.merge("checked", [result.type for result in results])
    failed = out.branch(holds, likely=True)
    out.jump(end, results)
    out.begin(failed)
    for check, condition in zip(fused, conditions, strict=True):
        _fault_unless(lowering, check, condition)
    _fault(lowering, op)
    out.jump(end, fallback)
    out.begin(end)
    return end.phis


@rules("check")
def _check(lowering: Lowering, op: ir.Op) -> None:
    if lowering.fused_checks.get(op) != []:
        _fault_unless(lowering, op, lowering.operand(op.operands[0]))


@rules("index")
def _index(lowering: Lowering, op: ir.Op) -> list[Operand]:
    out = lowering.out
    index, length = lowering.operands(op)
    if op.attributes["wrap"]:
        is_negative = out.binary("icmp slt", index, 0)
        index = out.select(is_negative, out.binary("add", index, length), index)
    if op.attributes.get("trusted"):
        return [index]
    inside = out.binary("icmp ult", index, length)
    return _fault_unless(lowering, op, inside, [index], [Operand(index.type, "0")])


@rules("clamp_index")
def _clamp_index(lowering: Lowering, op: ir.Op) -> Operand:
    out, (index, length) = lowering.out, lowering.operands(op)
    return out.select(out.binary("icmp ult", index, length), index, Operand(index.type, "0"))


@rules("raise")
def _raise(lowering: Lowering, op: ir.Op) -> None:
    _fault(lowering, op)


@rules("gpu.require")
def _require(lowering: Lowering, op: ir.Op) -> None:
    """It emits nothing: the plan has already collected the requirements."""


@rules("gpu.is_convergent")
def _is_convergent(lowering: Lowering, op: ir.Op) -> Operand:
    return Operand("i1", "false")


def _pool(op: ir.Op) -> object:
    return op.attributes.get("pool", op)


@rules("gpu.named_barriers")
def _named_barriers(lowering: Lowering, op: ir.Op) -> Operand:
    """Ids are dense, since a block that uses fewer leaves room for more blocks on an SM."""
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
