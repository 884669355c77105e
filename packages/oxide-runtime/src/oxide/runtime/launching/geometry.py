"""The shape of a launch, and the limits on it."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from oxide.runtime.abi import MAX_THREADS, NARROW, Dim3, LaunchContract, Tiling
from oxide.runtime.backend import Device
from oxide.runtime.commands import SINGLE, Geometry
from oxide.runtime.errors import LaunchError
from oxide.runtime.layout import as_integers
from oxide.runtime.symbolic import TRACER, index, maximum, minimum

Extent = SupportsIndex | Sequence[SupportsIndex]

WARP_SIZE = 32

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_CLUSTER_BLOCKS = 8
_DEFAULT_THREADS = 256


def is_plain(value: Any) -> bool:
    """Say whether an extent may be a cache key. A tensor that holds an integer could change."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | np.integer)


class _NotPlainError(Exception):
    pass


def _cached_if_plain(function: Callable[..., Geometry]) -> Callable[..., Geometry]:
    @lru_cache(maxsize=1024, typed=True)
    def cached(*args: Any) -> Geometry:
        if not is_plain(args):
            raise _NotPlainError
        return function(*args)

    @wraps(function)
    def lookup(*args: Any) -> Geometry:
        try:
            if TRACER.get() is None:
                return cached(*args)
        except _NotPlainError:
            pass
        return function(*args)

    return lookup


@_cached_if_plain
def geometry_of(grid: Any, block: Any, cluster: Any, shared_bytes: Any) -> Geometry:
    """Check an explicit launch shape against the limits that all GPUs share."""
    grid, block = _dim3("grid", grid, 0), _dim3("block", block, 1)
    cluster = SINGLE if cluster is None else _dim3("cluster", cluster, 1)
    shared_bytes = index(shared_bytes)
    is_empty = 0 in grid
    if shared_bytes < 0:
        raise LaunchError(f"shared_bytes cannot be negative, got {shared_bytes}")
    if math.prod(block) > MAX_THREADS:
        raise LaunchError(
            f"block {block} has {math.prod(block)} threads; the limit is {MAX_THREADS}"
        )
    _check_axes("block", block, _MAX_BLOCK)
    if math.prod(cluster) > _MAX_CLUSTER_BLOCKS:
        raise LaunchError(
            f"cluster {cluster} has {math.prod(cluster)} blocks; the limit is {_MAX_CLUSTER_BLOCKS}"
        )
    if not is_empty:
        _check_axes("grid", grid, _MAX_GRID)
        if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
            raise LaunchError(f"grid {grid} is not a whole number of clusters of {cluster}")
    return Geometry(grid, block, cluster, shared_bytes)


@_cached_if_plain
def geometry_over(shape: Any, block: Any, cluster: Any) -> Geometry:
    """Choose a launch shape with a thread for every element of `shape`, in array order."""
    lengths = _integers("shape", shape)
    threads = _dim3("shape", lengths[::-1], 0)
    block = _block_for(threads) if block is None else _dim3("block", block, 1)
    group = SINGLE if cluster is None else _dim3("cluster", cluster, 1)
    grid = tuple(
        _divide_up(count, width * size) * size
        for count, width, size in zip(threads, block, group, strict=True)
    )
    return geometry_of(grid, block, cluster, 0)


def check_geometry(geometry: Geometry, contract: LaunchContract, device: Device, name: str) -> None:
    """Raise `LaunchError` if the compiled code or the device cannot take the geometry."""
    for what, declared, given in (
        ("block", contract.block, geometry.block),
        ("cluster", contract.cluster, geometry.cluster),
    ):
        if declared is not None and given != declared:
            raise LaunchError(f"kernel {name} declares {what} {declared}, but was given {given}")
    for axis in range(contract.index_dims, 3):
        if geometry.grid[axis] > 1 or geometry.block[axis] > 1:
            raise LaunchError(
                f"kernel {name} takes its owned index from {contract.index_dims} of the 3 axes, "
                f"so it would repeat along {'xyz'[axis]} in grid {geometry.grid} "
                f"with block {geometry.block}; the limit along {'xyz'[axis]} is 1"
            )
    if contract.max_blocks is not None and math.prod(geometry.grid) > contract.max_blocks:
        raise LaunchError(
            f"grid {geometry.grid} has {math.prod(geometry.grid)} blocks; "
            f"the limit of this build of kernel {name} is {contract.max_blocks}"
        )
    if geometry.cluster != SINGLE and not device.has("cluster"):
        raise LaunchError(f"{device} ({device.arch}) has no clusters; they need sm_90 or newer")
    shared_bytes = contract.shared_bytes + geometry.shared_bytes
    if shared_bytes > device.max_shared_bytes:
        raise LaunchError(
            f"kernel {name} needs {shared_bytes} bytes of shared memory; "
            f"the limit on {device} is {device.max_shared_bytes}"
        )


class SizeClass(NamedTuple):
    """A coarse description of a launch's size. The launches of one class share coarsened code."""

    lanes: int
    """The most logical threads that a tile may hold, and still leave enough to fill a GPU."""
    x: int
    """A lower bound on the logical threads along x, as `y` and `z` are for their axes."""
    y: int
    z: int


_LANES = ((2**22, 64), (2**20, 16), (2**18, 4), (2**9, 1))
_AXIS_BOUNDS = (1024, 64, 32, 4, 1)


def size_class(geometry: Geometry) -> SizeClass | None:
    """`None` for a launch that is too small to gain from coarsening."""
    x, y, z = geometry.threads
    if (threads := x * y * z) < _LANES[-1][0]:
        return None
    if TRACER.get() is not None:
        return _classified(threads, x, y, z)
    return _size_class(threads.bit_length(), x.bit_length(), y.bit_length(), z.bit_length())


@lru_cache(maxsize=1024)
def _size_class(*bit_lengths: int) -> SizeClass:
    return _classified(*(1 << bits - 1 for bits in bit_lengths))


def _classified(threads: int, *axes: int) -> SizeClass:
    lanes = next(lanes for least, lanes in _LANES if least <= threads)
    bounds = _AXIS_BOUNDS[lanes == 1 :]  # The smallest tiles need no long axis.
    return SizeClass(lanes, *(next(n for n in bounds if n <= length) for length in axes))


def why_untiled(geometry: Geometry, tiling: Tiling | None = None) -> str | None:
    """What keeps a launch from taking any coarsened code, or that with `tiling`; else `None`."""
    if geometry.cluster != SINGLE:
        return "the launch has clusters"
    if geometry.shared_bytes:
        return "the launch has dynamic shared memory"
    _, y, z = geometry.threads
    if max(geometry.threads) >= NARROW:
        return "the launch has too many threads along one axis to count in 32 bits"
    if tiling is not None:
        tile, block = tiling
        if y > _MAX_GRID[1] * tile[1] * block[1] or z > _MAX_GRID[2] * tile[2] * block[2]:
            return f"the coarsened grid would have over {_MAX_GRID[1]:,} blocks along y or z"
    return None


def physical_geometry(geometry: Geometry, tiling: Tiling, name: str) -> Geometry:
    """The launch of coarsened code that runs these logical threads. Raises `LaunchError`."""
    if problem := why_untiled(geometry, tiling):
        raise LaunchError(f"this build of kernel {name} is coarsened, but {problem}")
    x, y, z = map(_divide_up, geometry.threads, map(operator.mul, *tiling))
    return Geometry((x, y, z), tiling.block, SINGLE, 0)


def _block_for(threads: Dim3) -> Dim3:
    columns, rows, planes = (maximum(count, 1) for count in threads)
    if rows == planes == 1:
        return minimum(_divide_up(columns, WARP_SIZE) * WARP_SIZE, _DEFAULT_THREADS), 1, 1
    # A warp along x coalesces accesses. But y and z are chosen first, since the grid has at most
    # 65,535 blocks along each of them.
    z = minimum(_power_of_two(_divide_up(planes, _MAX_GRID[2])), _MAX_BLOCK[2])
    y = minimum(_power_of_two(_divide_up(rows, _MAX_GRID[1])), MAX_THREADS // z)
    x = minimum(_power_of_two(columns), WARP_SIZE, MAX_THREADS // (y * z))
    y = maximum(y, minimum(_power_of_two(rows), _DEFAULT_THREADS // (x * z)))
    z = maximum(z, minimum(_power_of_two(planes), _DEFAULT_THREADS // (x * y), _MAX_BLOCK[2]))
    x = maximum(
        x, minimum(_power_of_two(columns), _DEFAULT_THREADS // (y * z)), WARP_SIZE // (y * z)
    )
    return x, y, z


def _integers(what: str, extent: Any) -> tuple[int, ...]:
    try:
        return as_integers(extent)
    except TypeError:
        raise TypeError(f"the {what} must be an integer or a tuple of them: {extent!r}") from None


def _dim3(what: str, extent: Any, least: int) -> Dim3:
    lengths = _integers(what, extent)
    if not 1 <= len(lengths) <= 3:
        raise LaunchError(f"the {what} must have 1 to 3 axes, not {len(lengths)}")
    if min(lengths) < least:
        raise LaunchError(f"the {what} has a length of {min(lengths)}; the least is {least}")
    x, y, z = (*lengths, 1, 1)[:3]
    return x, y, z


def _check_axes(what: str, lengths: Dim3, limits: Dim3) -> None:
    for axis, length, limit in zip("xyz", lengths, limits, strict=True):
        if length > limit:
            raise LaunchError(f"{what} {lengths} is {length} along {axis}; the limit is {limit}")


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
