"""Cuts a scan down columns into strips and tiles."""

import functools
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.indexing import divide_up
from oxide.kernels.scan import tuning
from oxide.kernels.scan.exchange import count_words
from oxide.kernels.scan.problem import Problem
from oxide.kernels.scan.strip import StripShape

VECTOR_BYTES = 16
_MAX_VECTOR = 4
_SECTOR_BYTES = 32
_REGISTER_BYTES = 4


class Cut(NamedTuple):
    shape: StripShape
    lanes: int
    strips: int
    members: int = 1
    """The blocks that share a strip."""
    reach: int = 0


def for_blocks(problem: Problem, device: rt.Device) -> Cut:
    """Strips as wide as still fill the device, and no narrower than their length can use."""
    threads = tuning.STRIP_THREADS
    shape = _shape(problem, device, threads, tuning.STRIP_THREAD_BYTES, vectors=True)
    columns, lanes = problem.lines // shape.vector, threads
    fewest = tuning.MIN_STRIP_BYTES // (shape.vector * problem.results[0].dtype.itemsize)
    while (
        lanes > max(fewest, 1)
        and columns < lanes * device.sm_count * tuning.STRIPS_PER_SM
        and threads // lanes * shape.depth < problem.length
    ):
        lanes //= 2
    lanes = shape.narrow or min(lanes, columns)
    return Cut(shape, lanes, divide_up(columns, lanes))


def for_teams(problem: Problem, device: rt.Device) -> Cut | None:
    """The strips that keep the most threads busy, if there are blocks enough to share any."""
    threads = tuning.TEAM_THREADS
    shape = _shape(problem, device, threads, tuning.TEAM_THREAD_BYTES, tuning.TEAM_VECTORS)
    words = count_words(problem.rule.identity) * shape.vector
    reach = divide_up(tuning.TEAM_POLLED_WORDS, words)
    sector = max(1, _SECTOR_BYTES // (shape.vector * problem.results[0].dtype.itemsize))
    columns = problem.lines // shape.vector
    return _best_teams(shape, columns, problem.length, sector, reach, device.sm_count)


@functools.lru_cache(256)
def _best_teams(
    shape: StripShape, columns: int, length: int, sector: int, reach: int, blocks: int
) -> Cut | None:
    widest = tuning.TEAM_MAX_COLUMNS // shape.vector
    widths = [min(lanes, columns) for lanes in range(min(2 * sector, widest), widest + 1, sector)]
    best, most = None, 0.0
    for lanes in [shape.narrow] if shape.narrow else widths:
        count, chunks = divide_up(columns, lanes), tuning.TEAM_THREADS // lanes
        members = min(blocks // count, chunks * reach, divide_up(length, chunks * shape.depth))
        # Of two equally good widths the wider wins, up to a whole line of the cache.
        busy = columns * members * chunks * (1 + min(lanes / sector, 4) / 32)
        if blocks // count > 1 and busy > most:
            best, most = Cut(shape, lanes, count, members, reach), busy
    return best


def _shape(
    problem: Problem, device: rt.Device, threads: int, thread_bytes: int, vectors: bool
) -> StripShape:
    first = problem.results[0]
    is_across = first.ndim > 1 and abs(first.strides[-2]) < abs(first.strides[-1])
    width = first.shape[-2] if is_across else 1
    value_bytes = sum(max(field.itemsize, _REGISTER_BYTES) for field in problem.rule.identity)
    held = max(value_bytes, sum(x.dtype.itemsize for x in problem.inputs))
    vector = min(_MAX_VECTOR, VECTOR_BYTES // max(x.dtype.itemsize for x in problem.views))
    fits = is_across and width % vector == 0 and problem.is_vectorial(-2)
    if not (vectors and fits and vector * held <= thread_bytes // 2):
        vector = 1
    depth = max(1, thread_bytes // (vector * held))
    is_narrow = width * first.dtype.itemsize < tuning.NARROW_BYTES
    if not is_narrow or 4 * problem.length < threads // (width // vector) * depth:
        return StripShape(vector, depth, None)
    # Besides the tile, shared memory has two posts for each thread, and spare rows.
    room = device.max_shared_bytes * 7 // 8 // (threads * vector * value_bytes) - 3
    # With an odd depth, the rows of neighbouring threads start in different banks.
    return StripShape(vector, max(1, min(depth, room)) | 1, width // vector)
