"""Whether an array's layout is one that a variant was compiled for."""

from oxide.runtime.abi import VECTOR_BYTES, ArraySpec
from oxide.runtime.abi.parameters import SPARE_BYTES
from oxide.runtime.views import ArrayView


def implies(given: ArraySpec, wanted: ArraySpec) -> bool:
    """Whether every array of one spec has the layout of another."""
    if wanted.narrow and not given.narrow:
        return False
    if wanted.aligned:
        return given.aligned and given.unit_axis == wanted.unit_axis
    return wanted.unit_axis in (None, given.unit_axis)


def satisfies(view: ArrayView, wanted: ArraySpec) -> bool:
    """Whether one array has that layout. An axis of length 1 may have any stride."""
    given, unit = view.spec, wanted.unit_axis
    if implies(given, wanted):
        return True
    if wanted.narrow and not given.narrow:
        return False
    if not view.size:
        # It is passed as the device's spare memory.
        return unit is None or view.shape[unit] * view.dtype.itemsize <= SPARE_BYTES
    is_short = all(axis is None or view.shape[axis] == 1 for axis in (unit, given.unit_axis))
    return is_short and given.aligned


def spell_layout(spec: ArraySpec) -> str:
    """What a spec demands, for a message."""
    demands = []
    if spec.unit_axis is not None:
        demands.append(f"adjacent elements along axis {spec.unit_axis}")
    if spec.aligned:
        demands.append(f"an address and other strides that are multiples of {VECTOR_BYTES} bytes")
    if spec.narrow:
        demands.append("offsets that fit 32 bits")
    return ", and ".join(demands)
