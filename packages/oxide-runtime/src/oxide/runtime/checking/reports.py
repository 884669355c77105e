"""Turning the checker's report into an exception."""

import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oxide.runtime.abi import Dim3
from oxide.runtime.abi.checking import (
    BLOCK_SHIFT,
    CHANNEL_BITS,
    KIND_BITS,
    RANK_BITS,
    SITE_BITS,
    TAG_BITS,
    Channel,
    Instrumentation,
    Kind,
    Problem,
    SharedArray,
    SourceLine,
)
from oxide.runtime.abi.swizzling import swizzled
from oxide.runtime.checking.arguments import Argument, elements_at
from oxide.runtime.errors import RaceError
from oxide.runtime.launching.geometry import Geometry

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
    """Knows the names of one launch's threads, lines and elements."""

    kernel: str
    code: Instrumentation
    geometry: Geometry
    arguments: Sequence[Argument]

    def error(self, problem: int, earlier: int, later: int, address: int, block: int) -> Exception:
        """The exception that the fields of a `REPORT` stand for."""
        if problem == Problem.EXHAUSTED:
            return MemoryError(f"kernel {self.kernel} is too large a launch to check; try less")
        first, second = _Access.of(earlier), _Access.of(later)
        verbs = first.verb, second.verb
        match problem:
            case Problem.RACE:
                heading = f"data race on {self._element(address, block)}"
                hint = _cure(first, second)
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
                    verbs = "waits here", "waits here in another pass of a loop, or another call"
                    hint += ", in the same pass"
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
        """Blocks are numbered from 1, cluster by cluster."""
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


def _cure(first: _Access, second: _Access) -> str:
    if min(first.kind, second.kind) >= Kind.ATOMIC_READ:
        scope = _SCOPES[min(first.kind & 3, second.kind & 3)]
        return f'scope="{scope}" does not include both threads, so widen it'
    if first.channel:
        return f"{_HARDWARE[first.channel]} goes on until it is waited for"
    if second.channel:
        return "no barrier or wait comes between the two"
    if first.site == second.site:  # As in `counts[k] += 1`, which no barrier mends.
        return (
            f"if either may come first, use `ox.atomic`; otherwise\n    {_barrier(first, second)}"
        )
    return _barrier(first, second)


def _barrier(first: _Access, second: _Access) -> str:
    if first.block != second.block:
        return "blocks are ordered only by a grid or cluster barrier, or by release and acquire"
    if first.rank // 32 == second.rank // 32:
        return "the lanes of a warp need `ox.warp.sync()` or `ox.block.sync()` between the two"
    return "the threads need `ox.block.sync()` between the two"
