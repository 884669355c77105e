"""Address analysis: which accesses are a constant distance apart, and how each is aligned.

Unlike range analysis, it works modulo powers of two, so it sees through wrapping arithmetic and
through the 32-bit copies of values that narrowing makes.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.nodes import Constant, Kernel, Op, Parameter, Value

_MAX_TERMS = 8
_MAX_DEPTH = 32


class Congruence(NamedTuple):
    """A number that equals `sum(term * factor for ... in terms) + constant` modulo `2 ** bits`."""

    terms: frozenset[tuple[Hashable, int]] = frozenset()
    constant: int = 0
    bits: int = 64

    def plus(self, other: "Congruence", scale: int = 1) -> "Congruence":
        """`self + scale * other`."""
        terms = dict(self.terms)
        for term, factor in other.terms:
            terms[term] = terms.get(term, 0) + scale * factor
        kept = frozenset(pair for pair in terms.items() if pair[1])
        bits = min(self.bits, other.bits + max((scale & -scale).bit_length() - 1, 0))
        return Congruence(kept, self.constant + scale * other.constant, bits)

    def modulo(self, bits: int) -> "Congruence":
        return self if self.bits <= bits else self._replace(bits=bits)

    @property
    def is_unique(self) -> bool:
        """Whether at most one address within its array satisfies it."""
        arrays = (t for t, _ in self.terms if isinstance(t, Parameter) and t.type.is_pointer)
        return self.bits == 64 or any(
            2 * array.attributes.get("span", 2**64) <= 2**self.bits for array in arrays
        )


def _atom(term: Hashable) -> Congruence:
    return Congruence(frozenset([(term, 1)]))


class Addresses:
    """The congruence of each integer and pointer, computed on demand.

    With `is_optimistic`, it supposes that no index counts from the end. That only predicts.
    """

    def __init__(self, kernel: Kernel, *, is_optimistic: bool = False) -> None:
        ops = list(kernel.body.walk())
        self._is_optimistic = is_optimistic
        # A thread that keeps running after a failed check gets index 0.
        self._checks_hold = not any(op.attributes.get("what") == "every_thread" for op in ops)
        self._definitions = {result: op for op in ops for result in op.results}
        self._loops = {op.body.arguments[0]: op for op in ops if op.name == "for"}
        self._known: dict[Value, Congruence] = {}
        self._numbers: dict[Hashable, int] = {}
        self._divisors: dict[Hashable, int] = {
            p: p.attributes.get("align") or p.attributes.get("multiple_of", 1)
            for p in kernel.parameters
        }

    def of(self, value: Value, depth: int = _MAX_DEPTH) -> Congruence:
        if isinstance(value, Constant):
            return Congruence(constant=int(value.value))
        if value not in self._known:
            op = self._definitions.get(value)
            found = self._result(op, depth - 1) if op and depth else None
            self._known[value] = found if found and len(found.terms) <= _MAX_TERMS else _atom(value)
            if depth and (loop := self._loops.get(value)):
                start, _, step = (self.alignment(self.of(v, depth - 1)) for v in loop.operands[:3])
                self._divisors[value] = min(start, step)
        return self._known[value]

    def alignment(self, number: Congruence) -> int:
        """The largest power of two, up to `VECTOR_BYTES`, that is known to divide it."""
        terms = (factor * self._divisors.get(term, 1) for term, factor in number.terms)
        return math.gcd(VECTOR_BYTES, 1 << number.bits, number.constant, *terms)

    def _result(self, op: Op, depth: int) -> Congruence | None:
        if op.name == "index":
            is_same = (self._checks_hold or "trusted" in op.attributes) and not op.attributes[
                "wrap"
            ]
            return self.of(op.operands[0], depth) if is_same or self._is_optimistic else None
        if op.name == "cast" and op.operands[0].type.is_integer and op.result.type.is_integer:
            source, type = op.operands[0], op.result.type
            fits = all(map(type.holds, source.type.bounds))
            return self.of(source, depth).modulo(64 if fits else type.bits)
        if op.name not in ("add", "offset", "sub", "mul", "shl", "shr"):
            return None
        found = self._arithmetic(op, *(self.of(operand, depth) for operand in op.operands))
        is_exact = op.attributes.get("exact") or op.name == "shr"
        return found and found.modulo(64 if is_exact else op.result.type.bits)

    def _arithmetic(self, op: Op, left: Congruence, right: Congruence) -> Congruence | None:
        type, last = op.result.type, op.operands[1]
        number = int(last.value) if isinstance(last, Constant) else None
        if op.name in ("add", "offset", "sub"):
            return left.plus(right, -1 if op.name == "sub" else 1)
        if op.name == "mul" and number is not None:
            return Congruence().plus(left, number)
        # Narrowing repeats a product or a shift for each access, so each is named by its operands.
        if op.name == "mul":
            divisor = self.alignment(left) * self.alignment(right)
            return self._named((left[:2], right[:2]), divisor).modulo(min(left.bits, right.bits))
        if number is None or not 0 <= number < type.bits:
            return None
        if op.name == "shl":
            return Congruence().plus(left, 1 << number)
        if left.bits < type.bits:
            return None
        return self._named((type, left[:2], number), self.alignment(left) >> number or 1)

    def _named(self, name: Hashable, divisor: int) -> Congruence:
        term = self._numbers.setdefault(name, len(self._numbers))
        self._divisors[term] = divisor
        return _atom(term)
