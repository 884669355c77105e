"""Concolic execution: runs a function at one point after another, until every path has been taken.

A `Symbol` computes as the number that it is at the current point, and builds an expression as it
does. A comparison gives a plain bool, and splits the current case of a decision tree. The function
then runs again for each part that has no outcome yet.
"""

import dis
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from oxide import ir
from oxide.codegen.aot.expressions import COMPARISONS, Expression, Expressions, value_at
from oxide.codegen.aot.sampling import Domain, Key, Point
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.guards import is_trusted
from oxide.runtime.bundles.program import OPERATIONS, case_key
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.symbolic import Symbolic

_FEW_VALUES = 256
_DIVISIONS = ("floordiv", "mod", "truediv")
_MARK = "\u2063"
"""An invisible separator. It sets off a symbol in text, so that a message can be filled in anew."""


_COUNTER = "\u2064"
"""Invisible too. A run of them says which symbol it was."""
_DISPLAYS = ("logging", "warnings")
_PRINTS = re.compile(r"\s*(print|[\w.]*(?i:log)\w*\.(debug|info|warning|error))\(")

Message = list[str | tuple[Expression, str]]
"""Text, and the expression and the format of each symbol in it."""


class Refusal(BaseException):
    """Carries a `CompileError` past any `except` clause of the traced function."""


class Pinned(BaseException):
    """The work depends on these variables, so each must be the number that the signature gave."""


def caller() -> ir.Location | None:
    """The user's line that is running, with the calls that led to it from the traced function."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_user.__code__:
        if not is_trusted(frame.f_globals.get("__name__")):
            frames.append(frame)
        frame = frame.f_back
    return frame and _chain((each, each.f_lineno, _column(each)) for each in reversed(frames))


def _column(frame: FrameType) -> int:
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))[2] or 0


def call_user(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def location_of(subject: Any) -> ir.Location | None:
    """The user's line that raised an exception, or the first line of a function."""
    if not isinstance(subject, BaseException):
        code = getattr(subject, "__code__", None)
        return code and ir.Location(code.co_filename, code.co_firstlineno, 0, code.co_name)
    return _chain((frame, line, 0) for frame, line in traceback.walk_tb(subject.__traceback__))


def _chain(calls: Iterable[tuple[FrameType, int, int]]) -> ir.Location | None:
    """From frames with their lines and columns, the outermost first."""
    location = None
    for frame, line, column in calls:
        if not is_trusted(frame.f_globals.get("__name__")):
            code = frame.f_code
            location = ir.Location(code.co_filename, line, column, code.co_name, location)
    return location


def refuse(action: str, hint: str = "", location: ir.Location | None = None) -> NoReturn:
    problem = f"a function that is compiled ahead of time cannot {action}"
    raise Refusal(CompileError(problem, hint, location or caller()))


class Case:
    """A node of a decision tree: some of the domain, and either a split or an outcome.

    Attributes:
        known: The conditions that hold throughout it.
        is_exhaustive: `expression` can have no value but those of `parts`.
    """

    __slots__ = ("domain", "expression", "is_exhaustive", "known", "outcome", "parts", "point")

    def __init__(self, domain: Domain, known: Mapping[Expression, Key]) -> None:
        self.domain, self.known = domain, dict(known)
        self.expression: Expression | None = None
        self.parts: dict[Key, Case] = {}
        self.is_exhaustive = True
        self.outcome: Any = None
        self.point: Point = {}

    def walk(self) -> list["Case"]:
        """All of its tree, each case after its parts. A tree may be too deep for recursion."""
        cases = [self]
        for case in cases:
            cases += case.parts.values()
        return cases[::-1]

    def leaves(self) -> Iterator["Case"]:
        return (case for case in self.walk() if not case.parts)


class Path:
    """One run of the function, within one exploration.

    Attributes:
        values: Those of the variables at its point, and of the expressions evaluated so far.
        decisions: The expressions that the function has tested, in order.
    """

    def __init__(self, case: Case, point: Point, waiting: list[Case], room: list[int]) -> None:
        self.case, self.point, self.values = case, point, dict(point)
        self.waiting, self.room = waiting, room
        self.decisions: list[tuple[Expression, Key]] = []


class Explorer:
    """The variables of one trace, and the path that is now running.

    Attributes:
        literals: For each variable that a signature gave as a number, that number.
    """

    def __init__(self) -> None:
        self.expressions = Expressions()
        self.literals: Point = {}
        self.path: Path | None = None
        self.texts: list[tuple[Expression, str]] = []

    def explore(
        self, root: Case, run: Callable[[], Any], most: int, first: Point | None = None
    ) -> Case:
        """Split `root` into the cases of `run`, each with the result as its outcome."""
        waiting, room, outer = [root], [most - 1], self.path
        try:
            while waiting:
                case = waiting.pop()
                self.path = path = Path(case, first or case.domain.witness(), waiting, room)
                first, outcome = None, run()
                path.case.outcome, path.case.point = outcome, path.point
        finally:
            self.path = outer
        return root

    def run_once(self, case: Case, run: Callable[[], Any]) -> Any:
        """The result of another run at the point of a case that has an outcome."""
        outer, self.path = self.path, Path(Case(case.domain, case.known), case.point, [], [2**16])
        try:
            return run()
        finally:
            self.path = outer

    def current(self) -> Path:
        if self.path is None:
            raise CompileError(
                "a length of a function that is compiled ahead of time has outlived its call",
                "pass it to a kernel as an argument, and keep it in no global name or cache",
            )
        return self.path

    def here(self) -> Case:
        """A new root, for an exploration within the current case."""
        case = self.current().case
        return Case(case.domain, case.known)

    def value(self, expression: Expression) -> Any:
        return value_at(expression, self.current().values)

    def decide(self, expression: Expression) -> Any:
        """The value at the current point, which from now on is that of the whole case."""
        value = self.value(expression)
        if expression.op == "constant":
            return value
        path, key = self.current(), case_key(value)
        path.decisions.append((expression, key))
        case = path.case
        if expression in case.known:
            return value
        if (split := case.domain.split(expression, path.point, path.room[0] + 1)) is None:
            self._refuse_cases(expression)
        domains, is_exhaustive = split
        if is_exhaustive and len(domains) == 1:
            case.known[expression], case.domain = key, domains[key]
            return value
        case.expression, case.is_exhaustive = expression, is_exhaustive
        case.parts = {k: Case(d, case.known | {expression: k}) for k, d in domains.items()}
        path.case = case.parts[key]
        path.waiting += [part for part in case.parts.values() if part is not path.case]
        path.room[0] -= len(domains) - 1
        del case.domain, case.known
        return value

    def _refuse_cases(self, expression: Expression) -> NoReturn:
        self.pin(expression)
        if expression.cls is bool:
            refuse("branch on its lengths in so many ways", "narrow the ranges of its signatures")
        refuse(
            "need the exact value of a length that has so many",
            "use it only in arithmetic, shapes, slices and launches; `int`, `str`, `range`, `math`,"
            " NumPy and a `Const` need its exact value, as does a cast such as `ox.f32(n)`",
        )

    def pin(self, *expressions: Expression) -> None:
        """Start again, if any of these depends on a number that the signature gave."""
        if found := {v for each in expressions for v in each.variables if v in self.literals}:
            raise Pinned(found)

    def specialize(self, expression: Expression) -> Any:
        self.pin(expression)
        is_open = any(self.expressions.ranges[v.detail] is None for v in expression.variables)
        if (
            is_open
            and expression.cls is not bool
            and expression.high - expression.low > _FEW_VALUES
        ):
            refuse(
                "need the exact value of a number that may be any",
                "give its value in the signature; `float`, `int`, `math` and NumPy need it",
            )
        return self.decide(expression)

    def expression_of(self, number: Any) -> Expression:
        if not isinstance(number, Symbol):
            return self.expressions.constant(number)
        if number.explorer is not self:
            refuse("use a length from an earlier build", "keep it in no global name or cache")
        return number.expression

    def number_of(self, expression: Expression) -> Any:
        """A plain number for a constant or a bool, and otherwise a `Symbol`."""
        if expression.op == "constant" or expression.cls in (bool, np.bool_):
            return self.decide(expression)
        return Symbol(self, expression)

    def apply(self, op: str, *numbers: Any) -> Any:
        """Python's operation. Wherever that would raise is a case of its own."""
        if op == "cast":
            return self._cast(*numbers)
        numbers = tuple(int(n) if type(n) is bool else n for n in numbers)
        operands = [self.expression_of(number) for number in numbers]
        are_ints = all(operand.cls is int for operand in operands)
        if op in _DIVISIONS and all(operand.cls in (int, float) for operand in operands):
            if numbers[1] == 0:
                raise ZeroDivisionError("division by zero")
        elif are_ints and op in ("lshift", "rshift") and numbers[1] < 0:
            raise ValueError("negative shift count")
        if are_ints and op in ("floor", "ceil", "trunc", "round", "index"):
            return numbers[0]
        if are_ints and op != "truediv" and not (op == "pow" and numbers[1] < 0):
            return self.number_of(self.expressions.integer(op, *operands))
        try:
            with np.errstate(all="ignore"):
                cls = type(OPERATIONS[op](*map(self.value, operands)))
        except (ArithmeticError, ValueError) as error:
            refuse(f"compute this for all of its arguments: {error}", "compute it in a kernel")
        if cls is complex:
            refuse("compute a complex number from its arguments", "compute it in a kernel")
        return self.number_of(self.expressions.opaque(op, operands, cls))

    def _cast(self, cls: type, number: "Symbol") -> Any:
        wanted, given = number_type(cls), number_type(number.__class__)
        assert given is not None
        if cls is given.cls:
            return number
        if (
            wanted is None
            or wanted.family == "complex"
            or (given.family == "float" != wanted.family)
        ):
            raise TypeError(f"expected {wanted or cls.__name__}, got {given.cls.__name__}")
        if wanted.values and not wanted.values[0] <= number.as_length() <= wanted.values[-1]:
            raise OverflowError(f"{number} is out of bounds for {wanted}")
        return self.number_of(self.expressions.opaque("cast", [number.expression], wanted.cls))

    def message_parts(self, text: str) -> Message:
        """A message, with the expression of each symbol that was formatted into it."""
        parts: Message = []
        for at, piece in enumerate(text.split(_MARK)):
            if at % 3 == 0:
                parts.append(piece)
            elif at % 3 == 2:
                parts.append(self.texts[len(piece)] if len(piece) < len(self.texts) else "")
        return [part for part in parts if part]


def plain_text(text: str) -> str:
    """Without the marks around symbols."""
    return text.replace(_MARK, "").replace(_COUNTER, "")


class Symbol(Symbolic):
    """A number that depends on the variables. `isinstance` takes it for one of its class."""

    __slots__ = ("explorer", "expression")

    def __init__(self, explorer: Explorer, expression: Expression) -> None:
        self.explorer, self.expression = explorer, expression

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.expression.cls

    def apply(self, op: str, *operands: Any) -> Any:
        return self.explorer.apply(op, *operands)

    def as_length(self) -> Any:
        if not issubclass(self.__class__, int | np.integer):
            raise TypeError(
                f"{self.__class__.__name__!r} object cannot be interpreted as an integer"
            )
        return self.apply("index", self)

    def specialized(self) -> Any:
        return self.explorer.specialize(self.expression)

    def bit_length(self) -> Any:
        return self.apply("bit_length", self)

    def __eq__(self, other: object) -> Any:
        # A cache may have kept it as a key.
        if self.explorer.path is None or not _is_real(other):
            return NotImplemented
        if type(other) is Symbol and other.explorer is not self.explorer:
            return False
        return self.apply("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if (equal := self.__eq__(other)) is NotImplemented else not equal

    def __hash__(self) -> int:
        return hash(self.specialized())

    def __bool__(self) -> bool:
        return not self.apply("eq", self, 0)

    def __index__(self) -> int:
        return int(self.specialized().__index__())

    def __int__(self) -> int:
        return int(self.specialized())

    def __float__(self) -> float:
        return float(self.specialized())

    def __pos__(self) -> Any:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        return self.apply("round", self) if digits is None else round(self.specialized(), digits)

    def __divmod__(self, other: Any) -> Any:
        return self.apply("floordiv", self, other), self.apply("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return self.apply("floordiv", other, self), self.apply("mod", other, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if name in ("dtype", "itemsize", "ndim", "shape", "size"):
            return getattr(self.__class__(0), name)
        return getattr(self.specialized(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.specialized(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """A NumPy scalar's operators come here."""
        op = _UFUNCS.get(ufunc.__name__) if method == "__call__" and not options else None
        numbers = [n[()] if type(n) is np.ndarray and not n.ndim else n for n in inputs]
        if op and all(map(_is_real, numbers)) and any(isinstance(n, np.generic) for n in numbers):
            return self.apply(op, *numbers)
        plain = [n.specialized() if type(n) is Symbol else n for n in inputs]
        return getattr(ufunc, method)(*plain, **options)

    def __deepcopy__(self, memo: Any) -> "Symbol":
        return self

    def _text(self, spec: str, frame: FrameType) -> str:
        """Text is data, and needs the exact value, unless it is only for a message."""
        explorer, entry = self.explorer, (self.expression, spec)
        if explorer.path is None:
            return "<symbol>"
        if is_printing(frame):
            return format(explorer.value(self.expression), spec)
        module = frame.f_globals.get("__name__")
        if not (is_trusted(module) or module in _DISPLAYS or _is_about_to_raise(frame)):
            return format(self.specialized(), spec)
        if entry not in explorer.texts:
            explorer.texts.append(entry)
        count, value = explorer.texts.index(entry), explorer.value(self.expression)
        return f"{_MARK}{value:{spec}}{_MARK}{_COUNTER * count}{_MARK}"

    def __format__(self, spec: str) -> str:
        return self._text(spec, sys._getframe(1))

    def __repr__(self) -> str:
        return self._text("", sys._getframe(1))


def is_printing(frame: FrameType) -> bool:
    """Whether the frame is at a line that prints or logs."""
    return bool(_PRINTS.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno)))


def _is_about_to_raise(frame: FrameType) -> bool:
    """Whether the frame's code goes straight on to a `raise`."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            if instruction.opname == "RAISE_VARARGS":
                return True
            if any(word in instruction.opname for word in ("JUMP", "RETURN", "YIELD", "FOR_ITER")):
                break
    return False


_UFUNCS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"},
    **{"floor_divide": "floordiv", "remainder": "mod", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}


def _is_real(value: Any) -> bool:
    number = number_type(value.__class__)
    return number is not None and number.family != "complex"


def _operator(op: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if not all(map(_is_real, others)):
            if not isinstance(others[0], int | float | complex | np.ndarray):
                return NotImplemented
            pair: Sequence[Any] = self.specialized(), others[0]
            return OPERATIONS[op](*(reversed(pair) if is_reflected else pair))
        return self.apply(op, *others, self) if is_reflected else self.apply(op, self, *others)

    return method


for _op in OPERATIONS.keys() - {
    "cast",
    "gcd",
    "min",
    "max",
    "bit_length",
    "index",
    "round",
    "eq",
    "ne",
}:
    setattr(Symbol, f"__{_op}__", _operator(_op, is_reflected=False))
    if _op not in COMPARISONS:
        setattr(Symbol, f"__r{_op}__", _operator(_op, is_reflected=True))
