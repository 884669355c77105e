"""`conv2d`: PyTorch's shapes and memory formats, brought down to what the kernels take."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import oxide.runtime as rt
from oxide.kernels.conv import rules
from oxide.kernels.conv.choice import methods_for
from oxide.kernels.conv.methods import Convolution, Method
from oxide.kernels.conv.rules import Pair
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import operand
from oxide.kernels.dispatch.plan import Candidates, Plan

_ANY_ELEMENT = rt.view(np.zeros((), np.uint8))


def conv2d(
    x: Any,
    w: Any,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """Slide the filters `w` over the images `x`, as `torch.nn.functional.conv2d` does.

    f16 and bf16 accumulate in f32 and round once. The result is `out`, or a new array of the kind,
    the dtype and the memory format of `x`.

    Args:
        x: Of shape (images, channels, height, width), or one image without the first axis.
        w: Of shape (filters, channels, height, width).
        stride: Like `padding` and `dilation`, an int, or one for the height and one for the width.
        padding: The zeros on each side of an image. It may also be "valid" or "same".
        variant: One of `variants(conv2d, ...)`, in place of the default.

    Raises:
        ValueError: The shapes do not match, an option is out of range, or `out` cannot be written.
        TypeError: The arrays are not all of f16, bf16, f32 or f64, or an option is not of ints.
    """
    steps = rules.pair(stride, "stride", 1)
    options = steps, rules.padding_of(padding, steps), rules.pair(dilation, "dilation", 1)
    # A new array is in C order, so one with its channels last is made that way and then turned.
    is_turned = out is None and rules.is_channels_last(operand(x, "x"))
    result = call(_plan, {"x": x, "w": w}, out, variant, *options, is_turned)
    if not is_turned:
        return result
    turn = result.permute if hasattr(result, "permute") else result.transpose
    return turn((0, 3, 1, 2) if result.ndim == 4 else (2, 0, 1))


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    is_turned: bool,
) -> Candidates:
    x, w = inputs
    window, shape = rules.geometry(x.shape, w.shape, stride, padding, dilation)
    rules.check_dtypes(x.dtype, w.dtype, out)

    def compute(method: Method, plan: Plan, x: Any, w: Any, y: Any) -> None:
        result = _batched(y) if is_turned else _by_pixels(y)
        method(plan, Convolution(_by_pixels(x), _by_pixels(w), result, window))

    # Of the result, this has only the shape.
    like_y = _by_pixels(_ANY_ELEMENT.broadcast_to(shape))
    found = methods_for(device, Convolution(_by_pixels(x), _by_pixels(w), like_y, window))
    made = like_y.shape[-x.ndim :] if is_turned else shape
    return Candidates(
        [(made, x.dtype)], {name: partial(compute, each) for name, each in found.items()}
    )


def _batched(x: rt.ArrayView) -> rt.ArrayView:
    return x if x.ndim == 4 else x[None]


def _by_pixels(x: rt.ArrayView) -> rt.ArrayView:
    return _batched(x).transpose(0, 2, 3, 1)
