"""The host's side of the race checker: a launch's arena, the memory to check, and the report.

The instrumented kernel does the checking, on the CPU. `abi.checking` has the shared records.
"""

import contextlib
import ctypes
import linecache
import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oxide.runtime import poison
from oxide.runtime.abi import (
    VECTOR_BYTES,
    ArrayParam,
    Dim3,
    KernelImage,
    ListParam,
    Param,
    parameter_slots,
)
from oxide.runtime.abi.architectures import swizzled
from oxide.runtime.abi.checking import (
    BLOCK_BITS,
    BLOCK_SHIFT,
    CHANNEL_BITS,
    KIND_BITS,
    RANK_BITS,
    SESSION,
    SITE_BITS,
    SPAN,
    TAG_BITS,
    Channel,
    Instrumentation,
    Kind,
    Problem,
    SharedArray,
    SourceLine,
)
from oxide.runtime.commands import Geometry
from oxide.runtime.errors import LaunchError, RaceError
from oxide.runtime.layout import Layout, address_of, group_by_span, layout_of, overlaps


class Argument(NamedTuple):
    """An array argument, as decoded from the parameter buffer."""

    param: ArrayParam
    address: int
    layout: Layout

    @property
    def low(self) -> int:
        return self.address + self.layout.low

    @property
    def high(self) -> int:
        return self.address + self.layout.high


def unpack(params: Sequence[Param], tensor_maps: int, data: memoryview) -> list[Argument]:
    """Return the non-empty arrays in a parameter buffer."""
    slots = parameter_slots(params, tensor_maps)
    offsets = [slot.offset for slot in slots if slot.kind in ("address", "scalar")]
    arguments = []
    for param, offset in zip(params, offsets, strict=True):
        if isinstance(param, ArrayParam):
            arguments.append(_argument(param, data[offset:]))
        elif isinstance(param, ListParam):
            _, table, count = struct.unpack_from("3Q", data, offset)
            size = 8 * (1 + 2 * param.spec.ndim)
            rows = (ctypes.string_at(table + at * size, size) for at in range(count))
            arguments += [_argument(param.member(at), row) for at, row in enumerate(rows)]
    return [argument for argument in arguments if argument.layout.size]


def _argument(param: ArrayParam, data: bytes | memoryview) -> Argument:
    ndim = param.spec.ndim
    address, *words = struct.unpack_from(f"Q{2 * ndim}q", data)
    layout = layout_of(param.spec.dtype, tuple(words[:ndim]), tuple(words[ndim:]))
    return Argument(param, address, layout)


class Span(NamedTuple):
    """The fields of a `SPAN`."""

    low: int
    high: int
    granule: int
    unwritten: NDArray[np.uint8] | None = None


def watched_spans(arguments: Sequence[Argument]) -> Iterator[Span]:
    """Yield each address range that the launch may write, or that has unwritten bytes."""
    for group in group_by_span(arguments, lambda each: (each.address, each.layout)):
        low, high = group[0].low, max(argument.high for argument in group)
        edges = [edge for argument in group for edge in _edges(argument, low)]
        granule = math.gcd(VECTOR_BYTES, *edges) * any(each.param.written for each in group)
        numbers = {
            part for each in group for part, _ in _parts(each.layout.dtype) if not part.names
        }
        mask = poison.unwritten_bytes(low, high, numbers)
        if mask is not None:
            yield Span(low, high, granule, np.pad(np.packbits(mask, bitorder="little"), (0, 8)))
        elif granule:
            yield Span(low, high, granule)


def _edges(argument: Argument, low: int) -> Iterator[int]:
    """Yield offsets and sizes whose GCD divides the start and end of every access to the array."""
    yield argument.address - low
    yield from argument.layout.strides
    for dtype, offset in _parts(argument.layout.dtype):
        yield from (offset, dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize)


def _parts(dtype: np.dtype[Any], offset: int = 0) -> Iterator[tuple[np.dtype[Any], int]]:
    """Yield a dtype and its fields at any depth, each with its offset in its own record."""
    yield dtype.base, offset
    for inner, start, *_ in (dtype.base.fields or {}).values():
        yield from _parts(inner, start)


def elements_at(arguments: Sequence[Argument], address: int) -> list[str]:
    """Return an expression such as `x[3, 4]` for each argument that holds the byte at `address`."""
    byte = layout_of(np.dtype(np.uint8), (), ())
    return [
        f"{argument.param.name}[{', '.join(map(str, _index(argument, address, byte))) or '()'}]"
        for argument in arguments
        if overlaps(argument.layout, byte, address - argument.address)
    ]


def _index(argument: Argument, address: int, byte: Layout) -> list[int]:
    """Find the index of an address by bisecting each axis in turn, which works for any strides."""
    dtype, strides = argument.layout.dtype, argument.layout.strides
    shape, offset, index = list(argument.layout.shape), address - argument.address, []
    for axis, stride in enumerate(strides):
        first = 0
        while (length := shape[axis]) > 1:
            shape[axis] = half = length // 2
            if not overlaps(layout_of(dtype, tuple(shape), strides), byte, offset):
                first, offset, shape[axis] = first + half, offset - half * stride, length - half
        index.append(first)
    return index


_SCOPES = ("block", "cluster", "device")
_HARDWARE = {
    Channel.ASYNC_COPY: "an asynchronous copy",
    Channel.TMA_STORE: "a TMA store",
    Channel.WGMMA: "a wgmma",
    Channel.TMA_LOAD: "a TMA load",
}


class _Access(NamedTuple):
    block: int
    channel: Channel
    rank: int
    site: int
    kind: int

    @classmethod
    def of(cls, word: int) -> "_Access":
        agent = word >> TAG_BITS
        channel = Channel(min(_low(agent >> RANK_BITS, CHANNEL_BITS), Channel.TMA_LOAD))
        site, kind = _low(word >> KIND_BITS, SITE_BITS), _low(word, KIND_BITS)
        return cls(agent >> BLOCK_SHIFT, channel, _low(agent, RANK_BITS), site, kind)

    @property
    def verb(self) -> str:
        if self.kind < Kind.ATOMIC_READ:
            return "writes it" if self.kind == Kind.WRITE else "reads it"
        return f"{'reads' if self.kind < Kind.ATOMIC_WRITE else 'writes'} it atomically"


def _low(word: int, bits: int) -> int:
    return word & (1 << bits) - 1


@dataclass(frozen=True)
class Reporter:
    """Words a report: it names one launch's threads, source lines and array elements."""

    kernel: str
    code: Instrumentation
    geometry: Geometry
    arguments: Sequence[Argument]

    def error(self, problem: int, earlier: int, later: int, address: int, block: int) -> Exception:
        """Return the exception for the fields of a `REPORT`."""
        if problem == Problem.EXHAUSTED:
            return MemoryError(f"kernel {self.kernel} is too large a launch to check; try less")
        first, second = _Access.of(earlier), _Access.of(later)
        verbs = first.verb, second.verb
        match problem:
            case Problem.RACE:
                heading = f"data race on {self._element(address, block)}"
                hint = _race_hint(first, second)
            case Problem.UNWRITTEN if not block:
                heading = f"read of unwritten memory, {self._element(address, block)}"
                hint = "`rt.empty` and `np.empty` leave any contents, so write it first"
            case Problem.UNWRITTEN:
                heading = f"read of unwritten shared memory, {self._element(address, block)}"
                hint = "shared memory starts with any contents, so write it first"
            case Problem.NO_PROXY_FENCE:
                heading = f"missing proxy fence for {self._element(address, block)}"
                hint = (
                    "the writer must call `ox.fence_async()` before the barrier between the two"
                    if block
                    else "TMA does not see plain writes to global memory until the next launch"
                )
            case Problem.DIVERGENT_BARRIER:
                heading, verbs = "divergent barrier", ("waits here", "waits here")
                who = "running threads of a block" if first.block == second.block else "blocks"
                hint = f"all {who} must meet at the same barrier"
                if first.site == second.site:
                    verbs = "waits here", "waits here in another loop iteration, or another call"
                    hint += ", in the same iteration"
            case Problem.UNKNOWN_PHASE:
                heading = f"race on the phase of the mbarrier {self._element(address, block)}"
                does = "waits for" if second.kind == Kind.READ else "counts towards"
                verbs = "ends a phase", f"{does} the next"
                hint = "the second may come first, unless it follows a wait for the first's phase"
            case Problem.UNFINISHED_REGISTERS:
                heading = "accumulator read while a wgmma is pending"
                hint = "call its `wait()`, with none pending, between the two"
            case Problem.PRECEDES_BLOCK:
                heading = f"block {self._block(second.block)} may not have started"
                verbs = "uses its shared memory", "is its first"
                hint = "call `ox.cluster.sync()` before the first use of another block's memory"
            case _:
                heading = f"block {self._block(second.block)} may end with work in flight"
                does = "needs that block" if first.channel else "uses its shared memory"
                verbs = does, "is its last"
                hint = "wait for that before the block ends"
                if first.block != second.block:
                    hint += ", as a final `ox.cluster.sync()` does for an arrival or an access"
        lines = [f"{heading}, in kernel {self.kernel}"]
        for access, verb in zip((first, second), verbs, strict=True):
            lines += self._describe(access, verb) if access.block else []
        return RaceError("\n".join([*lines, f"  hint: {hint}"]))

    def _describe(self, access: _Access, verb: str) -> list[str]:
        thread = _position(access.rank, self.geometry.block)
        who = f"block {self._block(access.block)}, thread {thread}"
        if access.channel:
            who = f"{_HARDWARE[access.channel]} started by {who}"
        if access.kind == Kind.END:
            return [f"  {who} {verb}"]
        place, *callers = self.code.sites[access.site]
        source = linecache.getline(place.file, place.line).strip()
        return [
            f"  {who} {verb}",
            f"    at {_where(place)}",
            *([f"      {source}"] if source else []),
            *(f"    called from {_where(caller)}" for caller in callers),
        ]

    def _block(self, number: int) -> Dim3:
        """Return a block's position in the grid. Blocks are numbered from 1, cluster by cluster."""
        grid, cluster = np.array(self.geometry.grid), self.geometry.cluster
        which, within = divmod(number - 1, math.prod(cluster))
        corner = np.multiply(_position(which, tuple(grid // cluster)), cluster)
        x, y, z = (corner + _position(within, cluster)).tolist()
        return x, y, z

    def _element(self, address: int, block: int) -> str:
        if not block:
            names = elements_at(self.arguments, address) or ["the grid's barrier"]
            return ", which is also ".join(names)
        array = max(
            (array for array in self.code.shared_arrays if array.offset <= address),
            key=lambda array: array.offset,
        )
        index = ", ".join(map(str, _shared_index(array, address - array.offset))) or "()"
        made_at = f"{array.made_at.file}:{array.made_at.line}"
        return f"{array.name}[{index}] (made at {made_at}) of block {self._block(block)}"


def _where(place: SourceLine) -> str:
    return f"{place.file}:{place.line} in {place.function}"


def _position(flat: int, lengths: Sequence[int]) -> Dim3:
    z, y, x = map(int, np.unravel_index(flat, lengths[::-1]))
    return x, y, z


def _shared_index(array: SharedArray, offset: int) -> list[int]:
    if array.shape is None:
        return [offset // array.itemsize]
    if array.tile_order is not None:
        offset = swizzled(offset, array.shape[-1] * array.itemsize)
    index = list(map(int, np.unravel_index(offset // array.itemsize, array.shape)))
    if array.tile_order is None:
        return index
    tile, panel, line, within = index
    along = panel * array.shape[-1] + within
    return [tile, line, along] if array.tile_order == "C" else [tile, along, line]


def _race_hint(first: _Access, second: _Access) -> str:
    if min(first.kind, second.kind) >= Kind.ATOMIC_READ:
        scope = _SCOPES[min(first.kind & 3, second.kind & 3)]
        return f'scope="{scope}" does not include both threads, so widen it'
    if first.channel:
        return f"{_HARDWARE[first.channel]} goes on until it is waited for"
    if second.channel:
        return "no barrier or wait comes between the two"
    if first.site == second.site:  # As in `counts[k] += 1`, which no barrier fixes.
        otherwise = _barrier_hint(first, second)
        return f"if either may come first, use `ox.atomic`; otherwise\n    {otherwise}"
    return _barrier_hint(first, second)


def _barrier_hint(first: _Access, second: _Access) -> str:
    if first.block != second.block:
        return "blocks are ordered only by a grid or cluster barrier, or by release and acquire"
    if first.rank // 32 == second.rank // 32:
        return "the lanes of a warp need `ox.warp.sync()` or `ox.block.sync()` between the two"
    return "the threads need `ox.block.sync()` between the two"


_MAX_BLOCKS = (1 << BLOCK_BITS) - 1
_MAX_ARENA_BYTES = 1 << 35
"""The kernel links its records by 32-bit offsets in 8-byte words."""
_MIN_ARENA_BYTES = 1 << 28
_RESERVE_SHARE = 8


class Session:
    """The arena of one checked launch: virtual memory that is committed only as it is touched.

    It starts with a `SESSION`, at `address`. Raises `LaunchError` if the grid has more blocks than
    the checker can tell apart, and `MemoryError` if the process has no address space left.
    """

    def __init__(
        self, image: KernelImage, geometry: Geometry, parameters: memoryview, flag: NDArray[Any]
    ) -> None:
        code, blocks = image.instrumentation, math.prod(geometry.grid)
        assert code is not None
        if blocks > _MAX_BLOCKS:
            raise LaunchError(f"the grid has {blocks} blocks; the checker's limit is {_MAX_BLOCKS}")
        arguments = unpack(image.params, len(image.tensor_maps), parameters)
        self._reporter = Reporter(image.name, code, geometry, arguments)
        spans = [*watched_spans(arguments)]
        if image.contract.grid_barrier:
            words = flag["grid_barrier"]
            spans.append(Span(address_of(words), address_of(words) + words.nbytes, words.itemsize))
        self._bitmaps = [span.unwritten for span in spans]
        places = [0 if bits is None else address_of(bits) for bits in self._bitmaps]
        self._spans = np.array([(*s[:3], at) for s, at in zip(spans, places, strict=True)], SPAN)

        memory = np.frombuffer(_reserve(), np.uint8)
        self.address = address_of(memory)
        record: Any = memory[: SESSION.itemsize].view(SESSION)[0]
        record["limit"] = self.address + len(memory) - len(memory) // _RESERVE_SHARE
        record["spans"], record["span_count"] = address_of(self._spans), len(spans)
        record["shared_granule"], record["scopes"] = code.shared_granule, code.scopes
        record["has_acquire_fence"] = code.has_acquire_fence
        self._report = record["report"]

    def raise_report(self) -> None:
        """Raise what the checker has found, if anything."""
        if self._report["problem"]:
            # A traceback keeps this object, and should not keep the memory too.
            report, self._report = self._report.item(), None
            raise self._reporter.error(*report)


def _reserve() -> mmap.mmap:
    options = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    size = _MAX_ARENA_BYTES
    while size >= _MIN_ARENA_BYTES:
        try:
            memory = mmap.mmap(-1, size, **options)
        except OSError:
            size //= 2
            continue
        # Page faults on small pages would take longer than the checking.
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory
    raise MemoryError(f"the checker cannot reserve {_MIN_ARENA_BYTES:,} bytes of address space")
