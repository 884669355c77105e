"""The frontend's entry point: `translate` evaluates one kernel, and runs the IR passes on it."""

import ast
import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from inspect import Parameter
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oxide import ir
from oxide.codegen.errors import CompileError, DivergenceWarning
from oxide.codegen.frontend import calls, inlining
from oxide.codegen.frontend.argument_lengths import ArgumentLengths
from oxide.codegen.frontend.context import Context, Options, PathEnded, Raised
from oxide.codegen.frontend.data import iteration, objects, operators, tables
from oxide.codegen.frontend.flow import aliases
from oxide.codegen.frontend.guards import Guards, is_settled
from oxide.codegen.frontend.signature import Argument, Parameters
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.structure import as_record, describe
from oxide.codegen.frontend.syntax import expressions
from oxide.codegen.frontend.syntax.expressions import EXPRESSIONS
from oxide.codegen.frontend.syntax.statements import REFUSALS, STATEMENTS
from oxide.codegen.frontend.values import Array, Consumer, Slot
from oxide.codegen.target import Target
from oxide.ir.shape_guards import Quantity
from oxide.runtime.abi import ArraySpec, Dim3, Param, PrintLog, from_torch

ArraySpecOf = Callable[[Any], ArraySpec | None]
"""Gives the `ArraySpec` of an object, or `None` if it is not an array."""

_NEVER_ARRAYS = (FunctionType, ModuleType, type, int, float, str, np.generic, np.dtype, type(None))
_LONG_TUPLE = 256
_HANDLERS = EXPRESSIONS | STATEMENTS
_new_location = functools.partial(tuple.__new__, ir.Location)  # Twice as fast as the class.


Divergence = tuple[str, str, int]
"""A warning's text, file and line."""


class Outline(NamedTuple):
    """What a kernel's source shows of the shape that it is to be launched over."""

    axes: int
    """How many of the launch's axes it takes a position along."""
    has_atomics: bool
    params: tuple[Param, ...]


class Translation(NamedTuple):
    """The frontend's result: a kernel's IR, and what a launch needs to know about it."""

    kernel: ir.Kernel
    arguments: Sequence[Argument]
    params: tuple[Param, ...]
    pointers: dict[ir.Parameter, int]
    hidden: list[Any]
    """The arrays reached through globals or attributes. They are the last of `params`."""
    guards: Guards
    exceptions: dict[str, Raised]
    print_log: PrintLog | None
    cluster: Dim3 | None
    libraries: dict[str, tuple[str, bytes]]
    result_type: Any
    outline: Outline
    warnings: tuple[Divergence, ...]


def translate(
    function: FunctionType,
    arguments: Sequence[Argument],
    target: Target,
    options: Options,
    array_spec: ArraySpecOf,
    example: Mapping[Quantity, int] | None = None,
    named_lengths: Callable[[Sequence[Param], Sequence[Any]], Mapping[Quantity, int]] | None = None,
    observe: Callable[[Context], None] | None = None,
) -> Translation:
    """Compile `function` to optimised IR for one signature. Raises `CompileError`.

    `example` holds one launch's lengths, integers and geometry, for making shape guards.
    `named_lengths(params, hidden)` adds those of the arrays that the kernel reaches by name.
    `observe` is shown the evaluation before any pass has run.
    """
    cx = _evaluate(function, arguments, target, options, array_spec, example or {})
    if observe is not None:
        observe(cx)
    kernel, survey = cx.kernel, _survey(cx.kernel)
    hidden = [array for array, _ in cx.hidden.values()]
    if example and named_lengths and cx.log is None:
        example = {**example, **named_lengths(cx.parameters.params, hidden)}
    with deep_recursion():
        warn_of_divergence(divergences := _divergences(kernel))
        kernel.attributes["example"] = tuple((example or {}).items())
        # The library's hand-tuned kernels were measured with their arithmetic where it is.
        if is_tuned := cx.is_hand_tuned:
            kernel.attributes["keep_locals"] = True
        if options.may_use_host and not options.is_exported and not is_tuned:
            kernel.attributes["may_use_host"] = True
        # They may run a user's function on a vector, whose loads LLVM alone does not always merge.
        if is_tuned and not target.is_checked:
            kernel.attributes["rebase"] = True
        # The checker must see exactly the source's accesses, with none removed or speculated.
        passes = ir.passes.CHECKER_PASSES if target.is_checked else ir.passes.DEFAULT_PASSES
        ir.passes.run_passes(kernel, passes, verify_each=False)
        for name in ("example", "may_use_host", "keep_locals"):
            kernel.attributes.pop(name, None)
    params = cx.parameters.finish()
    log = cx.log and PrintLog(cx.log[0], tuple(cx.print_formats))
    return Translation(
        kernel,
        arguments,
        params,
        cx.parameters.pointers,
        hidden,
        cx.guards,
        cx.exceptions,
        log,
        cx.cluster,
        cx.libraries,
        cx.result_type,
        Outline(*survey, params),
        divergences,
    )


def outline_of(
    function: FunctionType,
    arguments: Sequence[Argument],
    target: Target,
    options: Options,
    array_spec: ArraySpecOf,
    example: Mapping[Quantity, int] | None = None,
) -> tuple[Outline, Guards]:
    """The `outline` that `translate` would give, and its guards, without running the passes."""
    cx = _evaluate(function, arguments, target, options, array_spec, example or {})
    return Outline(*_survey(cx.kernel), cx.parameters.finish()), cx.guards


def _survey(kernel: ir.Kernel) -> tuple[int, bool]:
    axes, limit, has_atomics = 1, 3, False
    for op in kernel.body.walk():
        if op.name == "gpu.position":
            axes = max(axes, op.attributes["axis"] + 1)
        elif op.name == "gpu.require" and op.attributes["what"] == "index_dims":
            limit = min(limit, op.attributes["value"])
        has_atomics |= op.name == "gpu.atomic"
    return min(axes, limit), has_atomics


def _evaluate(
    function: FunctionType,
    arguments: Sequence[Argument],
    target: Target,
    options: Options,
    array_spec: ArraySpecOf,
    example: Mapping[Quantity, int],
) -> "_Evaluator":
    exact_joins: set[ir.Location | None] = set()
    while True:
        cx = _Evaluator(
            _new_kernel(function, target, options), target, options, array_spec, example
        )
        cx.exact_joins = exact_joins
        cx.is_hand_tuned = options.coarsen is False and str(function.__module__).startswith(
            "oxide."
        )
        code = unobserved(function).__code__
        cx.builder.location = ir.Location(code.co_filename, code.co_firstlineno, 0, code.co_name)
        with deep_recursion():
            try:
                in_one_chunk(functools.partial(cx.run, function, arguments))
                break
            except aliases.NeedsIdentity:
                continue
            except RecursionError:
                raise CompileError("the kernel is nested too deeply", "", cx.deepest) from None
    cx.lengths.substitute()
    return cx


def _new_kernel(function: FunctionType, target: Target, options: Options) -> ir.Kernel:
    facts = ("block", "min_blocks", "max_blocks", "fma", "fast_math")
    kernel = ir.Kernel(
        function.__name__, attributes={name: getattr(options, name) for name in facts}
    )
    if options.coarsen is not False and not target.is_checked:
        kernel.attributes["vectorize"] = True
        if target.is_gpu or options.coarsen:
            kernel.attributes["hoist_loads"] = True
    if options.size_class is not None:
        kernel.attributes["coarsen"] = tuple(options.size_class)
        # The CPU device's atomics never contend, and it has no sectors, so only a test gains.
        if target.is_gpu or options.coarsen:
            kernel.attributes["aggregate"] = kernel.attributes["stage_stores"] = True
        if options.any_axes:
            kernel.attributes["any_axes"] = True
    return kernel


class _Evaluator(Context):
    def __init__(
        self,
        kernel: ir.Kernel,
        target: Target,
        options: Options,
        array_spec: ArraySpecOf,
        example: Mapping[Quantity, int],
    ) -> None:
        super().__init__(kernel, target, options)
        self.array_spec = array_spec
        self.parameters = Parameters(self)
        self.hidden: dict[int, tuple[Any, Array]] = {}
        self.lengths = ArgumentLengths(kernel, self.guards, example, self.hidden.values())
        self.log: tuple[int, Array] | None = None
        self.deepest: ir.Location | None = None

    def run(self, function: FunctionType, arguments: Sequence[Argument]) -> None:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, kind, node, access, _ in arguments:
            value = self.parameters.value(node, name, access)
            if kind is Parameter.VAR_KEYWORD:
                kwargs |= value.contents.value.items
            elif kind is Parameter.KEYWORD_ONLY:
                kwargs[name] = value
            elif kind is not None:
                args += value if kind is Parameter.VAR_POSITIONAL else [value]
        if arguments and (order := arguments[0].keywords):
            kwargs = {name: kwargs[name] for name in order}
        closure = inlining.closure_of(self, function)
        if closure.definition.is_generator or isinstance(
            closure.definition.node, ast.AsyncFunctionDef
        ):
            raise self.error(
                "a kernel must be a plain function", "write results to an array argument"
            )
        self.frame = inlining.new_frame(
            self, closure, inlining.bind(self, closure, args, kwargs), None
        )
        self.frame.caller = None
        self.frame.jumps["return"] = self._return
        with contextlib.suppress(PathEnded):
            self.execute(closure.definition.body)
            self._return(None)

    def _return(self, value: Any) -> NoReturn:
        if value is not None:
            problem = f"a kernel cannot return {describe(value)}"
            raise self.error(problem, "write results to an array argument")
        self.emit("return")
        raise PathEnded

    def evaluate(self, node: ast.expr | ast.stmt) -> Any:
        frame = self.frame
        # Half of all nodes are constants and plain variables, which need no location.
        if type(node) is ast.Name:
            slot = frame.variables.get(node.id)
            if slot is not None and type(slot.value) not in expressions.MAY_FAIL:
                self.steps += 1
                return slot.value
        elif type(node) is ast.Constant:
            self.steps += 1
            # Python interns a literal that looks like a name, which `is` can tell.
            if type(text := node.value) is str and text.isascii() and text.isidentifier():
                return sys.intern(text)
            return node.value
        outer, source = self.builder.location, frame.function.definition
        self.builder.location = self.deepest = _new_location(
            (source.file, node.lineno, node.col_offset, source.name, frame.caller, source.internal)
        )
        try:
            self.step()
            handler = _HANDLERS.get(type(node))
            if handler is None:
                what, hint = REFUSALS.get(type(node), (f"`{type(node).__name__}` syntax", ""))
                raise self.error(f"a kernel cannot use {what}", hint)
            return handler(self, node)
        finally:
            self.builder.location = outer

    def execute(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            self.evaluate(statement)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, function, args, kwargs)

    def call_on_host(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call_on_host(self, function, args, kwargs)

    def attribute(self, owner: Any, name: str) -> Any:
        return objects.get_attribute(self, owner, name)

    def iterate(self, iterable: Any, consume: Consumer, *, unroll: bool = False) -> None:
        iteration.iterate(self, iterable, consume, unroll)

    def print_log(self) -> Array:
        if self.log is None:
            spec = ArraySpec(np.dtype(np.uint64), 1, unit_axis=0)
            self.log = (
                len(self.parameters.params),
                self.parameters.array(spec, "the print log", "mut"),
            )
        return self.log[1]

    def truth(self, value: Any) -> Any:
        return operators.truth(self, value)

    def snapshot_template(self, merger: Any, values: Any, is_needed: bool) -> Any:
        from oxide.codegen.frontend.data import snapshots

        return snapshots.template_for(merger, values, is_needed)

    def common_length(self, lengths: Sequence[Any]) -> Any:
        from oxide.codegen.frontend.data.lengths import common_length

        return common_length(self, lengths)

    def note_operation(self, op: ir.Op) -> None:
        aliases.note_operation(self, op)

    def note_write(self, slot: Slot) -> None:
        aliases.note_write(self, slot)

    def lift(self, value: Any, name: str) -> Any:
        if "numba" in sys.modules and calls.is_numbas(value):
            from oxide.codegen.frontend.numba_helpers import in_kernel

            return in_kernel(self, value, name)
        if isinstance(value, _NEVER_ARRAYS) and not isinstance(value, np.void):
            self._guard_class(value)
            return value
        if type(value) is tuple:
            if tables.has_over(value, _LONG_TUPLE):
                return tables.once(self, _lifted_items, value, name)
            return _lifted_items(self, value, name)
        if id(value) in self.hidden:
            return self.hidden[id(value)][1]
        try:
            spec = self.array_spec(value)
        except TypeError as error:
            raise self.error(f"`{name}` cannot be used in a kernel: {error}") from None
        if spec is None:
            if not is_settled(type(value)):
                self.guards.note(self.array_spec, value)
            self._guard_class(value)
            return from_torch(value)
        self.guards.read(self.array_spec, value)
        self.hidden[id(value)] = value, self.parameters.array(spec, name, "read")
        return self.hidden[id(value)][1]

    def _guard_class(self, value: Any) -> None:
        """Guard an object's class, and a frozen object's fields, up front: any part of the frontend
        may read those without a guard of its own."""
        cls = type(value)
        if is_settled(cls) or isinstance(value, Enum | type):
            return
        self.guards.read(type, value)
        if not isinstance(value, tuple) and (record := as_record(value)) is not None:
            for name in record.fields:
                self._guard_class(self.guards.attribute(value, name))


def _lifted_items(cx: Context, items: tuple[Any, ...], name: str) -> tuple[Any, ...]:
    return tuple(cx.lift(item, f"{name}[{at}]") for at, item in enumerate(items))


def _divergences(kernel: ir.Kernel) -> tuple[Divergence, ...]:
    """The barriers that only some threads reach, one for each line of the user's source."""
    found: dict[object, Divergence] = {}
    for barrier, cause in ir.analysis.divergent_barriers(kernel).items():
        assert barrier.location is not None
        assert cause.location is not None
        place, parting = barrier.location.for_user(), cause.location.for_user()
        members = "threads of a block" if barrier.name == "gpu.barrier" else "blocks"
        text = (
            f"in kernel {kernel.name}, only some {members} may reach the barrier at"
            f" {place.file}:{place.line}, since they part at {parting.file}:{parting.line};"
            " move the barrier to where all of them pass"
        )
        found.setdefault(place[:2], (text, place.file, place.line))
    return tuple(found.values())


def warn_of_divergence(divergences: Sequence[Divergence]) -> None:
    for text, file, line in divergences:
        warnings.warn_explicit(text, DivergenceWarning, file, line)


_RECURSION_LIMIT = 20_000
_FRAME_WORDS = 2**17


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Raise Python's recursion limit: an inlined call or nested statement takes a dozen frames."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def in_one_chunk(work: Callable[[], None]) -> None:
    """Run `work` under a frame so large that CPython allocates one big chunk of its frame stack.

    Otherwise CPython slowly maps and unmaps a 16 KB chunk whenever a call crosses one's end.
    """
    work()


in_one_chunk.__code__ = in_one_chunk.__code__.replace(co_stacksize=_FRAME_WORDS)
