"""How far to unroll each loop. LLVM's own limits suit a CPU: a GPU needs more loads in flight."""

import sys

from oxide import ir
from oxide.codegen.llvm.plan import Plan

# In operations, apart from those that cost nothing once the counter is a constant.
_UNROLLED_SIZE = 512
_SMALL_BODY = 48
_COPIES = 4
_FREE = ("cast", "bitcast", "offset", "scope", "exit", "continue", "gpu.require")
_COSTS = {"index": 4, "check": 4, "math": 12, "div": 8}


def unrolling_hint(loop: ir.Op, plan: Plan) -> str | None:
    """The operands of a loop's metadata, or `None` to leave it to LLVM."""
    ops = list(loop.body.walk())
    if loop.attributes.get("fallback"):
        # It seldom runs, and is worth unrolling only to keep a local array in registers.
        has_locals = any(value.type is ir.LOCAL for op in ops for value in op.operands)
        if not has_locals:
            return '!"llvm.loop.unroll.disable"'
    if not plan.target.is_gpu or loop.name != "for":
        return None
    if constant_passes(loop) is not None and _size(loop) <= _UNROLLED_SIZE:
        return None if plan.is_plain else '!"llvm.loop.unroll.full"'
    is_simple = all(op.target is loop or not (op.regions or op.target) for op in ops)
    is_simple &= not any(op.name in ("index", "check") or "." in op.name for op in ops)
    is_simple &= isinstance(loop.operands[2], ir.Constant)
    if is_simple and sum(map(_size, ops)) <= _SMALL_BODY:
        return f'!"llvm.loop.unroll.count", i32 {_COPIES}'
    return None


def constant_passes(loop: ir.Op) -> int | None:
    """How often a `for` with constant bounds runs; `None` for any other operation."""
    operands = loop.operands[:3] if loop.name == "for" else ()
    bounds = [int(value.value) for value in operands if isinstance(value, ir.Constant)]
    if len(bounds) < 3:
        return None
    # The passes may find that a step is 0, in a loop that follows the failed check of it.
    return len(range(*bounds)[: sys.maxsize]) if bounds[2] else 0


def _size(op: ir.Op) -> int:
    """With every loop in it unrolled."""
    inner = sum(_size(nested) for region in op.regions for nested in region.ops)
    if op.name in ("for", "loop", "recursion"):
        passes = constant_passes(op)
        return _UNROLLED_SIZE + 1 if passes is None else passes * max(inner, 1)
    return inner + (op.name not in _FREE) * _COSTS.get(op.name, 1)
