"""What the interpreter needs from the compiler, and how it finds the call site that a fact is for.

The compiler knows a site by its chain of inlined calls, and the interpreter by a stack of frames.
They differ in comprehensions and in Python's own library, so the closest match is taken.
"""

import ast
import functools
import itertools
import os
import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from oxide import ir
from oxide.codegen.cache import is_own_file
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.source.finder import source_name
from oxide.ir.dialects.definition import has_trait

T = TypeVar("T")

_ALLOCATIONS = ("gpu.shared", "gpu.named_barriers")
_STATE_ALIGN = 16
_LOOPS = (ast.While, ast.For, ast.comprehension)

Line = tuple[str, int]
"""A file, and a line of it."""
Types = tuple[tuple[type, frozenset[type]], ...]
"""For each number of a value: the class that threads exchange it in, and those that it may have."""


class Site(NamedTuple):
    """A place that calls a primitive, together with the calls that lead there."""

    number: int
    copies: int
    """How many allocations the compiler made for it, by unrolling a loop."""
    is_constant: bool
    """What `constant` answered there."""
    types: Sequence[Types]
    """What `map_numbers` was given there, in each copy."""


class Survey:
    """The facts of one compilation. `observe` takes them before the passes run, and `finish` after.

    Attributes:
        codes: The user's code that the kernel reaches.
        may_wait: Whether a thread may have to wait for another.
        checks: The file, line, column and exception of each check but those of indices.
        spin_lines: The user's lines that are inside a spin-wait.
        dead_variables: At a line of a spin-wait, what that assigns and the kernel never uses.
        state_bytes: An upper bound on the state of the CPU models, for one block.
    """

    def __init__(self) -> None:
        self._sites: dict[Hashable, Site] = {}
        self._stacks: dict[Hashable, Site] = {}

    def observe(self, cx: Context) -> None:
        self.cx, ops = cx, list(cx.kernel.body.walk())
        sources = [one.args for one in cx.guards.readings.values() if one.reader is source_name]
        self.codes: list[CodeType] = [code for code, names, _ in sources if not _is_stdlib(names)]
        self._files = {code.co_filename for code in self.codes}
        self.may_wait = any(has_trait(op, "yields") for op in ops)
        self.state_bytes = sum(
            op.attributes["bytes"] + _STATE_ALIGN for op in ops if op.name == "target.state"
        )
        allocations = (op.location for op in ops if op.name in _ALLOCATIONS and op.location)
        self._copies = Counter(allocations)
        self._types: dict[ir.Location, list[Types]] = {}
        for op in filter(_notes_types, ops):
            assert op.location is not None
            self._types.setdefault(op.location, []).append(op.attributes["value"])
        for region in (cx.kernel.body, *(region for op in ops for region in op.regions)):
            region.ops = [op for op in region.ops if not _notes_types(op)]

    def finish(self) -> None:
        loops = ir.analysis.polling_loops(self.cx.kernel)
        self.may_wait |= bool(loops)
        inside = (op.location for loop in loops for op in loop.body.walk() if op.location)
        self.checks = {
            (*op.location[:3], self.cx.exceptions[op.attributes["exception"]].cls)
            for op in self.cx.kernel.body.walk()
            if op.location and "exception" in op.attributes
        }
        self.spin_lines = {place.for_user()[:2] for place in inside}
        stateless = {loop.location[:3] for loop in loops if loop.location and not loop.operands}
        self.dead_variables: dict[Line, set[str]] = {}
        for definition in (one.definition for one in self.cx.closures.values() if stateless):
            for node in ast.walk(definition.node):
                if type(node) is ast.While and (definition.file, *_start(node)) in stateless:
                    lines = range(node.lineno, (node.end_lineno or 0) + 1)
                    places = ((definition.file, line) for line in lines)
                    self.dead_variables |= dict.fromkeys(places, _own_variables(node))

    def is_users(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename in self._files

    def users_frame(self, frame: FrameType | None = None) -> FrameType:
        """The innermost frame of the user's code: by default, among the caller's."""
        return next(filter(self.is_users, stack_of(frame or sys._getframe(1))))

    def site(self, root: FrameType) -> Site:
        """The site that the caller is working for, in a thread that was started from `root`."""
        frame: Any = sys._getframe(1)
        calls: list[int] = []
        while frame is not root:
            calls += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        if (site := self._stacks.get(key := tuple(calls))) is None:
            frames = itertools.islice(stack_of(sys._getframe(1)), len(calls) // 2)
            site = self._stacks[key] = self._identify([*filter(self._is_kernel_code, frames)])
        return site

    def _is_kernel_code(self, frame: FrameType) -> bool:
        module = str(frame.f_globals.get("__name__"))
        is_ours = is_own_file(frame.f_code.co_filename) and not module.startswith("oxide.codegen")
        return is_ours or self.is_users(frame)

    def _identify(self, frames: list[FrameType]) -> Site:
        # By position, since CPython repeats some instructions, such as a `while`'s condition.
        key = tuple((frame.f_code, _position(frame)) for frame in frames)
        if key not in self._sites:
            lines = [(*line_of(frame), column_of(frame)) for frame in frames]
            copies = max(_closest(self._copies, lines), default=1)
            is_constant = all(_closest(self.cx.constant_tests, lines))
            types = [each for copies in _closest(self._types, lines) for each in copies]
            self._sites[key] = Site(len(self._sites) + 1, copies, is_constant, types)
        return self._sites[key]


def _notes_types(op: ir.Op) -> bool:
    return op.name == "gpu.require" and op.attributes["what"] == "types"


def _is_stdlib(namespace: dict[str, Any]) -> bool:
    folder = os.path.dirname(str(namespace.get("__file__")))
    return folder == os.path.dirname(functools.__file__)


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame`, and then each caller's."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno


def column_of(frame: FrameType) -> int | None:
    return _position(frame)[2]


def _position(frame: FrameType) -> tuple[int | None, ...]:
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def _closest(facts: Mapping[ir.Location, T], calls: list[tuple[str, int, int | None]]) -> list[T]:
    """The facts at the line of the innermost call whose chains differ least from `calls`."""

    def distance(place: ir.Location) -> tuple[int, ...]:
        """In lines, and then in columns."""
        chain = [*place.chain()]
        return tuple(len({one[:n] for one in chain} ^ {one[:n] for one in calls}) for n in (2, 3))

    found = [(distance(place), fact) for place, fact in facts.items() if place[:2] == calls[0][:2]]
    least = min((each for each, _ in found), default=None)
    return [fact for each, fact in found if each == least]


def _start(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _own_variables(loop: ast.While) -> set[str]:
    """Those that it assigns, and that no loop inside it does."""
    loops = (node for node in ast.walk(loop) if isinstance(node, _LOOPS) and node is not loop)
    return _assigned(loop).difference(*map(_assigned, loops))


def _assigned(tree: ast.AST) -> set[str]:
    names = (node for node in ast.walk(tree) if type(node) is ast.Name)
    return {name.id for name in names if type(name.ctx) is ast.Store}
