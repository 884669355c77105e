"""The functions of `scipy.special`, written in the kernel language and imported on first use.

Each takes f32s or f64s, and computes in that type. Few are in the C library of every platform, so
these serve both devices, and a bundle needs nothing new where it is loaded.
"""

from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.guards import is_scipys
from oxide.codegen.frontend.intrinsics import UFUNC_HANDLERS
from oxide.codegen.frontend.values import is_constant


def _call(ufunc: np.ufunc, cx: Context, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and is_constant(args) and not any(isinstance(one, tuple | range) for one in args):
        return cx.call_on_host(ufunc, *args)  # As any pure function of constants is.
    from oxide.codegen.frontend.library.special.ufuncs import call_scipy

    cx.guards.note(is_scipys, ufunc)  # A ufunc's key has only its name and its loops.
    return call_scipy(cx, ufunc, args, kwargs)


UFUNC_HANDLERS["scipy.special"] = _call
