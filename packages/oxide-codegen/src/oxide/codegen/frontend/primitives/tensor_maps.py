"""The descriptors that TMA works from, which the launch makes."""

from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.permissions import whole_array
from oxide.codegen.frontend.structure import same
from oxide.codegen.frontend.values import Scalar


@primitive
def tensor_map(cx: Context, array: Any, box: tuple[int, ...], swizzle: int) -> Any:
    """The TMA descriptor of an argument, whose axes may be permuted."""
    array = whole_array(cx, array)
    argument = cx.arrays.get(array.pointer.value)
    sizes = list(zip(argument.shape, argument.strides, strict=True)) if argument is not None else []
    axes = [
        axis
        for mine in zip(array.shape, array.strides, strict=True)
        for axis, its in enumerate(sizes)
        if same(mine, its)
    ]
    if argument is None or len(axes) != len(sizes) or array.dtype != argument.dtype:
        raise cx.error(
            "TMA works on a whole argument, or its transpose", "slice it before the launch"
        )
    attributes = {"axes": tuple(reversed(axes)), "box": tuple(reversed(box)), "swizzle": swizzle}
    return Scalar(cx.value("gpu.tensor_map", [array.pointer.value], ir.GENERIC, **attributes))
