"""`math.hypot` and `math.dist`, which give the same bits on every device.

No C library's `hypot` is called: libdevice's overflows near the largest double, and Windows has no
`hypotf`.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import each_of, each_type
from oxide.codegen.frontend.library.maths import common_kind, library_function, math_kind
from oxide.codegen.frontend.natives import handles, primitive, substitute
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.numbers.implicit_f64 import note_promotion
from oxide.codegen.frontend.numbers.kinds import FLOAT
from oxide.codegen.frontend.values import is_constant


@primitive
def as_floats(cx: Context, name: str, /, *numbers: Any) -> Any:
    """The arguments of the function `name`, all in the float type that it computes in."""
    converted = partial(each_type, cx, partial(_converted, cx, name), common=math_kind)
    return each_of(cx, numbers, converted)


def _converted(cx: Context, name: str, *numbers: Any) -> tuple[Any, ...]:
    kind = math_kind(common_kind(cx, name, numbers)) if numbers else FLOAT
    note_promotion(cx, kind, numbers)
    return tuple(convert(cx, number, kind) for number in numbers)


@handles(math.hypot)
def _hypot(cx: Context, /, *sides: Any) -> Any:
    return each_type(cx, partial(_norm, cx), *cx.call(as_floats, "hypot", *sides), common=math_kind)


def _norm(cx: Context, *sides: Any) -> Any:
    if is_constant(sides):
        length = math.hypot(*sides)
        return cx.call(type(sides[0]), length) if sides else length
    return cx.call(_scaled_norm if len(sides) > 1 else abs, *sides)


def _scaled_norm(first: Any, *rest: Any) -> Any:
    """Scales by a power of two, so that the largest square neither overflows nor underflows."""
    real = type(first)
    largest, others = abs(first), []
    is_infinite = largest == math.inf
    for side in rest:
        size = abs(side)
        is_infinite |= size == math.inf
        smaller, largest = (largest, size) if size > largest else (size, largest)
        others.append(smaller)
    limit, step = (2.0**50, 2.0**100) if real is np.float32 else (2.0**450, 2.0**700)
    scale, unscale = real(1), real(1)
    if largest > limit:
        scale, unscale = real(1 / step), real(step)
    if largest < 1 / limit:
        scale, unscale = real(step), real(1 / step)
    # The largest goes last, so the order of two sides does not change the rounding.
    total = (others[0] * scale) ** 2
    for size in (*others[1:], largest):
        total = library_function("fma", size * scale, size * scale, total)
    length = math.sqrt(total) * unscale
    return real(math.inf) if is_infinite else length


def _dist(p: Iterable[Any], q: Iterable[Any], /) -> float:
    # Converted first, since a difference of integers could wrap.
    pairs = [as_floats("dist", a, b) for a, b in zip(p, q, strict=True)]
    return math.hypot(*[a - b for a, b in pairs])


substitute(math.dist, _dist)
