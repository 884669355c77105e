"""The tensor memory accelerator: one thread starts a copy, and the hardware carries it out.

A matrix must be a whole argument or its transpose, contiguous along the same axis as its tile.
Its address and its other stride must be multiples of 16 bytes, or the launch is refused. A copy's
corner must also lie a multiple of 16 bytes along that axis, or it raises `ValueError`.
"""

from collections.abc import Iterator
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import asm, constant
from oxide.lang.dtypes import i32, low_word
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.mbarrier import MBarrier
from oxide.lang.tiles import CHUNK_BYTES, LINE_BYTES, Tile

__all__ = ["commit", "load", "load_run", "prefetch_descriptor", "store", "wait"]

_MAX_BOX = 256
_ARRIVING = "shared::cluster.global.mbarrier::complete_tx::bytes"


def _descriptor(matrix: Any, tile: Tile) -> Any:
    target.require("tma")
    if matrix.ndim != 2 or matrix.dtype != tile.dtype:
        raise CompileError(f"a tile of {tile.dtype} needs a 2-d array of the same dtype")
    lines = matrix if tile.order == "C" else matrix.T
    if not constant(lines.strides[1]) or lines.strides[1] != lines.itemsize:
        axis = "rows" if tile.order == "C" else "columns"
        raise CompileError(f"a tile in order {tile.order} needs an array with contiguous {axis}")
    if tile._lines > _MAX_BOX:
        raise CompileError(f"TMA copies at most {_MAX_BOX} lines at once, not {tile._lines}")
    return primitives.tensor_map(lines, (tile._lines, tile._line_length), LINE_BYTES)


def _boxes(tile: Tile, corner: tuple[int, int]) -> Iterator[tuple[Any, i32, i32]]:
    """Each panel, with its coordinates: along the contiguous axis, then along the other."""
    line, along = (int(corner[0]), int(corner[1]))[:: 1 if tile.order == "C" else -1]
    unit = CHUNK_BYTES // tile.dtype.itemsize
    primitives.expect(
        along % unit == 0,
        ValueError,
        f"TMA starts at a multiple of {unit} along the contiguous axis, not at {along}",
    )
    # The thread goes on after that fault, and a misaligned copy would end the CUDA context.
    along &= -unit
    for number in unroll(range(tile._width // tile._line_length)):
        yield tile._panel(number), i32(along + number * tile._line_length), i32(line)


def _modelled(
    tile: Tile, matrix: Any, corner: tuple[int, int]
) -> Iterator[tuple[Any, int, int, bool]]:
    """Each element of the tile, with its place in the matrix and whether that exists."""
    tuple(_boxes(tile, corner))  # For its checks of the coordinates.
    for down in range(tile.shape[0]):
        for across in range(tile.shape[1]):
            row, col = int(corner[0]) + down, int(corner[1]) + across
            yield (
                tile._element(down, across),
                row,
                col,
                0 <= row < matrix.shape[0] and 0 <= col < matrix.shape[1],
            )


def load(
    tile: Tile, matrix: Any, corner: tuple[int, int], barrier: MBarrier, *, multicast: bool = False
) -> None:
    """Start to fill `tile` from `matrix`, from the `(row, col)` in `corner`.

    What lies outside the matrix reads as zero. `barrier` counts `tile.nbytes` when all is there.
    With the constant `multicast`, one read fills that tile, and counts at that barrier, in every
    block of the cluster.
    """
    descriptor = _descriptor(matrix, tile)
    if not constant(multicast):
        raise CompileError("`multicast` must be a constant")
    blocks = cluster.blocks if multicast else 1
    if target.is_gpu:
        for panel, x, y in _boxes(tile, corner):
            kind, mask = (
                (".multicast::cluster", f", {(1 << blocks) - 1}") if blocks > 1 else ("", "")
            )
            instruction = (
                f"cp.async.bulk.tensor.2d.{_ARRIVING}{kind} [$0], [$1, {{$2, $3}}], [$4]{mask};"
            )
            asm(instruction, panel, descriptor, x, y, barrier._memory)
        return
    for rank in range(blocks) if multicast else (cluster.block_rank,):
        barrier._in_block(rank)._begin_copy()
        for element, row, col, exists in _modelled(tile, matrix, corner):
            cluster._in_block(element, rank)[()] = (
                matrix[row, col] if exists else matrix.dtype.type(0)
            )
        barrier._in_block(rank)._end_copy(tile.nbytes)


def store(matrix: Any, corner: tuple[int, int], tile: Tile) -> None:
    """Start to copy `tile` into `matrix`, at the `(row, col)` in `corner`, which is not negative.

    What would fall outside the matrix is dropped. Follow with `commit`, and `wait` before the
    tile changes or the thread ends. The hardware writes whole 16-byte chunks, so this raises
    `ValueError` unless the matrix's contiguous axis spans a whole number of them.
    """
    descriptor = _descriptor(matrix, tile)
    primitives.expect(min(corner) >= 0, IndexError, f"TMA cannot store at {corner}")
    width = matrix.shape[1 if tile.order == "C" else 0] * matrix.itemsize
    is_whole = width % CHUNK_BYTES == 0
    primitives.expect(
        is_whole,
        ValueError,
        f"TMA stores whole chunks of 16 bytes, and would write past lines of {width}",
    )
    if not is_whole:
        return
    if target.is_gpu:
        for panel, x, y in _boxes(tile, (max(corner[0], 0), max(corner[1], 0))):
            instruction = (
                "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$0];"
            )
            asm(instruction, panel, descriptor, x, y, matrix, writes=(4,))
        return
    hooks.act_until_group(hooks.Channel.TMA_STORE, 0)
    for element, row, col, exists in _modelled(tile, matrix, corner):
        if exists:
            matrix[row, col] = element[()]
    hooks.act_as_thread()


def load_run(destination: Any, source: Any, barrier: MBarrier) -> None:
    """Start to copy a contiguous 1-d `source` in global memory to a shared array of its length.

    `barrier` counts the bytes when all are there. Raises `ValueError` unless both addresses and
    the size are multiples of 16 bytes.
    """
    target.require("tma")
    spaces = primitives.memory_space(destination), primitives.memory_space(source)
    if (
        spaces != ("shared", "global")
        or (destination.ndim, source.ndim) != (1, 1)
        or destination.dtype != source.dtype
    ):
        raise CompileError("this copies from a 1-d argument to a 1-d shared array of its dtype")
    nbytes = len(destination) * source.itemsize
    bits = primitives.address(destination) | primitives.address(source) | nbytes
    is_valid = (len(source) == len(destination)) & (bits % CHUNK_BYTES == 0)
    is_valid &= (source.strides[0] == source.itemsize) & (destination.strides[0] == source.itemsize)
    primitives.expect(
        is_valid,
        ValueError,
        "a bulk copy needs equally long, contiguous runs of whole, aligned 16-byte chunks",
    )
    if not target.is_gpu:
        barrier._begin_copy()
        for at in range(len(source)):
            destination[at] = source[at]
        barrier._end_copy(nbytes)
    elif is_valid:
        instruction = f"cp.async.bulk.{_ARRIVING} [$0], [$1], $2, [$3];"
        asm(instruction, destination, source, low_word(nbytes), barrier._memory)
    else:
        # The fault is on record. Those who wait for these bytes must not wait for ever.
        asm("mbarrier.complete_tx.shared.b64 [$0], $1;", barrier._memory, low_word(nbytes))


def commit() -> None:
    """Make a group of the stores that this thread has started since its last `commit`."""
    target.require("tma")
    if target.is_gpu:
        asm("cp.async.bulk.commit_group;")
    else:
        hooks.committed(hooks.Channel.TMA_STORE)


def wait(pending: int = 0, *, only_reads: bool = False) -> None:
    """Wait until at most `pending` of this thread's groups of stores are unfinished.

    With `only_reads`, a group is finished once its tiles have been read, and may be changed.
    """
    target.require("tma")
    if not constant((pending, only_reads)) or pending < 0:
        raise CompileError("`pending` must be a constant count")
    if target.is_gpu:
        asm(f"cp.async.bulk.wait_group{'.read' if only_reads else ''} {pending};")
    else:
        hooks.waited_for_groups(hooks.Channel.TMA_STORE, 0, pending, only_reads)


def prefetch_descriptor(matrix: Any, tile: Tile) -> None:
    """Fetch the description of copies between `matrix` and tiles like `tile`, ahead of time."""
    descriptor = _descriptor(matrix, tile)
    if target.is_gpu:
        asm("prefetch.tensormap [$0];", descriptor)
