"""A compiled kernel, with all that a launch needs to know about it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from oxide.runtime.abi.parameters import Param, TensorMapParam
from oxide.runtime.abi.print_log import PrintLog

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class LaunchContract:
    """What a launch must satisfy for the compiled code to be right."""

    block: Dim3 | None = None
    """The only block shape allowed, if the kernel declares one."""
    cluster: Dim3 | None = None
    """The only cluster shape allowed, if the kernel declares one."""
    index_dims: int = 3
    """The grid and block must be 1 beyond this many axes, or an owned index would repeat."""
    shared_bytes: int = 0
    """Shared memory that the code lays out itself. The launch's `shared_bytes` come after it."""
    cooperative: bool = False
    """Blocks wait for one another, so all of them must be resident at once."""
    early_start: bool = False
    """The code waits for the stream's previous kernel itself, so it may start before that ends."""
    grid_barrier: bool = False
    """The code uses the claim's `grid_barrier`, which must be zero and this launch's alone."""


@dataclass(frozen=True)
class FaultSite:
    """A place where a thread can raise or wait."""

    file: str
    line: int
    function: str
    exception: type[BaseException] | None = None
    """What a fault here raises; `None` where threads only wait."""
    message: str = ""
    """A `str.format` template with one positional field for each of `values`."""
    values: tuple[np.dtype[Any], ...] = ()
    """How to read the low bytes of each value in the fault record."""


@dataclass(frozen=True, eq=False)
class KernelImage:
    """One specialisation of a kernel, compiled for one target."""

    name: str
    """The Python function's name, for messages."""
    symbol: str
    """The entry point in `code`."""
    format: Literal["ptx", "object"]
    """PTX text, or a native object file for the CPU device."""
    code: bytes
    params: tuple[Param, ...]
    tensor_maps: tuple[TensorMapParam, ...]
    contract: LaunchContract
    sites: tuple[FaultSite, ...]
    key: int
    """The 64 bits by which the code names itself in a fault record."""
    print_log: PrintLog | None = None
    """Present if the kernel prints. The launch itself supplies that one of `params`."""
