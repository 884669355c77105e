"""Defers the checks of a loop that only reads, so that its loads need not wait for them.

Such a loop can run with 0 in place of a bad index, and note that it met one. If it did, its
result is thrown away, and the checked loop runs from the start.
"""

from oxide.ir.builder import Builder
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import falls_through
from oxide.ir.nodes import Constant, Op, Region, Value
from oxide.ir.passes.conditions import TRUE, compare, conjunction
from oxide.ir.passes.loop_tests import LoopTests, Motion
from oxide.ir.types import BOOL, U64

# No access to memory relies on these, as it does on the check of a `reshape`.
_HARMLESS = ("AssertionError", "OverflowError", "ZeroDivisionError")
_READING = ("load", "gpu.position", "gpu.require", "scope", "exit", "continue")


def is_deferrable(check: Op) -> bool:
    return check.attributes["exception"] in _HARMLESS or "deferrable" in check.attributes


def can_speculate(loop: Op, tests: LoopTests) -> bool:
    """Whether the loop has no effect, always runs to its end, and is safe with any index 0."""
    ops = list(loop.body.walk())
    own = {None, loop, *ops}

    def is_harmless(op: Op) -> bool:
        if op.name == "if":
            # A value leaves a region only on a jump, and so does the news of a failed check.
            return not any(branch.ops and falls_through(branch) for branch in op.regions)
        if op.name == "index":
            return tests.motion(op.operands[1]) == Motion.FIXED
        if op.name == "check":
            return is_deferrable(op) or tests.can_hoist(op)
        return DEFINITIONS[op.name].pure or (op.name in _READING and op.target in own)

    return loop.name == "for" and all(map(is_harmless, ops))


def defer_checks(loop: Op) -> Value:
    """Turn the checks into one more result of the loop, which says whether they all passed."""
    passed, result = Value(BOOL), Value(BOOL)
    loop.operands.append(TRUE)
    loop.body.arguments.append(passed)
    loop.results.append(result)
    _defer(loop.body, passed)
    return result


def _defer(region: Region, passed: Value) -> None:
    ops, region.ops = region.ops, []
    builder = Builder(region)
    for op in ops:
        builder.location = op.location
        if op.name == "check":
            passed = conjunction(builder, [passed, op.operands[0]])
        elif op.name == "index" and not op.attributes.get("trusted"):
            index, length = (builder.value("cast", [value], U64) for value in op.operands)
            inside = compare(builder, "lt", index, length)
            choices = [inside, op.operands[0], Constant(op.result.type, 0)]
            op.operands[0] = builder.value("select", choices, op.result.type)
            op.attributes |= {"trusted": True, "wrap": False}
            passed = conjunction(builder, [passed, inside])
            region.ops.append(op)
        else:
            for nested in op.regions:
                _defer(nested, passed)
            if op.target is not None:
                op.operands.append(passed)
            elif op.name == "scope":
                passed = Value(BOOL)
                op.results.append(passed)
            region.ops.append(op)
