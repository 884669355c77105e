"""A convolution with one tap, no stride and no padding, which is a plain matmul."""

from functools import partial

import oxide.runtime as rt
from oxide.kernels.conv.methods import Convolution, Method
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.operands import reshaped
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.matmul import choice, methods
from oxide.kernels.matmul.arranging import nearest_order, swapped
from oxide.kernels.matmul.batches import count_matrices


def methods_for(device: rt.DeviceInfo, conv: Convolution) -> dict[str, Method]:
    """The matmul's own, in its order. There are none unless it can read the images as they lie."""
    x, w, y, window = conv
    is_pointwise = w.shape[1:3] == window.stride == (1, 1) and window.padding == (0, 0)
    if not (is_pointwise and x.size and y.size):
        return {}
    for is_planar in (False, True):
        matrices = _matrices(x, is_planar)
        if matrices is not None and (is_planar or nearest_order(matrices) == "C"):
            a, b = _operands(matrices, w, is_planar)
            accumulator = dtypes.accumulator_dtype(x.dtype)
            problem = choice.Problem(device, a, b, count_matrices(b), accumulator, False, False)
            found = choice.methods_for(problem).items()
            return {f"matmul-{name}": partial(_by_matmul, each, is_planar) for name, each in found}
    return {}


def _matrices(x: rt.ArrayView, is_planar: bool) -> rt.ArrayView | None:
    """Channels by pixels for each image if `is_planar`, and else all the pixels by channels."""
    images, rows, cols, channels = x.shape
    if not is_planar:
        return reshaped(x, images * rows * cols, channels)
    pixels = reshaped(x, images, rows * cols, channels)
    return None if pixels is None else swapped(pixels)


def _operands(
    matrices: rt.ArrayView, w: rt.ArrayView, is_planar: bool
) -> tuple[rt.ArrayView, rt.ArrayView]:
    return (w[None, :, 0, 0], matrices) if is_planar else (matrices, w[:, 0, 0].T)


def _by_matmul(method: methods.Method, is_planar: bool, plan: Plan, conv: Convolution) -> None:
    x, w, y, _ = conv
    matrices, c = _matrices(x, is_planar), _matrices(y, is_planar)
    if matrices is None:
        dense = plan.workspace(x.shape, x.dtype)
        plan.copy(x, dense)
        _by_matmul(method, is_planar, plan, conv._replace(x=dense))
    elif c is None:
        dense = plan.workspace(y.shape, y.dtype)
        _by_matmul(method, is_planar, plan, conv._replace(y=dense))
        plan.copy(dense, y)
    else:
        a, b = _operands(matrices, w, is_planar)
        method(plan, methods.Product(a, b, c, None, dtypes.accumulator_dtype(x.dtype), False))
