"""Moves f64 arithmetic that depends only on a kernel's arguments, such as `1 - beta`, to the host.

Every thread would otherwise repeat it, and most GPUs are slow in f64. Each result becomes a new
parameter, and the kernel's attribute `host_values` holds an *expression* for each of those:

    ("parameter", position)    ("f64", "0x1.8p+1")    ("i64", 3)    ("bool", 1)    (name, *operands)

The host gives Python's own value, where a GPU's `pow` or `exp` may be off in the last place. So
which arithmetic moves depends on the source alone, and never on a launch's size or shape guards.
A check stays in the kernel, and so raises as before; only its condition may move.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Region, Value
from oxide.ir.passes.cleanup import remove_dead_code
from oxide.ir.types import BOOL, F32, F64, I64, U64, Type

_FUNCTIONS = """abs sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh
    cosh tanh asinh acosh atanh erf erfc floor ceil trunc rint pow atan2 fmod copysign"""
HOST_FUNCTIONS = frozenset(_FUNCTIONS.split())

_NAMES = {
    **{(name, F64): name for name in ("add", "sub", "mul", "div", "neg")},
    **{(name, I64): f"i{name}" for name in ("add", "sub", "mul")},
    **{(name, BOOL): name for name in ("and", "or", "xor")},
    **{("select", type): "select" for type in (F64, I64, BOOL)},
}

# These bound the host's time for a launch, and keep the parameters within CUDA's 4 KB.
_MAX_NODES = 64
_MAX_OPERATIONS = 128
_MAX_PARAMETERS = 256


class _Expression(NamedTuple):
    tree: tuple[Hashable, ...]
    nodes: int = 1
    has_f64: bool = False
    """Computing it takes an f64 instruction."""
    has_arithmetic: bool = False
    """That is more than a conversion or a comparison, which alone cost a thread next to nothing."""


def move_arithmetic_to_host(kernel: Kernel) -> None:
    """Replace such values by parameters, if the kernel has the attribute `may_use_host`."""
    if not kernel.attributes.pop("may_use_host", False) or len(kernel.parameters) > _MAX_PARAMETERS:
        return
    if not any(value.type is F64 for op in kernel.body.walk() for value in op.operands):
        return
    finder = _Finder(kernel)
    finder.region(kernel.body)
    found = {value: each for value, each in finder.expressions.items() if each.has_f64}
    # A launch that is large enough to coarsen hides the host's time, so there anything pays.
    is_large = kernel.attributes.get("coarsen")
    if not any(is_large or expression.has_arithmetic for expression in found.values()):
        return

    parameters: dict[tuple[Type, Hashable], Parameter] = {}

    def replace(value: Value) -> Value:
        if value not in found:
            return value
        parameter = Parameter(value.type, {"name": "from the host"})
        return parameters.setdefault((value.type, found[value].tree), parameter)

    for op in kernel.body.walk():
        op.operands = list(map(replace, op.operands))
    for region in [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)]:
        region.ops = [op for op in region.ops if not _is_replaced_scope(op, found)]
    remove_dead_code(kernel)
    used = {value for op in kernel.body.walk() for value in op.operands}
    trees = {value: tree for (_, tree), value in parameters.items() if value in used}
    if trees:
        kernel.parameters += trees
        kernel.attributes["host_values"] = tuple(trees.values())


def _is_replaced_scope(op: Op, found: dict[Value, _Expression]) -> bool:
    """Whether it is a scope that does nothing but choose values that the host now gives."""
    if op.name != "scope" or not op.results or not all(value in found for value in op.results):
        return False
    controls = ("scope", "if", "exit")
    inside = op.body.walk()
    return all(DEFINITIONS[each.name].pure or each.name in controls for each in inside)


class _Finder:
    """Finds an expression for each value that the host can compute."""

    def __init__(self, kernel: Kernel) -> None:
        self.expressions: dict[Value, _Expression] = {
            parameter: _Expression(("parameter", position))
            for position, parameter in enumerate(kernel.parameters)
            if parameter.type in (F64, BOOL) or parameter.type.is_integer
        }
        self._counted: set[Hashable] = set()
        self._leaves = functools.cache(_leaves)

    def region(self, region: Region) -> None:
        for op in region.ops:
            for nested in op.regions:
                self.region(nested)
            if op.name == "scope":
                for position, result in enumerate(op.results):
                    if result.type in (F64, F32):
                        chosen = self._chosen(op.body.ops, op, position, _MAX_NODES)
                        # Moving this can change which sums are fused, so it counts as arithmetic.
                        self._define(result, chosen and chosen._replace(has_arithmetic=True))
            elif DEFINITIONS[op.name].pure and all(map(self._of, op.operands)):
                self._define(op.result, self._operation(op))

    def _of(self, value: Value) -> _Expression | None:
        if not isinstance(value, Constant):
            return self.expressions.get(value)
        if value.type in (F64, F32):
            return _Expression(("f64", float(value.value).hex()))
        if value.type in (I64, BOOL):
            return _Expression((value.type.name, int(value.value)))
        return None

    def _define(self, value: Value, expression: _Expression | None) -> None:
        if expression is None or expression.nodes > _MAX_NODES:
            return
        if expression.has_f64 and expression.tree not in self._counted:
            if len(self._counted) == _MAX_OPERATIONS:
                return
            self._counted.add(expression.tree)
        self.expressions[value] = expression

    def _operation(self, op: Op) -> _Expression | None:
        """An f32 has the expression of the f64 that it is rounded from, and is no one's operand."""
        types, result = [operand.type for operand in op.operands], op.result.type
        if not types or F32 in types:
            return None
        operands = [*filter(None, map(self._of, op.operands))]
        if op.name == "cast" and types == [F64]:
            return operands[0]._replace(has_f64=True) if result is F32 else None
        if op.name == "cast" and result is F64:
            return _applied("float", operands, has_f64=True)
        if op.name == "cast":
            return operands[0] if result is I64 and types[0] not in (U64, BOOL) else None
        if op.name == "compare":
            return _applied(op.attributes["predicate"], operands, has_f64=F64 in types)
        if op.name == "math":
            name = op.attributes["function"]
            name = name if name in HOST_FUNCTIONS else None
        else:
            name = _NAMES.get((op.name, result))
        if name is None:
            return None
        return _applied(name, operands, result is F64, result is F64 and name != "select")

    def _chosen(self, ops: Sequence[Op], scope: Op, result: int, room: int) -> _Expression | None:
        """What `scope` gives as that result once control has reached `ops`."""
        for position, op in enumerate(ops):
            if op.name == "exit" and op.target is scope:
                return self._of(op.operands[result])
            if not self._leaves(op):
                continue
            if op.name != "if" or not (condition := self._of(op.operands[0])) or room < 2:
                return None
            operands = [condition]
            for branch in op.regions:
                rest = [*branch.ops, *ops[position + 1 :]]
                if (chosen := self._chosen(rest, scope, result, room // 2)) is None:
                    return None
                operands.append(chosen)
            return _applied("select", operands, has_f64=scope.results[result].type is F64)
        return None


def _leaves(op: Op) -> bool:
    """Whether it holds a jump to something around it, or an end of the thread."""
    inside = set(Region(ops=[op]).walk())
    return any(DEFINITIONS[each.name].terminator and each.target not in inside for each in inside)


def _applied(
    name: str, operands: Sequence[_Expression], has_f64: bool, is_arithmetic: bool = False
) -> _Expression:
    return _Expression(
        (name, *(operand.tree for operand in operands)),
        1 + sum(operand.nodes for operand in operands),
        has_f64 or any(operand.has_f64 for operand in operands),
        is_arithmetic or any(operand.has_arithmetic for operand in operands),
    )
