"""A plain function's trace: its decision tree for one signature and one kind of device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oxide.codegen.aot.array_libraries import TracedDevice
from oxide.codegen.aot.exploring import (
    Case,
    Explorer,
    Message,
    Pinned,
    Refusal,
    Symbol,
    call_user,
    location_of,
    plain_text,
    refuse,
)
from oxide.codegen.aot.expressions import Expression, value_at
from oxide.codegen.aot.sampling import Domain, Point
from oxide.codegen.aot.signatures import ArrayForm, SymbolicSignature, parameters_of
from oxide.codegen.aot.stored_arrays import StoredArrays
from oxide.codegen.aot.tabulating import Tabulating
from oxide.codegen.aot.tracer import (
    Body,
    Call,
    Frame,
    Region,
    Step,
    TracedLaunch,
    Tracer,
    no_backend,
)
from oxide.codegen.aot.user_state import SavedState
from oxide.codegen.errors import CompileError
from oxide.runtime import Device
from oxide.runtime.abi.signature import ByIdentity, constant_key
from oxide.runtime.bundles.program import case_key
from oxide.runtime.bundles.values import as_object, write_constant
from oxide.runtime.host import try_view

MOST_CASES = 1024


class Machine(NamedTuple):
    """What a function is traced for."""

    device: Device
    """For a bundle, any of the right kind and architecture."""
    target: str
    """As a `Kernel` names it."""
    sm_counts: range
    tabulating: Tabulating


class Group(NamedTuple):
    """A result with others inside."""

    form: str
    cls: type
    labels: tuple[Expression, ...]
    parts: tuple[Any, ...]


class Raised(NamedTuple):
    """The outcome of a case that raises."""

    error: Exception
    message: Message


@contextlib.contextmanager
def reporting_refusals() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refusal.args[0] from None


def trace(
    function: Callable[..., Any], signature: Any, machine: Machine, stored: StoredArrays
) -> "Trace":
    """Raises `CompileError` or `TypeError`."""
    pinned: set[int] = set()
    state = SavedState([function, signature])
    while True:
        attempt = Trace(function, signature, machine, stored, pinned, state)
        try:
            with reporting_refusals():
                attempt.explore()
        except Pinned as found:
            pinned |= {attempt.signature.positions[variable] for variable in found.args[0]}
        else:
            return attempt
        finally:
            state.restore()


class Trace:
    """One function, signature and machine.

    Attributes:
        tree: Its outcomes are `Body`s and `Raised`s.
        nodes, leaves: For a bundle, the stored signature and what stands for each leaf of a call.
        failure: What the function raises, if it does for every size.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Any,
        machine: Machine,
        stored: StoredArrays,
        pinned: set[int],
        state: SavedState,
    ) -> None:
        self._state, self.roots = state, [function, signature]
        self.machine, self.stored, self._function = machine, stored, function
        self.explorer = explorer = Explorer()
        reader = parameters_of(function)
        self.name = reader.kernel
        self.signature = SymbolicSignature(reader, signature, explorer, machine.sm_counts, pinned)
        self.tracer = self._tracer(self._symbol(self.signature.variables[0]))
        self.nodes: Any = None
        self.leaves: list[ArrayForm | Expression] = []
        if stored.keeps_values:
            self.nodes, self.leaves = self.signature.stored(self.tracer.device)
        self.tree = Case(Domain.whole(self.signature.variables, explorer.expressions.ranges), {})
        self._errors: list[Exception] = []
        self.tells_symbols_apart = False
        self.heading = location_of(function)
        self.failure: Exception | None = None

    def _tracer(self, sm_count: Any) -> Tracer:
        real = self.machine.device
        device = TracedDevice(
            str(real),
            name=real.name,
            arch=real.arch,
            ordinal=real._ordinal,
            sm_count=sm_count,
            max_shared_bytes=real.max_shared_bytes,
            open_backend=no_backend,
        )
        return Tracer(self.explorer, device, self.stored, self.machine.tabulating)

    def _symbol(self, expression: Expression) -> Any:
        if expression.cls in (bool, np.bool_):
            return expression.cls(self.explorer.decide(expression))
        is_fixed = expression.cls is int and expression.low == expression.high
        return expression.low if is_fixed else Symbol(self.explorer, expression)

    def _plain(self, expression: Expression) -> Any:
        return expression.cls(self.explorer.value(expression))

    def explore(self) -> None:
        first = self.tree.domain.witness() | self.explorer.literals
        self.explorer.explore(self.tree, self.run, MOST_CASES, first)
        cases = [*self.tree.leaves()]
        failures = [case for case in cases if isinstance(case.outcome, Raised)]
        errors = {id(case.outcome.error): self._without_symbols(case) for case in failures}
        for case in cases if self.stored.keeps_values else ():
            if isinstance(case.outcome, Body):
                self._compare_with_plain(case)
        if len(failures) == len(cases):
            error = errors[id(self._errors[0])]
            error.add_note(
                f"while tracing {self.name}, which raises for every size in its ranges;"
                " its arrays are `rt.DeviceArray`s there"
            )
            self.failure = error

    def run(self) -> Body | Raised:
        return self._run_with(self.tracer, self._symbol)

    def _run_plainly(self) -> Body | Raised:
        """With the numbers of the current point in place of symbols."""
        return self._run_with(self._tracer(self._plain(self.signature.variables[0])), self._plain)

    def _run_with(self, tracer: Tracer, number: Callable[[Expression], Any]) -> Body | Raised:
        with tracer.running():
            try:
                args, kwargs, buffers = self.signature.arguments(tracer.device, number, number)
                forms = [leaf for leaf in self.leaves if isinstance(leaf, ArrayForm)] or buffers
                tracer.frame = Frame([buffers[form] for form in forms])
                before = _outline((args, kwargs))
                value = call_user(self._function, args, kwargs)
            except CompileError:
                raise
            except Exception as error:
                self._errors.append(error)
                return Raised(error, self.explorer.message_parts(str(error)))
            finally:
                # A bundle's function must do the same whatever state its last run has left.
                if not self.stored.keeps_values:
                    self._state.restore()
            if not self.stored.keeps_values:
                return Body(tracer.frame.steps, None)
            if _outline((args, kwargs)) != before:
                action = "change a list, a dict or an object that is its argument"
                refuse(action, "write into its arrays, or return the new values", self.heading)
            return Body(tracer.frame.steps, self._result(tracer, value))

    def _without_symbols(self, case: Case) -> Exception:
        """What the function raises for plain numbers. If nothing, a symbol was what it refused."""
        error: Exception = case.outcome.error

        outcome = self.explorer.run_once(case, self._run_plainly)
        if isinstance(outcome, Raised) and type(outcome.error) is type(error):
            return outcome.error
        if self.explorer.literals:
            raise Pinned(self.explorer.literals)
        refuse(
            f"use a length in this way: {plain_text(str(error))}",
            "a length that varies acts as an `int` in arithmetic, shapes, slices and launches",
            location_of(error),
        )

    def _compare_with_plain(self, case: Case) -> None:
        """A test such as `type(n) is int` can tell a symbol from a number, and leaves no trace."""
        plain = self.explorer.run_once(case, self._run_plainly)
        point = dict(case.point)
        if isinstance(plain, Body) and _evaluated(plain, point) == _evaluated(case.outcome, point):
            return
        if self.explorer.literals:
            raise Pinned(self.explorer.literals)
        self.tells_symbols_apart = True

    def _result(self, tracer: Tracer, value: Any) -> Any:
        of = self.explorer.expression_of
        if (array := try_view(value)) is not None:
            return tracer.region(array)
        labels: Any
        cls, parts = type(value), None
        if cls in (tuple, list):
            form, labels, parts = cls.__name__, (), value
        elif cls is dict or (found := as_object(value)):
            fields = value if cls is dict else found[1]  # type: ignore[index]
            form, labels, parts = "dict" if cls is dict else "object", fields, fields.values()
        if parts is not None:
            results = tuple(self._result(tracer, part) for part in parts)
            return Group(form, cls, tuple(map(of, labels)), results)
        try:
            if cls is not Symbol:
                write_constant(value, objects=False)
        except TypeError as error:
            raise TypeError(f"the result of function {self.name}: {error}") from None
        return of(value)

    def launches(self) -> Iterator[tuple[Case, TracedLaunch]]:
        """Each launch of the function and of its subroutines, with the case that it is in."""
        trees, seen = [self.tree], set()
        while trees:
            for case in trees.pop().leaves():
                if id(case) not in seen and isinstance(case.outcome, Body):
                    seen.add(id(case))
                    for step in case.outcome.steps:
                        if isinstance(step, TracedLaunch):
                            yield case, step
                        elif isinstance(step, Call):
                            trees.append(step.tree)


def _outline(value: Any) -> Any:
    """What tells whether any container in `value` has changed. It keeps the parts alive."""
    if isinstance(value, tuple | list):
        return [*map(_outline, value)]
    if isinstance(value, dict):
        return [(key, _outline(part)) for key, part in value.items()]
    return _outline(found[1]) if (found := as_object(value)) else ByIdentity(value)


def _evaluated(part: Any, point: Point) -> Any:
    """The numbers and layouts that a body passes and gives at one point.

    Copies are left out, since a plain number becomes a stored array where a symbol needs none.
    """
    match part:
        case Expression():
            return constant_key(value_at(part, point))
        case Body(steps, result):
            calls = [step for step in steps if isinstance(step, Call | TracedLaunch)]
            return _evaluated((*calls, result), point)
        case Call(tree=tree, key=key, kernel=kernel):
            return _evaluated((key and key[1], *(_steps_at(tree, point) if kernel else ())), point)
        case TracedLaunch():
            return _evaluated((part.extents, part.operands), point)
        case Region(layout=layout):
            return _evaluated(layout, point)
        case tuple():
            return [_evaluated(each, point) for each in part]
    return part


def _steps_at(tree: Case, point: Point) -> list[Step]:
    while tree.expression is not None:
        tree = tree.parts[case_key(value_at(tree.expression, point))]
    steps: list[Step] = tree.outcome.steps
    return steps
