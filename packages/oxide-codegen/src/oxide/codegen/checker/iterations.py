"""Identifies a barrier's dynamic instance, to report threads that meet in different iterations.

An instance is a hash of the iteration of each enclosing loop, the chain of recursive calls, and the
copy of an unrolled loop's body. Each thread keeps a stack of hashes, one for each level. Only loops
around a barrier count, so threads may run other loops any number of times.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from oxide import ir
from oxide.codegen.cpu.lowering import CpuLowering
from oxide.codegen.llvm.writer import Operand
from oxide.ir.dialects import DEFINITIONS

ITERATION_HASH = "iteration_hash"
"""The pseudo-routine through which a model asks for the hash. The lowering computes it inline."""

_MULTIPLIER = 0x2545F4914F6CDD1D
_NESTING = ("for", "loop", "recursion")


def _needs_hash(op: ir.Op) -> bool:
    return op.name == "gpu.barrier" or op.attributes.get("routine") == ITERATION_HASH


class IterationHashes:
    """Emits the code that maintains one kernel's hashes."""

    def __init__(self, lowering: CpuLowering, sites: Mapping[ir.Op, int]) -> None:
        self._lowering, self._out, self._sites = lowering, lowering.out, sites
        self._levels: dict[ir.Op, int] = {}
        """How many hashed loops and recursions enclose each operation."""
        self._bodies: dict[ir.Region, ir.Op] = {}
        self._recursive: set[ir.Op] = set()
        self._copies: dict[ir.Op, int] = {}
        self._calls: dict[ir.Op, int] = {}
        body = lowering.plan.kernel.body
        if any(map(_needs_hash, body.walk())):
            self._find_levels(body, 0, is_recursive=False)
            self._number_copies(body, Counter(), defaultdict(list))
        calls = sum(op.attributes["depth"] for op in self._levels if op.name == "recursion")
        self._size = (max(self._levels.values(), default=0) + 2) * (calls + 1)

    def _find_levels(self, region: ir.Region, level: int, is_recursive: bool) -> bool:
        """Fill in `_levels`, and return whether anything in `region` needs a hash."""
        is_needed = False
        for op in region.ops:
            inner = level + (op.name in _NESTING), is_recursive or op.name == "recursion"
            found = [self._find_levels(nested, *inner) for nested in op.regions]
            if any(found) or _needs_hash(op) or op.name == "recurse":
                is_needed, self._levels[op] = True, level
                if is_recursive:
                    self._recursive.add(op)
                if op.name in ("for", "loop"):
                    self._bodies[op.body] = op
        return is_needed

    def _number_copies(
        self, region: ir.Region, seen: Counter[int], jumps: dict[ir.Op, list[Counter[int]]]
    ) -> list[Counter[int]]:
        """Number the unrolled copies of each site by the most copies that can precede them on any
        path, so that copies in the two arms of a branch get the same number.

        Returns the counts at the region's end, or an empty list if that is unreachable.
        """
        for op in region.ops:
            if _needs_hash(op):
                self._copies[op] = seen[self._sites[op]]
                seen = seen + Counter([self._sites[op]])
            elif DEFINITIONS[op.name].terminator:
                if op.target is not None:
                    jumps[op.target].append(seen)
                return []
            elif op.regions:
                ends = [end for r in op.regions for end in self._number_copies(r, seen, jumps)]
                for end in [*ends, *jumps.pop(op, ())]:
                    seen = seen if end is seen else seen | end  # The larger of each count.
        return [seen]

    def begin_thread(self) -> None:
        if self._levels:
            self._stack = self._lowering.local_memory(8 * self._size, 8)
            self._base = self._out.alloca(8, 8)
            self._out.do(f"store i64 0, {self._stack}")

    def enter(self, op: ir.Op) -> None:
        """Emit the code that runs before a loop or a recursion."""
        if op in self._levels:
            if op.name == "recursion" and op not in self._recursive:
                self._out.do(f"store i64 0, {self._base}")
            self._out.do(f"store {self._hash(op, 0)}, {self._place(op, 1)}")

    def begin_iteration(self, region: ir.Region) -> None:
        if (loop := self._bodies.get(region)) is not None:
            self._add(self._place(loop, 1), 1)

    def begin_call(self, call: ir.Op) -> None:
        if call in self._levels:
            number = self._calls.setdefault(call, len(self._calls) + 1)
            self._out.do(f"store {self._hash(call, number)}, {self._place(call, 1)}")
            self._add(self._base, self._depth_of(call))

    def end_call(self, call: ir.Op) -> None:
        if call in self._levels:
            self._add(self._base, -self._depth_of(call))

    def at(self, op: ir.Op) -> Operand:
        """Emit the hash at `op`, which threads at one site share if in the same iteration."""
        return self._hash(op, self._copies.get(op, 0))

    def _depth_of(self, call: ir.Op) -> int:
        assert call.target is not None
        return self._levels[call] - self._levels[call.target]

    def _hash(self, op: ir.Op, salt: int) -> Operand:
        out = self._out
        word = out.binary("add", out.value("i64", f"load i64, {self._place(op, 0)}"), salt << 40)
        word = out.binary("mul", out.binary("add", word, 1), _MULTIPLIER)
        return out.binary("xor", word, out.binary("lshr", word, 32))

    def _place(self, op: ir.Op, further: int) -> Operand:
        out, level = self._out, self._levels[op] + further
        if op not in self._recursive:
            return out.offset(self._stack, 8 * level)
        position = out.binary("add", out.value("i64", f"load i64, {self._base}"), level)
        # A jump out of an inner recursion leaves the base too high.
        inside = out.binary("urem", position, self._size)
        return out.offset(self._stack, out.binary("mul", inside, 8))

    def _add(self, place: Operand, amount: int) -> None:
        total = self._out.binary("add", self._out.value("i64", f"load i64, {place}"), amount)
        self._out.do(f"store {total}, {place}")
