"""`conv2d`: PyTorch's shapes and memory formats, reduced to NHWC views."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import oxide.runtime as rt
from oxide.kernels.conv.heuristics import rank_variants
from oxide.kernels.conv.implicit_gemm import Pair, Window
from oxide.kernels.conv.problem import Convolution, ConvVariant
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import operand
from oxide.kernels.dispatch.plan import Candidates, Plan

_NAMED_PADDINGS = ("valid", "same")
_MAX_OPTION = 2**62
"""So that the sum of two options still fits a kernel's `int`."""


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
    strides = _pair(stride, "stride", 1)
    options = strides, _padding_of(padding, strides), _pair(dilation, "dilation", 1)
    # A new array is in C order, so a channels-last result is allocated as NHWC and then permuted.
    makes_nhwc = out is None and _is_channels_last(operand(x, "x"))
    result = call(_plan, {"x": x, "w": w}, out, variant, *options, makes_nhwc)
    if not makes_nhwc:
        return result
    permute = result.permute if hasattr(result, "permute") else result.transpose
    return permute((0, 3, 1, 2) if result.ndim == 4 else (2, 0, 1))


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    makes_nhwc: bool,
) -> Candidates:
    x, w = inputs
    window, shape = _geometry(x.shape, w.shape, stride, padding, dilation)
    _check_dtypes(x.dtype, w.dtype, out)

    def compute(
        variant: ConvVariant, plan: Plan, x: rt.ArrayView, w: rt.ArrayView, y: rt.ArrayView
    ) -> None:
        result = _batched(y) if makes_nhwc else _nhwc(y)
        variant(plan, Convolution(_nhwc(x), _nhwc(w), result, window))

    # Only the shape of `like_y` counts, since the result's strides are not yet known.
    like_y = _nhwc(rt.placeholder(shape, x.dtype))
    ranked = rank_variants(device, Convolution(_nhwc(x), _nhwc(w), like_y, window))
    made = like_y.shape[-x.ndim :] if makes_nhwc else shape
    variants = {name: partial(compute, variant) for name, variant in ranked.items()}
    return Candidates([(made, x.dtype)], variants)


def _batched(x: rt.ArrayView) -> rt.ArrayView:
    return x if x.ndim == 4 else x[None]


def _nhwc(x: rt.ArrayView) -> rt.ArrayView:
    return _batched(x).transpose(0, 2, 3, 1)


def _pair(value: Any, name: str, least: int) -> Pair:
    if type(value) is int and least <= value < _MAX_OPTION:
        return value, value
    try:
        numbers = [*map(operator.index, value if isinstance(value, tuple | list) else (value,))]
    except TypeError:
        raise TypeError(f"`{name}` must be an int or a pair of ints, not {value!r}") from None
    if len(numbers) not in (1, 2) or min(numbers) < least:
        raise ValueError(f"`{name}` must be one or two ints of at least {least}, not {value!r}")
    if max(numbers) >= _MAX_OPTION:
        raise ValueError(f"`{name}` must be below 2**62, not {value!r}")
    return numbers[0], numbers[-1]


def _padding_of(value: Any, stride: Pair) -> Pair | str:
    if not isinstance(value, str):
        return _pair(value, "padding", 0)
    if value not in _NAMED_PADDINGS:
        raise ValueError(f"`padding` is an int, a pair or one of {_NAMED_PADDINGS}, not {value!r}")
    if value == "same" and stride != (1, 1):
        raise ValueError(f"`padding='same'` needs a stride of 1, not {stride}")
    return (0, 0) if value == "valid" else value


def _check_dtypes(x: DType, w: DType, out: DType | None) -> None:
    if x not in dtypes.COMPUTED:
        raise TypeError(f"`x` must be of one of {', '.join(map(str, dtypes.COMPUTED))}, not {x}")
    if w != x:
        raise TypeError(f"`w` must be of {x}, as `x` is, not {w}")
    dtypes.require_out(out, x, "`x`")


def _geometry(
    x: Shape, w: Shape, stride: Pair, padding: Pair | str, dilation: Pair
) -> tuple[Window, Shape]:
    """The window, and the shape of the result. All three shapes are NCHW."""
    if len(x) not in (3, 4):
        raise ValueError(f"`x` must have shape ([images,] channels, height, width), not {x}")
    if len(w) != 4 or w[1] != x[-3] or 0 in w[2:]:
        raise ValueError(
            f"`w` must have shape (filters, {x[-3]}, height, width) with at least one tap, not {w}"
        )
    spans = [step * (taps - 1) + 1 for step, taps in zip(dilation, w[2:], strict=True)]
    added = [span - 1 for span in spans] if isinstance(padding, str) else [2 * n for n in padding]
    padded = [length + more for length, more in zip(x[-2:], added, strict=True)]
    if any(map(operator.lt, padded, spans)):
        raise ValueError(
            f"the padded image must be at least {tuple(spans)}, which the taps span,"
            f" not {tuple(padded)}"
        )
    pixels = [(n - span) // step + 1 for n, span, step in zip(padded, spans, stride, strict=True)]
    return Window(stride, (added[0] // 2, added[1] // 2), dilation), (*x[:-3], w[0], *pixels)


def _is_channels_last(x: rt.ArrayView) -> bool:
    """Whether a pixel's channels are closer together than any two pixels. The axes are NCHW."""
    if x.ndim < 3:
        return False
    channel, row, col = map(abs, x.strides[-3:])
    steps = [step for step, length in zip((row, col), x.shape[-2:], strict=True) if length > 1]
    if not steps:
        return 0 < channel < col
    # With one channel its stride is never used, but PyTorch records the format in it.
    return 0 < channel < min(steps) + (x.shape[-3] == 1)
