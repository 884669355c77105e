"""What the passes that unroll a loop share: copying its body, and keeping its rounding."""

from collections.abc import Sequence
from itertools import takewhile

from oxide.ir.builder import Builder
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import flows
from oxide.ir.dialects.definition import types_of
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.versioning import clone

CHECKS = ("index", "check")
_STRAIGHT = ("load", "store", "gpu.position", "gpu.require", *CHECKS)


def is_straight(op: Op) -> bool:
    return DEFINITIONS[op.name].pure or op.name in _STRAIGHT


def first_block(loop: Op) -> list[Op]:
    """The operations of the body's first basic block."""
    return list(takewhile(lambda op: is_straight(op) and op.name not in CHECKS, loop.body.ops))


def emit_iteration(builder: Builder, loop: Op, copies: dict[Value, Value]) -> list[Value]:
    """Emit a copy of the loop's body, and give the values that it carries on."""
    head = first_block(loop)
    rest = loop.body.ops[len(head) :]
    builder.region.ops += [clone(op, copies, {}) for op in head]
    if rest[0].name == "continue":
        return [copies.get(value, value) for value in rest[0].operands]
    scope = builder.emit("scope", [], types_of(loop.results), regions=[Region()])
    scope.body.ops = [clone(op, copies, {loop: scope}) for op in rest]
    for jump in scope.body.walk():
        jump.name = "exit" if jump.target is scope else jump.name
    return scope.results


class Rounding:
    """Says where basic blocks can be joined without changing a result's bits.

    Without `fixed_rounding`, LLVM fuses a product into a sum of the same block, and with
    `fast_math` shares a reciprocal among the block's divisions.
    """

    def __init__(self, kernel: Kernel) -> None:
        ops, is_fixed = list(kernel.body.walk()), kernel.attributes.get("fixed_rounding")
        self._is_fast = kernel.attributes.get("fast_math") and not is_fixed
        self._positions = {op: at for at, op in enumerate(ops)}
        self._products: dict[Value, int] = {}
        """The position of the multiplication that each of these is, but for its sign or width."""
        self._unfused: list[tuple[int, int]] = []
        """The positions of each product and its sum, where they are in different blocks."""
        block = 0
        for at, op in enumerate(ops if kernel.attributes.get("fma") and not is_fixed else ()):
            if op.name in CHECKS or op.regions or DEFINITIONS[op.name].terminator:
                block = at
            elif op.results and op.results[0].type.is_float:
                products = [self._products[v] for v in op.operands if v in self._products]
                if op.name == "mul" or (op.name == "div" and isinstance(op.operands[1], Constant)):
                    self._products[op.result] = at
                elif op.name in ("neg", "cast") and products:
                    self._products[op.result] = products[0]
                elif op.name in ("add", "sub"):
                    self._unfused += [(product, at) for product in products if product < block]

    def allows_joining(self, ops: Sequence[Op]) -> bool:
        if self._is_fast and any(op.name == "div" for op in ops):
            return False
        first, last = self._positions[ops[0]], self._positions[ops[-1]]
        return not any(product <= last and first <= total for product, total in self._unfused)

    def allows_unrolling(self, loop: Op) -> bool:
        """No product may enter an iteration from outside it, even by being hoisted."""
        ops, varying = [loop, *loop.body.walk()], set(loop.body.arguments)
        for op in ops[1:]:
            if not varying.isdisjoint(op.operands):
                varying.update(op.results)
        outside = [source for op in ops for source, _ in flows(op)]
        outside += [result for op in ops[1:] for result in op.results if result not in varying]
        return self._products.keys().isdisjoint(outside) and self.allows_joining(ops)
