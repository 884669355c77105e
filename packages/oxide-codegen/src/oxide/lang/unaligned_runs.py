"""Copies of contiguous runs of elements between shared and global memory, in 16-byte chunks.

A run has the same address modulo 16 on both sides, and 16 bytes of padding from the next. A load
takes every aligned chunk that overlaps it, since such a chunk cannot leave the run's page or its
allocation. A store takes the whole chunks, and then the elements at each end.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    asm,
    load_adjacent,
    naturally_aligned,
    store_adjacent,
    unchecked,
)
from oxide.lang.dtypes import f32, i64, u32
from oxide.lang.groups.ranks import WARP_SIZE
from oxide.lang.hardware import target
from oxide.lang.maths import mulhi, rsqrt
from oxide.runtime.abi.architectures import CHUNK_BYTES

LIMIT = 2**18
"""More bytes than any chip has of shared memory, and so few that no offset overflows 32 bits."""
CHUNK = u32(CHUNK_BYTES)
_UNROLL, _MAX_TEAM = 4, 16


class Runs(NamedTuple):
    """`total` runs of `nbytes`, `pitch` bytes apart in shared memory and `stride` in global."""

    total: u32
    nbytes: u32
    pitch: u32
    stride: int


class Team(NamedTuple):
    """The adjacent threads that share a run. Any others are in a team that gets none."""

    size: u32
    teams: u32
    number: u32
    lane: u32
    goes_along: Any
    """The runs are long, so the inner loop goes along one, and not from one to the next."""

    @staticmethod
    def of(runs: Runs, threads: u32, rank: u32) -> "Team":
        chunks, warp = (runs.nbytes + u32(2 * CHUNK_BYTES - 2)) // CHUNK, u32(WARP_SIZE)
        goes_along = chunks >= _UNROLL * min(threads, warp) - warp // u32(2)
        turns = (chunks + u32(_MAX_TEAM - 1)) // u32(_MAX_TEAM)
        size = _quotient(chunks + turns - u32(1), turns)
        if goes_along:
            size = threads if runs.total * warp < threads * u32(2) else warp
        size = max(min(size, threads), u32(1))
        teams, number = _quotient(threads, size), _quotient(rank, size)
        takes_part = (rank < threads) & (number < teams)
        lane = rank - number * size
        return Team(size, teams, number if takes_part else u32(LIMIT), lane, goes_along)


class _Chunk(NamedTuple):
    """The offsets of its run, itself and the run's end in shared memory, and its global one."""

    run: u32
    at: u32
    end: u32
    far: i64


class RunCopy(NamedTuple):
    """The first of the `runs` starts `start` bytes into `memory`, and at the element `first`."""

    memory: Any
    start: u32
    first: Any
    runs: Runs

    def load(self, team: Team) -> None:
        for chunks in self._chunks(team, whole=False):
            if not target.is_gpu:
                for chunk in unroll(chunks):
                    self._load_elements(chunk)
            elif target.has("async_copy"):
                text = f"@$2 cp.async.cg.shared.global.L2::128B [$0], [$1], {CHUNK_BYTES};"
                for chunk in unroll(chunks):
                    asm(text, *self._places(chunk), chunk.at < chunk.end, version="7.4")
            else:
                self._move(chunks, to_shared=True)

    def store(self, team: Team, threads: u32, rank: u32) -> None:
        for chunks in self._chunks(team, whole=True):
            self._move(chunks, to_shared=False)
        is_ragged = (self.start | self.runs.nbytes | self.runs.pitch) % CHUNK != 0
        while self.first.itemsize < CHUNK_BYTES and is_ragged & (rank < u32(2) * self.runs.total):
            self._store_end(rank // u32(2), rank % u32(2) == 1)
            rank += threads

    def _store_end(self, number: u32, is_last: Any) -> None:
        """The elements of a run before its first whole chunk, or those after its last."""
        start, size = self.start + number * self.runs.pitch, self.first.itemsize
        end = start + self.runs.nbytes
        head = min((start + CHUNK - u32(1)) // CHUNK * CHUNK, end)
        at, stop = (max(end // CHUNK * CHUNK, head), end) if is_last else (start, head)
        far = unchecked(self.first, i64(number) * self.runs.stride + i64(at - start))
        offsets = range(0, CHUNK_BYTES - size, size)
        values = [self._near(at + n if at + n < stop else start)[()] for n in offsets]
        for n, value in unroll(zip(offsets, values, strict=True)):
            if at + n < stop:
                unchecked(far, n)[()] = value

    def _near(self, offset: u32) -> Any:
        return element_at(self.memory, offset, self.first.dtype)

    def _places(self, chunk: _Chunk) -> tuple[Any, Any]:
        return self._near(chunk.at), unchecked(self.first, chunk.far)

    def _load_elements(self, chunk: _Chunk) -> None:
        """For the model, in which what lies around a run may not be touched."""
        last = min(chunk.at + CHUNK, chunk.end) if chunk.at < chunk.end else u32(0)
        for at in range(max(chunk.at, chunk.run), last, self.first.itemsize):
            far = chunk.far + int(at) - int(chunk.at)
            self._near(u32(at))[()] = unchecked(self.first, far)[()]

    def _move(self, chunks: Sequence[_Chunk], to_shared: bool) -> None:
        """Through registers, with all the loads first."""
        count, places = CHUNK_BYTES // 4, [*map(self._places, chunks)]
        loaded = [
            load_adjacent(unchecked(pair[to_shared], 0, u32), count, CHUNK_BYTES)
            if chunk.at < chunk.end
            else (u32(0),) * count
            for chunk, pair in zip(chunks, places, strict=True)
        ]
        for chunk, pair, words in unroll(zip(chunks, places, loaded, strict=True)):
            if chunk.at < chunk.end:
                store_adjacent(unchecked(pair[not to_shared], 0, u32), words, CHUNK_BYTES)

    def _chunks(self, team: Team, whole: bool) -> Iterator[list[_Chunk]]:
        """This thread's chunks that overlap a run, or only the `whole` ones, a few at a time.

        Those that do not start before their `end` are to be skipped.
        """
        runs, step = self.runs, _opaque(team.size * CHUNK)
        skipped = u32(CHUNK_BYTES - 1 if whole else 0)
        pitch = _opaque(runs.pitch * team.teams if runs.total > 1 else u32(LIMIT))
        stride, length = _opaque(i64(team.teams) * runs.stride), runs.nbytes - skipped
        last_end = _opaque(self.start + (runs.total - u32(1)) * runs.pitch + length)
        first_run, lane = self.start + team.number * runs.pitch, team.lane * CHUNK
        first_far = i64(team.number) * runs.stride + i64(skipped)
        if (team.number >= runs.total) | (runs.nbytes <= skipped):
            return

        def chunk(run: u32, far: i64, offset: u32) -> _Chunk:
            skew = (run + skipped) % CHUNK
            at, end = run + skipped - skew + offset, min(run + length, last_end)
            return _Chunk(run, at, end, far - i64(skew))

        run, far = _opaque(first_run), _opaque(first_far + i64(lane))
        if team.goes_along:
            while run < last_end:
                _, at, end, source = chunk(run, far, lane)
                at, source = _opaque(at), _opaque(source)
                while at < end:
                    yield [
                        _Chunk(run, at + step * n, end, source + i64(step) * n)
                        for n in range(_UNROLL)
                    ]
                    at, source = _opaque(at + step * _UNROLL), _opaque(source + i64(step) * _UNROLL)
                run, far = run + pitch, far + stride
        else:
            while lane < length + CHUNK - u32(1):
                run, far = _opaque(first_run), _opaque(first_far + i64(lane))
                while run < last_end:
                    yield [chunk(run + pitch * n, far + stride * n, lane) for n in range(_UNROLL)]
                    run, far = _opaque(run + pitch * _UNROLL), _opaque(far + stride * _UNROLL)
                lane += step


def element_at(memory: Any, offset: u32, dtype: Any) -> Any:
    return naturally_aligned(unchecked(memory, int(offset), dtype))


def _opaque(number: Any) -> Any:
    """Hides a value from LLVM, whose strength reduction would double a copy loop's length."""
    if not target.is_gpu:
        return number
    return asm(f"mov.b{8 * number.itemsize} $0, $1;", number, returns=type(number), effects=False)


def _quotient(number: u32, divisor: u32) -> u32:
    """In a quarter of a division's instructions. Exact for up to `LIMIT` over up to 2**11."""
    root = rsqrt(f32(divisor))
    return u32(mulhi(number + number, u32(root * root * f32(2**31 + 2**11)) + u32(1)))
