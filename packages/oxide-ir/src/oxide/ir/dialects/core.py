"""The `core` dialect's arithmetic, memory and checks. Its control flow is in `control`."""

import operator
from collections.abc import Callable

from oxide.ir.dialects.definition import (
    define,
    leading_pointer,
    leading_type,
    one_of,
    require,
    require_types,
    signature,
)
from oxide.ir.nodes import Op
from oxide.ir.types import BOOL, CONSTANT, F32, F64, I32, I64, LOCAL, U64, Type

PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge")
INTEGER_FOLDS: dict[str, Callable[..., int | None]] = {
    **{
        name: getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "and", "or", "xor")
    },
    **{name: getattr(operator, name) for name in PREDICATES},
    **{"min": min, "max": max, "cast": int},
    "floordiv": lambda a, b: a // b if b else None,
    "mod": lambda a, b: a % b if b else None,
    "select": lambda condition, a, b: a if condition else b,
}
"""The exact result, if any, of an operation on integers, by its name or its predicate."""
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
"""Each predicate with its operands swapped."""
WRAPPING = ("add", "sub", "mul", "shl")
TABLE_ALIGN = 16
VECTOR_BYTES = 16
"""The size of the widest machine access."""

_UNARY_MATH = """abs sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc lgamma tgamma floor ceil trunc rint"""
MATH_ARITY = {
    **dict.fromkeys(_UNARY_MATH.split(), 1),
    **dict.fromkeys(("pow", "atan2", "fmod", "remainder", "copysign", "nextafter"), 2),
    **dict.fromkeys(("fmin", "fmax"), 2),
    "fma": 3,
}
EXACT_MATH = ("abs", "fmin", "fmax", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")
"""The functions that are correctly rounded everywhere, and need no library."""


def _uniform(op: Op, arity: int) -> Type:
    type = leading_type(op.operands, "operands")
    signature(op, [type] * arity, [type])
    return type


@define("add", "sub", "mul", pure=True)
def _arithmetic(op: Op) -> None:
    """IEEE arithmetic on floats, and wrapping arithmetic on integers.

    `exact` promises that an integer result does not wrap, and `nonnegative` that the operands are
    not negative. On this or any other i64 operation, `unbounded` marks the result as the low 64
    bits of a Python `int`, for the pass `check_int_overflow`. `low_word` marks the low 32 bits of
    an i64 operation, which wrap where the source's arithmetic does not.
    """
    type = _uniform(op, 2)
    require(type.is_integer or type in (F32, F64), f"there is no arithmetic on {type}")


@define("fits", attributes=("operation",), pure=True)
def _fits(op: Op) -> None:
    """Whether that integer operation would not wrap."""
    one_of(op, "operation", WRAPPING)
    type = leading_type(op.operands, "operands")
    signature(op, [type, type], [BOOL])
    require(type.is_integer, "needs integers")


@define("div", pure=True)
def _divide(op: Op) -> None:
    """IEEE division."""
    require(_uniform(op, 2) in (F32, F64), "needs f32 or f64")


@define("neg", pure=True)
def _negate(op: Op) -> None:
    """Flips a float's sign bit."""
    require(_uniform(op, 1) in (F32, F64), "needs f32 or f64")


@define("floordiv", "mod", "shl", "shr", "min", "max", "mulhi", pure=True)
def _integer(op: Op) -> None:
    """Division floors, and its result is unspecified for a zero divisor. A shift count is
    unsigned, and may exceed the width. `mulhi` is the upper half of the full product. A `mod`
    that is `near` promises that `-divisor <= dividend < 2 * divisor`, and needs no division."""
    require(_uniform(op, 2).is_integer, "needs integers")


@define("popcount", "clz", pure=True)
def _count_bits(op: Op) -> None:
    """The number of set bits, or of leading zeros."""
    require(_uniform(op, 1).is_integer, "needs an integer")


@define("and", "or", "xor", pure=True)
def _bitwise(op: Op) -> None:
    """Bitwise logic, on integers or bools."""
    type = _uniform(op, 2)
    require(type.is_integer or type is BOOL, "needs integers or bools")


@define("math", attributes=("function",), pure=True)
def _math(op: Op) -> None:
    """The C library's function of that name. Only `fma` takes narrow floats. If it is
    `contracted`, a target with no such instruction multiplies and adds instead. `fmin` and `fmax`
    put -0.0 below 0.0."""
    one_of(op, "function", list(MATH_ARITY))
    function = op.attributes["function"]
    type = _uniform(op, MATH_ARITY[function])
    require(type in (F32, F64) or (function == "fma" and type.is_float), "needs f32 or f64")


@define("compare", attributes=("predicate",), pure=True)
def _compare(op: Op) -> None:
    """Only `ne` holds when an operand is NaN."""
    one_of(op, "predicate", PREDICATES)
    type = leading_type(op.operands, "operands")
    signature(op, [type, type], [BOOL])
    require(not type.is_pointer and not type.is_narrow_float, f"cannot compare {type}")


@define("select", pure=True)
def _select(op: Op) -> None:
    """The second operand if the first is true, else the third."""
    type = leading_type(op.results, "results")
    signature(op, [BOOL, type, type], [type])


@define("cast", pure=True)
def _cast(op: Op) -> None:
    """Integers wrap, floats round to nearest, and a float saturates to an integer (NaN to 0).
    `nonnegative` and `not_nan` are promises about the operand."""
    source, result = leading_type(op.operands, "operands"), leading_type(op.results, "results")
    signature(op, [source], [result])
    require(not source.is_pointer and not result.is_pointer, "cannot cast pointers")


@define("bitcast", pure=True)
def _bitcast(op: Op) -> None:
    """The same bits as another type."""
    _cast(op)
    require(op.operands[0].type.bits == op.result.type.bits, "the widths must agree")


@define("local", attributes=("bytes", "align"), removable=True)
def _local(op: Op) -> None:
    """Uninitialised thread-local memory: the same bytes each time the operation runs."""
    signature(op, [], [LOCAL])


@define("constant_table", attributes=("number",), pure=True)
def _constant_table(op: Op) -> None:
    """The address of one of the kernel's hexadecimal `tables`, aligned to `TABLE_ALIGN`."""
    signature(op, [], [CONSTANT])


@define("offset", pure=True)
def _offset(op: Op) -> None:
    """A pointer moved by a number of bytes."""
    pointer = leading_pointer(op)
    signature(op, [pointer, I64], [pointer])


@define("address", pure=True)
def _address(op: Op) -> None:
    """A pointer's address within its memory space."""
    signature(op, [leading_pointer(op)], [U64])


@define("load", attributes=("align",), removable=True, traits=("memory",))
def _load(op: Op) -> None:
    """Loads one or more adjacent values of one type. Here and in `store`, the optional `cache` is a
    hint: (PTX load qualifier, PTX store qualifier, L2 eviction priority). `pinned` is a hint that
    keeps LLVM from sinking the load into a later basic block. `early` keeps ptxas from that too,
    but prevents merging."""
    type = leading_type(op.results, "results")
    signature(op, [leading_pointer(op)], [type] * len(op.results))


@define("table_word", attributes=("word",), pure=True)
def _table_word(op: Op) -> None:
    """Takes a table of i64s that never changes, a row, the number of rows and their stride in
    bytes. Gives that `word` of the row, or of row 0 if it is out of range, so it may run early."""
    signature(op, [leading_pointer(op), I64, I64, I64], [I64])


@define("store", attributes=("align",), writes=lambda op: op.operands[:1], traits=("memory",))
def _store(op: Op) -> None:
    """Stores the operands after the first to adjacent addresses."""
    type = leading_type(op.operands[1:], "values")
    signature(op, [leading_pointer(op), *[type] * (len(op.operands) - 1)], [])


@define("index", attributes=("axis", "wrap"), faults=True)
def _index(op: Op) -> None:
    """A bounds check: takes an index and a length, and gives the index.

    With `wrap`, a negative index counts from the end. One that is out of range raises `IndexError`,
    and gives 0 to a thread that must keep running. With `trusted` it is known to be in range.
    """
    require(_uniform(op, 2) in (I32, I64), "needs i32 or i64")


@define("clamp_index", pure=True)
def _clamp_index(op: Op) -> None:
    """Takes an index and a positive length. Gives the index if it is in range, and otherwise 0."""
    require(_uniform(op, 2) in (I32, I64), "needs i32 or i64")


@define("no_overflow", removable=True)
def _no_overflow(op: Op) -> None:
    """Marks a number that `check_index_overflow` must check for overflow, as it does an index."""
    signature(op, [I64], [])


@define("is_nonnegative", removable=True)
def _is_nonnegative(op: Op) -> None:
    """Whether an `int` is at least 0 and has not overflowed. `check_int_overflow` replaces it."""
    signature(op, [I64], [BOOL])


@define("check", attributes=("exception", "message"), faults=True)
def _check(op: Op) -> None:
    """Raises unless the first operand is true. The others fill the fields of `message`.
    `deferrable` says that no access to memory relies on it, and `fusable` that no pure
    operation does, so that it may share a branch with the next check."""
    require_types(op.operands[:1], [BOOL], "the condition")
    require_types(op.results, [], "results")


@define("raise", attributes=("exception", "message"), faults=True, terminator=True)
def _raise(op: Op) -> None:
    """Raises, and ends the thread. The operands fill the fields of `message`."""
    require_types(op.results, [], "results")
