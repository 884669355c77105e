"""The interpreted meaning of each primitive that emits IR.

A primitive that only asks about the target, the settings or its arguments' types needs none: the
compiler's own handler answers, taking the thread's values for constants.
"""

import inspect
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn, TypeVar

import numpy as np

from oxide.codegen.debugger import atomics, exchanges
from oxide.codegen.debugger.arrays import KernelArray, NDArray, allocation_of
from oxide.codegen.debugger.launch import Launch
from oxide.codegen.debugger.survey import stack_of
from oxide.codegen.debugger.threads import Block
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.data import records
from oxide.codegen.frontend.intrinsics import handler_of
from oxide.codegen.frontend.primitives import assembly, hints
from oxide.codegen.jit.externs import Extern
from oxide.lang.groups.ranks import WARP_SIZE, WHOLE_WARP
from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.abi.fault_record import FAULT_FLAG
from oxide.runtime.errors import LaunchError
from oxide.runtime.layout import address_of

M = TypeVar("M", bound=Callable[..., Any])

MEANINGS: dict[object, Callable[..., Any]] = {}
"""For a primitive, a function of the `Launch` and then of its arguments."""


def means(*functions: object) -> Callable[[M], M]:
    def register(meaning: M) -> M:
        MEANINGS.update(dict.fromkeys(functions, meaning))
        return meaning

    return register


class PrimitiveLaunch(Launch):
    """A launch that does the work of the primitives that its threads call."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.grid_barrier = np.zeros((), FAULT_FLAG)["grid_barrier"]
        self.barrier_ids: dict[object, int] = {}
        self.free_barrier = 1
        self.meanings = _Meanings(self)


class _Meanings(dict[object, Callable[..., Any]]):
    """For each primitive, what does its work in one launch."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def __missing__(self, primitive: object) -> Callable[..., Any]:
        if (meaning := MEANINGS.get(primitive)) is not None:
            return self.setdefault(primitive, MethodType(meaning, self._launch))
        handler = handler_of(primitive)
        assert handler is not None
        return self.setdefault(primitive, MethodType(handler, _Questions(self._launch)))


class _Questions:
    """Stands for the compiler's `Context`, of which a handler may use only what never changes."""

    def __init__(self, launch: Launch) -> None:
        self.target, self.options, self.chunks = launch.cx.target, launch.cx.options, ()
        self._launch = launch

    def __getattr__(self, name: str) -> NoReturn:
        refuse(self._launch)


def refuse(launch: Launch) -> NoReturn:
    """Name what the user's code called."""
    called = next(
        frame.f_code
        for frame in stack_of(sys._getframe())
        if frame.f_back and launch.survey.is_users(frame.f_back)
    )
    raise LaunchError(f"the debugger cannot run `{called.co_qualname}`")


# Positions.


@means(primitives.position)
def _position(launch: Launch, name: str, axis: int) -> int:
    if name == "thread_idx":
        return launch.thread.index[axis]
    if name == "block_idx":
        return launch.thread.block.index[axis]
    return (launch.geometry.block if name == "block_dim" else launch.geometry.grid)[axis]


@means(primitives.flat_position)
def _flat_position(launch: Launch, name: str, lengths: str) -> int:
    if name == "thread_idx":
        return launch.thread.rank
    (x, y, z), (width, height, _) = launch.thread.block.index, launch.geometry.grid
    return x + width * (y + height * z)


@means(primitives.volume)
def _volume(launch: Launch, lengths: str) -> int:
    x, y, z = launch.geometry.block if lengths == "block_dim" else launch.geometry.grid
    return x * y * z


@means(primitives.own, primitives.as_position)
def _as_int(launch: Launch, number: Any, *ownership: object) -> int:
    return int(number)


# What the compiler knows.

means(primitives.constant)(lambda launch, value: launch.site().is_constant)
means(primitives.call_site_id)(lambda launch: np.uint32(launch.site().number))
# So every collective makes its participation check.
means(primitives.is_convergent)(lambda launch, **lanes: False)
means(primitives.require)(lambda launch, what, value=True: None)


@means(primitives.expect)
def _expect(launch: Launch, condition: Any, exception: type[BaseException], message: str) -> None:
    if not condition:
        raise exception(message)


means(primitives.map_numbers)(exchanges.map_numbers)


# Waiting.


@means(primitives.barrier, primitives.aligned_barrier)
def _barrier(launch: Launch, vote: Any = None) -> int:
    block = launch.thread.block
    passed = block.passed
    block.arrive(bool(vote))
    launch.wait(lambda: block.passed != passed)
    return block.outcome


@means(primitives.rendezvous)
def _rendezvous(launch: Launch, mask: Any, value: Any, lane: Any) -> tuple[Any, ...]:
    thread = launch.thread
    warp = thread.block.warps[thread.rank // WARP_SIZE]
    warp.offer(thread, int(mask) & WHOLE_WARP, int(value) & WHOLE_WARP, int(lane))
    launch.wait(lambda: thread.exchanged is not None)
    return tuple(map(np.uint32, thread.exchanged or ()))


@means(primitives.wait_while)
def _wait_while(launch: Launch, word: NDArray, value: Any) -> None:
    first, awaited = _unchecked(launch, word, 0, np.uint32), int(value) & WHOLE_WARP
    launch.wait(lambda: first.item() != awaited)


means(hints.sleep)(lambda launch, *nanoseconds: launch.wait())
means(primitives.grid_barrier)(lambda launch: launch.adopt(launch.grid_barrier))
means(primitives.fence)(lambda launch, order, scope: None)


@means(hints.read_clock)
def _read_clock(launch: Launch, name: str) -> int:
    return launch.rounds.read_clock()


@means(primitives.named_barriers)
def _named_barriers(launch: PrimitiveLaunch, count: int, pool: str | None = None) -> int:
    if (key := pool or launch.allocation()) not in launch.barrier_ids:
        launch.barrier_ids[key] = launch.free_barrier
        launch.free_barrier += count
    return launch.barrier_ids[key]


@means(primitives.atomic)
def _atomic(
    launch: Launch, operation: str, array: NDArray, index: Any, *values: Any, **order: str
) -> Any:
    old = array[index]
    operands = [_as_element(launch, array, value) for value in values]
    if operation != "load":
        is_global = _owner(launch, allocation_of(array)[0]) is None if operation == "add" else True
        array[index] = atomics.updated(operation, is_global, old, *operands)
    if launch.survey.spin_lines:
        launch.wait()
    return old


# Memory.


@means(primitives.allocate_shared)
def _allocate_shared(
    launch: Launch, shape: Any, dtype: Any, align: int = VECTOR_BYTES, tile_order: object = None
) -> KernelArray:
    return launch.allocate("shared", launch.allocation(), shape, dtype, align)


@means(primitives.pooled_shared)
def _pooled_shared(launch: Launch, pool: str, shape: Any, dtype: Any) -> KernelArray:
    return launch.allocate("shared", pool, shape, dtype)


@means(primitives.model_state)
def _model_state(launch: Launch, name: str | None, shape: Any, dtype: Any) -> KernelArray:
    return launch.allocate("state", name or launch.site().number, shape, dtype)


@means(primitives.dynamic_shared)
def _dynamic_shared(launch: Launch, dtype: Any, offset: Any = 0) -> KernelArray:
    dtype, offset, size = launch.dtype(dtype), operator.index(offset), launch.geometry.shared_bytes
    if not 0 <= offset <= size:
        raise ValueError(
            f"offset {offset} is outside the launch's {size} bytes of dynamic shared memory"
        )
    if offset % dtype.alignment:
        raise ValueError(
            f"offset {offset} is not a multiple of {dtype.alignment} bytes, as this dtype needs"
        )
    shape = ((size - offset) // dtype.itemsize,)
    return launch.view(launch.thread.block.memory, offset, shape, dtype)


@means(primitives.shared_at)
def _shared_at(launch: Launch, at: Any, dtype: Any) -> KernelArray:
    return launch.view(launch.thread.block.memory, at, (), dtype)


@means(primitives.unchecked)
def _unchecked(
    launch: Launch, array: NDArray, offset: Any, dtype: Any = None, shape: tuple[int, ...] = ()
) -> KernelArray:
    memory, start = allocation_of(array)
    return launch.view(memory, start + int(offset), shape, array.dtype if dtype is None else dtype)


@means(primitives.reinterpreted)
def _reinterpreted(launch: Launch, array: NDArray, dtype: Any) -> KernelArray:
    return _unchecked(launch, array, 0, dtype, (array.nbytes // launch.dtype(dtype).itemsize,))


@means(primitives.load_adjacent)
def _load_adjacent(launch: Launch, first: NDArray, count: int, align: int) -> tuple[Any, ...]:
    return tuple(_unchecked(launch, first, 0, None, (count,)))


@means(primitives.store_adjacent)
def _store_adjacent(launch: Launch, first: NDArray, values: Any, align: int) -> None:
    items = [_as_element(launch, first, value) for value in values]
    _unchecked(launch, first, 0, None, (len(items),))[:] = items


@means(primitives.as_element)
def _as_element(launch: Launch, array: NDArray, value: Any) -> Any:
    if type(value) is array.dtype.type:
        return value
    element = launch.adopt(np.empty(1, array.dtype))
    element[0] = value
    return element[0]


means(primitives.is_homogeneous)(lambda launch, array: records.is_homogeneous(array.dtype))


@means(primitives.naturally_aligned, hints.with_cache, hints.read_only)
def _same_array(launch: Launch, array: NDArray, *hint: object) -> NDArray:
    return array


def _owner(launch: Launch, memory: NDArray) -> Block | None:
    """The block whose shared memory this is, if any."""
    blocks = launch.thread.block, *launch.thread.block.residents
    return next((block for block in blocks if vars(block).get("memory") is memory), None)


@means(primitives.address)
def _address(launch: Launch, array: NDArray) -> int:
    memory, start = allocation_of(array)
    return start if _owner(launch, memory) else address_of(array)


@means(primitives.memory_space)
def _memory_space(launch: Launch, array: NDArray) -> str:
    memory = allocation_of(array)[0]
    if (block := _owner(launch, memory)) is not None:
        return "shared" if block is launch.thread.block else "cluster"
    return "local" if memory.flags.owndata else "global"


@means(primitives.in_other_block)
def _in_other_block(launch: Launch, array: KernelArray, distance: Any) -> KernelArray:
    memory, start = allocation_of(array)
    block = _owner(launch, memory)
    assert block is not None
    other = block.residents[block.position + int(distance)].memory
    return type(array)(array.shape, array.dtype, other, start, array.strides)


@means(primitives.map_to_cluster)
def _map_to_cluster(launch: Launch, array: KernelArray, rank: int, own_rank: int) -> KernelArray:
    return _in_other_block(launch, array, rank - own_rank)


# The model of TMA reads the array itself.
means(primitives.tensor_map)(lambda launch, array, box, swizzle: None)


# The user's own models.


@means(assembly.inline_ptx)
def _inline_ptx(
    launch: Launch, template: str, operands: Any, returns: Any, updates: Any, *rest: Any
) -> Any:
    declared = updates if returns is None else returns
    is_sequence = isinstance(declared, tuple | list)
    items = declared if is_sequence else () if declared is None else (declared,)
    tied = items if returns is None else ()
    given = rest[-1](*tied, *map(_addressable, operands))
    classes = [np.dtype(type(item) if tied else item).type for item in items]
    if not is_sequence:
        return _wrapped(classes[0], given) if classes else None
    return tuple(map(_wrapped, classes, given))


@means(Extern.__call__)
def _extern(launch: Launch, extern: Extern[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(extern._function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = []
    for (_, kind, access), value in zip(extern._prototype.parameters, bound.args, strict=True):
        if access is None and kind is not None:
            value = kind.python_type(int(value) if isinstance(value, np.integer) else value)
        arguments.append(_addressable(value))
    given, result = extern._function(*arguments), extern._prototype.result
    return result and _wrapped(result.python_type, given)


def _addressable(operand: Any) -> Any:
    if isinstance(operand, np.ndarray) and not operand.flags.c_contiguous:
        raise ValueError("an array that is passed as an address must be C-contiguous")
    return operand


def _wrapped(cls: type, number: Any) -> Any:
    """A model's result in its declared type, of which an integer keeps the low bits."""
    if np.dtype(cls).kind not in "iu":
        return cls(number)
    return cls(np.uint64(int(number) % 2**64).astype(cls))
