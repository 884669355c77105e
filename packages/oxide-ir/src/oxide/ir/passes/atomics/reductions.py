"""The arithmetic of partial results, which is that of the atomics that they stand for."""

from typing import NamedTuple

from oxide.ir.builder import Builder, compare
from oxide.ir.nodes import Constant, Parameter, Region, Value
from oxide.ir.types import BF16, F16, F32, F64, I16, I32, I64, SHARED, U32, U64, Type

OPERATIONS = ("add", "min", "max", "nanmin", "nanmax", "and", "or", "xor")

_SIGNED = {16: I16, 32: I32, 64: I64}
_NANS_OF_EACH_SIGN = {F16: 2**10 - 1, BF16: 2**7 - 1, F32: 2**23 - 1, F64: 2**52 - 1}


class Reduction(NamedTuple):
    """One kind of atomic on one array. Its updates commute, but for the rounding of a float sum."""

    array: Parameter
    operation: str
    type: Type
    scope: str

    @property
    def partial_type(self) -> Type:
        """Narrow floats are summed in f32. A float's minimum or maximum is that of an integer key,
        for which shared memory has an instruction."""
        if self._has_keys:
            return _SIGNED[max(self.type.bits, 32)]
        return F32 if self.type.is_narrow_float else self.type

    @property
    def _partial_operation(self) -> str:
        return self.operation.removeprefix("nan")

    @property
    def _has_keys(self) -> bool:
        return self.type.is_float and self.operation != "add"

    @property
    def identity(self) -> Constant:
        type = self.partial_type
        if type.is_float:
            return Constant(type, -0.0)
        low, high = type.bounds
        identities = {"min": high, "max": low, "and": low | high}
        return Constant(type, identities.get(self._partial_operation, 0))

    def accumulate(self, builder: Builder, partial: Value, operand: Value) -> Value:
        """The partial result after one more atomic."""
        if self._has_keys:
            bits = builder.value("bitcast", [operand], _SIGNED[self.type.bits])
            operand = apply(builder, "add", _ordinal(builder, bits), self._rotation)
        return self.combine(builder, partial, cast(builder, operand, self.partial_type))

    @property
    def _rotation(self) -> int:
        """There are NaNs at both ends of the ordinals. This wraps them all round to the winning
        end, or to the losing end if they are to be skipped."""
        return _NANS_OF_EACH_SIGN[self.type] * (1 if self.operation in ("min", "nanmax") else -1)

    def combine(self, builder: Builder, left: Value, right: Value) -> Value:
        flushes = (self.operation, self.type) == ("add", F32)
        return apply(builder, "gpu.add_ftz" if flushes else self._partial_operation, left, right)

    def differs_from_identity(self, builder: Builder, partial: Value) -> Value:
        """True only if some thread ran an atomic, and so has checked its address."""
        if not partial.type.is_float:
            return compare(builder, "ne", partial, self.identity)
        bits = builder.value("bitcast", [partial], _SIGNED[partial.type.bits])
        return compare(builder, "ne", bits, bits.type.bounds[0])

    def update_array(self, builder: Builder, offset: Value, partial: Value) -> None:
        if self._has_keys:
            key = cast(builder, partial, _SIGNED[self.type.bits])
            bits = _ordinal(builder, apply(builder, "sub", key, self._rotation))
            partial = builder.value("bitcast", [bits], self.type)
        pointer = builder.value("offset", [self.array, offset], self.array.type)
        self._atomic(builder, pointer, cast(builder, partial, self.type), self.scope)

    def update_shared(self, builder: Builder, pointer: Value, partial: Value) -> None:
        if self.operation != "add" or partial.type not in (I64, U64):
            self._atomic(builder, pointer, partial, "block")
            return
        # In shared memory a 64-bit atomic is a compare-and-swap loop, and two words need none.
        low, high = split_words(builder, partial)
        total = apply(builder, "add", self._atomic(builder, pointer, low, "block"), low)
        high = apply(builder, "add", high, cast(builder, compare(builder, "lt", total, low), U32))
        with builder.inside(when(builder, compare(builder, "ne", high, 0))):
            pointer = builder.value("offset", [pointer, Constant(I64, U32.size)], SHARED)
            self._atomic(builder, pointer, high, "block")

    def _atomic(self, builder: Builder, pointer: Value, operand: Value, scope: str) -> Value:
        operation = self.operation if operand.type.is_float else self._partial_operation
        attributes = {"operation": operation, "order": "relaxed", "scope": scope}
        return builder.value("gpu.atomic", [pointer, operand], operand.type, **attributes)


def _ordinal(builder: Builder, bits: Value) -> Value:
    """A signed integer that sorts as the float with these bits does. It is its own inverse."""
    sign = apply(builder, "shr", bits, bits.type.bits - 1)
    return apply(builder, "xor", bits, apply(builder, "and", sign, bits.type.bounds[1]))


def apply(builder: Builder, name: str, left: Value, right: Value | int) -> Value:
    """Emit a binary operation. A Python `int` on the right becomes a constant of `left`'s type."""
    operand = Constant(left.type, right) if isinstance(right, int) else right
    return builder.value(name, [left, operand], left.type)


def cast(builder: Builder, value: Value, type: Type) -> Value:
    return value if value.type is type else builder.value("cast", [value], type)


def when(builder: Builder, condition: Value) -> Region:
    """Emit an `if`, and give the region that runs if `condition` is true."""
    return builder.emit("if", [condition], regions=[Region(), Region()]).regions[0]


def split_words(builder: Builder, value: Value) -> list[Value]:
    """The bits of a 32- or 64-bit number as `u32`s, the low word first."""
    if value.type.bits == 32:
        return [builder.value("bitcast", [value], U32)]
    bits = builder.value("bitcast", [value], U64)
    return [cast(builder, part, U32) for part in (bits, apply(builder, "shr", bits, 32))]


def join_words(builder: Builder, words: list[Value], type: Type) -> Value:
    """The inverse of `split_words`."""
    bits = words[0]
    if type.bits == 64:
        low, high = (cast(builder, word, U64) for word in words)
        bits = apply(builder, "or", low, apply(builder, "shl", high, 32))
    return builder.value("bitcast", [bits], type)
