"""NumPy's routines on whole arrays, and `bisect`. A module here is imported by its first call.

Most are written in the kernel language, over the few primitives of `operands`. A routine's
parameters are the first of NumPy's, in its order; any other argument is refused.
"""

import bisect
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_unions
from oxide.codegen.frontend.intrinsics import METHODS, H, attribute, handles

_BY_MODULE: dict[str, tuple[Any, ...]] = {
    "reductions": (
        *(np.sum, np.prod, np.mean, np.average, np.var, np.std, np.any, np.all, np.count_nonzero),
        *(np.min, np.amin, np.max, np.amax, np.ptp, np.argmin, np.argmax),
        *(np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nanmin, np.nanmax),
    ),
    "ordering": (
        *(bisect.bisect_left, bisect.bisect_right, np.searchsorted, np.interp),
        *(np.sort, np.ndarray.sort, np.argsort, np.median),
    ),
    "mathematics": (
        *(np.cumsum, np.cumprod, np.diff, np.polyval, np.nan_to_num),
        *(np.isclose, np.allclose, np.array_equal),
    ),
    "linalg": (
        *(np.dot, np.vdot, np.inner, np.outer, np.cross, np.trace),
        *(np.linalg.norm, np.linalg.det, np.linalg.inv, np.linalg.solve, np.linalg.cholesky),
    ),
    "tensors": (np.einsum, np.tensordot, np.kron, np.linalg.matrix_power),
    "creation": (
        *(np.eye, np.identity, np.arange, np.linspace, np.full_like, np.asarray, np.copy),
        *(np.astype, np.ndarray.astype, np.ndarray.flatten, np.ndarray.tolist, np.ndarray.item),
        *(np.stack, np.concatenate, np.hstack, np.vstack, np.column_stack, np.append),
        *(np.roll, np.tile, np.repeat, np.take, np.diag, np.triu, np.tril),
        *(np.block, np.pad, np.delete),
    ),
    "views": (
        *(np.ravel, np.ndarray.view, np.reshape, np.transpose, np.swapaxes, np.moveaxis),
        *(np.squeeze, np.expand_dims, np.flip, np.flipud, np.fliplr, np.diagonal),
        *(np.shape, np.ndim, np.size, np.ndarray.flat),
        *(np.atleast_1d, np.atleast_2d, np.fill_diagonal, np.unravel_index),
    ),
}
_AS_METHODS: tuple[Any, ...] = (
    *(np.var, np.std, np.argmin, np.argmax, np.cumsum, np.cumprod),
    *(np.searchsorted, np.ndarray.sort, np.argsort),
    *(np.dot, np.trace, np.ndarray.astype, np.ndarray.flatten, np.ndarray.tolist, np.ndarray.item),
    *(np.repeat, np.take, np.ravel, np.ndarray.view, np.swapaxes, np.squeeze, np.diagonal),
)
_ALSO_OF_NUMBERS: tuple[Any, ...] = (
    np.sum,
    np.prod,
    np.mean,
    np.any,
    np.all,
    np.min,
    np.max,
    np.round,
)
"""Methods of both arrays and NumPy's scalars, which code for any number of axes may meet."""

_IMPLEMENTATIONS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}


def implements(*routines: Any) -> Callable[[H], H]:
    """In a kernel, `routines` call the decorated function, a primitive or a plain one."""

    def register(implementation: H) -> H:
        given = inspect.signature(implementation).parameters.values()
        parameters = [one.replace(annotation=one.empty) for one in given if one.name != "cx"]
        for routine in routines:
            _IMPLEMENTATIONS[routine] = implementation, inspect.Signature(parameters)
        return implementation

    return register


def _call(module: str, routine: Any, cx: Context, /, *args: Any, **kwargs: Any) -> Any:
    importlib.import_module(f"{__name__}.{module}")
    implementation, signature = _IMPLEMENTATIONS[routine]
    try:
        signature.bind(*args, **kwargs)
    except TypeError as mistake:
        name = routine.__name__
        hint = f"a kernel has `{name}{signature}`"
        raise cx.error(f"{name}() in a kernel: {mistake}", hint) from None
    return split_unions(cx, args, functools.partial(cx.call, implementation, **kwargs))


for _module, _routines in _BY_MODULE.items():
    for _routine in _routines:
        handles(_routine)(functools.partial(_call, _module, _routine))
METHODS.update({(np.ndarray, routine.__name__): routine for routine in _AS_METHODS})
for _cls in (np.ndarray, np.generic):
    METHODS.update({(_cls, routine.__name__): routine for routine in _ALSO_OF_NUMBERS})
    METHODS[_cls, "clip"] = lambda a, min=None, max=None: np.clip(a, min, max)
METHODS[np.generic, "conj"] = np.conjugate
for _name in ("conj", "conjugate"):
    # Unlike the function, the method gives a real array itself, and no copy.
    METHODS[np.ndarray, _name] = lambda a: np.conjugate(a) if a.dtype.kind == "c" else a
attribute(np.ndarray, "flat")(lambda cx, array: cx.call(np.ndarray.flat, array))
