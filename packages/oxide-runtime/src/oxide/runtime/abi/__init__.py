"""The binary interface between compiled code and the runtime. It may change in any minor release.

The compiler's front and back ends import only this package and `errors` of the runtime. Bundles
hold code that was compiled against it, so a change needs a new version of their format. Records are
named tuples where possible, because defining a dataclass slows down every import.
"""

# ruff: noqa: F401
from oxide.runtime.abi.architectures import ARCHITECTURES, Architecture
from oxide.runtime.abi.dtypes import as_dtype, from_torch
from oxide.runtime.abi.image import (
    LOG_WORDS,
    MAX_THREADS,
    SMALL_GRID,
    Dim3,
    FaultSite,
    KernelImage,
    LaunchContract,
    PrintFormat,
    PrintLog,
    Tiling,
)
from oxide.runtime.abi.parameters import (
    LOGICAL_GEOMETRY,
    NARROW,
    VECTOR_BYTES,
    Access,
    ArrayParam,
    ArraySpec,
    Expression,
    HiddenParam,
    ListParam,
    ListSpec,
    Param,
    Quantity,
    ScalarParam,
    ShapeGuard,
    Slot,
    TensorMapParam,
    parameter_slots,
)
