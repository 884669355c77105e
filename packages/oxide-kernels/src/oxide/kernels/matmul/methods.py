"""The ways to compute a product: each readies the operands for one kernel, and launches it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, divide_up, unravel
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.matmul import hopper, tails, thin, tiled, warps
from oxide.kernels.matmul.arranging import (
    aligned_order,
    arranged,
    nearest_order,
    swapped,
)
from oxide.kernels.matmul.batches import Epilogue, count_matrices, finished
from oxide.kernels.matmul.residuals import residuals_of
from oxide.kernels.matmul.tilings import STAGING_COLS, Tiling

_STEP = 16
"""The parts of a split depth are multiples of this, which keeps them aligned."""
_IN_FLIGHT = 16


class Product(NamedTuple):
    """`c = epilogue(a @ b)`. The three have the same number of axes, which is at least two."""

    a: rt.ArrayView
    b: rt.ArrayView
    c: rt.ArrayView
    epilogue: Epilogue
    accumulator: dtypes.DType
    widens: bool
    """The tensor cores are to take fp8 as f16."""


Method = Callable[[Plan, Product], None]


def by_wgmma(tiling: Tiling, plan: Plan, product: Product, parts: int = 1) -> None:
    """The tiles of the last wave are each cut into so many `parts` along the depth."""
    a, b, orders = _for_tensor_cores(plan, product)
    c, epilogue = product.c, product.epilogue
    launch = hopper.launch_for(tiling, c, plan.device.sm_count, parts)
    residuals, way = residuals_of(epilogue, c), way_out(tiling, product)
    tail = tails.allocate(plan, c, tiling, parts, product.accumulator) if parts > 1 else None
    plan.launch(launch, a, b, c, epilogue, tiling, orders, way, residuals, tail)
    if tail is not None:
        tails.finish(plan, tail, c, epilogue, tiling, way)


def way_out(tiling: Tiling, product: Product) -> str:
    """How the sums get to the result, as `hopper_matmul` names it."""
    c = product.c
    if tiling.cols < STAGING_COLS or product.accumulator == ox.f64:
        return "scatter"
    by_tma = (
        product.epilogue is None
        and c.dtype in dtypes.HALVES
        and product.accumulator == ox.f32
        and tiling.cols % STAGING_COLS == 0
        and c.shape[-1] * c.dtype.itemsize % VECTOR_BYTES == 0
        and aligned_order(c) == "C"
    )
    return "tma" if by_tma else nearest_order(c)


def by_mma(shape: warps.Warps, plan: Plan, product: Product) -> None:
    a, b, orders = _for_tensor_cores(plan, product)
    blocks = count_matrices(product.c) * warps.tiles_in(product.c.shape, shape.tile)
    launch = warps.kernel_for(shape).configure(blocks)
    plan.launch(launch, a, b, product.c, product.epilogue, shape, orders, product.accumulator)


def by_tiles(side: int, plan: Plan, product: Product) -> None:
    a, b, c, epilogue, accumulator, _ = product
    launch = tiled.tiled_matmul.configure(count_matrices(c) * warps.tiles_in(c.shape, (side, side)))
    plan.launch(launch, a, b, c, epilogue, side, nearest_order(a) + nearest_order(b), accumulator)


def by_lines(plan: Plan, product: Product) -> None:
    a, b, c, epilogue, accumulator, _ = product
    kernel = thin.down_columns if nearest_order(b) == "F" else thin.along_rows
    launch = kernel.configure(count_matrices(c) * divide_up(c.shape[-1], columns_of_a_block(b)))
    plan.launch(launch, a, b, c, epilogue, 1 if c.shape[-2] == 1 else thin.MOST_ROWS, accumulator)


def columns_of_a_block(b: rt.ArrayView) -> int:
    """How many `by_lines` gives to each block."""
    if nearest_order(b) == "F":
        return thin.WARPS
    return thin.LANES_ACROSS * thin.vector_length(b.dtype.itemsize)


def transposed(method: Method, plan: Plan, product: Product) -> None:
    """Compute `c.T = b.T @ a.T`, which turns few rows into few columns and back."""
    a, b, c, epilogue = product[:4]
    turned = None if epilogue is None else lambda value, row, col: epilogue(value, col, row)
    method(plan, Product(swapped(b), swapped(a), swapped(c), turned, *product[4:]))


def in_parts(parts: int, method: Method, plan: Plan, product: Product) -> None:
    """Compute up to `parts` shares of the depth as a batch, and then add them up in order."""
    a, b, c, epilogue, accumulator, widens = product
    depth = a.shape[-1]
    share = _best_share(depth, parts)
    parts, rest = divmod(depth, share)
    partials = plan.workspace((parts + bool(rest), *c.shape), accumulator)

    def shares(x: rt.ArrayView) -> rt.ArrayView:
        cut = x[..., : parts * share].reshape(*x.shape[:-1], parts, share)
        return cut.transpose(x.ndim - 1, *range(x.ndim - 1), x.ndim)

    whole = shares(a), swapped(shares(swapped(b))), partials[:parts]
    method(plan, Product(*whole, None, accumulator, widens))
    if rest:
        last = a[..., -rest:], b[..., -rest:, :], partials[parts]
        method(plan, Product(*last, None, accumulator, widens))
    plan.launch(add_parts.over(c.size), partials.reshape(len(partials), -1), c, epilogue)


def _best_share(depth: int, parts: int) -> int:
    """What is left over takes a launch of its own after the others, so it should be short."""
    shares = (
        (depth // count // _STEP + up) * _STEP
        for count in range(parts // 2 + 1, parts + 1)
        for up in (0, 1)
    )
    fitting = (share for share in shares if depth // share <= parts)
    return min(fitting, key=lambda share: share + depth % share)


@ox.kernel(block=128, negative_indices=False)
def add_parts(partials: ox.Array, c: ox.Mut, epilogue: Any) -> None:
    """`partials` has a row for each part, with the elements of `c` in C order."""
    ox.grid.wait_for_previous()
    if (position := ox.index()) < min(c.size, partials.shape[1]):
        at, parts = unravel(position, c.shape), partials[:, position]
        total = partials.dtype.type(0)
        for first in range(0, len(parts), _IN_FLIGHT):
            total = sum(ox.load_vector(parts, first, _IN_FLIGHT, fill=0), total)
        c[at] = finished(c, epilogue, total, *at[-2:])


def _for_tensor_cores(plan: Plan, product: Product) -> tuple[rt.ArrayView, rt.ArrayView, str]:
    # Only elements of 2 bytes can be transposed on their way, and those of 8 go one by one.
    left, right = (dtypes.HALVES[0] if product.widens else x.dtype for x in product[:2])
    is_free = left.itemsize in (2, 8)
    a, order_a = arranged(plan, product.a, left, None if is_free else "C")
    b, order_b = arranged(plan, product.b, right, None if is_free else "F")
    return a, b, order_a + order_b
