"""Floating-point contraction: fuses multiplies and adds into FMAs, by one fixed rule.

LLVM's own choices depend on use counts, unrolling and basic blocks, all of which coarsening
changes. So a plain kernel is contracted here, first, and no back end then changes its rounding.
"""

import math
import struct
from collections import Counter
from typing import NamedTuple

from oxide.ir.analysis import BLOCK_OPERATIONS, first_cooperation
from oxide.ir.builder import Builder
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.types import BF16, F16, F32, Type


def contract_fma(kernel: Kernel) -> None:
    """In a plain kernel, fuse each sum or difference that has a product as an operand.

    The product may be negated, have other uses, or be outside the sum's branch or loop. Of two
    products, the one that would be computed more often is fused, or else the first. A sum of
    arguments alone is left as it is, and so has Python's value.

    The kernel may also use shared memory and the block's barrier. It gets the attribute
    `fixed_rounding`, and if it uses neither, `plain` too.
    """
    if first_cooperation(kernel, BLOCK_OPERATIONS) is None:
        kernel.attributes["fixed_rounding"] = True
        if first_cooperation(kernel) is None:
            kernel.attributes["plain"] = True
        _Contraction(kernel).region(kernel.body, 1)


class _Product(NamedTuple):
    op: Op
    is_negated: bool
    is_shared: bool
    """Something else uses it, and would see it rounded."""


class _Contraction:
    def __init__(self, kernel: Kernel) -> None:
        self.may_fuse = kernel.attributes.get("fma")
        self.is_fast = kernel.attributes.get("fast_math")
        self.uses = Counter(value for op in kernel.body.walk() for value in op.operands)
        self.definitions: dict[Value, Op] = {}
        self.depth: dict[Value, int] = {}
        """How often a value changes: 0 for once a launch, 1 for once a thread, and one more for
        each loop that it cannot be hoisted out of."""

    def region(self, region: Region, depth: int) -> None:
        self.depth |= dict.fromkeys(region.arguments, depth)
        ops, region.ops = region.ops, []
        builder = Builder(region)
        for op in ops:
            builder.location = op.location
            for nested in op.regions:
                self.region(nested, depth + (op.name in ("for", "loop", "recursion")))
            if DEFINITIONS[op.name].pure:
                self.definitions[op.result] = op
                self.depth[op.result] = max((self.depth.get(v, 0) for v in op.operands), default=0)
                if op.result.type.is_float and self.depth[op.result]:
                    self._rewrite(builder, op)
            else:
                self.depth |= dict.fromkeys(op.results, depth)
            region.ops.append(op)

    def _rewrite(self, builder: Builder, op: Op) -> None:
        type = op.result.type
        if op.name == "div" and (inverse := self._reciprocal(op.operands[1])):
            op.name, op.operands[1] = "mul", inverse
        total = self._operation(op.result)
        if not self.may_fuse or total is None or total.name not in ("add", "sub"):
            return
        # The language's own functions, such as `modf`, need all uses of an operand to agree.
        may_share = not (op.location and op.location.internal)
        products = [self._product(term, type) for term in total.operands]
        choices = [(at, p) for at, p in enumerate(products) if p and (may_share or not p.is_shared)]
        if not choices or total.operands[0] is total.operands[1]:
            return
        at, product = max(choices, key=lambda choice: self._saving(choice[1]))
        (a, b), c = product.op.operands, total.operands[1 - at]
        if product.is_negated != (total.name == "sub" and at == 1):
            a = builder.value("neg", [a], a.type)
        if total.name == "sub" and at == 0:
            c = builder.value("neg", [c], c.type)
        op.operands = [self._as_type(builder, value, type) for value in (a, b, c)]
        op.name = "math"
        op.attributes |= {"function": "fma", "contracted": True}

    def _saving(self, product: _Product) -> tuple[int, bool]:
        return self.depth[product.op.result], not product.is_shared

    def _reciprocal(self, divisor: Value) -> Constant | None:
        """The reciprocal of a constant, if it is exact or `fast_math` allows it to be rounded."""
        if not isinstance(divisor, Constant) or not 2.0**-126 <= abs(divisor.value) <= 2.0**126:
            return None
        if not self.is_fast and abs(math.frexp(divisor.value)[0]) != 0.5:
            return None
        inverse = 1 / divisor.value
        if divisor.type is F32:
            (inverse,) = struct.unpack("f", struct.pack("f", inverse))
        return Constant(divisor.type, inverse)

    def _product(self, term: Value, type: Type) -> _Product | None:
        """The multiplication in `type` that `term` is the result of, give or take its sign."""
        is_negated = is_shared = False
        while op := self._operation(value := self._widened_from(term, type) or term):
            is_shared |= self.uses[value] > 1
            if op.name != "neg":
                return _Product(op, is_negated, is_shared) if op.name == "mul" else None
            term, is_negated = op.operands[0], not is_negated
        return None

    def _operation(self, value: Value) -> Op | None:
        """The operation that computes `value`. For an f16 or a bf16, that is the f32 operation
        that it is rounded from, if its operands are of the narrow type too."""
        op, type = self.definitions.get(value), value.type
        if op is None or not type.is_narrow_float:
            return op
        if type not in (F16, BF16) or op.name != "cast" or op.operands[0].type is not F32:
            return None
        wide = self.definitions.get(op.operands[0])
        return wide if wide and all(self._widened_from(v, type) for v in wide.operands) else None

    def _widened_from(self, value: Value, type: Type) -> Value | None:
        """The number of the narrow `type` that an f32 is equal to, if one is known."""
        if not type.is_narrow_float or value.type is not F32:
            return None
        if isinstance(value, Constant):
            return Constant(type, value.value) if _holds(type, value.value) else None
        op = self.definitions.get(value)
        return op.operands[0] if op and op.name == "cast" and op.operands[0].type is type else None

    def _as_type(self, builder: Builder, value: Value, type: Type) -> Value:
        if value.type is type:
            return value
        return self._widened_from(value, type) or builder.value("cast", [value], type)


def _holds(type: Type, number: float) -> bool:
    """Whether an f16 or a bf16 can be exactly this f32."""
    if type is BF16:
        return not any(struct.pack("<f", number)[:2])
    return abs(number) <= 65504 and struct.unpack("e", struct.pack("e", number)) == (number,)
