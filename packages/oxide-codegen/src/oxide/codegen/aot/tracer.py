"""Records what a function allocates, copies and launches, for every path through it.

A library call is a subroutine with a decision tree of its own. So the cases of a function's calls
add up and do not multiply, and a call that recurs, as in a model's layers, is explored once.
"""

import builtins
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oxide import ir
from oxide.codegen.aot.exploring import Case, Explorer, Symbol, caller, refuse
from oxide.codegen.aot.expressions import Expression
from oxide.codegen.aot.stored_arrays import StoredArrays
from oxide.codegen.aot.tabulating import Tabulating, make_table
from oxide.codegen.aot.traced_arrays import Buffer, TracedArray
from oxide.codegen.errors import CompileError
from oxide.codegen.jit.arguments import fingerprint
from oxide.codegen.jit.dispatcher import Kernel
from oxide.runtime import Device, Launch, copy, process_locks, view
from oxide.runtime.abi.signature import Compound, Fixed, Node
from oxide.runtime.arrays.copying import tree_map
from oxide.runtime.bundles.program import case_key
from oxide.runtime.host import ArrayView, Geometry
from oxide.runtime.layout import Layout, layout_of
from oxide.runtime.symbolic import TRACER
from oxide.runtime.transfer import layout_for_copy

_MOST_CASES = 8192
"""Of one subroutine."""
_LEN = len


class TracedLayout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]


class Region(NamedTuple):
    """A view of an array of the frame; or with a negative number, of the stored array `~array`."""

    array: int
    offset: Expression
    layout: TracedLayout


@dataclasses.dataclass
class Allocate:
    layout: TracedLayout
    zeroed: bool = dataclasses.field(compare=False)


class Copy(NamedTuple):
    target: Region
    source: Region | Expression
    location: ir.Location | None


class Call(NamedTuple):
    tree: Case
    arrays: tuple[int, ...]
    key: Any
    """`None`, or the work's own key, the regions of its arrays, and its `any_shape`."""
    kernel: object
    """What it launches, or `None` for a library call."""
    location: ir.Location | None


@dataclasses.dataclass
class TracedLaunch:
    """Two are equal if they pass the same operands in the same geometry."""

    extents: tuple[Expression, ...]
    operands: tuple[Region | Expression, ...]
    kernel: Kernel = dataclasses.field(compare=False)
    signature: Any = dataclasses.field(compare=False)
    leaves: list[Any] = dataclasses.field(compare=False)
    geometry: Geometry = dataclasses.field(compare=False)
    any_shape: bool = dataclasses.field(compare=False)
    location: ir.Location | None = dataclasses.field(compare=False)
    builds: Case | None = dataclasses.field(compare=False, default=None)
    """Once compiled: a decision tree, whose outcomes are `Specialization`s."""


Step = Allocate | Copy | Call | TracedLaunch


class Body(NamedTuple):
    """The outcome of a case that returns. A subroutine's `result` is a tuple of its new arrays."""

    steps: list[Step]
    result: Any
    other: Any = None
    """The value that a subroutine gives with those."""


class Frame:
    """The arrays of a function or a subroutine, by their numbers, and its steps so far."""

    def __init__(self, buffers: Sequence[Buffer], any_shape: bool | None = None) -> None:
        self.numbers = {buffer: at for at, buffer in enumerate(buffers)}
        self.steps: list[Step] = []
        self.any_shape = any_shape
        """`None` unless it is a subroutine's."""
        self.tabulations = 0


class Tracer:
    """What the runtime calls in place of doing work. See `rt.symbolic`.

    Attributes:
        on_step: Called with each step of the function itself, before it is appended.
    """

    refuse = staticmethod(refuse)

    def __init__(
        self, explorer: Explorer, device: Device, stored: StoredArrays, tabulating: Tabulating
    ) -> None:
        self.explorer, self.device, self.stored = explorer, device, stored
        self._tabulating = tabulating
        self.frame = Frame(())
        self.on_step: Callable[[Step], None] = lambda step: None
        self._stored_buffers: dict[int, Buffer] = {}
        self._subroutines: dict[Hashable, list[tuple[dict[Expression, Any], Case]]] = {}
        self._mixed: set[Case] = set()
        self._tables: dict[Hashable, tuple[Expression, list[Any]]] = {}
        """Those of the function, or of the subroutine that is being explored."""

    @contextlib.contextmanager
    def running(self, replaces_len: bool = True) -> Iterator[None]:
        """Trace this thread. `len` is replaced meanwhile, since Python's would give a plain `int`.

        A kernel that another thread compiled then would see that `len`, so the compiler is locked.
        """
        with process_locks.compiler, _state(self, _len if replaces_len else _LEN):
            yield

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Let the runtime and the compiler do real work."""
        return _state(None, _LEN)

    def layout(self, layout: Layout) -> TracedLayout:
        of = self.explorer.expression_of
        traced = TracedLayout(layout.dtype, (*map(of, layout.shape),), (*map(of, layout.strides),))
        self.explorer.pin(*traced.shape, *traced.strides)
        return traced

    def region(self, array: ArrayView) -> Region:
        buffer, offset = self._located(array)
        number = self.frame.numbers.get(buffer)
        if number is None and buffer.stored is None:
            refuse(
                "keep an array from one call to the next",
                "allocate it in each call, or pass it as an argument",
            )
        number = ~(buffer.stored or 0) if number is None else number
        return Region(number, self.explorer.expression_of(offset), self.layout(array._layout))

    def stored_region(self, array: ArrayView) -> Region:
        """That of an array which a kernel reaches by name."""
        position, start = self.stored.place(array)
        offset = self.explorer.expression_of(array.address - start)
        return Region(~position, offset, self.layout(array._layout))

    def _located(self, array: ArrayView) -> tuple[Buffer, Any]:
        """The buffer that holds an array, and the offset there. A real array is stored."""
        if isinstance(storage := array._storage, Buffer):
            return storage, array.address - storage.address
        with self.paused():
            position, start = self.stored.place(array)
        if position not in self._stored_buffers:
            self._stored_buffers[position] = Buffer(self.device, position)
        return self._stored_buffers[position], array.address - start

    def _append(self, step: Step) -> None:
        if self.frame.any_shape is None:
            self.on_step(step)
        self.frame.steps.append(step)

    def _new(self, layout: Layout) -> TracedArray:
        buffer = Buffer(self.device)
        self.frame.numbers[buffer] = len(self.frame.numbers)
        return buffer.array(layout)

    def allocate(self, layout: Layout, kind: str = "device") -> TracedArray:
        if kind != "device":
            refuse(f"allocate {kind} memory", "pass the array as an argument")
        self._append(Allocate(self.layout(layout), zeroed=False))
        return self._new(layout)

    def fill(self, array: ArrayView, pattern: bytes) -> None:
        """`array` has just been allocated."""
        if any(pattern):
            copy(array, np.frombuffer(pattern, array.dtype).reshape(()))
        elif isinstance(allocation := self.frame.steps[-1], Allocate):
            allocation.zeroed = True

    def asarray(self, source: ArrayView) -> TracedArray:
        if source.device is None:
            copy(array := self.allocate(layout_for_copy(source)), source)
            return array
        buffer, offset = self._located(source)
        return buffer.array(source._layout, offset)

    def copy(self, target: ArrayView, source: ArrayView | Symbol) -> None:
        self.stored.look_again()
        value = source.expression if type(source) is Symbol else self.region(view(source))
        self._append(Copy(self.region(target), value, caller()))

    def call(self, launch: Launch, args: Any, kwargs: Any) -> None:
        """A launch is a subroutine too, since its arrays' alignments have cases of their own."""

        def work() -> tuple[list[Any], None]:
            self.launch(launch, *launch.kernel.describe_call(args, kwargs))
            return [], None

        try:
            key, arrays = fingerprint((args, kwargs))
        except TypeError:  # A `Const` may be anything, and otherwise the launch says what is wrong.
            work()
        else:
            self.subroutine(
                work, (key, _numbers_of(launch._geometry)), arrays, False, launch.kernel
            )

    def launch(
        self, launch: Launch, signature: Any, leaves: list[Any], any_shape: bool = False
    ) -> None:
        kernel, geometry, of = launch.kernel, launch._geometry, self.explorer.expression_of
        if not isinstance(kernel, Kernel):
            refuse(f"launch {kernel.name}, which is prebuilt", "launch its source")
        if geometry.is_empty:
            return
        if self.frame.any_shape is None:
            self.stored.look_again()
        leaves = [self._as_traced(leaf) if type(leaf) is ArrayView else leaf for leaf in leaves]
        self.explorer.pin(*(extents := tuple(map(of, _numbers_of(geometry)))))
        operands = tuple(self.region(x) if type(x) is ArrayView else of(x) for x in leaves)
        signature = tuple(map(_specialized, signature))
        any_shape, location = any_shape or bool(self.frame.any_shape), caller()
        self._append(
            TracedLaunch(
                extents, operands, kernel, signature, leaves, geometry, any_shape, location
            )
        )

    def _as_traced(self, array: ArrayView) -> ArrayView:
        buffer, offset = self._located(array)
        return view(buffer.array(array._layout, offset))

    def subroutine(
        self,
        work: Callable[[], Any],
        key: Hashable,
        arrays: Sequence[Any],
        any_shape: bool,
        kernel: object = None,
    ) -> tuple[Sequence[Any], Any]:
        """With a `kernel`, the work is one launch of it."""
        if self.frame.any_shape is not None:
            return work()  # type: ignore[no-any-return]
        self.stored.look_again()
        views = [view(array) for array in arrays]
        regions = [self.region(each) for each in views]
        buffers = {r.array: self._located(v)[0] for r, v in zip(regions, views, strict=True)}
        passed = [*buffers]
        shapes = tuple(region._replace(array=passed.index(region.array)) for region in regions)
        key = key and (_frozen(key), shapes, any_shape)
        trees = [] if key is None else self._subroutines.setdefault((key, kernel), [])
        known = self.explorer.current().case.known
        for conditions, tree in trees:
            if conditions.items() <= known.items() and (found := self._uniform_part(tree)):
                break
        else:
            conditions = dict(known)
            tree = self._explored(work, [*buffers.values()], any_shape, pins=kernel is None)
            trees.append((conditions, tree))
            self._mixed |= _mixed_cases(tree)
            found = self._uniform_part(tree)
            assert found is not None
        part, outcome = found
        if isinstance(outcome, BaseException):
            raise outcome
        self._append(Call(part, tuple(passed), key, kernel, caller()))
        made = [self._new(self._layout_of(region.layout)) for region in outcome.result]
        return made, outcome.other

    def _layout_of(self, traced: TracedLayout) -> Layout:
        number = self.explorer.number_of
        return layout_of(
            traced.dtype, (*map(number, traced.shape),), (*map(number, traced.strides),)
        )

    def _explored(
        self, work: Callable[[], Any], buffers: list[Buffer], any_shape: bool, pins: bool
    ) -> Case:
        """With `pins`, an integer that the signature gave is fixed if the work tests it."""
        explorer, outer = self.explorer, (self.frame, self._tables)

        def run() -> Body | Exception:
            self.frame = Frame(buffers, any_shape)
            try:
                made, other = work()
                return Body(self.frame.steps, tuple(self.region(view(x)) for x in made), other)
            except CompileError:
                raise
            except Exception as error:
                return error
            finally:
                tested = (v for each, _ in explorer.current().decisions for v in each.variables)
                explorer.pin(*(v for v in tested if pins and v.cls is int))

        self._tables = {}
        try:
            return explorer.explore(explorer.here(), run, _MOST_CASES, explorer.current().point)
        finally:
            self.frame, self._tables = outer

    def _uniform_part(self, tree: Case) -> tuple[Case, Any] | None:
        """The largest subtree around the current point whose cases all give the caller the same.

        The conditions on the way to it become the caller's. `None` if the tree lacks the point.
        """
        while tree in self._mixed:
            assert tree.expression is not None
            if (part := tree.parts.get(case_key(self.explorer.decide(tree.expression)))) is None:
                return None
            tree = part
        return tree, next(tree.leaves()).outcome

    def tabulate(self, choose: Callable[..., Any], sizes: Sequence[Any], key: Any) -> Any:
        explorer = self.explorer
        expressions = [explorer.expression_of(size) for size in sizes]
        self.frame.tabulations += 1
        place = self.frame.tabulations, *expressions, *explorer.current().decisions
        if place not in self._tables:
            # A call with many cases would otherwise take a whole table's time for each.
            fineness = self._tabulating._replace(
                cells=self._tabulating.cells // (1 + len(self._tables))
            )
            with self.paused():
                self._tables[place] = make_table(explorer, choose, expressions, key, fineness)
        table, choices = self._tables[place]
        return choices[explorer.decide(table)]


def _numbers_of(geometry: Geometry) -> tuple[int, ...]:
    return *geometry.grid, *geometry.block, *geometry.cluster, geometry.shared_bytes


def _mixed_cases(tree: Case) -> set[Case]:
    """Those whose leaves do not all give the caller the same. No two exceptions are the same."""
    results: dict[Case, set[Hashable]] = {}
    for case in tree.walk():
        if case.parts:
            results[case] = set().union(*(results[part] for part in case.parts.values()))
        elif isinstance(case.outcome, Body):
            results[case] = {tuple(region.layout for region in case.outcome.result)}
        else:
            results[case] = {case}
    return {case for case, found in results.items() if len(found) > 1}


def _frozen(key: Any) -> Hashable:
    """A key with expressions for its symbols, which would be specialised by hashing."""
    if type(key) is Symbol:
        return key.expression
    return (type(key), *map(_frozen, key)) if isinstance(key, tuple) else key


def _specialized(node: Node) -> Node:
    """A signature's node, with the exact value of each symbol in its constants."""
    if isinstance(node, Compound):
        return node._replace(parts=tuple(map(_specialized, node.parts)))
    if not isinstance(node, Fixed):
        return node
    symbols = []

    def plain(leaf: Any) -> Any:
        if type(leaf) is not Symbol:
            return leaf
        symbols.append(leaf)
        return leaf.specialized()

    value = tree_map(node.value, plain)
    return Fixed(value) if symbols else node


def _len(sized: Any, /) -> int:
    return sized.__len__() if isinstance(sized, TracedArray | ArrayView) else _LEN(sized)


@contextlib.contextmanager
def _state(tracer: Tracer | None, length: Callable[[Any], int]) -> Iterator[None]:
    token, outer = TRACER.set(tracer), builtins.len
    builtins.len = length
    try:
        yield
    finally:
        builtins.len = outer
        TRACER.reset(token)


def no_backend() -> NoReturn:
    refuse("use streams, graphs or the device's memory", "do that around its call")
