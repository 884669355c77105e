"""The driver's rules for TMA descriptors, applied alike on every device."""

from oxide.runtime.abi import TensorMapParam
from oxide.runtime.commands import SWIZZLES, TensorMapFields
from oxide.runtime.errors import LaunchError
from oxide.runtime.layout import Layout

_ALIGNMENT = 16
_MAX_RANK = 5
_MAX_LENGTH = 2**31
_STRIDE_LIMIT = 2**40
_MAX_BOX = 256
_ITEM_SIZES = (1, 2, 4, 8)


def tensor_map_fields(
    request: TensorMapParam, address: int, layout: Layout, subject: str
) -> TensorMapFields:
    """Describe an array for TMA, or raise `LaunchError` with the value and the limit."""
    problem = _box_problem(request, layout.dtype.itemsize)
    problem = problem or _array_problem(request, address, layout)
    if problem:
        raise LaunchError(f"{subject} cannot be copied by TMA: {problem}")

    itemsize = layout.dtype.itemsize
    lengths = tuple(layout.shape[axis] for axis in request.axes)
    strides, reach = [], lengths[0] * itemsize
    for axis in request.axes[1:]:
        # An axis of length 1 is never stepped along, but the driver still checks its stride.
        unused = min(reach + -reach % _ALIGNMENT, _STRIDE_LIMIT - _ALIGNMENT)
        strides.append(layout.strides[axis] if layout.shape[axis] > 1 else unused)
        reach = strides[-1] * layout.shape[axis]
    return TensorMapFields(
        address, layout.dtype, lengths, tuple(strides), request.box, request.swizzle
    )


def _box_problem(request: TensorMapParam, itemsize: int) -> str | None:
    if not 1 <= len(request.axes) <= _MAX_RANK:
        return f"it has {len(request.axes)} axes; the limit is 1 to {_MAX_RANK}"
    if itemsize not in _ITEM_SIZES:
        return f"its elements take {itemsize} bytes, not one of {_ITEM_SIZES}"
    if request.swizzle not in SWIZZLES:
        return f"the swizzle is {request.swizzle} bytes, not one of {SWIZZLES}"
    if not all(1 <= length <= _MAX_BOX for length in request.box):
        return f"the box is {request.box}; the limit along each axis is 1 to {_MAX_BOX}"
    row_bytes = request.box[0] * itemsize
    if row_bytes % _ALIGNMENT:
        return f"a row of the box takes {row_bytes} bytes, not a multiple of {_ALIGNMENT}"
    if request.swizzle and row_bytes > request.swizzle:
        return f"a row of the box takes {row_bytes} bytes; the swizzle's limit is {request.swizzle}"
    return None


def _array_problem(request: TensorMapParam, address: int, layout: Layout) -> str | None:
    for position, axis in enumerate(request.axes):
        length, stride = layout.shape[axis], layout.strides[axis]
        if not 1 <= length <= _MAX_LENGTH:
            return f"axis {axis} has length {length}; the limit is 1 to {_MAX_LENGTH}"
        if length == 1:
            continue
        if position == 0 and stride != layout.dtype.itemsize:
            return f"axis {axis} has a stride of {stride} bytes, not {layout.dtype.itemsize}"
        if position and (stride % _ALIGNMENT or not 0 <= stride < _STRIDE_LIMIT):
            return (
                f"axis {axis} has a stride of {stride} bytes, "
                f"not a multiple of {_ALIGNMENT} from 0 to below 2**40"
            )
    if address % _ALIGNMENT:
        return f"its address {address:#x} is not a multiple of {_ALIGNMENT}"
    return None
