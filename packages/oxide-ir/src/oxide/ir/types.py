"""The types of IR values. There is one instance of each, so compare them with `is`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["bool", "signed", "unsigned", "float", "pointer"]


@dataclass(frozen=True, eq=False)
class Type:
    """A bool, an integer, a float, or a pointer into one memory space."""

    name: str
    kind: Kind
    bits: int

    @cached_property
    def size(self) -> int:
        """Bytes in memory."""
        return (self.bits + 7) // 8

    @cached_property
    def is_integer(self) -> bool:
        """Whether it is signed or unsigned. A bool is neither."""
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_float(self) -> bool:
        """Whether it is a float, of any width."""
        return self.kind == "float"

    @cached_property
    def is_pointer(self) -> bool:
        """Whether it is a pointer, into any memory space."""
        return self.kind == "pointer"

    @cached_property
    def is_narrow_float(self) -> bool:
        """Narrow floats are for storage: they are cast to `F32` for arithmetic."""
        return self.kind == "float" and self.bits < 32

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of a bool or an integer."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def holds(self, value: int) -> bool:
        """Whether this bool or integer type can represent `value`."""
        low, high = self.bounds
        return low <= value <= high

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (self.name,)


TYPES: dict[str, Type] = {}


def _named(name: str) -> Type:
    return TYPES[name]


def _define(name: str, kind: Kind, bits: int) -> Type:
    TYPES[name] = Type(name, kind, bits)
    return TYPES[name]


BOOL = _define("bool", "bool", 1)
I8, I16, I32, I64 = (_define(f"i{bits}", "signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (_define(f"u{bits}", "unsigned", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (_define(f"f{bits}", "float", bits) for bits in (16, 32, 64))
BF16 = _define("bf16", "float", 16)
F8E4M3 = _define("f8e4m3", "float", 8)
F8E5M2 = _define("f8e5m2", "float", 8)

GLOBAL = _define("ptr.global", "pointer", 64)
SHARED = _define("ptr.shared", "pointer", 64)
CLUSTER = _define("ptr.cluster", "pointer", 64)
"""Into the shared memory of any block of the cluster."""
LOCAL = _define("ptr.local", "pointer", 64)
CONSTANT = _define("ptr.constant", "pointer", 64)
GENERIC = _define("ptr.generic", "pointer", 64)
