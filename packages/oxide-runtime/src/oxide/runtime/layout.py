"""Strided layouts on any device: what a kernel may assume, NumPy's views, and overlap tests."""

import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.abi import NARROW, VECTOR_BYTES, ArraySpec
from oxide.runtime.abi.parameters import ALLOCATION_ALIGNMENT, SPARE_BYTES
from oxide.runtime.symbolic import TRACER, Symbolic, cached_unless_tracing, gcd, index

Shape = tuple[int, ...]
ShapeLike = SupportsIndex | Iterable[SupportsIndex]

_LONGEST_DTYPE = 80


class Layout:
    """A dtype, a shape and strides in bytes, with the facts that a launch derives from them.

    `layout_of` interns layouts, so those facts are computed once and caches can key on identity.

    Attributes:
        stored: The dtype as it lies in memory.
        dtype: The same in native byte order, which is what a kernel sees.
        low: The offset of the lowest byte from the first element.
        high: The offset just past the highest byte.
        steps: The strides that a kernel is passed: 0 for an axis that is never stepped along.
        words: The lengths, then those strides, packed as kernel parameters, unless symbolic.
        specs: The `ArraySpec` at an address that is not 16-byte aligned, then at one that is.
    """

    __slots__ = (
        "_alignment",
        "dtype",
        "high",
        "low",
        "overlaps_itself",
        "shape",
        "size",
        "specs",
        "steps",
        "stored",
        "strides",
        "words",
    )

    def __init__(self, stored: np.dtype[Any], shape: Shape, strides: Shape) -> None:
        if stored.hasobject or not stored.itemsize:
            raise TypeError(f"an array of dtype {stored} cannot be used on a device")
        self.stored = stored
        self.dtype = in_native_order(stored)
        self._alignment = _strictest_alignment(self.dtype)
        self.shape = shape
        self.strides = strides
        self.size = math.prod(shape)
        self.overlaps_itself: bool | None = None  # cached by `overlaps_itself`

        steps = [s if n > 1 and self.size else 0 for n, s in zip(shape, strides, strict=True)]
        reaches = [(n - 1) * step for n, step in zip(shape, steps, strict=True)]
        self.low = sum(reach for reach in reaches if reach < 0)
        self.high = sum(reach for reach in reaches if reach > 0)
        self.high += stored.itemsize if self.size else 0
        if max((self.high - self.low, *shape)) >= 2**63:
            raise MemoryError(f"an array of shape {shape} and dtype {stored} is too large")
        self.steps = steps
        words = *shape, *steps
        is_symbolic = TRACER.get() is not None and any(isinstance(n, Symbolic) for n in words)
        self.words = b"" if is_symbolic else struct.pack(f"{len(words)}q", *words)

        unit = _unit_axis(shape, strides, stored.itemsize)
        longest = max(SPARE_BYTES // stored.itemsize, 1)
        if unit is not None and not self.size and shape[unit] > longest:
            unit = None  # A kernel assumes this axis's stride, and would run off the dummy memory.
        aligned = all(s % VECTOR_BYTES == 0 for axis, s in enumerate(steps) if axis != unit)
        narrow = all(0 <= word < NARROW for word in words)
        # The code may have been compiled for an equal packed dtype; see `_strictest_alignment`.
        weakest = self.dtype.alignment if self.dtype.fields is None else 1
        narrow = narrow and self.high <= NARROW * weakest
        self.specs = (
            ArraySpec(self.dtype, len(shape), unit, False, narrow),
            ArraySpec(self.dtype, len(shape), unit, aligned, narrow),
        )

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements, without gaps."""
        return self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the array is contiguous, with positive strides, in some order of its axes."""
        step = self.dtype.itemsize
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != step:
                return False
            step *= length
        return True

    def __str__(self) -> str:
        """The text for a `repr`, without C-order strides, and with a long dtype truncated."""
        dtype = str(self.dtype)
        if len(dtype) > _LONGEST_DTYPE:
            dtype = f"{dtype[:_LONGEST_DTYPE]}..."
        strides = "" if _is_c_ordered(self) else f", strides={self.strides}"
        return f"shape={self.shape}, dtype={dtype}{strides}"

    def is_equivalent(self, other: "Layout") -> bool:
        """Say whether both have the same elements at the same offsets."""
        return (self.stored, self.shape, self.steps) == (other.stored, other.shape, other.steps)

    def is_native_at(self, address: int) -> bool:
        """Say whether a kernel can read the elements as they are: aligned, in native order."""
        if not self.size:
            return True
        steps = (s for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
        return self.stored is self.dtype and gcd(address, *steps, 0) % self._alignment == 0


layout_of = cached_unless_tracing(4096)(Layout)


@cached_unless_tracing(4096)
def c_layout(dtype: np.dtype[Any], shape: Shape) -> Layout:
    strides, step = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return layout_of(dtype, shape, tuple(reversed(strides)))


def in_native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in native byte order: the same object if it already is."""
    # `isnative` alone overlooks subarrays.
    if dtype.isnative and dtype.fields is None and dtype.subdtype is None:
        return dtype
    native = dtype.newbyteorder("=")
    return dtype if native == dtype else native


def as_integers(values: ShapeLike) -> Shape:
    """Return an integer, or several, as a tuple of `int`."""
    convert = operator.index if TRACER.get() is None else index
    if isinstance(values, tuple | list):
        return tuple(map(convert, values))
    if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0:
        return tuple(map(convert, values))
    return (convert(values),)  # type: ignore[arg-type]


def as_shape(shape: ShapeLike) -> Shape:
    """Return a shape as a tuple, or raise `ValueError` if a length is negative."""
    lengths = as_integers(shape)
    if lengths and min(lengths) < 0:
        raise ValueError(f"a shape cannot have negative lengths, got {lengths}")
    return lengths


def _is_c_ordered(layout: Layout) -> bool:
    """This avoids `c_layout`, which raises for a broadcast shape that is too large to allocate."""
    step = layout.dtype.itemsize
    for length, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if length > 1 and stride != step:
            return not layout.size
        step *= length
    return True


def _strictest_alignment(dtype: np.dtype[Any]) -> int:
    """Return the strictest alignment of any dtype that compares equal to this one.

    Structured dtypes that differ only in `align=True` are equal, so they share compiled kernels.
    """
    record = dtype.base
    if record.fields is None:
        return record.alignment
    strictest = record.alignment
    for field, offset, *_ in record.fields.values():
        wanted = _strictest_alignment(field)
        possible = math.gcd(wanted, offset, record.itemsize)
        if possible < wanted and field.base.fields is None:
            return record.alignment  # No equal dtype has `align=True`.
        strictest = max(strictest, possible)
    return strictest


def _unit_axis(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int | None:
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and strides[axis] == itemsize:
            return axis
    return len(shape) - 1 if shape and shape[-1] <= 1 else None


def indexed(layout: Layout, key: Any) -> tuple[int, Layout]:
    """Apply a basic index, or choose fields. Return the view's offset, and its layout."""
    if names_fields(key):
        return _fields(layout, key)
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    used = sum(part is not None and part is not Ellipsis for part in parts)
    if used > len(layout.shape):
        raise IndexError(f"{used} indices are too many for an array of shape {layout.shape}")
    rest = ellipses[0] if ellipses else len(parts)
    parts[rest : rest + 1] = [slice(None)] * (len(layout.shape) - used)

    offset, shape, strides = 0, [], []
    axes = enumerate(zip(layout.shape, layout.strides, strict=True))
    for part in parts:
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        axis, (length, stride) = next(axes)
        if isinstance(part, slice):
            start, count, step = _sliced(part, length)
            offset += start * stride if count else 0
            shape.append(count)
            strides.append(stride * step if count > 1 else stride)
        else:
            offset += _position(part, axis, length) * stride
    return offset, layout_of(layout.stored, tuple(shape), tuple(strides))


def names_fields(key: Any) -> bool:
    """Say whether an index is the name of a field, or a list of names."""
    is_list = type(key) is list and bool(key) and all(isinstance(name, str) for name in key)
    return is_list or isinstance(key, str)


def _fields(layout: Layout, names: str | list[str]) -> tuple[int, Layout]:
    if (fields := layout.stored.fields) is None:
        raise IndexError(f"an array of {layout.dtype} has no fields")
    if isinstance(names, list):
        return 0, layout_of(layout.stored[names], layout.shape, layout.strides)
    if names not in fields:
        raise ValueError(f"no field of name {names}; the fields are {', '.join(fields)}")
    dtype, offset, *_ = fields[names]
    inner = c_layout(dtype.base, dtype.shape)
    return offset, layout_of(dtype.base, layout.shape + inner.shape, layout.strides + inner.strides)


def _sliced(part: slice, length: int) -> tuple[int, int, int]:
    """The start, length and step of `range(length)[part]`, for numbers that may be symbolic."""
    if not (step := 1 if part.step is None else index(part.step)):
        raise ValueError("slice step cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clipped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        return max(at + length, low) if (at := index(bound)) < 0 else min(at, high)

    start = clipped(part.start, low if step > 0 else high)
    stop = clipped(part.stop, high if step > 0 else low)
    return start, max(-((start - stop) // step), 0), step


def _is_0d_integer(part: Any) -> bool:
    kind = getattr(getattr(part, "dtype", None), "kind", None)
    return kind in ("i", "u") and part.shape == ()


def _position(part: Any, axis: int, length: int) -> int:
    if isinstance(part, bool) or not (isinstance(part, int | np.integer) or _is_0d_integer(part)):
        raise TypeError(
            f"only integers, slices, None and ... can index this array, not {type(part).__name__}"
        )
    if not -length <= (at := index(part)) < length:
        raise IndexError(f"index {at} is out of range for axis {axis} of length {length}")
    return at + length if at < 0 else at


@cached_unless_tracing(1024)
def transposed(layout: Layout, axes: Shape | None) -> Layout:
    """Put the axes in the given order, or reverse them."""
    ndim = len(layout.shape)
    order = range(ndim)[::-1] if axes is None else [a + ndim if a < 0 else a for a in axes]
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"{axes} is not an ordering of {ndim} axes")
    shape = tuple(layout.shape[axis] for axis in order)
    return layout_of(layout.stored, shape, tuple(layout.strides[axis] for axis in order))


@cached_unless_tracing(1024)
def reshaped(layout: Layout, wanted: Shape) -> Layout:
    """Give the same elements, in C order, another shape. One length may be -1."""
    shape = _resolved(wanted, layout.size)
    if layout.size <= 1:
        return c_layout(layout.stored, shape)

    # Coalesce the axes into runs of constant stride. Each new axis must lie within one run.
    runs: list[tuple[int, int]] = []
    for length, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length > 1:
            runs.append((length, stride))

    strides = []
    left, step = runs.pop(0)
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, step = runs.pop(0)
        if left % length:
            raise ValueError(
                f"an array of shape {layout.shape} and strides {layout.strides} "
                f"cannot be viewed with shape {shape} without a copy"
            )
        strides.append(step)
        left, step = left // length, step * length
    return layout_of(layout.stored, shape, tuple(reversed(strides)))


def reinterpreted(layout: Layout, dtype: np.dtype[Any]) -> Layout:
    """Read the same bytes as another dtype, by the rules of NumPy's `view`."""
    old, new, shape, strides = layout.stored.itemsize, dtype.itemsize, layout.shape, layout.strides
    if layout.stored is not layout.dtype:
        raise ValueError("an array that is not in native byte order cannot change its dtype")
    if old == new:
        return layout_of(dtype, shape, strides)
    is_contiguous = shape and (not layout.size or shape[-1] == 1 or strides[-1] == old)
    if not (is_contiguous and new) or shape[-1] * old % new:
        raise ValueError(f"cannot view an array of {layout} as {dtype}")
    return layout_of(dtype, (*shape[:-1], shape[-1] * old // new), (*strides[:-1], new))


def _resolved(wanted: Shape, size: int) -> Shape:
    shape = wanted
    if wanted.count(-1) == 1 and (known := -math.prod(wanted)) > 0:
        shape = tuple(size // known if length == -1 else length for length in wanted)
    if math.prod(shape) != size or any(length < 0 for length in shape):
        raise ValueError(f"cannot reshape {size} elements into shape {wanted}")
    return shape


@cached_unless_tracing(1024)
def broadcast(layout: Layout, shape: Shape) -> Layout:
    """Repeat the elements along new leading axes and along axes of length 1."""
    added = len(shape) - len(layout.shape)
    pairs = list(zip(layout.shape, shape[added:], strict=False))
    if added < 0 or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"cannot broadcast shape {layout.shape} to {shape}")
    kept = [s if have == want else 0 for s, (have, want) in zip(layout.strides, pairs, strict=True)]
    return layout_of(layout.stored, shape, (0,) * added + tuple(kept))


class _Exporter:
    def __init__(self, interface: dict[str, Any], keep: object) -> None:
        self.__array_interface__ = interface
        self.keep = keep


def array_at(
    address: int, layout: Layout, *, readonly: bool = False, keep: object = None
) -> NDArray[Any]:
    """Return a NumPy array over an address, without reading it. The array keeps `keep` alive."""
    typestr = f"|V{layout.stored.itemsize}"
    interface = {
        "version": 3,
        # An empty array may have a null address, which NumPy does not accept.
        "data": (address or ALLOCATION_ALIGNMENT, readonly),
        "shape": tuple(map(int, layout.shape)),
        "strides": tuple(map(int, layout.strides)),
        "typestr": typestr,
        "descr": [("", typestr)],  # NumPy 2.1.0 crashes on a void type without this.
    }
    return np.asarray(_Exporter(interface, keep)).view(layout.stored)


def address_of(array: NDArray[Any]) -> int:
    """Return the address of an array's first element."""
    return array.ctypes.data


def aligned_bytes(nbytes: int) -> NDArray[np.uint8]:
    """Allocate uninitialised host memory, aligned as a GPU's is. Raises `MemoryError`."""
    try:
        storage = np.empty(nbytes + ALLOCATION_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes on the host") from None
    return storage[-address_of(storage) % ALLOCATION_ALIGNMENT :][:nbytes]


T = TypeVar("T")

_ANY_ADDRESS = 1 << 60

# The exact problem is NP-complete. Views made by slicing need only a few steps.
_MAX_STEPS = 1_000_000


def overlaps(first: Layout, second: Layout, distance: int) -> bool:
    """Say whether two arrays share a byte when the second starts `distance` bytes later."""
    if distance + second.low >= first.high or distance + second.high <= first.low:
        return False
    if first.size and second.size and not distance:
        return True
    if any(_are_apart_modulo(abs(step), first, second, distance) for step in first.steps if step):
        return False
    return _interleaved_overlap(first, second, distance)


def _are_apart_modulo(pitch: int, first: Layout, second: Layout, distance: int) -> bool:
    """The usual case, such as different columns of a matrix, with no need of exact lengths."""

    def span(layout: Layout) -> tuple[int, int]:
        pairs = zip(layout.shape, layout.steps, strict=True)
        reaches = [(length - 1) * step for length, step in pairs if step % pitch]
        return sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + layout.stored.itemsize

    (low, size), (other_low, other_size) = span(first), span(second)
    return size <= (distance + other_low - low) % pitch <= pitch - other_size


def overlaps_itself(layout: Layout) -> bool:
    """Say whether two of an array's elements share a byte."""
    if layout.overlaps_itself is not None:
        return layout.overlaps_itself
    found = layout.size > 1 and not _axes_nest(layout) and _has_internal_overlap(layout)
    if (
        layout.words or not layout.shape
    ):  # A symbolic layout's answer holds for only one case of a trace.
        layout.overlaps_itself = found
    return found


def _axes_nest(layout: Layout) -> bool:
    """Whether each stride steps over all that the shorter ones reach."""
    reach = layout.dtype.itemsize
    pairs = zip(layout.strides, layout.shape, strict=True)
    for stride, length in sorted((abs(stride), length) for stride, length in pairs if length > 1):
        if stride < reach:
            return False
        reach += (length - 1) * stride
    return True


def group_by_span(items: Iterable[T], place: Callable[[T], tuple[int, Layout]]) -> list[list[T]]:
    """Group the arrays whose spans intersect, lowest first. `place` gives an address and layout."""
    spans = []
    for item in items:
        address, layout = place(item)
        spans.append((address + layout.low, address + layout.high, item))
    groups: list[list[T]] = []
    end = 0
    for low, high, item in sorted(spans, key=lambda span: span[0]):
        if not groups or low >= end:
            groups.append([])
        groups[-1].append(item)
        end = max(end, high)
    return groups


@cached_unless_tracing(1024)
def _interleaved_overlap(first: Layout, second: Layout, distance: int) -> bool:
    return _shares_memory(
        array_at(_ANY_ADDRESS, first), array_at(_ANY_ADDRESS + int(distance), second)
    )


def _has_internal_overlap(layout: Layout) -> bool:
    # Two overlapping elements first differ along some axis. Translating both puts one at index 0
    # there, so it is enough to test the first slice against the rest, axis by axis.
    array = array_at(_ANY_ADDRESS, layout)
    while array.ndim:
        if _shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _shares_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    solve: Any = np.shares_memory  # NumPy's annotation allows no step limit
    try:
        return bool(solve(first, second, max_work=_MAX_STEPS))
    except (np.exceptions.TooHardError, OverflowError):
        return True
