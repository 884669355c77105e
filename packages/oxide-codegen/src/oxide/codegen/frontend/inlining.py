"""Inlines Python functions and generators. One that keeps recursing goes to `flow.recursion`."""

import ast
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from oxide.codegen.cache import is_own_file
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import permissions
from oxide.codegen.frontend.context import Context, Frame
from oxide.codegen.frontend.flow.join import Join, joined
from oxide.codegen.frontend.flow.recursion import Recursion
from oxide.codegen.frontend.guards import is_trusted
from oxide.codegen.frontend.recordings import memoized
from oxide.codegen.frontend.source.definition import Definition
from oxide.codegen.frontend.source.finder import (
    find_definition,
    find_text,
    source_name,
    text_digest,
)
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.frontend.structure import same
from oxide.codegen.frontend.values import (
    UNBOUND,
    Closure,
    Consumer,
    Fields,
    Generator,
)

MAX_DEPTH = 100
_INLINED_DEPTH, _INLINED_CALLS = 24, 512


def closure_of(cx: Context, function: FunctionType) -> Closure:
    """The `Closure` of a host function: its AST, its cells and its defaults."""
    if function not in cx.closures:
        cx.closures[function] = _read_function(cx, unobserved(function))
    return cx.closures[function]


def guard_function(cx: Context, function: FunctionType) -> None:
    """Guard a function's code and defaults, which a module reloader can replace."""
    if not is_trusted(function.__globals__.get("__name__")):
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            cx.guards.attribute(function, name)
        if function.__kwdefaults__:
            cx.guards.contents(function.__kwdefaults__)


def definition_of(cx: Context, code: CodeType, namespace: dict[str, Any]) -> Definition:
    try:
        definition = find_definition(code, namespace)
    except CompileError as error:
        raise cx.error(error.problem, error.hint) from None
    if not is_own_file(code.co_filename):
        cx.guards.note(source_name, code, namespace, text_digest(find_text(code, namespace)))
    return definition


def _read_function(cx: Context, function: FunctionType) -> Closure:
    guard_function(cx, function)
    code = function.__code__
    definition = definition_of(cx, code, function.__globals__)
    given = function.__defaults__ or ()
    defaults = dict(zip(reversed(definition.positional), reversed(given), strict=False))
    defaults |= function.__kwdefaults__ or {}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    lifted = {name: cx.lift(value, name) for name, value in defaults.items()}
    return Closure(definition, function.__globals__, dict(cells), lifted)


def bind(
    cx: Context, function: Closure, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The value of each parameter, as Python would bind them."""
    definition, spec = function.definition, function.definition.arguments
    positional = definition.positional

    def mistake(problem: str) -> CompileError:
        return cx.python_error(TypeError, f"{definition.name}() {problem}")

    bound = dict(zip(positional, args, strict=False))
    if spec.vararg:
        bound[spec.vararg.arg] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        raise mistake(f"takes {len(positional)} positional arguments, but {len(args)} were given")
    extra = {}
    for name, value in kwargs.items():
        if name in positional[len(spec.posonlyargs) :] or name in definition.keyword_only:
            if name in bound:
                raise mistake(f"got two values for `{name}`")
            bound[name] = value
        elif spec.kwarg:
            extra[name] = value
        else:
            raise mistake(f"has no parameter `{name}`")
    if spec.kwarg:
        bound[spec.kwarg.arg] = cx.new_mutable(dict, Fields(extra))
    for name in (*positional, *definition.keyword_only):
        if name not in bound:
            if name not in function.defaults:
                raise mistake(f"needs a value for `{name}`")
            bound[name] = function.defaults[name]
    return bound


def inline(cx: Context, function: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Inline a call. A generator's body is inlined later, by the loop that consumes it."""
    if isinstance(function.definition.node, ast.AsyncFunctionDef):
        raise cx.error("a kernel cannot call an `async def`", "make it a plain function")
    arguments = permissions.restrict_arguments(cx, function, bind(cx, function, args, kwargs))
    if function.definition.is_generator:
        return Generator(function, arguments, cx.new_slots({"state": "new"})["state"])
    return permissions.restrict_result(cx, function, _call(cx, function, arguments))


def inline_function(
    cx: Context, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Inline a call of a host function. That is memoised if the function is Oxide's own."""
    closure = closure_of(cx, function)
    if closure.definition.is_generator or not closure.definition.is_own:
        return inline(cx, closure, args, kwargs)
    call = function, tuple(kwargs), *args, *kwargs.values()
    return memoized(cx, call, lambda: inline(cx, closure, args, kwargs))


def _call(cx: Context, function: Closure, arguments: dict[str, Any]) -> Any:
    outermost = _outermost_call(cx, function)
    if outermost is not None:
        return _recursive_call(cx, outermost, function, arguments)
    if not getattr(function.definition.node, "returns", None):
        return _run(cx, function, arguments)
    start = cx.checkpoint()
    try:
        return _run(cx, function, arguments)
    except _Recursive as found:
        if found.definition is not function.definition:
            raise
    cx.restore(start)
    recursion = Recursion(cx, arguments)
    return recursion.evaluate(lambda given: _run(cx, function, given, recursion=recursion))


class _Recursive(Exception):
    """A recursion does not end on constants, so it must be compiled with a run-time stack."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition


def _outermost_call(cx: Context, function: Closure) -> Frame | None:
    found = None
    for frame in cx.frame.stack():
        found = frame if frame.function.definition is function.definition else found
    return found


def _recursive_call(
    cx: Context, outermost: Frame, function: Closure, arguments: dict[str, Any]
) -> Any:
    """A recursive call. It is inlined up to a limit, and beyond that gets a run-time stack."""
    if not same(function, outermost.function) or function.definition.internal:
        return _run(cx, function, arguments)
    if outermost.recursion is not None:
        if any(frame.recursion for frame in cx.frame.stack() if frame.depth > outermost.depth):
            raise cx.error("two recursive functions cannot call each other", "merge them into one")
        return outermost.recursion.recurse(arguments)
    outermost.recursive_calls += 1
    is_endless = (
        cx.frame.depth - outermost.depth > _INLINED_DEPTH
        or outermost.recursive_calls > _INLINED_CALLS
    )
    if is_endless and outermost.parent and getattr(function.definition.node, "returns", None):
        raise _Recursive(function.definition)
    return _run(cx, function, arguments)


def inline_generator(
    cx: Context,
    generator: Generator,
    consume: Consumer,
    unroll: bool,
    manages_context: bool = False,
) -> Any:
    """Inline a generator's body, calling `consume` at each `yield`. Returns its return value."""
    state = generator.state.value
    if isinstance(state, str) and state == "done":
        return None
    if not isinstance(state, str) or state != "new":
        raise cx.error(
            "this generator may be partly consumed, and a kernel cannot resume one",
            "call the generator function again, or keep its values in a tuple",
        )
    frame, location = cx.frame, cx.location

    def resume_consumer(value: Any) -> None:
        inner = cx.frame, cx.location
        cx.frame, cx.builder.location = frame, location
        try:
            consume(permissions.restrict_result(cx, generator.function, value))
        finally:
            cx.frame, cx.builder.location = inner

    cx.write(generator.state, "used")
    result = _run(
        cx,
        generator.function,
        generator.arguments,
        consumer=resume_consumer,
        unrolled=unroll,
        manages_context=manages_context,
    )
    cx.write(generator.state, "done")
    return result


def new_frame(
    cx: Context, function: Closure, arguments: dict[str, Any], parent: Frame | None, **role: Any
) -> Frame:
    variables = cx.new_slots(
        {name: arguments.get(name, UNBOUND) for name in function.definition.locals}
    )
    return Frame(
        function, variables, cx.location, parent, parent.depth + 1 if parent else 0, **role
    )


def _run(cx: Context, function: Closure, arguments: dict[str, Any], **role: Any) -> Any:
    caller = cx.frame
    if caller.depth >= MAX_DEPTH:
        raise cx.error(
            f"calls are nested over {MAX_DEPTH} deep, in `{function.definition.name}`",
            "a generator cannot recurse to a run-time depth: keep a stack in `np.empty(n, dtype)`"
            if function.definition.is_generator
            else "to recurse to a run-time depth, give the function a return annotation",
        )

    definition = function.definition

    def body(returned: Join) -> None:
        # The frame is made after the join, so that the callee's variables get no phis there.
        cx.frame = new_frame(cx, function, arguments, caller, **role)
        cx.frame.jumps["return"] = returned.jump
        try:
            cx.execute(definition.body)
        finally:
            cx.frame = caller

    if definition.returns_early:
        return joined(cx, body)
    cx.frame = new_frame(cx, function, arguments, caller, **role)
    try:
        cx.execute(definition.before_return)
        return definition.result and cx.evaluate(definition.result)
    finally:
        cx.frame = caller
