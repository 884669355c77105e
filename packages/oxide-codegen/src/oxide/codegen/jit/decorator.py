"""The `kernel` decorator, and its settings."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

from oxide.codegen.frontend.context import Options
from oxide.codegen.jit.variants import Kernel
from oxide.runtime.abi import MAX_THREADS, Dim3


class _Settings(TypedDict, total=False):
    block: int | Sequence[int] | None
    cluster: int | Sequence[int] | None
    min_blocks: int | None
    checks: bool
    negative_indices: bool
    fma: bool
    fast_math: bool


@overload
def kernel(function: Callable[..., None], /, **settings: Unpack[_Settings]) -> Kernel: ...
@overload
def kernel(**settings: Unpack[_Settings]) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Callable[..., None] | None = None, /, **settings: Any) -> Any:
    """Make a function a `Kernel`, as `@kernel` or `@kernel(block=256, ...)`.

    Args:
        block: The only block shape that it may be launched with, in (x, y, z) order.
        cluster: Likewise, the only cluster shape.
        min_blocks: How many blocks must fit on one multiprocessor, which limits registers.
        checks: Whether to check indices, divisors, conversions and `assert`s. True by default.
        negative_indices: Whether they count from the end of an array, or raise. True by default.
        fma: Whether `a * b + c` may round once. True by default.
        fast_math: Whether f32 division and `math` functions may be approximate on a GPU.

    Raises:
        TypeError: A setting is unknown.
        ValueError: No GPU could launch the block or the cluster.
    """
    if unknown := settings.keys() - _Settings.__annotations__.keys():
        choices = ", ".join(_Settings.__annotations__)
        raise TypeError(f"`kernel` has no setting {min(unknown)!r}; it has {choices}")
    shapes = {name: _dim3(name, settings.get(name)) for name in ("block", "cluster")}
    settings.update(shapes)
    options = Options(**settings)
    if options.min_blocks is not None and (
        operator.index(options.min_blocks) < 1 or not options.block
    ):
        raise ValueError("`min_blocks` must be positive, and needs `block` to be declared too")
    # Annotations that are strings may name the locals of the function around the kernel.
    scope = dict(sys._getframe(1).f_locals)
    if function is None:
        return lambda decorated: Kernel(decorated, options, scope)
    return Kernel(function, options, scope)


def _dim3(what: str, shape: Any) -> Dim3 | None:
    if shape is None:
        return None
    lengths = [operator.index(n) for n in (shape if isinstance(shape, Sequence) else [shape])]
    if not 1 <= len(lengths) <= 3 or min(lengths) < 1 or math.prod(lengths) > MAX_THREADS:
        raise ValueError(
            f"{what}={shape} must be 1 to 3 positive lengths, with a product up to {MAX_THREADS}"
        )
    x, y, z, *_ = (*lengths, 1, 1)
    return x, y, z
