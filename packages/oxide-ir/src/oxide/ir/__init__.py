"""Oxide's intermediate representation: typed SSA with structured control flow.

`analysis`, and what `dialects` and `passes` hold beyond their `__all__`, may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from oxide.ir import dialects
from oxide.ir.builder import Builder
from oxide.ir.nodes import Constant, InvalidIRError, Kernel, Location, Op, Parameter, Region, Value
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

if TYPE_CHECKING:
    from oxide.ir import analysis, passes  # noqa: F401
    from oxide.ir.text import parse, to_text
else:

    def __getattr__(name: str) -> object:
        """Only compiling needs these, so a process that starts warm never imports them."""
        if name in ("parse", "to_text"):
            return getattr(importlib.import_module(f"{__name__}.text"), name)
        if name not in ("analysis", "passes"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]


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
