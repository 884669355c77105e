"""Runs a bundle's functions again, to see that every call would do the work that was traced."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oxide.codegen.aot.array_libraries import Library, libraries_told_apart
from oxide.codegen.aot.changing_state import ChangingState, refuse_state
from oxide.codegen.aot.exploring import Case, Pinned, caller, location_of, refuse
from oxide.codegen.aot.expressions import Expression
from oxide.codegen.aot.traced_arrays import TracedArray
from oxide.codegen.aot.tracer import Allocate, Body, Call, Step, TracedLaunch
from oxide.codegen.aot.traces import MOST_CASES, Raised, Trace, reporting_refusals
from oxide.codegen.aot.user_state import Reachable
from oxide.codegen.jit.specialization import Specialization
from oxide.ir import Location
from oxide.runtime.abi import from_torch
from oxide.runtime.symbolic import Symbolic


def verify(traces: Sequence[Trace], state: ChangingState) -> None:
    """Raises `CompileError`. The kernels must have been compiled.

    The traces are all those of a bundle for one target, since one's calls may affect another's.
    """
    reruns = [_Reruns(each, state) for each in traces]
    difference, is_first_call, discoveries = None, True, 0
    with reporting_refusals(), state.preserved():
        while is_first_call or discoveries < state.discoveries:
            discoveries = 0 if is_first_call else state.discoveries
            for each, rerun in zip(traces, reruns, strict=True):
                around = partial(state.watching, each.explorer, is_first_call, each.heading)
                for case in each.tree.leaves():
                    # It goes on after a difference, since an `Unknown` may show the cause.
                    found = rerun.difference(case, around)
                    difference = difference or found
            is_first_call = False
        if difference is not None:
            if difference.is_name:
                names = " or ".join(state.labels()[:3]) or "it"
                hint = f"pass {names} to the kernel as an argument"
                refuse("change a name that one of its kernels reads", hint, difference.location)
            if labels := state.labels():
                refuse_state(labels, difference.location)
            hint = "pass what changes as an argument, and allocate with `rt.empty`, not with NumPy"
            refuse("do other work each time that it is called", hint, difference.location)
    for each in traces:
        with reporting_refusals():
            if each.tells_symbols_apart:
                action = "tell a length or a number that varies from a plain one"
                refuse(action, "write `isinstance(n, int)`, not `type(n) is int`", each.heading)
        verify_libraries(each, state)


def verify_libraries(trace: Trace, state: ChangingState) -> None:
    """Raises `CompileError` if the work depends on whose arrays the function is given."""
    reachable, reruns = Reachable(trace.roots, by_name=True), _Reruns(trace, state)
    scopes = reachable.scopes()

    @contextlib.contextmanager
    def called_with(library: Library) -> Iterator[None]:
        state.reset()
        with library.answering(scopes, TracedArray):
            yield

    def differs(case: Case, library: Library) -> _Difference | None:
        found = reruns.difference(case, partial(called_with, library))
        if found is None or found.is_name:
            return None
        # If it raises for a library's arrays, it has no result that the bundle's could be unlike.
        return None if found.error and library.would_raise(found.error) else found

    with reporting_refusals(), state.preserved():
        for library in libraries_told_apart(reachable.read, reachable.packages()):
            for case in trace.tree.leaves():
                if found := differs(case, library):
                    alone = (line for line in library.asked if differs(case, library.only(line)))
                    library.refuse(next(alone, found.location))


class _Difference(NamedTuple):
    """Where a run does other work than was traced."""

    location: Location | None
    error: Exception | None = None
    is_name: bool = False
    """The launch is the same, but its kernel reads a name that has changed."""


class _Reruns:
    """Compares new runs of a function with its trace."""

    def __init__(self, trace: Trace, state: ChangingState) -> None:
        self._trace, self._state = trace, state
        self._builds: dict[Case, list[Specialization]] = {}

    def difference(
        self, case: Case, around: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> _Difference | None:
        """Run a case again, each of its paths within `around()`.

        Kernels are compiled after the function has returned, with the names as they are then. So a
        launch also differs if a name that its kernel reads has another value now.
        """
        trace, first = self._trace, case.outcome
        found: list[_Difference] = []

        def check_names(earlier: Iterator[Step], step: Step) -> None:
            if (old := next(earlier, None)) is not None and self._is_same(old, step):
                with trace.tracer.paused():
                    is_current = all(build._names_hold() for build in self._builds_of(old))
                if not is_current:
                    found.append(_Difference(caller(), is_name=True))

        def run() -> None:
            steps = first.steps if isinstance(first, Body) else []
            trace.tracer.on_step = partial(check_names, iter(steps))
            with around():
                if difference := self._compare(first, trace.run()):
                    found.append(difference)

        try:
            trace.explorer.explore(Case(case.domain, case.known), run, MOST_CASES, case.point)
        except Pinned:  # The work now depends on a number that it did not.
            found.append(_Difference(trace.heading))
        return min(found, key=lambda each: each.error is not None or each.is_name, default=None)

    def _compare(self, first: Body | Raised, second: Body | Raised) -> _Difference | None:
        heading, outline = self._trace.heading, self._state.outline
        if isinstance(second, Raised):
            is_same = isinstance(first, Raised) and type(first.error) is type(second.error)
            return None if is_same else _Difference(location_of(second.error), second.error)
        if isinstance(first, Raised):
            return _Difference(location_of(first.error))
        for old, new in itertools.zip_longest(first.steps, second.steps):
            # A kernel that the function defines is a new one in each run.
            a, b = getattr(old, "kernel", None), getattr(new, "kernel", None)
            if not self._is_same(old, new) or (a is not b and outline(a) != outline(b)):
                return _Difference(getattr(new or old, "location", None) or heading)
        return None if self._is_same(first.result, second.result) else _Difference(heading)

    def _builds_of(self, step: Step) -> list[Specialization]:
        if isinstance(step, TracedLaunch):
            return [case.outcome for case in step.builds.leaves()] if step.builds else []
        if not isinstance(step, Call):
            return []
        if step.tree not in self._builds:
            steps = (each for case in step.tree.leaves() for each in case.outcome.steps)
            self._builds[step.tree] = [*{b for each in steps for b in self._builds_of(each)}]
        return self._builds[step.tree]

    def _is_same(self, first: Any, second: Any) -> bool:
        """For steps, results and their parts."""
        explorer, first, second = self._trace.explorer, _standard(first), _standard(second)
        if Expression in (type(first), type(second)) and first is not second:
            # A cache may hold a plain number where the trace has a symbol that the case fixes.
            pair = [explorer.expression_of(n) if type(n) is int else n for n in (first, second)]
            are_ints = all(type(n) is Expression and n.cls is int for n in pair)
            return are_ints and explorer.apply("eq", *map(explorer.number_of, pair))
        if type(first) is not type(second):
            return False
        if isinstance(first, Call):
            return first.arrays == second.arrays and (
                first.key is None or self._is_same(first.key, second.key)
            )
        if first == second:
            return True
        if isinstance(first, Allocate):
            return self._is_same(first.layout, second.layout)
        is_like = isinstance(first, tuple) and len(first) == len(second)
        return is_like and all(map(self._is_same, first, second))


def _standard(part: Any) -> Any:
    """A call's key has the class of each value, and so tells apart some that do the same work."""
    if part is Symbolic:
        return int
    if issubclass(type(part), type) and (issubclass(part, np.dtype) or part.__name__ == "dtype"):
        return np.dtype
    return from_torch(part)
