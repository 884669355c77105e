"""Constant folding, common-subexpression elimination (CSE) and dead-code elimination (DCE).

LLVM does them again. They run here so that range analysis sees equal integers as one value, and so
that unused values get no overflow checks.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, flows, initial
from oxide.ir.dialects.core import INTEGER_FOLDS
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value, reachable
from oxide.ir.types import BOOL, I64


def fold_constants(kernel: Kernel) -> None:
    """Fold arithmetic on constant i64s and bools, and drop the checks that then hold."""
    _fold(kernel.body, {})


def _fold(region: Region, known: dict[Value, Value]) -> None:
    kept = []
    for op in region.ops:
        op.operands = [known.get(operand, operand) for operand in op.operands]
        numbers = [v.value if isinstance(v, Constant) else None for v in op.operands]
        if op.name == "check" and numbers[0]:
            continue
        if op.name == "select" and numbers[0] is not None:
            known[op.result] = op.operands[1 if numbers[0] else 2]
            continue
        if None not in numbers and all(v.type in (I64, BOOL) for v in (*op.operands, *op.results)):
            fold = INTEGER_FOLDS.get(op.attributes.get("predicate", op.name))
            number = fold(*numbers) if fold else None
            if number is not None and op.result.type.holds(number):
                known[op.result] = Constant(op.result.type, int(number))
                continue
        for nested in op.regions:
            _fold(nested, known)
        kept.append(op)
    region.ops = kept


def eliminate_common_subexpressions(kernel: Kernel) -> None:
    """Remove each pure non-float operation or `index` that repeats one which dominates it."""
    _cse(kernel.body, {}, {})


def _key(op: Op) -> Hashable | None:
    is_repeatable = DEFINITIONS[op.name].pure or op.name in ("index", "gpu.position")
    if not is_repeatable or op.result.type.is_float:
        return None
    # Constants are compared as text, since `0.0 == -0.0`.
    operands = [(v.type, repr(v.value)) if isinstance(v, Constant) else v for v in op.operands]
    return op.name, op.result.type, *op.attributes.items(), *operands


def _cse(region: Region, known: dict[Hashable, Value], renamed: dict[Value, Value]) -> None:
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
            _cse(nested, known, renamed)
        kept.append(op)
    region.ops = kept
    for key in own:
        del known[key]


def remove_dead_code(kernel: Kernel) -> None:
    """Remove unused operations that have no effects, and unused phis and loop-carried values."""
    _sweep(kernel.body, _live_values(kernel))


def _is_removable(op: Op) -> bool:
    definition = DEFINITIONS[op.name]
    return definition.pure or definition.removable


def _live_values(kernel: Kernel) -> set[Value]:
    needs: dict[Value, list[Value]] = defaultdict(list)
    roots: list[Value] = []
    for op in kernel.body.walk():
        if _is_removable(op):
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

    region.ops = [op for op in region.ops if not _is_removable(op) or live.intersection(op.results)]
    for op in region.ops:
        # Nested regions first: their jumps are matched to the target's values before pruning.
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
