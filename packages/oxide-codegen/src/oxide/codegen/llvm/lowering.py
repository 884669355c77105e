"""The state of one lowering, and what a back end has to supply."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

from oxide import ir
from oxide.codegen.llvm import narrow_floats, writer
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.llvm.writer import Merge, Operand, Writer
from oxide.codegen.target import MAX_CONSTANT_BYTES
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.core import TABLE_ALIGN

_LARGEST_ELEMENT = 256

Rule = Callable[[Any, ir.Op], Operand | Sequence[Operand] | None]
"""Lowers one operation, given the `Lowering`, and returns its results."""
R = TypeVar("R", bound=Rule)
T = TypeVar("T")


class Rules(dict[str, Rule]):
    """A table of rules that is also the decorator that fills it."""

    def __call__(self, *names: str) -> Callable[[R], R]:
        def register(rule: R) -> R:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register


class Lowering(ABC):
    """Turns one kernel into the body of one LLVM function."""

    rules: ClassVar[Mapping[str, Rule]]
    address_spaces: ClassVar[Mapping[ir.Type, int]] = {}
    has_vector_memory: ClassVar[bool] = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.out = Writer()
        self.values: dict[ir.Value, Operand] = {}
        self.merges: dict[ir.Op, Merge] = {}
        """The basic block that a jump to each enclosing scope or loop goes to."""
        self.stacks: dict[ir.Op | None, Any] = {}
        self.saved_in_frame: dict[ir.Value, tuple[Operand, int]] = {}
        """For each value that is live across a recursive call: the variable that holds the frame's
        address, and the value's offset in the frame."""
        self.frame_memory: dict[ir.Op, tuple[Operand, int]] = {}
        """Likewise, for the local arrays of a recursive function."""
        self._bytes_of_bools: dict[Operand, Operand] = {}
        self._analyses: dict[object, object] = {}

    @functools.cached_property
    def scaled_indices(self) -> dict[ir.Value, tuple[ir.Value, int]]:
        """The byte offsets that are an index times an element size, each with those two."""
        ops = list(self.plan.kernel.body.walk())
        # A recursive call saves only the values that are live in the IR, and the index may not be.
        if any(op.name == "recursion" for op in ops):
            return {}
        return {
            op.result: (op.operands[0], int(size.value))
            for op in ops
            if op.name == "mul"
            and isinstance(size := op.operands[1], ir.Constant)
            and 1 < size.value <= _LARGEST_ELEMENT
        }

    def analysis(self, analyse: Callable[[ir.Kernel], T]) -> T:
        """`analyse(kernel)`, computed on first use."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.plan.kernel)
        return cast(T, self._analyses[analyse])

    @functools.cached_property
    def fused_checks(self) -> dict[ir.Op, list[ir.Op]]:
        """For a check, the `fusable` ones before it that share its branch. Each of those has none.

        So `a[int(x)]` has one branch for its three checks.
        """
        fused: dict[ir.Op, list[ir.Op]] = {}
        body = self.plan.kernel.body
        for region in (body, *(region for op in body.walk() for region in op.regions)):
            last = None
            for op in region.ops:
                is_index = op.name == "index"
                if op.name == "check" or (is_index and not op.attributes.get("trusted")):
                    if last is not None:
                        fused[op], fused[last] = [*fused.get(last, ()), last], []
                    last = op if "fusable" in op.attributes else None
                elif not (is_index or DEFINITIONS[op.name].pure):
                    last = None
        return fused

    @functools.cached_property
    def _has_global_tables(self) -> bool:
        """Whether tables go in global memory: if they do not fit constant memory, or if lanes index
        them all divergently, since constant memory serves a warp one address at a time."""
        kernel = self.plan.kernel
        ops = [op for op in kernel.body.walk() if op.name == "constant_table"]
        tables = {kernel.attributes["tables"][op.attributes["number"]] for op in ops}
        total = sum(len(text) // 2 + -(len(text) // 2) % TABLE_ALIGN for text in tables)
        return total > MAX_CONSTANT_BYTES or all("scattered" in op.attributes for op in ops)

    def from_memory(self, value: Operand, type: ir.Type) -> Operand:
        """Convert a loaded value to `type`. In memory a bool is a byte."""
        if type is not ir.BOOL:
            return value
        truth = self.out.binary("icmp ne", value, 0)
        self._bytes_of_bools[truth] = value
        return truth

    def as_loaded(self, value: Operand) -> Operand:
        """The inverse of `from_memory`. A true bool may be any byte but 0."""
        if value.type != "i1":
            return value
        return self._bytes_of_bools.get(value) or self.out.convert("zext", value, "i8")

    def type(self, type: ir.Type) -> str:
        if not type.is_pointer:
            return writer.scalar_type(type)
        is_moved = type is ir.CONSTANT and self._has_global_tables
        space = self.address_spaces.get(ir.GLOBAL if is_moved else type)
        return f"ptr addrspace({space})" if space else "ptr"

    def types(self, values: Sequence[ir.Value]) -> list[str]:
        return [self.type(value.type) for value in values]

    def operand(self, value: ir.Value) -> Operand:
        if value in self.saved_in_frame:
            type = self.type(value.type)
            return self.out.value(
                type, f"load {type}, {self.in_frame(*self.saved_in_frame[value])}"
            )
        if not isinstance(value, ir.Constant):
            return self.values[value]
        if value.type.is_pointer:
            return Operand(self.type(value.type), "null")
        if value.type.is_narrow_float:
            return self.narrow(Operand("float", writer.literal(ir.F32, value.value)), value.type)
        return Operand(self.type(value.type), writer.literal(value.type, value.value))

    def operands(self, op: ir.Op) -> list[Operand]:
        return [self.operand(value) for value in op.operands]

    def region(self, region: ir.Region, arguments: Sequence[Operand] = ()) -> None:
        self._define(region.arguments, arguments)
        outer = self.out.mark
        for op in region.ops:
            self.out.mark = self.mark(op.location) if op.location else outer
            results = self.rules[op.name](self, op) or ()
            results = [results] if isinstance(results, Operand) else results
            self._define(op.results, results)
        self.out.mark = outer

    def mark(self, location: ir.Location) -> str:
        """The metadata of the instructions from `location`, if the back end keeps a line table."""
        return ""

    def local_memory(self, size: int, align: int) -> Operand:
        return self.out.alloca(size, align)

    def in_frame(self, top: Operand, offset: int) -> Operand:
        return self.out.offset(self.out.value("ptr", f"load ptr, {top}"), offset)

    def _define(self, values: Sequence[ir.Value], operands: Sequence[Operand]) -> None:
        for value, operand in zip(values, operands, strict=True):
            self.values[value] = operand
            if value in self.saved_in_frame:
                self.out.do(f"store {operand}, {self.in_frame(*self.saved_in_frame[value])}")

    def vector(self, values: Sequence[Operand]) -> Operand:
        """`values` as one vector, in memory order."""
        return self.out.vector(values)

    def widen(self, bits: Operand, type: ir.Type) -> Operand:
        """A narrow float as a `float`."""
        return narrow_floats.widen(self.out, bits, type)

    def widen_result(self, op: ir.Op, bits: Operand) -> Operand:
        """As `widen`, for the cast `op`, whose uses may allow a cheaper conversion."""
        return self.widen(bits, op.operands[0].type)

    def narrow(self, value: Operand, type: ir.Type) -> Operand:
        """A `float` rounded to a narrow float."""
        return narrow_floats.narrow(self.out, value, type)

    def saturate(
        self, value: Operand, source: ir.Type, result: ir.Type, may_be_nan: bool
    ) -> Operand:
        """A `float` or a `double` as the nearest integer of `result` towards zero, NaN being 0."""
        sign = "s" if result.kind == "signed" else "u"
        name = f"llvm.fpto{sign}i.sat.{writer.suffix(result)}.{writer.suffix(source)}"
        return self.out.call(self.type(result), name, value)

    @abstractmethod
    def math(self, function: str, type: ir.Type, arguments: Sequence[Operand]) -> Operand:
        """Call a function of the maths library for which LLVM has no exact instruction."""

    @abstractmethod
    def fault(self, op: ir.Op, values: Sequence[Operand]) -> None:
        """Record a fault with 64-bit `values`. A fatal one also terminates the basic block."""

    @abstractmethod
    def begin_polling(self, loop: ir.Op) -> None:
        """Emit what precedes a polling loop."""

    @abstractmethod
    def poll(self, loop: ir.Op, before: Sequence[Operand], after: Sequence[Operand]) -> None:
        """Emit a polling loop's back edge, given its carried values before and after the body."""

    @abstractmethod
    def end_thread(self) -> None:
        """Emit the thread's exit, which terminates the basic block."""
