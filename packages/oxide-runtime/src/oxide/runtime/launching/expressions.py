"""Python source that evaluates the expressions of hidden parameters, for every launch path.

A float operation gives Python's value, or IEEE 754's where Python would raise, as in a kernel. An
integer operation wraps to 64 bits.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import ArrayParam, Expression, HiddenParam, Param, Quantity


class Operation(NamedTuple):
    """One operation of an expression."""

    types: str
    """Those of its operands, then its result's: `f`, `i` or `b`, and `T` for any one of them."""
    source: str
    ufunc: str | None = None
    """If `source` can raise, the NumPy function that gives the result then."""


def _function(name: str, ufunc: str | None, arity: int = 1) -> Operation:
    return Operation("f" * (arity + 1), f"math.{name}({', '.join(['{}'] * arity)})", ufunc)


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS = {"floor": "math.floor", "ceil": "math.ceil", "trunc": "math.trunc", "rint": "round"}
_LIKE_NUMPY = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh"

OPERATIONS = {
    **{name: Operation("fff", f"{{}} {sign} {{}}") for name, sign in _ARITHMETIC.items()},
    **{f"i{name}": Operation("iii", f"{{}} {sign} {{}}") for name, sign in _ARITHMETIC.items()},
    **{name: Operation("TTb", f"{{}} {sign} {{}}") for name, sign in _COMPARISONS.items()},
    **{
        name: Operation("ff", f"math.copysign({function}({{0}}), {{0}})", name)
        for name, function in _ROUNDINGS.items()
    },
    **{name: _function(name, name) for name in _LIKE_NUMPY.split()},
    **{name: _function(name, f"arc{name[1:]}") for name in ("asin", "acos", "acosh", "atanh")},
    **{name: _function(name, None) for name in ("cbrt", "atan", "tanh", "asinh", "erf", "erfc")},
    "pow": _function("pow", "power", 2),
    "fmod": _function("fmod", "fmod", 2),
    "atan2": _function("atan2", "arctan2", 2),
    "copysign": _function("copysign", None, 2),
    "div": Operation("fff", "{} / {}", "divide"),
    "neg": Operation("ff", "-{}"),
    "abs": Operation("ff", "abs({})"),
    "float": Operation("Tf", "float({})"),
    "and": Operation("bbb", "{} & {}"),
    "or": Operation("bbb", "{} | {}"),
    "xor": Operation("bbb", "{} ^ {}"),
    "select": Operation("bTTT", "{1} if {0} else {2}"),
}


def _ieee(ufunc: str, *operands: float) -> float:
    with np.errstate(all="ignore"):
        return float(getattr(np, ufunc)(*operands))


GLOBALS = {"math": math, "ieee": _ieee, "Undefined": (ArithmeticError, ValueError)}
"""What the source refers to."""

_CLASSES = {"f": "float", "i": "int", "u": "int", "b": "bool"}
_F32_MAX = float(np.finfo(np.float32).max)


def expression_source(
    hidden: Sequence[HiddenParam],
    params: Sequence[Param],
    argument: Callable[[int], str],
    variables: Iterator[str],
) -> tuple[list[str], list[str]]:
    """The lines that compute these parameters, and the source of each one's value for `struct`.

    `argument` gives the source of a parameter's number, or of its array's `Layout`.
    """
    lines: list[str] = []
    known: dict[Expression, str] = {}

    def assign(source: str) -> str:
        lines.append(f"{(variable := next(variables))} = {source}")
        return variable

    def value(expression: Expression) -> str:
        if expression not in known:
            known[expression] = compute(expression)
        return known[expression]

    def compute(expression: Expression) -> str:
        if isinstance(expression, Quantity):
            kind, leaf, axis = expression
            if kind != "value":
                extents = "shape" if kind == "length" else "steps"
                return assign(f"{argument(leaf)}.{extents}[{axis}]")
            # A fast path has the caller's own number, which may be NumPy's, or an int for a float.
            param: Any = params[leaf]
            return assign(f"{_CLASSES[param.dtype.kind]}({argument(leaf)})")
        name, *parts = expression
        if name == "f64":
            number = float.fromhex(parts[0])
            return f"({number!r})" if math.isfinite(number) else f"float('{number}')"
        if name in ("i64", "bool"):
            return f"({int(parts[0]) if name == 'i64' else bool(parts[0])})"
        operands = [value(part) for part in parts]
        types, source, ufunc = OPERATIONS[name]
        result = assign(source.format(*operands))
        if ufunc is not None:
            lines[-1] = f"try: {lines[-1]}"
            lines.append(f"except Undefined: {result} = ieee('{ufunc}', {', '.join(operands)})")
        elif types == "iii":
            wrapped = f"({result} + {2**63}) % {2**64} - {2**63}"
            lines.append(f"if not {-(2**63)} <= {result} < {2**63}: {result} = {wrapped}")
        return result

    def packed(param: HiddenParam) -> str:
        result = value(param.value)
        if param.dtype != np.float32:
            return result
        # `struct` rounds to f32, but need not accept a number that overflows it.
        return f"{result} if {-_F32_MAX} <= {result} <= {_F32_MAX} else ieee('float32', {result})"

    return lines, [packed(param) for param in hidden]


def compile_expressions(
    hidden: Sequence[HiddenParam], params: Sequence[Param]
) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A function from any launch's leaves to the values of these parameters."""

    def argument(at: int) -> str:
        return f"leaves[{at}]._layout" if isinstance(params[at], ArrayParam) else f"leaves[{at}]"

    variables = (f"x{number}" for number in itertools.count())
    lines, values = expression_source(hidden, params, argument, variables)
    body = "".join(f" {line}\n" for line in (*lines, f"return {', '.join(values)},"))
    names: dict[str, Any] = dict(GLOBALS)
    exec(compile(f"def run(leaves):\n{body}", "<oxide hidden parameters>", "exec"), names)
    function: Callable[[Sequence[Any]], tuple[Any, ...]] = names["run"]
    return function
