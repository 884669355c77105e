"""Computes each integer once, so that the analysis of ranges sees that two are the same."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, flows, initial
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value, reachable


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


def remove_dead_code(kernel: Kernel) -> None:
    """Drop unused operations that have no effect, and unused results of scopes and loops."""
    _sweep(kernel.body, _live_values(kernel))


def _is_optional(op: Op) -> bool:
    definition = DEFINITIONS[op.name]
    return definition.pure or definition.removable


def _live_values(kernel: Kernel) -> set[Value]:
    needs: dict[Value, list[Value]] = defaultdict(list)
    roots: list[Value] = []
    for op in kernel.body.walk():
        if _is_optional(op):
            for result in op.results:
                needs[result] = op.operands
        elif op.name in ("exit", "continue", "loop", "for"):
            for source, receiver in flows(op):
                needs[receiver].append(source)
            if op.name == "for":
                roots += op.operands[:RANGE_OPERANDS]
        else:
            roots += op.operands
    return reachable(roots, needs)


def _sweep(region: Region, live: set[Value]) -> None:
    def kept(values: Sequence[Value], receivers: Sequence[Value]) -> list[Value]:
        return [
            value for value, receiver in zip(values, receivers, strict=False) if receiver in live
        ]

    region.ops = [op for op in region.ops if not _is_optional(op) or live.intersection(op.results)]
    for op in region.ops:
        # Jumps go first: they are matched against their target's values before those shrink.
        for nested in op.regions:
            _sweep(nested, live)
        if op.name in ("exit", "continue"):
            op.operands = [source for source, receiver in flows(op) if receiver in live]
        elif op.name == "scope":
            op.results = kept(op.results, op.results)
        elif op.name in ("loop", "for"):
            receivers, counted = carried(op), op.name == "for"
            op.operands[RANGE_OPERANDS * counted :] = kept(initial(op), receivers)
            op.results = kept(op.results, receivers)
            op.body.arguments[counted:] = kept(receivers, receivers)
