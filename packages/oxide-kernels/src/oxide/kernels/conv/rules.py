"""The options, the shape and the memory format of a convolution, by PyTorch's rules."""

import operator
from typing import Any, NamedTuple

import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import Shape

Pair = tuple[int, int]

_NAMED_PADDINGS = ("valid", "same")
_MOST = 2**62
"""Of an option, so that sums of two still fit a kernel's `int`."""


class Window(NamedTuple):
    """How the taps move over an image. Each has a number for the rows and one for the columns."""

    stride: Pair
    padding: Pair
    """Before the image. The result's shape says how much there is after it."""
    dilation: Pair

    def origin(self, row: Any, col: Any) -> Pair:
        """The pixel under the first tap, for this pixel of the result."""
        return row * self.stride[0] - self.padding[0], col * self.stride[1] - self.padding[1]

    def reach(self, row: Any, col: Any) -> Pair:
        """From the first tap to this one."""
        return row * self.dilation[0], col * self.dilation[1]


def pair(value: Any, name: str, least: int) -> Pair:
    if type(value) is int and least <= value < _MOST:
        return value, value
    try:
        numbers = [*map(operator.index, value if isinstance(value, tuple | list) else (value,))]
    except TypeError:
        raise TypeError(f"`{name}` must be an int or a pair of ints, not {value!r}") from None
    if len(numbers) not in (1, 2) or min(numbers) < least:
        raise ValueError(f"`{name}` must be one or two ints of at least {least}, not {value!r}")
    if max(numbers) >= _MOST:
        raise ValueError(f"`{name}` must be below 2**62, not {value!r}")
    return numbers[0], numbers[-1]


def padding_of(value: Any, stride: Pair) -> Pair | str:
    if not isinstance(value, str):
        return pair(value, "padding", 0)
    if value not in _NAMED_PADDINGS:
        raise ValueError(f"`padding` is an int, a pair or one of {_NAMED_PADDINGS}, not {value!r}")
    if value == "same" and stride != (1, 1):
        raise ValueError(f"`padding='same'` needs a stride of 1, not {stride}")
    return (0, 0) if value == "valid" else value


def check_dtypes(x: DType, w: DType, out: DType | None) -> None:
    if x not in dtypes.COMPUTED:
        raise TypeError(f"`x` must be of one of {', '.join(map(str, dtypes.COMPUTED))}, not {x}")
    if w != x:
        raise TypeError(f"`w` must be of {x}, as `x` is, not {w}")
    dtypes.require_out(out, x, "`x`")


def geometry(
    x: Shape, w: Shape, stride: Pair, padding: Pair | str, dilation: Pair
) -> tuple[Window, Shape]:
    """The window, and the shape of the result. All three shapes are in PyTorch's order."""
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


def is_channels_last(x: rt.ArrayView) -> bool:
    """Whether a pixel's channels are closer together than any two pixels. In PyTorch's order."""
    if x.ndim < 3:
        return False
    channel, row, col = map(abs, x.strides[-3:])
    steps = [step for step, length in zip((row, col), x.shape[-2:], strict=True) if length > 1]
    if not steps:
        return 0 < channel < col
    # A lone channel's stride leads nowhere, but PyTorch keeps the format in it.
    return 0 < channel < min(steps) + (x.shape[-3] == 1)
