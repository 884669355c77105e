"""Makes signed overflow on the way to an array index raise `OverflowError`.

Each value on such a way gets a bool that says whether it is exact. Only the index tests that, so
arithmetic whose result is never used as one still wraps. A mask or an unsigned type ends the way,
since those ask for the low bits.
"""

from collections import defaultdict

from oxide.ir.analysis.reachability import reachable
from oxide.ir.builder import Builder
from oxide.ir.dialects.control import carried, flows, initial
from oxide.ir.dialects.core import WRAPPING
from oxide.ir.nodes import Constant, Kernel, Op, Region, Value
from oxide.ir.passes.conditions import TRUE, compare, conjunction
from oxide.ir.types import BOOL

_COMPUTING = (*WRAPPING, "floordiv", "mod", "shr", "min", "max", "or", "xor", "cast", "select")
_MESSAGE = "a signed integer overflowed while this index was computed"


def check_index_overflow(kernel: Kernel) -> None:
    """Add the checks. This is part of a kernel's meaning, not an optimisation."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    users: dict[Value, list[Value]] = defaultdict(list)
    ops = list(kernel.body.walk())
    for op in ops:
        for source, receiver in _edges(op):
            if source.type.kind == receiver.type.kind == "signed":
                sources[receiver].append(source)
                users[source].append(receiver)
    needed = reachable([op.operands[0] for op in ops if _demands_exact(op)], sources)
    wrapping = [op.result for op in ops if _may_wrap(op) and op.result in needed]
    _Flags(needed & reachable(wrapping, users)).add_to(kernel.body)


def _demands_exact(op: Op) -> bool:
    """A list or a tuple has no axis, and takes a NumPy integer that has wrapped, as in Python."""
    if op.name == "index":
        return op.attributes["axis"] is not None and not op.attributes.get("trusted")
    return op.name == "no_overflow"


def _may_wrap(op: Op) -> bool:
    """A quotient does only for the least integer and -1."""
    if op.name != "floordiv":
        return op.name in WRAPPING
    divisor = op.operands[1]
    return not isinstance(divisor, Constant) or divisor.value == -1


def _edges(op: Op) -> list[tuple[Value, Value]]:
    if op.name in _COMPUTING:
        return [(operand, op.result) for operand in op.operands]
    if op.name == "for":
        return [*flows(op), *((op.operands[at], op.body.arguments[0]) for at in (0, 2))]
    return flows(op) if op.regions or op.target else []


class _Flags:
    def __init__(self, suspects: set[Value]) -> None:
        self.suspects = suspects
        self.flags: dict[Value, Value] = {}

    def of(self, value: Value) -> Value:
        return self.flags.get(value, TRUE)

    def add_to(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        builder = Builder(region)
        for op in ops:
            builder.location = op.location
            if _demands_exact(op) and (flag := self.of(op.operands[0])) is not TRUE:
                builder.emit("check", [flag], exception="OverflowError", message=_MESSAGE)
            elif op.name in _COMPUTING and op.result in self.suspects:
                self.flags[op.result] = self._computed(builder, op)
            elif op.regions or op.target:
                self._thread_through(builder, op)
            if op.name != "no_overflow":
                region.ops.append(op)

    def _computed(self, builder: Builder, op: Op) -> Value:
        flags = list(map(self.of, op.operands))
        if op.name == "select":
            return builder.value("select", [op.operands[0], *flags[1:]], BOOL)
        if op.name in WRAPPING:
            flags.append(builder.value("fits", op.operands, BOOL, operation=op.name))
        elif _may_wrap(op):
            pairs = zip(op.operands, (op.result.type.bounds[0], -1), strict=True)
            either = [compare(builder, "ne", operand, number) for operand, number in pairs]
            flags.append(builder.value("or", either, BOOL))
        return conjunction(builder, flags)

    def _thread_through(self, builder: Builder, op: Op) -> None:
        """Wherever a suspect is handed on, hand its flag on after all the other values."""
        target = op.target or op
        if op.name == "for" and op.body.arguments[0] in self.suspects:
            flags = [self.of(op.operands[0]), self.of(op.operands[2])]
            self.flags[op.body.arguments[0]] = conjunction(builder, flags)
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
