"""The state of one partial evaluation, which every part of the frontend works on."""

import math
from abc import ABC, abstractmethod
from ast import expr, stmt
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.guards import Guards
from oxide.codegen.frontend.values import Array, Closure, Conflict, Consumer, Fields, Mutable, Slot
from oxide.codegen.target import Target
from oxide.runtime.abi import SMALL_GRID, PrintFormat


@dataclass(frozen=True)
class Options:
    """What `@kernel` was given."""

    block: tuple[int, int, int] | None = None
    cluster: tuple[int, int, int] | None = None
    min_blocks: int | None = None
    checks: bool = True
    negative_indices: bool = True
    fma: bool = True
    fast_math: bool = False
    max_blocks: int | None = SMALL_GRID
    """Not a setting: the launch chooses it."""
    is_exported: bool = False
    """Nor is this: C++ calls the code, perhaps from a branch, and with each thread's arguments."""


@dataclass(eq=False)
class Frame:
    """One inlined call."""

    function: Closure
    variables: dict[str, Slot]
    caller: ir.Location | None
    parent: "Frame | None"
    depth: int
    jumps: dict[str, Callable[[Any], NoReturn]] = field(default_factory=dict)
    """What `return`, `break` and `continue` do here."""
    consumer: Consumer | None = None
    """In a generator, what is done with each value that it yields."""
    unrolled: bool = False
    """The consumer needs each value at compile time, so loops that yield are unrolled."""
    recursion: Any = None
    """The `Recursion` whose body this is."""
    recursive_calls: int = 0
    """The calls of the same function that have been inlined inside this one."""
    manages_context: bool = False
    """The generator is a `contextlib.contextmanager`, and so always runs to its end."""


MAX_STEPS = 400_000
"""Nodes evaluated and operations emitted."""


class PathEnded(Exception):
    """Control cannot get past this point: it jumped or raised. Who opened the path catches it."""


class NotConstant(Exception):
    """An attempt to run a loop at compile time met something that needs run time."""


class PythonError(CompileError):
    """Python itself would raise `exception` here, whatever the run-time values."""

    exception: type[Exception] = TypeError
    control: object = None
    """`Context.control()` where it arose."""


class UnrollError(CompileError):
    """Something that a run-time loop cannot do, but its unrolled form can."""


class Raised(NamedTuple):
    """What the name of an exception in the IR stands for; see `abi.FaultSite`."""

    cls: type[BaseException]
    arguments: tuple[tuple[str | None, Any], ...] | None = None


class Checkpoint(NamedTuple):
    writes: int
    region: ir.Region
    ops: int
    jumps: int


class Context(ABC):
    """The IR so far, and what every variable holds at the point being evaluated.

    Writes to slots go on a trail, so that a branch or an attempt at a loop can be undone at the
    cost of what it wrote. The abstract methods are how the frontend's parts reach one another.
    """

    frame: Frame

    def __init__(self, kernel: ir.Kernel, target: Target, options: Options) -> None:
        self.kernel, self.target, self.options = kernel, target, options
        self.builder = ir.Builder(kernel.body)
        self.guards = Guards()
        self.closures: dict[FunctionType, Closure] = {}
        """The functions of the host that have been read."""
        self.exceptions: dict[str, Raised] = {"OverflowError": Raised(OverflowError)}
        """By their names in the IR. A pass adds the checks for overflow."""
        self.opened: dict[str, object] = {}
        """How each `Disjoint` has been indexed."""
        self.chunks: list[tuple[tuple[Any, ...], int]] = []
        """The shape of each chunk, which only that chunk shares, and the size that was asked."""
        self.copies: dict[Slot, str] = {}
        """The slots that hold each thread's copy of a parameter, which it may not change."""
        self.annotated: dict[Slot, dict[Any, Any]] = {}
        """The annotations that each list or dict has passed through, for `restriction`."""
        self.arrays: dict[ir.Value, Array] = {}
        """The array that each pointer parameter was passed as."""
        self.libraries: dict[str, tuple[str, bytes]] = {}
        """The name and the content of each C++ library, by its digest."""
        self.symbols: dict[str, object] = {}
        """The signature with which each C++ function is called."""
        self.print_formats: dict[PrintFormat, int] = {}
        self.promoted_to_f64: dict[ir.Location, str] = {}
        """The expressions that made an f64 of other numbers, and the kinds of those."""
        self.cluster = options.cluster
        """The cluster shape that the code relies on."""
        self.result_type: Any = None
        """What `ox.result_type` has found."""
        self.numbered_calls = 0
        self.clock = 0
        self.births: dict[ir.Value, int] = {}
        self.trail: list[tuple[Slot, Any]] = []
        self.joins: list[Any] = []
        self.jump_log: list[list[Any]] = []
        """The list of edges that each jump so far was added to."""
        self.loop_site: Slot | None = None
        self.visits: dict[int, int] = {}
        """How often this attempt at the innermost loop has come to each place."""
        self.loop_hints: dict[Slot, dict[tuple[Slot, str], Any]] = {}
        self.folding_budget: int | None = None
        """While a loop is run at compile time, the passes left before that is given up."""
        self.unfoldable: set[ir.Location | None] = set()
        self._sites: dict[tuple[Slot | None, ir.Location | None], list[Slot]] = {}
        self.steps = 0

    @abstractmethod
    def evaluate(self, node: expr) -> Any: ...

    @abstractmethod
    def execute(self, body: Sequence[stmt]) -> None: ...

    @abstractmethod
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def call_on_host(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that has no effects, now. All its arguments must be constants."""

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...

    @abstractmethod
    def iterate(self, iterable: Any, consume: Consumer, *, unroll: bool = False) -> None: ...

    @abstractmethod
    def truth(self, value: Any) -> Any:
        """A Python bool, or a run-time one."""

    @abstractmethod
    def print_log(self) -> Array:
        """The hidden argument that `print` appends to."""

    @abstractmethod
    def lift(self, value: Any, name: str) -> Any:
        """A Python object that was reached by `name`, as a value."""

    @property
    def location(self) -> ir.Location | None:
        return self.builder.location

    def error(self, problem: str, hint: str = "") -> CompileError:
        return CompileError(problem, hint, self.location)

    def python_error(self, exception: type[Exception], problem: str, hint: str = "") -> PythonError:
        error = PythonError(problem, hint, self.location)
        error.exception, error.control = exception, self.control()
        return error

    def control(self) -> object:
        """Equal at two points if no run-time branch lets a thread reach just the first."""
        return id(self.builder.region), sum(len(join.edges) for join in self.joins)

    def step(self, cost: int = 1) -> None:
        self.steps += cost
        if self.steps > MAX_STEPS:
            raise self.error(
                f"the kernel is too large: compiling it took over {MAX_STEPS} steps",
                "unroll less: a plain `for` over `range` stays a loop",
            )

    def now(self) -> int:
        """A time later than the birth of every value and slot so far."""
        self.clock += 1
        return self.clock

    def emit(
        self,
        name: str,
        operands: Sequence[ir.Value] = (),
        results: Sequence[ir.Type] = (),
        /,
        **more: Any,
    ) -> ir.Op:
        if self.folding_budget is not None:
            raise NotConstant
        self.steps += 1
        op = self.builder.emit(name, operands, results, **more)
        for result in op.results:
            self.births[result] = self.clock
        return op

    def value(
        self, name: str, operands: Sequence[ir.Value], type: ir.Type, /, **more: Any
    ) -> ir.Value:
        return self.emit(name, operands, (type,), **more).results[0]

    def new_values(self, types: Sequence[ir.Type]) -> list[ir.Value]:
        values = [ir.Value(type) for type in types]
        self.births.update(dict.fromkeys(values, self.clock))
        return values

    def site(self) -> Slot:
        """Stands for this point of the program, the same on each attempt at the loops around it."""
        # One look-up, since hashing a location takes as long as its chain of callers is.
        sites = self._sites.setdefault((self.loop_site, self.builder.location), [])
        earlier = self.visits.get(id(sites), 0)
        self.visits[id(sites)] = earlier + 1
        if earlier == len(sites):
            sites.append(Slot(None, math.inf))
        return sites[earlier]

    def new_slots(self, values: dict[str, Any]) -> dict[str, Slot]:
        site = self.site()
        slots = {name: Slot(value, self.clock, (site, name)) for name, value in values.items()}
        self.write(site, slots)
        return slots

    def new_mutable(self, cls: type, contents: tuple[Any, ...] | Fields) -> Mutable:
        return Mutable(cls, self.new_slots({"": contents})[""])

    def read(self, slot: Slot, what: str) -> Any:
        value = slot.value
        if isinstance(value, Conflict):
            place = value.location and value.location.for_user()
            where = f" at line {place.line}" if place else ""
            problem = f"{what} has no single type after paths meet{where}: {value.problem}"
            raise UnrollError(problem, value.hint, self.location)
        return value

    def write(self, slot: Slot, value: Any) -> None:
        self.trail.append((slot, slot.value))
        slot.value = value

    def mutate(self, slot: Slot, value: Any) -> None:
        """A write that the kernel's source asked for."""
        if slot in self.copies:
            raise self.error(
                f"this changes the argument `{self.copies[slot]}`, of which each thread has a copy",
                "copy it into a local variable first, or write to an array",
            )
        self.write(slot, value)

    def written_since(self, length: int) -> dict[Slot, Any]:
        return {slot: slot.value for slot, _ in self.trail[length:]}

    def undo(self, length: int) -> None:
        """Take back the writes made since the trail had `length` entries."""
        while len(self.trail) > length:
            slot, old = self.trail.pop()
            slot.value = old

    def checkpoint(self) -> Checkpoint:
        region = self.builder.region
        return Checkpoint(len(self.trail), region, len(region.ops), len(self.jump_log))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Abandon all that was evaluated since `checkpoint`."""
        self.undo(checkpoint.writes)
        del checkpoint.region.ops[checkpoint.ops :]
        while len(self.jump_log) > checkpoint.jumps:
            self.jump_log.pop().pop()
