"""The few operations over which `oxide.lang` defines everything else, in the kernel language.

They check only what the IR needs; the names that `lang` builds on them check the rest.
"""

import math
import re
from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, sequences
from oxide.codegen.frontend.data.ownership import require_whole, require_writable
from oxide.codegen.frontend.data.text import as_text
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.library import array_methods, maths, scalars
from oxide.codegen.frontend.natives import primitive
from oxide.codegen.frontend.numbers.arithmetic import add, binary, multiply
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import BOOL, INT, Kind, kind_of
from oxide.codegen.frontend.structure import as_record, describe, put_together, same, take_apart
from oxide.codegen.frontend.values import Array, Ownership, Provenance, Scalar, Union, is_constant
from oxide.ir.dialects import gpu
from oxide.runtime.abi import VECTOR_BYTES

_U32 = Kind(ir.U32)


def _whole_array(cx: Context, array: Any) -> Array:
    if not isinstance(array, Array):
        raise cx.python_error(TypeError, f"expected an array, not {describe(array)}")
    require_whole(cx, array)
    return array


def _one_of(cx: Context, what: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        shown = repr(value) if is_constant(value) else "a run-time value"
        raise cx.error(f"{what} must be one of {', '.join(choices)}, not {shown}")
    return value


# The compilation itself.


@primitive
def compiling_for(cx: Context) -> Any:
    """The `Target`."""
    return cx.target


@primitive
def declared_block(cx: Context) -> Any:
    return cx.options.block


@primitive
def declared_cluster(cx: Context) -> Any:
    return cx.options.cluster


@primitive
def constant(cx: Context, value: Any) -> bool:
    """Whether `value` is known at compile time."""
    return is_constant(value)


@primitive
def require(cx: Context, what: str, value: Any = True) -> None:
    cx.emit("gpu.require", what=what, value=value)


@primitive
def expect(cx: Context, condition: Any, exception: type[BaseException], message: Any) -> None:
    """Like `assert`, with any exception: the thread can go on after it if others need it to."""
    text = as_text(message)
    check(cx, cx.truth(condition), exception, text.template, text.values)


# Threads.


@primitive
def position(cx: Context, name: str, axis: int) -> Any:
    """One coordinate or length. A declared block makes some of them constants."""
    block = cx.options.block
    if block is not None and name == "block_dim":
        return block[axis]
    if block is not None and name == "thread_idx" and block[axis] == 1:
        return 0
    return Scalar(cx.value("gpu.position", [], ir.I64, name=name, axis=axis), weak=True)


@primitive
def flat_position(cx: Context, name: str, lengths: str) -> Any:
    """The three coordinates of `name` as one number, with x running fastest."""
    flat = 0
    for axis in (2, 1, 0):
        flat = (
            multiply(cx, flat, cx.call(position, lengths, axis)) if isinstance(flat, Scalar) else 0
        )
        flat = add(cx, flat, cx.call(position, name, axis))
    return flat


@primitive
def volume(cx: Context, lengths: str) -> Any:
    return array_methods.size(cx, tuple(cx.call(position, lengths, axis) for axis in range(3)))


@primitive
def own(cx: Context, index: Any, way: str, axis: int, axes: int, launch_dims: int) -> Any:
    """`index`, marked as unique to this thread."""
    return Scalar(to_ir(cx, index, INT), weak=True, owned=Ownership(way, axis, axes, launch_dims))


@primitive
def barrier(cx: Context, vote: Any = None) -> Any:
    """Wait for the block. Given a vote, count the threads for which it is true."""
    if vote is None:
        cx.emit("gpu.barrier")
        return None
    return Scalar(cx.value("gpu.barrier", [to_ir(cx, cx.truth(vote), BOOL)], ir.I64), weak=True)


@primitive
def atomic(
    cx: Context, operation: str, array: Any, index: Any, *values: Any, order: Any, scope: Any
) -> Any:
    array = _whole_array(cx, array)
    if operation != "load":
        require_writable(cx, array)
    element, type = arrays.view(cx, array, index)[0], arrays.element_type(cx, array)
    allowed = [t for t in gpu.ATOMIC_TYPES if t.is_integer or operation not in gpu.INTEGER_ATOMICS]
    if type not in allowed or element.align < type.size:
        raise cx.error(
            f"atomic {operation} works on aligned {', '.join(map(str, allowed))}, not {type}"
        )
    if element.shape or element.pointer.type is ir.LOCAL:
        raise cx.error("an atomic works on one element of an argument or of a shared array")
    excluded = {"load": ("release", "acq_rel"), "store": ("acquire", "acq_rel")}.get(operation, ())
    orders = tuple(choice for choice in gpu.ORDERS if choice not in excluded)
    op = cx.emit(
        "gpu.atomic",
        [element.pointer.value, *(arrays.stored(cx, array, value) for value in values)],
        [type] * (operation != "store"),
        operation=operation,
        order=_one_of(cx, f"the order of an atomic {operation}", order, orders),
        scope=_scope(cx, scope),
    )
    return Scalar(op.result) if op.results else None


@primitive
def fence(cx: Context, order: Any, scope: Any) -> None:
    cx.emit(
        "gpu.fence",
        order=_one_of(cx, "a fence's order", order, gpu.ORDERS[1:]),
        scope=_scope(cx, scope),
    )


def _scope(cx: Context, scope: Any) -> str:
    has_clusters = "cluster" in cx.target.architecture.features
    scopes = tuple(choice for choice in gpu.SCOPES if has_clusters or choice != "cluster")
    return _one_of(cx, f"the scope on {cx.target.architecture.name}", scope, scopes)


# Memory.


@primitive
def allocate_shared(cx: Context, shape: Any, dtype: Any, align: int = VECTOR_BYTES) -> Any:
    return array_methods.allocate(cx, "gpu.shared", shape, dtype, align)


@primitive
def dynamic_shared(cx: Context, dtype: Any) -> Any:
    dtype = scalars.dtype_of(cx, dtype)
    pointer, size = cx.emit("gpu.dynamic_shared", [], [ir.SHARED, ir.I64]).results
    length = binary(cx, "floordiv", Scalar(size, weak=True), dtype.itemsize)
    provenance = Provenance("the dynamic shared array", "mut", -1)
    return Array(Scalar(pointer), dtype, (length,), (dtype.itemsize,), provenance, dtype.alignment)


@primitive
def unchecked(cx: Context, array: Any, offset: Any, dtype: Any = None) -> Any:
    """A 0-d view of whatever lies `offset` bytes from the start of `array`."""
    array = _whole_array(cx, array)
    dtype = array.dtype if dtype is None else scalars.dtype_of(cx, dtype)
    pointer, align = arrays.moved(cx, array.pointer, offset), math.gcd(array.align, dtype.alignment)
    return replace(array, pointer=pointer, dtype=dtype, shape=(), strides=(), align=align)


@primitive
def address(cx: Context, array: Any) -> Any:
    """Where an array starts in its memory space, as an `int`."""
    unsigned = cx.value("address", [_whole_array(cx, array).pointer.value], ir.U64)
    return Scalar(cx.value("bitcast", [unsigned], ir.I64), weak=True)


@primitive
def memory_space(cx: Context, array: Any) -> str:
    return _whole_array(cx, array).pointer.type.name.removeprefix("ptr.")


@primitive
def load_adjacent(cx: Context, first: Any, count: int, align: int) -> Any:
    """`count` elements from the start of `first`, whose address is a multiple of `align`."""
    types = [arrays.element_type(cx, first)] * count
    return tuple(map(Scalar, cx.emit("load", [first.pointer.value], types, align=align).results))


@primitive
def store_adjacent(cx: Context, first: Any, values: Any, align: int) -> None:
    require_writable(cx, first)
    converted = [arrays.stored(cx, first, value) for value in sequences.collect(cx, values)]
    cx.emit("store", [first.pointer.value, *converted], align=align)


@primitive
def tensor_map(cx: Context, array: Any, box: tuple[int, ...], swizzle: int) -> Any:
    """The TMA descriptor of an argument, whose axes may be permuted."""
    array = _whole_array(cx, array)
    argument = cx.arrays.get(array.pointer.value)
    sizes = list(zip(argument.shape, argument.strides, strict=True)) if argument is not None else []
    axes = [
        axis
        for mine in zip(array.shape, array.strides, strict=True)
        for axis, its in enumerate(sizes)
        if same(mine, its)
    ]
    if argument is None or len(axes) != len(sizes) or array.dtype != argument.dtype:
        raise cx.error(
            "TMA works on a whole argument, or its transpose", "slice it before the launch"
        )
    attributes = {"axes": tuple(reversed(axes)), "box": tuple(reversed(box)), "swizzle": swizzle}
    return Scalar(cx.value("gpu.tensor_map", [array.pointer.value], ir.GENERIC, **attributes))


# Numbers.


@primitive
def map_numbers(cx: Context, function: Any, *structures: Any) -> Any:
    """Apply `function` to each number in a nest of tuples and frozen records, and to whatever
    the other nests have in the same place."""
    first = structures[0]
    if kind_of(first):
        return cx.call(function, *structures)
    if type(first) is not tuple and as_record(first) is None:
        if isinstance(first, Union) or not is_constant(first):
            raise cx.error(
                f"threads exchange numbers, tuples and frozen classes, not {describe(first)}"
            )
        return first
    keys, parts = zip(*(take_apart(structure) or ((), ()) for structure in structures), strict=True)
    if len(set(keys)) > 1:
        raise cx.error(f"these do not match: {' and '.join(map(describe, structures))}")
    return put_together(
        keys[0], [cx.call(map_numbers, function, *ps) for ps in zip(*parts, strict=True)]
    )


@primitive
def maths_function(cx: Context, function: str, *numbers: Any) -> Any:
    return cx.call(maths.library_function, function, *numbers)


@primitive
def count_bits(cx: Context, operation: str, number: Any) -> Any:
    return scalars.count_bits(cx, operation, number)


@primitive
def multiply_high(cx: Context, a: Any, b: Any) -> Any:
    kind = maths.common_kind(cx, "mulhi", (a, b))
    if not kind.type.is_integer:
        raise cx.python_error(
            TypeError, f"`mulhi` needs integers of one type, not {describe(a)} and {describe(b)}"
        )
    return Scalar(cx.value("mulhi", [to_ir(cx, a, kind), to_ir(cx, b, kind)], kind.type), kind.weak)


# The GPU's side of a hardware feature.


@primitive
def asm(
    cx: Context,
    template: str,
    *operands: Any,
    returns: Any = (),
    updates: Any = (),
    writes: tuple[int, ...] = (),
    effects: bool = True,
) -> Any:
    """PTX, in which `$0`, `$1`... are the results and then the operands; arrays are addresses.

    The results have the dtypes in `returns`, or are new values of the numbers in `updates`.
    `writes` are the positions of the arrays that it writes to.
    """
    assert cx.target.is_gpu
    given = (*operands, *sequences.collect(cx, updates))
    for at in writes:
        if isinstance(operands[at], Array):
            require_writable(cx, operands[at])
    values = [_asm_operand(cx, operand) for operand in given]
    types = [
        scalars.scalar_type(cx, dtype)
        for dtype in (returns if type(returns) is tuple else [returns])
    ]
    types += [value.type for value in values[len(operands) :]]
    assert all(int(n) < len(types) + len(operands) for n in re.findall(r"\$(\d+)", template))
    tied = len(values) - len(operands)
    op = cx.emit(
        "target.asm", values, types, template=template, effects=effects, writes=writes, tied=tied
    )
    return tuple(map(Scalar, op.results)) if type(returns) is tuple else Scalar(op.result)


def _asm_operand(cx: Context, operand: Any) -> ir.Value:
    if isinstance(operand, Array):
        return _whole_array(cx, operand).pointer.value
    if isinstance(operand, Scalar):
        return operand.value
    kind = kind_of(operand)
    if kind is None:
        raise cx.python_error(TypeError, f"PTX takes numbers and arrays, not {describe(operand)}")
    return to_ir(cx, operand, kind)


# The CPU's side.


@primitive
def model_state(cx: Context, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
    """An array that starts as zeros in each block, and is the same wherever `name` is."""
    dtype = scalars.dtype_of(cx, dtype)
    pointer = cx.value(
        "target.state", [], ir.GENERIC, name=name, bytes=math.prod(shape) * dtype.itemsize
    )
    strides = arrays.contiguous_strides(cx, shape, dtype.itemsize)
    return Array(
        Scalar(pointer), dtype, shape, strides, Provenance(name, "mut", -1), dtype.alignment
    )


@primitive
def shared_at(cx: Context, at: Any, dtype: Any) -> Any:
    """A 0-d view of the element at an address in shared memory."""
    dtype = scalars.dtype_of(cx, dtype)
    pointer = cx.value("target.shared_pointer", [to_ir(cx, at, INT)], ir.SHARED)
    return Array(
        Scalar(pointer), dtype, (), (), Provenance("shared memory", "mut", -1), dtype.alignment
    )


@primitive
def wait_while(cx: Context, word: Any, value: Any) -> None:
    """Let other threads run for as long as the first 32 bits of the array `word` are `value`."""
    cx.emit("target.wait", [word.pointer.value, to_ir(cx, value, _U32, "wrap")])


@primitive
def rendezvous(cx: Context, mask: Any, value: Any, lane: Any) -> Any:
    """Wait for the lanes in `mask`. Gives the `value` of `lane`, and the ballot of the values."""
    operands = [to_ir(cx, number, _U32, "wrap") for number in (mask, value, lane)]
    return tuple(map(Scalar, cx.emit("target.rendezvous", operands, [ir.U32, ir.U32]).results))


@primitive
def in_other_block(cx: Context, array: Any, distance: Any) -> Any:
    """Shared memory or model state of the block that is `distance` further on in the cluster."""
    operands = [array.pointer.value, to_ir(cx, distance, INT)]
    return replace(
        array, pointer=Scalar(cx.value("target.other_block", operands, array.pointer.type))
    )
