"""Inserts checks that raise `OverflowError` where integer overflow would change a result.

A value that may have overflowed gets a flag, true if exact, which follows it through arithmetic and
phis. Only uses that need all its bits check that, so a hash may overflow before its mask.
"""

from collections import defaultdict
from collections.abc import Iterable

from oxide.ir.builder import TRUE, Builder, compare, conjunction
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, flows, initial
from oxide.ir.dialects.core import WRAPPING
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value, reachable
from oxide.ir.types import BOOL, I64, U64


def check_index_overflow(kernel: Kernel) -> None:
    """Raise if a fixed-width signed integer wrapped while an array index was computed.

    A mask or an unsigned type clears the overflow, since those ask for only the low bits.
    """
    _IndexFlags(kernel).add_to(kernel.body)


def check_int_overflow(kernel: Kernel) -> None:
    """Raise if an `unbounded` operation, on Python `int`s, lost bits that a later operation needs.

    Even an unused operation would count, so dead code must be removed first.
    """
    _IntFlags(kernel).add_to(kernel.body)


def _is_control(op: Op) -> bool:
    return bool(op.regions or op.target)


def _may_wrap(op: Op) -> bool:
    """Whether `op` can overflow. A division can only for the least integer and -1."""
    if op.name != "floordiv":
        return op.name in WRAPPING
    divisor = op.operands[1]
    return not isinstance(divisor, Constant) or divisor.value == -1


class _Flags:
    """Adds the flags and their checks. A subclass says where overflow arises, how it propagates,
    and which operands must be exact."""

    message: str

    def overflows(self, op: Op) -> bool:
        """Whether `op` can overflow, even if its operands are exact."""
        raise NotImplementedError

    def inherited(self, op: Op) -> list[Value]:
        """The operands whose overflow propagates to the result."""
        raise NotImplementedError

    def demanded(self, op: Op) -> list[Value]:
        """The operands that must be exact."""
        raise NotImplementedError

    def __init__(self, kernel: Kernel) -> None:
        ops = list(kernel.body.walk())
        sources: dict[Value, list[Value]] = defaultdict(list)
        users: dict[Value, list[Value]] = defaultdict(list)
        for op in ops:
            for source, receiver in self.edges(op):
                if source.type.kind == receiver.type.kind == "signed":
                    sources[receiver].append(source)
                    users[source].append(receiver)
        needed = reachable([value for op in ops for value in self.demanded(op)], sources)
        self.counters = _counters(ops, users)
        wrapping = [op.result for op in ops if self.overflows(op) and op.result in needed]
        self.suspects = needed & reachable(wrapping, users)
        self.flags: dict[Value, Value] = {}
        self.checked: set[Value] = set()
        """The flags that every path to this point has tested."""

    def edges(self, op: Op) -> list[tuple[Value, Value]]:
        return flows(op) if _is_control(op) else [(v, op.result) for v in self.inherited(op)]

    def of(self, value: Value) -> Value:
        flag = self.flags.get(value, TRUE)
        return TRUE if flag in self.checked else flag

    def all_of(self, builder: Builder, values: Iterable[Value]) -> Value:
        return conjunction(builder, [self.of(value) for value in values])

    def add_to(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        builder, own = Builder(region), []
        for op in ops:
            builder.location = op.location
            for value in self.demanded(op):
                if (flag := self.of(value)) is not TRUE and op.name != "is_nonnegative":
                    holds = self.condition(builder, op, value)
                    builder.emit("check", [holds], exception="OverflowError", message=self.message)
                    own += [flag] * (holds is flag)
                    self.checked.update(own[-1:])
            if _is_control(op):
                self._thread_through(builder, op)
            elif op.results and op.results[0] in self.suspects:
                self.flags[op.result] = self.computed(builder, op)
            self.keep(builder, op)
        self.checked.difference_update(own)

    def condition(self, builder: Builder, op: Op, operand: Value) -> Value:
        """The condition to check before `op` uses `operand`, which it needs exact."""
        return self.of(operand)

    def keep(self, builder: Builder, op: Op) -> None:
        builder.region.ops.append(op)

    def computed(self, builder: Builder, op: Op) -> Value:
        """The flag of the result."""
        if op.name == "select":
            return builder.value("select", [op.operands[0], *map(self.of, op.operands[1:])], BOOL)
        flags = [self.all_of(builder, self.inherited(op))]
        if self.overflows(op):
            flags.append(_fits(builder, op))
        return conjunction(builder, flags)

    def _thread_through(self, builder: Builder, op: Op) -> None:
        """Give each phi that may have overflowed a phi for its flag, after all the others."""
        target = op.target or op
        if op.name == "for" and op.body.arguments[0] in self.suspects:
            self.flags[op.body.arguments[0]] = self.all_of(builder, op.operands[0:3:2])
        if op.name in ("exit", "unwind"):
            receivers = target.results
        else:
            receivers = [] if op.name in ("if", "scope") else carried(target)
        op.operands += [self.of(v) for v in self._like(initial(op), receivers)]
        if receivers and op.regions:
            op.body.arguments += self._new(self._like(receivers, receivers))
        models = receivers if op.name == "for" else target.results
        op.results += self._new(self._like(op.results, models))
        for nested in op.regions:
            self.add_to(nested)

    def _like(self, values: list[Value], models: list[Value]) -> list[Value]:
        pairs = zip(values, models, strict=False)
        return [value for value, model in pairs if model in self.suspects]

    def _new(self, values: list[Value]) -> list[Value]:
        self.flags.update((value, Value(BOOL)) for value in values)
        return [self.flags[value] for value in values]


def _counters(ops: list[Op], users: dict[Value, list[Value]]) -> set[Value]:
    """Values that start within 32 bits and only change by 1, so take centuries to overflow."""
    casts = {op.result: op.operands[0].type for op in ops if op.name == "cast"}

    def is_within(value: Value, bits: int) -> bool:
        if isinstance(value, Constant):
            return int(value.value).bit_length() <= bits
        return casts.get(value, I64).bits <= bits

    steps = {
        op.result
        for op in ops
        if op.name in ("add", "sub") and op.result.type is I64
        if any(is_within(operand, 1) for operand in op.operands)
    }
    copies = {receiver for op in ops for _, receiver in flows(op)}
    copies.update(op.result for op in ops if op.name == "select")
    others = [v for v in users if not (v in steps or v in copies or is_within(v, 32))]
    return steps - reachable(others, users)


def _fits(builder: Builder, op: Op) -> Value:
    if op.name == "cast":
        return compare(builder, "le", op.operands[0], I64.bounds[1])
    if op.name in WRAPPING:
        return builder.value("fits", op.operands, BOOL, operation=op.name)
    pairs = zip(op.operands, (op.result.type.bounds[0], -1), strict=True)
    return builder.value("or", [compare(builder, "ne", *pair) for pair in pairs], BOOL)


class _IndexFlags(_Flags):
    message = "a signed integer overflowed while this index was computed"

    _COMPUTING = (*WRAPPING, "floordiv", "mod", "shr", "min", "max", "or", "xor", "cast", "select")

    def overflows(self, op: Op) -> bool:
        return _may_wrap(op) and "unbounded" not in op.attributes

    def inherited(self, op: Op) -> list[Value]:
        return op.operands if op.name in self._COMPUTING else []

    def demanded(self, op: Op) -> list[Value]:
        """An index into a list or a tuple, which has no `axis`, may have wrapped, as in Python."""
        is_array = op.name == "index" and op.attributes["axis"] is not None
        is_demanding = (is_array and not op.attributes.get("trusted")) or op.name == "no_overflow"
        return op.operands[:is_demanding]

    def edges(self, op: Op) -> list[tuple[Value, Value]]:
        counted = [(v, op.body.arguments[0]) for v in op.operands[0:3:2] if op.name == "for"]
        return super().edges(op) + counted

    def keep(self, builder: Builder, op: Op) -> None:
        if op.name != "no_overflow":
            super().keep(builder, op)


class _IntFlags(_Flags):
    message = "an int overflowed its 64 bits; to keep only the low ones, mask it or use `ox.u64`"

    def overflows(self, op: Op) -> bool:
        is_narrowing = op.name == "cast" and op.operands[0].type is U64
        is_possible = "unbounded" in op.attributes and (is_narrowing or _may_wrap(op))
        return is_possible and op.result not in self.counters

    def inherited(self, op: Op) -> list[Value]:
        if op.name == "select":
            return op.operands[1:]
        if "unbounded" not in op.attributes or op.name in ("cast", "floordiv", "mod"):
            return []
        if op.name == "and" and any(isinstance(v, Constant) and v.value >= 0 for v in op.operands):
            return []
        return op.operands[:1] if op.name == "shl" else op.operands

    def demanded(self, op: Op) -> list[Value]:
        if _is_control(op):
            return op.operands[: RANGE_OPERANDS * (op.name == "for")]
        # An offset follows from indices that were checked.
        if op.name in ("select", "offset"):
            return []
        if "unbounded" not in op.attributes or op.name == "floordiv":
            return [value for value in op.operands if value.type is I64]
        if op.name == "mod":
            divisor = op.operands[1]
            is_mask = isinstance(divisor, Constant) and abs(int(divisor.value)).bit_count() == 1
            return [] if is_mask else op.operands[::-1]
        return op.operands[1:] if op.name == "shl" else []

    def condition(self, builder: Builder, op: Op, operand: Value) -> Value:
        flag, last = self.of(operand), op.operands[-1]
        if op.name == "check":  # The message is made only if the check fails.
            return builder.value("or", [op.operands[0], flag], BOOL)
        if op.name != "mod" or "unbounded" not in op.attributes:
            return flag
        if isinstance(last, Constant) or operand is last:
            return flag
        below = builder.value("sub", [last, Constant(I64, 1)], I64)
        is_power_of_two = compare(builder, "eq", builder.value("and", [last, below], I64), 0)
        return builder.value("or", [flag, is_power_of_two], BOOL)

    def computed(self, builder: Builder, op: Op) -> Value:
        exact = super().computed(builder, op)
        if op.name == "and" and exact is not TRUE:
            for mask in op.operands:
                ends = conjunction(builder, [self.of(mask), compare(builder, "ge", mask, 0)])
                exact = builder.value("or", [exact, ends], BOOL)
        return exact

    def keep(self, builder: Builder, op: Op) -> None:
        op.attributes.pop("unbounded", None)
        if op.name == "is_nonnegative":
            (number,) = op.operands
            op.name, op.operands = "and", [self.of(number), compare(builder, "ge", number, 0)]
        super().keep(builder, op)
