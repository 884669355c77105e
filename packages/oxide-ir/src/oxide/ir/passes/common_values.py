"""Computes each integer once, so that the analysis of ranges sees that two are the same."""

from collections.abc import Hashable

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value


def merge_common_values(kernel: Kernel) -> None:
    """Drop each pure operation or `index` that repeats one which must have run before it."""
    _merge(kernel.body, {}, {})


def _key(op: Op) -> Hashable | None:
    is_repeatable = DEFINITIONS[op.name].pure or op.name in ("index", "gpu.position")
    if not is_repeatable or op.result.type.is_float:
        return None
    # As text, since 0.0 and -0.0 are equal but differ.
    operands = [(v.type, repr(v.value)) if isinstance(v, Constant) else v for v in op.operands]
    return op.name, op.result.type, *op.attributes.items(), *operands


def _merge(region: Region, known: dict[Hashable, Value], renamed: dict[Value, Value]) -> None:
    kept, own = [], []
    for op in region.ops:
        op.operands = [renamed.get(operand, operand) for operand in op.operands]
        key = _key(op)
        if key in known:
            renamed[op.result] = known[key]
            continue
        if key is not None:
            known[key] = op.result
            own.append(key)
        for nested in op.regions:
            _merge(nested, known, renamed)
        kept.append(op)
    region.ops = kept
    for key in own:
        del known[key]
