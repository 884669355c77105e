"""Compiles a plan into one straight-line Python function, and caches such functions.

The general path costs several times as much as the driver's launch call. A generated function reads
each argument once, tests the guards, packs with one `struct` call, and calls the driver. The plan's
objects are closure variables, so plans of one structure share their compiled code.
"""

import itertools
import math
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from oxide.runtime.abi import VECTOR_BYTES, ArrayParam, Quantity, ShapeGuard
from oxide.runtime.abi.signature import constant_key, record_fields
from oxide.runtime.backend import Queue
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.calls.guards import Guard
from oxide.runtime.commands import Geometry
from oxide.runtime.launching import expressions
from oxide.runtime.launching.loaded_kernel import Config, LoadedKernel
from oxide.runtime.launching.packing import needs_encoding, scalar_bytes
from oxide.runtime.launching.plan import (
    ALLOCATIONS,
    ArrayGuards,
    LaunchPlan,
    Leaf,
    ListGuards,
    PlannedLaunch,
    Region,
    VariableLength,
    ViewGuards,
)
from oxide.runtime.launching.staging import passed_strides
from oxide.runtime.ordering import ordering_source
from oxide.runtime.scope import LAUNCH_MODE

FastPath = Callable[..., Any]
"""Gives the plan's result, or `None` if a guard has failed or the driver has refused a launch."""

_QueueFor = Callable[[int], Queue] | None
"""Gives the queue of a library's stream handle. `None` where `stream` is a queue already."""

_KEYS = 1024
_PLANS_PER_KEY = 8
_REPLAN_EVERY = 256
"""Rare, since a call that keeps missing because of its stream gains nothing from a new plan."""
_STARTERS = 64

_GLOBALS = expressions.GLOBALS | {
    "launch_mode": LAUNCH_MODE.get,
    "thread": threading.get_ident,
    "constant_key": constant_key,
    "record_fields": record_fields,
    "gcd": math.gcd,
    "scalar_bytes": scalar_bytes,
    "passed_strides": passed_strides,
    "Absent": (AttributeError, ValueError),
    "OutOfRange": (struct.error, OverflowError),
}


class PlanCache(BoundedCache[Hashable, tuple[FastPath, ...]]):
    """The fast paths to try for each key, newest first. A key only narrows: each has guards."""

    __slots__ = ("_misses",)

    def __init__(self, capacity: int = _KEYS) -> None:
        super().__init__(capacity)
        self._misses = BoundedCache[Hashable, Iterator[int]](capacity)

    def is_worth_planning(self, call: Hashable) -> bool:
        """Count a call that took the general path. Planning pays only once a like call recurs."""
        misses = self._misses.get(call) or self._misses.put(call, itertools.count(1))
        return next(misses) % _REPLAN_EVERY == 2

    def add(self, key: Hashable, call: Hashable, plan: LaunchPlan | None) -> None:
        """Compile the plan, if there is one, in place of any earlier plan for a like call."""
        if plan is not None:
            function = compile_plan(plan)
            vars(function)["call"] = call
            others = [other for other in self.get(key, ()) if vars(other)["call"] != call]
            self.put(key, (function, *others[: _PLANS_PER_KEY - 1]))


def compile_plan(plan: LaunchPlan) -> FastPath:
    """Generate the function, which takes one argument for each of `plan.parameters`."""
    return _Generator(plan).function()


def compile_shape_guards(
    guards: Sequence[ShapeGuard], allows_large_grids: bool
) -> Callable[[Sequence[Any], Geometry], bool]:
    """Generate the general path's test of the guards, for any leaves and geometry."""

    def read(quantity: Quantity) -> str:
        kind, leaf, axis = quantity
        if kind == "length":
            return f"leaves[{leaf}]._layout.shape[{axis}]"
        if kind == "misalignment":
            return f"(leaves[{leaf}].address % {VECTOR_BYTES})"
        if kind == "stride":
            return f"strides{leaf}[{axis}]"
        if kind == "pitch_alignment":
            return f"gcd(strides{leaf}[{axis}], {VECTOR_BYTES})"
        return f"int(leaves[{leaf}])" if kind == "value" else f"geometry.{kind}[{axis}]"

    terms = [term for guard in guards for term, _ in guard.terms]
    strided = {
        term.leaf for term in terms if term.kind in ("stride", "pitch_alignment", "misalignment")
    }
    tests = [f"(strides{at} := passed_strides(leaves[{at}])) is not None" for at in sorted(strided)]
    tests += [_inequality(guard, read, str) for guard in guards]
    tests.append("True" if allows_large_grids else "not geometry.is_large")
    return _define(["leaves", "geometry"], [f"return {' and '.join(tests)}"], {})


class _Generator:
    def __init__(self, plan: LaunchPlan) -> None:
        self._plan = plan
        self._lines: list[str] = []
        self._closure: dict[str, Any] = {}
        self._leaves: dict[int, str] = {}
        """The variable that holds each leaf. Array `n` also has `at{n}`, its address."""
        self._locals = (f"x{number}" for number in itertools.count())
        self._miss = "return None"
        if plan.fallback is not None:
            self._miss = f"return {self._name(plan.fallback)}()"

    def function(self) -> FastPath:
        plan = self._plan
        parameters = [next(self._locals) for _ in plan.parameters]
        for variable, guard in zip(parameters, plan.parameters, strict=True):
            self._guard(variable, guard)
        for value, guard in plan.constants:
            self._guard(self._name(value), guard)
        if self._lines:  # A slot or a captured variable may have no value.
            guards = [f" {line}" for line in self._lines]
            self._lines = ["try:", *guards, f"except Absent: {self._miss}"]
        self._guard_state()
        if plan.ordering is not None:
            self._work()
        if plan.result is ALLOCATIONS:
            result = f"[{', '.join(self._leaves[leaf] for leaf, _ in plan.allocations)}]"
        else:
            result = self._name(plan.result)
        return _define(parameters, [*self._lines, f"return {result}"], self._closure)

    def _name(self, value: Any, name: str = "") -> str:
        """Make an object a closure variable of the function, unless a literal will do."""
        if value is None or value is True:
            return repr(value)
        self._closure[name := name or f"c{len(self._closure)}"] = value
        return name

    def _miss_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: {self._miss}")

    def _unpack(self, sequence: str, count: int) -> list[str]:
        variables = [next(self._locals) for _ in range(count)]
        if variables:
            self._lines.append(f"{', '.join(variables)}, = {sequence}")
        return variables

    def _guard(self, value: str, guard: Guard) -> None:
        kind, cls, expected, parts = guard
        if kind == "identity":
            self._miss_if(f"{value} is not {self._name(expected)}")
            return
        if not value.isidentifier():
            self._lines.append(f"{(variable := next(self._locals))} = {value}")
            value = variable
        is_other = cls and f"type({value}) is not {self._name(cls)}"
        if kind == "equal":
            wanted = self._name(expected)
            self._miss_if(f"{value} is not {wanted} and ({is_other} or {value} != {wanted})")
            return
        if is_other:
            self._miss_if(is_other)
        inner: list[str] = []
        if kind == "leaf":
            self._leaves[expected], inner = value, [value] * len(parts)
        elif kind == "key":
            self._miss_if(f"constant_key({value}) != {self._name(expected)}")
        elif kind == "fields":
            inner = [f"record_fields({value})[1]"]
        elif kind == "attributes":
            inner = [f"{value}.{name}" for name in expected]
        else:
            count = len(parts) // 2 if kind == "dict" else len(parts)
            self._miss_if(f"len({value}) != {count}" if count else value)
            inner = self._unpack(value, count)
            if kind == "dict":
                inner += self._unpack(f"{value}.values()", count)
        for part, part_guard in zip(inner, parts, strict=True):
            self._guard(part, part_guard)

    def _guard_state(self) -> None:
        """Test all but the arguments' structure, with the user's own state last."""
        plan, staleness = self._plan, []
        for reference, leaves in plan.selections:
            selection, variable = reference(), next(self._locals)
            self._miss_if(f"({variable} := {self._name(reference)}()) is None")
            named = self._unpack(f"{variable}.named_arrays", len(leaves))
            self._leaves.update(zip(leaves, named, strict=True))
            if selection is not None and selection.is_current is not None:
                staleness.append(f"not {variable}.is_current()")
        if isinstance(plan.arrays, ArrayGuards):
            self._guard_arrays(plan.arrays)
        elif plan.arrays is not None:
            self._guard_views(plan.arrays)
        for guard in plan.shape_guards:
            test = _inequality(guard, lambda value: f"int({self._leaves[value.leaf]})", self._name)
            self._miss_if(f"not {test}")
        for condition in staleness:
            self._miss_if(condition)
        for function, expected in plan.conditions:
            self._miss_if(f"{self._name(function)}() != {self._name(expected)}")

    def _guard_arrays(self, guards: ArrayGuards) -> None:
        arrays = ", ".join(self._leaves[leaf] for leaf in guards.alignments)
        self._miss_if(f"not {self._name(guards.have_layouts)}({arrays})")
        for leaf, alignment in guards.alignments.items():
            self._lines.append(f"at{leaf} = {self._leaves[leaf]}{guards.reader.address}")
            # A tensor whose storage has been freed keeps its shape, with a null address.
            self._miss_if(
                f"not at{leaf} or at{leaf} & {VECTOR_BYTES - 1} != {self._name(alignment)}"
            )
        for i, j, low, high in guards.separations:
            self._miss_if(f"{self._name(low)} < at{j} - at{i} < {self._name(high)}")

    def _guard_views(self, guards: ViewGuards) -> None:
        assert self._plan.ordering is not None
        device, library = self._plan.ordering.device, self._plan.ordering.library
        is_foreign = f" is not {self._name(library)}" if library else ".device is not device"
        self._name(device, "device")
        for leaf in guards.views:
            view = self._leaves[leaf]
            self._lines.append(f"at{leaf} = {view}.address; layout{leaf} = {view}._layout")
            self._miss_if(f"{view}._storage{is_foreign} or not layout{leaf}.size")
        for i in guards.disjoint:
            self._miss_if(f"layout{i}.overlaps_itself is not False")
            for j in guards.views:
                if j != i:
                    low, high = f"layout{i}.low - layout{j}.high", f"layout{i}.high - layout{j}.low"
                    self._miss_if(f"{low} < at{j} - at{i} < {high}")

    def _work(self) -> None:
        plan, ordering = self._plan, self._plan.ordering
        assert ordering is not None
        reader = plan.arrays.reader if isinstance(plan.arrays, ArrayGuards) else None
        arrays = {}
        for leaf in ordering.uses:
            array = self._leaves[leaf]
            if reader is not None:  # Only a `DeviceArray`'s storage is ever read.
                arrays[leaf] = f"{array}._view._storage", array
            elif (view := self._closure.get(array)) is not None:
                arrays[leaf] = self._name(view._storage), self._name(view.owner)
            else:
                arrays[leaf] = f"{array}._storage", f"{array}.owner"
        choose, before, after = ordering_source(ordering, arrays, self._name, self._miss)
        self._miss_if("launch_mode()")
        self._lines += choose
        for leaf, allocate in plan.allocations:
            assert reader is not None
            array, length = next(self._locals), ""
            if isinstance(allocate, VariableLength):
                length = self._leaves[allocate.leaf]
                self._miss_if(f"not (layout{leaf} := {self._name(allocate.layout)}({length}))")
            make = self._name(
                allocate.allocate if isinstance(allocate, VariableLength) else allocate
            )
            self._leaves[leaf] = array
            self._lines.append(f"{array} = {make}({length}); at{leaf} = {array}{reader.address}")
        queue_for = ordering.device._backend.queue_for if ordering.library else None
        if plan.lists is not None:
            self._find_table(plan.lists, queue_for)
        for launch in plan.launches:
            start = self._pack(launch, queue_for)
            self._lines += *before, start
            before = []
        if plan.enqueue is not None:
            self._lines += *before, f"{self._name(plan.enqueue)}({self._queue(queue_for)})"
        self._lines += after

    def _find_table(self, lists: ListGuards, queue_for: _QueueFor) -> None:
        name, addresses = self._name, "".join(f"at{leaf}, " for leaf in lists.members)
        self._lines.append(f"placed = {name(lists.placement)}(({addresses}))")
        self._miss_if("not placed.is_separate")
        for leaf, low, high, is_disjoint in lists.others:
            span = f"at{leaf} + {name(low)}, at{leaf} + {name(high)}"
            self._miss_if(f"not placed.is_clear({span}, {is_disjoint})")
        self._lines.append(f"placed.table.use_on({self._queue(queue_for)})")
        for leaf, offset in lists.offsets.items():
            self._leaves[leaf] = f"placed.table.address + {name(offset)}"

    def _queue(self, queue_for: _QueueFor) -> str:
        return f"{self._name(queue_for)}(stream)" if queue_for else "stream"

    def _pack(self, launch: PlannedLaunch, queue_for: _QueueFor) -> str:
        """Write the lines that pack a launch's parameters, and return the line that starts it."""
        kernel, name = launch.kernel, self._name
        if isinstance(launch.config, Leaf):
            config = self._leaves[launch.config.leaf]
            self._lines += [
                f"queue = {self._queue(queue_for)}",
                f"buffer = {name(kernel.thread_buffer)}(); data = buffer.data",
                f"fault_flag = {name(kernel.program.fault_flag_address)}(queue)",
                *self._packing(launch),
            ]
            return f"{name(kernel.program)}.launch({config}.native, queue, buffer)"

        starters = BoundedCache[Any, Any](_STARTERS)
        if any(type(value) in (Leaf, Region) for value in launch.values):
            add = name(partial(_add_starter, kernel, launch.config, queue_for, starters))
            self._lines += [
                "key = thread(), stream",
                f"data, fault_flag, start = {name(starters.get)}(key) or {add}(key)",
                "try:",
                *(f" {line}" for line in self._packing(launch)),
                f"except OutOfRange: {self._miss}",
            ]
        else:
            add = name(
                partial(
                    _add_packed_starter, kernel, launch.config, launch.values, queue_for, starters
                )
            )
            self._lines.append(f"start = {name(starters.get)}(stream) or {add}(stream)")
        return f"if start()[0]: {self._miss}"

    def _packing(self, launch: PlannedLaunch) -> list[str]:
        kernel, name = launch.kernel, self._name

        def address(region: Region) -> str:
            return f"at{region.leaf}" + (f" + {name(region.offset)}" if region.offset else "")

        def argument(position: int) -> str:
            """The source of a parameter's number, or of its array's layout."""
            value = launch.values[position]
            if type(value) is Region:
                return name(value.layout) if value.layout else f"layout{value.leaf}"
            return self._leaves[value.leaf] if type(value) is Leaf else name(value)

        words = []
        for index, request in enumerate(kernel.tensor_maps):
            key = f"({index}, {address(launch.values[request.source])}, {argument(request.source)})"
            words.append(
                f"{name(kernel.encoded_maps.get)}({key}) or {name(kernel.encode_map)}({key})"
            )
        words.append("fault_flag")
        for param, value in zip(kernel.params, launch.values, strict=True):
            if isinstance(param, ArrayParam):
                lengths = name(value.layout.words) if value.layout else f"layout{value.leaf}.words"
                words += address(value), lengths
            elif not needs_encoding(param.dtype):
                words.append(self._leaves[value.leaf] if type(value) is Leaf else name(value))
            elif type(value) is Leaf:
                words.append(f"scalar_bytes({self._leaves[value.leaf]}, {name(param.dtype)})")
            else:
                words.append(name(scalar_bytes(value, param.dtype)))
        lines, computed = expressions.expression_source(
            kernel.computed, kernel.params, argument, self._locals
        )
        words += computed
        if kernel.tiling is not None:
            config = launch.config
            words.append(
                f"{self._leaves[config.leaf]}.logical"
                if isinstance(config, Leaf)
                else name(config.logical)
            )
        return [*lines, f"{name(kernel.pack_into)}(data, 0, {', '.join(words)})"]


def _add_starter(
    kernel: LoadedKernel,
    config: Config,
    queue_for: _QueueFor,
    starters: BoundedCache[Any, Any],
    key: tuple[int, Any],
) -> Any:
    """Cache, for a thread and a stream: the buffer to pack, the fault slot, and the driver call."""
    queue = key[1] if queue_for is None else queue_for(key[1])
    program, buffer = kernel.program, kernel.thread_buffer()
    start = program.bind(config.native, queue, buffer)
    return starters.put(key, (buffer.data, program.fault_flag_address(queue), start))


def _add_packed_starter(
    kernel: LoadedKernel,
    config: Config,
    leaves: Sequence[Any],
    queue_for: _QueueFor,
    starters: BoundedCache[Any, Any],
    stream: Any,
) -> Any:
    """Cache the driver call of a launch whose parameters never change. Threads can share it."""
    queue = stream if queue_for is None else queue_for(stream)
    buffer = kernel.pack(config, leaves, queue, kernel.new_buffer())
    return starters.put(stream, kernel.program.bind(config.native, queue, buffer))


def _inequality(
    guard: ShapeGuard, read: Callable[[Quantity], str], number: Callable[[int], str]
) -> str:
    terms = (read(term) if n == 1 else f"{n} * {read(term)}" for term, n in guard.terms)
    return f"{' + '.join(terms) or 0} >= {number(-guard.constant)}"


def _define(parameters: Sequence[str], lines: Sequence[str], closure: dict[str, Any]) -> FastPath:
    body = "".join(f"  {line}\n" for line in lines)
    source = (
        f"def make({', '.join(closure)}):\n def run({', '.join(parameters)}):\n{body} return run"
    )
    function: FastPath = _compiled(source)(*closure.values())
    return function


@lru_cache(maxsize=512)
def _compiled(source: str) -> Any:
    names: dict[str, Any] = dict(_GLOBALS)
    exec(compile(source, "<oxide fast path>", "exec"), names)
    return names["make"]
