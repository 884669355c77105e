"""A large reduction or scan takes under 1% of its input as workspace, and reads it in place."""

import math

import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import H100

SIZE = 2**27
WIDTHS = [2, 3, 4, 16, 37, 128, 1000, 4096, 70_001, 2**20, SIZE // 3]
SHAPES = [
    (SIZE + 3,),
    *((SIZE // width, width) for width in WIDTHS),
    (5, SIZE // 35, 7),
    (SIZE // 15, 3, 5),
    (65, 1031, 1001),
]
LAYOUTS = {
    "packed": rt.placeholder,
    "transposed": lambda shape, dtype: rt.placeholder(shape[::-1], dtype).T,
    "unaligned": lambda shape, dtype: rt.placeholder(math.prod(shape) + 1, dtype)[1:].reshape(
        shape
    ),
    "padded": lambda shape, dtype: rt.placeholder((*shape[:-1], shape[-1] + 1), dtype)[..., :-1],
    "stepped": lambda shape, dtype: rt.placeholder((2 * shape[0], *shape[1:]), dtype)[::-2],
}


def compose(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def reduce_pairs(x, axis, variant):
    return ok.reduce(compose, (x, x), (1, 0), axis=axis, variant=variant)


def scan_pairs(x, axis, variant):
    return ok.scan(compose, (x, x), (1, 0), axis=axis, reverse=True, variant=variant)


def scan_in_place(x, axis, variant):
    return ok.scan(max, x, 0, axis=axis or 0, out=x, variant=variant)


def views_in(value):
    if isinstance(value, tuple):
        return [view for item in value for view in views_in(item)]
    return [value] if isinstance(value, rt.ArrayView) else []


@pytest.mark.parametrize("dtype", [ox.u8, ox.f16, ox.f32, ox.f64])
@pytest.mark.parametrize(
    "function", [ok.sum, ok.var, ok.argmax, reduce_pairs, ok.cumsum, scan_pairs, scan_in_place]
)
def test_every_variant_on_any_shape_and_layout(function, dtype):
    arrays = 2 if function in (reduce_pairs, scan_pairs) else 1
    excessive = []
    for shape in SHAPES:
        axes = [None, *range(len(shape))]
        if len(shape) == 3 and function in (ok.sum, ok.var, reduce_pairs):
            axes += [(0, 1), (0, 2)]
        for layout, make in LAYOUTS.items():
            x = make(shape, dtype)
            nbytes = x.size * x.dtype.itemsize
            for axis in axes:
                for variant in plan_call(H100, ok.variants, function, x, axis)[1]:
                    plan, _ = plan_call(H100, function, x, axis, variant=variant)
                    case = shape, layout, axis, variant
                    assert any(map(x.overlaps, views_in(plan.launches[0].args))), case
                    if plan.workspace_bytes >= arrays * nbytes / 100:
                        excessive.append((*case, plan.workspace_bytes / nbytes))
    assert not excessive
