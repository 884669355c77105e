"""Lower bounds on floats, which show where a function need not allow for a subnormal operand."""

import math

from oxide.ir.nodes import Constant, Kernel, Value
from oxide.ir.types import F32

_LEAST_NORMAL = 2.0**-126


def never_subnormal(kernel: Kernel) -> set[Value]:
    """The f32s that are a NaN or else positive and normal, such as `x * x + y * y + 0.01`."""
    least: dict[Value, float] = {}

    def bound(value: Value) -> float:
        return value.value if isinstance(value, Constant) else least.get(value, -math.inf)

    for op in kernel.body.walk():
        name = op.attributes["function"] if op.name == "math" else op.name
        if name not in ("add", "mul", "fma", "abs") or op.result.type is not F32:
            continue
        terms = list(map(bound, op.operands))
        if name in ("mul", "fma"):
            is_square = op.operands[0] is op.operands[1]
            terms[:2] = [0.0 if is_square else -math.inf]
        if name == "abs":
            least[op.result] = 0.0
        elif all(term >= 0 for term in terms):
            least[op.result] = max(terms)  # Rounding is monotonic.
    return {value for value, number in least.items() if number >= _LEAST_NORMAL}
