"""`Context`: the state of one partial evaluation, which every part of the frontend works on."""

import math
from abc import ABC, abstractmethod
from ast import For, expr, stmt
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.argument_lengths import ArgumentLengths
from oxide.codegen.frontend.guards import Guards
from oxide.codegen.frontend.values import (
    Array,
    Closure,
    Conflict,
    Consumer,
    Fields,
    Mutable,
    Record,
    Slot,
)
from oxide.codegen.target import Target
from oxide.runtime.abi import SMALL_GRID, PrintFormat


@dataclass(frozen=True)
class Options:
    """The settings that a kernel is compiled with, most of them from `@kernel(...)`."""

    block: tuple[int, int, int] | None = None
    cluster: tuple[int, int, int] | None = None
    min_blocks: int | None = None
    checks: bool = True
    negative_indices: bool = True
    fma: bool = True
    fast_math: bool = False
    coarsen: bool | None = None
    size_class: tuple[int, int, int, int] | None = None
    """The limits to coarsen within, or `None` not to. The launch chooses this, not the user."""
    any_axes: bool = False
    """Whether not to specialise on short axes. The launch chooses this too."""
    max_blocks: int | None = SMALL_GRID
    """An upper bound on the grid's size, which the launch chooses too."""
    may_use_host: bool = True
    """Whether arithmetic on the arguments may move to the host, and become hidden parameters."""
    is_exported: bool = False
    """A device function that C++ calls, perhaps divergently, with per-thread arguments."""
    is_interpreted: bool = False
    """The debugger will run the source, and needs `constant_tests` for every call site."""


@dataclass(eq=False, repr=False)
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
    """In a generator, the consuming loop's body, which is inlined at each `yield`."""
    unrolled: bool = False
    """The consumer needs each value at compile time, so loops that yield are unrolled."""
    recursion: Any = None
    """The `Recursion` whose body this frame evaluates, if any."""
    recursive_calls: int = 0
    """The calls of the same function that have been inlined inside this one."""
    manages_context: bool = False
    """The generator is a `contextlib.contextmanager`, and so always runs to its end."""

    def stack(self) -> Iterator["Frame"]:
        """This frame, then each caller's."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent


MAX_STEPS = 400_000
"""The limit on a kernel's size, in AST nodes evaluated plus operations emitted."""


class PathEnded(Exception):
    """The current control-flow path has jumped or raised. The code that opened it catches this."""


class NotConstant(Exception):
    """A loop that was being run at compile time tried to emit IR."""


class PythonError(CompileError):
    """Python itself would raise `exception` here, whatever the run-time values.

    If it arises for just one member of a union, it becomes a run-time check.
    """

    exception: type[Exception] = TypeError
    control: object = None
    """`Context.control()` at the point where it was raised."""


class UnrollError(CompileError):
    """An error that unrolling an enclosing loop may cure, so the frontend tries that first."""


class Raised(NamedTuple):
    """The exception class, and arguments, behind a name in the IR; see `abi.FaultSite`."""

    cls: type[BaseException]
    arguments: tuple[tuple[str | None, Any], ...] | None = None


class Checkpoint(NamedTuple):
    """A point of the evaluation that `Context.restore` can roll back to."""

    writes: int
    region: ir.Region
    ops: int
    jumps: int
    snapshots: int


class Context(ABC):
    """The IR so far, and the value of every variable at the point being evaluated.

    Variables and the contents of mutable objects live in `Slot`s. Every write to one goes in an
    undo log, so that a branch, or an attempt at a loop, can be rolled back at the cost of what it
    wrote. The abstract methods let the frontend's modules call one another without import cycles.
    """

    frame: Frame
    lengths: ArgumentLengths

    def __init__(self, kernel: ir.Kernel, target: Target, options: Options) -> None:
        self.kernel, self.target, self.options = kernel, target, options
        self.builder = ir.Builder(kernel.body)
        self.guards = Guards()
        self.closures: dict[FunctionType, Closure] = {}
        """The `Closure` of each Python function that has been called so far."""
        self.exceptions: dict[str, Raised] = {"OverflowError": Raised(OverflowError)}
        """By IR name. `OverflowError` is always here, since a pass adds checks that raise it."""
        self.opened: dict[str, object] = {}
        """How each `Disjoint` array has been indexed. Every access to it must be the same."""
        self.chunks: list[tuple[tuple[Any, ...], int]] = []
        """For each `chunk` view, its shape tuple (matched by identity) and the size asked for."""
        self.slices: dict[ir.Value, tuple[Any, ...]] = {}
        """For each run-time length of a slice: its start, stop and step, and the axis's length."""
        self.merged_lengths: dict[ir.Value, Any] = {}
        """For each phi of arrays' lengths, the `lengths.Expected` that all its paths share."""
        self.allocations: set[ir.Value] = set()
        """The address of each per-thread array."""
        self.inferred_lengths = 0
        """How often a computed length has been inferred, from the operations that made it."""
        self.copies: dict[Slot, str] = {}
        """The slots with a thread's copy of a mutable argument, which may not be changed."""
        self.snapshots: list[tuple[Slot, ir.Location | None]] = []
        """The buffer or the contents of each snapshot, and its join; see `flow.aliases`."""
        self.roots: dict[Hashable, frozenset[Hashable]] = {}
        """All that each object that a join has made may really be."""
        self.origins: dict[Hashable, Any] = {}
        """The `aliases.Origin` of each snapshot that has one, by its buffer."""
        self.snapshot_sites: set[ir.Location | None] = set()
        """The joins that have taken a snapshot of an array, in any attempt."""
        self.exact_joins: set[ir.Location | None] = set()
        """The joins that must keep the arrays themselves, where they can."""
        self.annotated: dict[Slot, dict[Any, Any]] = {}
        """The access annotations that apply to each list or dict; see `permissions`."""
        self.arrays: dict[ir.Value, Array] = {}
        """The array that each pointer parameter was passed as."""
        self.libraries: dict[str, tuple[str, bytes]] = {}
        """The name and the content of each C++ library, by its digest."""
        self.symbols: dict[str, object] = {}
        """The signature with which each C++ function is called."""
        self.memoized: dict[tuple[int, object], tuple[object, Any]] = {}
        """The results of `tables.once`, by the `id` of a constant that each entry keeps alive."""
        self.recordings: dict[Hashable, Any] = {}
        """What each kind of call did, or `None` if it cannot be repeated; see `recordings`."""
        self.forms: dict[Record | Array, tuple[object, list[ir.Value]] | None] = {}
        """For the keys of those: a token for each value's structure, and its IR values."""
        self.form_tokens: dict[Hashable, object] = {}
        self.class_attributes: dict[tuple[int, str], tuple[type, Any]] = {}
        """What `class_attribute` has found and guarded, by the `id` of a class that it keeps."""
        self.library_names: dict[tuple[int, str], Any] = {}
        """The globals of trusted modules that have been read, by the `id` of the namespace."""
        self.table_rows: dict[int, tuple[object, Sequence[Any], Any]] = {}
        """By the `id` of a tuple loaded from a table: itself, all the rows, and its position."""
        self.constant_tests: dict[ir.Location, bool] = {}
        """If the kernel `is_interpreted`, the last answer of `constant` at each place."""
        self.print_formats: dict[PrintFormat, int] = {}
        self.promoted_to_f64: dict[ir.Location, str] = {}
        """The expressions that promoted other numbers to f64, with the types of those numbers."""
        self.is_hand_tuned = False
        """It is a kernel of the library, which was measured with its code as it is written."""
        self.cluster = options.cluster
        """The cluster shape that the code relies on."""
        self.result_type: Any = None
        """What `ox.result_type` has found."""
        self.site_ids: list[ir.Constant] = []
        """What `call_site_id` has given."""
        self.clock = 0
        """A logical clock. Creation times tell whether a value predates a branch or a loop."""
        self.creation_times: dict[ir.Value, int] = {}
        self.undo_log: list[tuple[Slot, Any]] = []
        self.joins: list[Any] = []
        self.jump_log: list[list[Any]] = []
        """For each jump so far, its edge list, so that `restore` can remove it."""
        self.loop: Any = None
        """The innermost run-time loop."""
        self.iterating: tuple[tuple[Frame, For], ...] = ()
        """The `for` statements that wait for an item, and so whose bodies a new loop may hold."""
        self.loop_site: Slot | None = None
        """The innermost run-time loop's `site`."""
        self.visits: dict[int, int] = {}
        """How often the current attempt at the innermost loop has reached each source location."""
        self.loop_hints: dict[Slot, dict[tuple[Slot, str], Any]] = {}
        """For each loop's `site`, its phis in the last attempt at the loop around it."""
        self.folding_budget: int | None = None
        """While a loop is being run at compile time, the iterations left before giving up."""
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
        """Call a pure function at compile time. All its arguments must be constants."""

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...

    @abstractmethod
    def iterate(self, iterable: Any, consume: Consumer, *, unroll: bool = False) -> None: ...

    @abstractmethod
    def truth(self, value: Any) -> Any:
        """`bool(value)`, as a Python bool or a run-time one."""

    @abstractmethod
    def print_log(self) -> Array:
        """The hidden argument that `print` appends to."""

    @abstractmethod
    def lift(self, value: Any, name: str) -> Any:
        """The value of a host object reached as `name`. An array becomes a hidden parameter."""

    @abstractmethod
    def snapshot_template(self, merger: Any, values: Any, is_needed: bool) -> Any:
        """See `data.snapshots.template_for`."""

    @abstractmethod
    def common_length(self, lengths: Sequence[Any]) -> Any:
        """See `data.lengths.common_length`."""

    @abstractmethod
    def note_operation(self, op: ir.Op) -> None:
        """See `flow.aliases.note_operation`."""

    @abstractmethod
    def note_write(self, slot: Slot) -> None:
        """See `flow.aliases.note_write`."""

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
        """A token that two points share if every thread that reaches one reaches the next."""
        return id(self.builder.region), self.count_jumps()

    def count_jumps(self) -> int:
        """The jumps so far to the joins that are still open."""
        return sum(len(join.edges) for join in self.joins)

    def step(self, cost: int = 1) -> None:
        self.steps += cost
        if self.steps > MAX_STEPS:
            raise self.error(
                f"the kernel is too large: compiling it took over {MAX_STEPS} steps",
                "unroll less: a plain `for` over `range` stays a loop",
            )

    def now(self) -> int:
        """Advance the clock, and return a time later than every value and slot made so far."""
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
            self.creation_times[result] = self.clock
        if self.snapshots:
            self.note_operation(op)
        return op

    def value(
        self, name: str, operands: Sequence[ir.Value], type: ir.Type, /, **more: Any
    ) -> ir.Value:
        return self.emit(name, operands, (type,), **more).results[0]

    def new_values(self, types: Sequence[ir.Type]) -> list[ir.Value]:
        values = [ir.Value(type) for type in types]
        self.creation_times.update(dict.fromkeys(values, self.clock))
        return values

    def site(self) -> Slot:
        """A slot for this program point, the same in each attempt at the enclosing loops."""
        # Look up only once: hashing a location takes time in proportion to its chain of callers.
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
        self.undo_log.append((slot, slot.value))
        slot.value = value

    def mutate(self, slot: Slot, value: Any) -> None:
        """An assignment in the kernel's source. Unlike `write`, it cannot change an argument."""
        self.require_changeable(slot)
        self.write(slot, value)
        if self.snapshots and not (slot.key and slot.key[1]):  # A variable has no alias.
            self.note_write(slot)

    def require_changeable(self, slot: Slot) -> None:
        if slot in self.copies:
            raise self.error(
                f"this changes the argument `{self.copies[slot]}`, of which each thread has a copy",
                "copy it into a local variable first, or write to an array",
            )

    def written_since(self, length: int) -> dict[Slot, Any]:
        return {slot: slot.value for slot, _ in self.undo_log[length:]}

    def undo(self, length: int) -> None:
        """Roll back the writes made since the undo log had `length` entries."""
        while len(self.undo_log) > length:
            slot, old = self.undo_log.pop()
            slot.value = old

    def checkpoint(self) -> Checkpoint:
        region = self.builder.region
        return Checkpoint(
            len(self.undo_log), region, len(region.ops), len(self.jump_log), len(self.snapshots)
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Roll back the writes, operations and jumps since `checkpoint`."""
        self.undo(checkpoint.writes)
        del checkpoint.region.ops[checkpoint.ops :]
        while len(self.snapshots) > checkpoint.snapshots:
            del self.roots[self.snapshots.pop()[0]]
        while len(self.jump_log) > checkpoint.jumps:
            self.jump_log.pop().pop()
