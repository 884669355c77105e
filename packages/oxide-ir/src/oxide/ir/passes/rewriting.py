"""The edits that passes have in common."""

from collections.abc import Sequence

from oxide.ir.builder import Builder
from oxide.ir.nodes import Constant, Op, Region, Value
from oxide.ir.types import BOOL

TRUE = Constant(BOOL, 1)


def copy(op: Op, values: dict[Value, Value], ops: dict[Op, Op]) -> Op:
    """A deep copy, whose operands are renamed by `values`. Both maps gain what was copied."""

    def fresh(originals: Sequence[Value]) -> list[Value]:
        copies = [Value(original.type) for original in originals]
        values.update(zip(originals, copies, strict=True))
        return copies

    operands = [values.get(operand, operand) for operand in op.operands]
    target = op.target and ops.get(op.target, op.target)
    twin = ops[op] = Op(op.name, operands, [], dict(op.attributes), (), target, op.location)
    twin.regions = [
        Region(fresh(region.arguments), [copy(nested, values, ops) for nested in region.ops])
        for region in op.regions
    ]
    twin.results = fresh(op.results)
    return twin


def conjunction(builder: Builder, conditions: Sequence[Value]) -> Value:
    """A bool that is true if they all are."""
    total: Value = TRUE
    for condition in dict.fromkeys(conditions):
        if condition is not TRUE:
            total = condition if total is TRUE else builder.value("and", [total, condition], BOOL)
    return total


def compare(builder: Builder, predicate: str, left: Value, right: Value | int) -> Value:
    operand = Constant(left.type, right) if isinstance(right, int) else right
    return builder.value("compare", [left, operand], BOOL, predicate=predicate)


def wrapped(builder: Builder, index: Value, length: Value) -> Value:
    """`index`, counted from the end if it is negative."""
    from_end = builder.value("add", [index, length], index.type)
    return builder.value("select", [compare(builder, "lt", index, 0), from_end, index], index.type)
