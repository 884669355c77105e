"""Oxide's intermediate representation: typed SSA with structured control flow.

`analysis`, and what `dialects` and `passes` hold beyond their `__all__`, may change in any release.
"""

from oxide.ir import dialects, passes
from oxide.ir.builder import Builder
from oxide.ir.nodes import Constant, InvalidIRError, Kernel, Location, Op, Parameter, Region, Value
from oxide.ir.text import parse, to_text
from oxide.ir.types import (
    BF16,
    BOOL,
    CLUSTER,
    CONSTANT,
    F8E4M3,
    F8E5M2,
    F16,
    F32,
    F64,
    GENERIC,
    GLOBAL,
    I8,
    I16,
    I32,
    I64,
    LOCAL,
    SHARED,
    TYPES,
    U8,
    U16,
    U32,
    U64,
    Type,
)
from oxide.ir.verifier import verify

__all__ = [
    "BF16",
    "BOOL",
    "CLUSTER",
    "CONSTANT",
    "F8E4M3",
    "F8E5M2",
    "F16",
    "F32",
    "F64",
    "GENERIC",
    "GLOBAL",
    "I8",
    "I16",
    "I32",
    "I64",
    "LOCAL",
    "SHARED",
    "TYPES",
    "U8",
    "U16",
    "U32",
    "U64",
    "Builder",
    "Constant",
    "InvalidIRError",
    "Kernel",
    "Location",
    "Op",
    "Parameter",
    "Region",
    "Type",
    "Value",
    "dialects",
    "parse",
    "passes",
    "to_text",
    "verify",
]
