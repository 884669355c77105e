"""A compiled kernel, with all that a launch needs to know about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from oxide.runtime.abi.parameters import HiddenParam, Param, TensorMapParam

if TYPE_CHECKING:
    from oxide.runtime.abi.checking import Instrumentation

Dim3 = tuple[int, int, int]

MAX_THREADS = 1024
"""In one block. A launch with more is refused, and compiled code relies on that."""

SMALL_GRID = 2**21 - 1
"""With at most this many blocks, a thread's index in the grid fits 32 signed bits."""


class Tiling(NamedTuple):
    """How coarsened code is launched. The caller's geometry counts *logical* threads, and each
    *physical* thread runs a tile of them. The physical grid is the least that covers them all."""

    tile: Dim3
    block: Dim3
    """The physical block."""


class LaunchContract(NamedTuple):
    """What a launch, with its logical geometry, must satisfy for the compiled code to be right."""

    block: Dim3 | None = None
    """The only block shape allowed, if the kernel declares one."""
    cluster: Dim3 | None = None
    """The only cluster shape allowed, if the kernel declares one."""
    index_dims: int = 3
    """The grid and block must be 1 in further axes, or threads would share an owned index."""
    max_blocks: int | None = None
    """The most blocks that the grid may have, if the code's arithmetic relies on a limit."""
    shared_bytes: int = 0
    """The kernel's static shared memory. The launch's dynamic `shared_bytes` come after it."""
    cooperative: bool = False
    """Blocks wait for one another, so all of them must be resident at once."""
    early_start: bool = False
    """Programmatic dependent launch: the kernel may start before the stream's previous one ends."""
    grid_barrier: bool = False
    """The code uses the fault flag's `grid_barrier`, which must be zero and not shared."""
    tiling: Tiling | None = None
    """Present if the code is coarsened."""


def has_own_methods(cls: type) -> bool:
    """Whether an exception class overrides `__new__`, `__init__` or `__str__` of the builtins."""
    return any(
        base.__module__ != "builtins"
        and not {"__new__", "__init__", "__str__"}.isdisjoint(vars(base))
        for base in cls.__mro__
    )


@dataclass(frozen=True)
class ReportedArgument:
    """An argument of an exception that is built from run-time values in the fault record."""

    positions: range
    """The indices of those values in the record."""
    template: str | None = None
    """For a string, how to format them. Otherwise the argument is the one value."""
    is_python: bool = False
    """That value is a Python number, not a NumPy scalar."""


class FaultSite(NamedTuple):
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
    arguments: tuple[tuple[str | None, Any], ...] | None = None
    """For an `exception` that `has_own_methods`: its constructor's arguments, used in place of
    `message`. Each pairs a keyword or `None` with a constant, a `ReportedArgument` or a tuple."""


LOG_WORDS = 1 << 20

PRINT_THRESHOLD, PRINT_EDGE_ITEMS = 1000, 3
"""As by NumPy's defaults: an array of more elements shows so many at each end of a long axis."""


class PrintFormat(NamedTuple):
    """The text of one `print`, or of an array in one."""

    template: str
    """For `str.format`, with one positional field for each of `values`."""
    values: tuple[type, ...]
    """The class of each number, Python's or NumPy's. A complex one takes two words. `str`
    stands for an array's text, and its word is the position of that array's earlier entry."""
    to_stderr: bool = False
    array: np.dtype[Any] | None = None
    """For an array's entry, its dtype. `values` are then its lengths, which are followed by the
    elements that are shown, packed in C order. The array is the template's one field."""


class PrintLog(NamedTuple):
    """How a kernel's `print` calls reach the host, which formats them.

    The log is an array of 64-bit words that the launch passes as an extra argument. Word 0 counts
    the words reserved so far. A thread reserves room with an atomic add and, if the log is not
    full, writes the 1-based index of its format and then one word for each real number.
    """

    position: int
    formats: tuple[PrintFormat, ...]


@dataclass(frozen=True, eq=False)
class KernelImage:
    """One specialisation of a kernel, compiled for one target."""

    name: str
    """The Python function's name, for messages."""
    symbol: str
    """The entry point in `code`."""
    format: Literal["ptx", "cubin", "object"]
    """PTX text, a GPU's linked machine code, or a native object file for the CPU device."""
    code: bytes
    params: tuple[Param, ...]
    tensor_maps: tuple[TensorMapParam, ...]
    contract: LaunchContract
    sites: tuple[FaultSite, ...]
    key: int
    """A 64-bit id, which the code writes to the fault record to identify itself."""
    hidden: tuple[HiddenParam, ...] = ()
    """They follow `params`. With a `tiling`, they end with `LOGICAL_GEOMETRY`."""
    print_log: PrintLog | None = None
    """Present if the kernel prints. The runtime then supplies the log, which is one of `params`."""
    instrumentation: "Instrumentation | None" = None
    """Present if the code was compiled for the checker."""
    explain: Callable[[str], Exception | None] | None = None
    """Present if the code has inline PTX. Turns the driver's JIT log into an error at that PTX."""

    @property
    def params_without_log(self) -> list[Param]:
        """All of `params` but the print log, which the launch supplies."""
        log = self.print_log
        return [p for at, p in enumerate(self.params) if log is None or at != log.position]
