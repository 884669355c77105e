"""0-d arrays as numbers, and the registration of `datetime64` and `timedelta64`."""

import importlib
from typing import Any, NoReturn

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.arrays import load
from oxide.codegen.frontend.intrinsics import attribute, handles, method
from oxide.codegen.frontend.library.ufuncs import substitute_ufunc
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array
from oxide.runtime.abi.signature import TIME_CLASSES

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@method(np.ndarray, "__index__")
def _index(cx: Context, array: Array) -> Any:
    if array.shape or array.dtype.kind not in "iu":
        raise cx.python_error(TypeError, f"expected an integer, not {describe(array)}")
    return load(cx, array)


def _not_a_time(number: Any, /) -> NoReturn:
    raise TypeError("`isnat` needs a datetime64 or a timedelta64")


def _on_times(name: str, detail: Any) -> Any:
    """The handler `name` of `data.times`, which is imported only by a kernel that needs it."""

    def handler(cx: Context, /, *args: Any, **kwargs: Any) -> Any:
        times = importlib.import_module("oxide.codegen.frontend.data.times")
        return getattr(times, name)(cx, detail, *args, **kwargs)

    return handler


for _name in (*_ARITHMETIC, *_COMPARISONS):
    method(TIME_CLASSES, f"__{_name}__")(_on_times("binary", _name))
for _name in _ARITHMETIC:
    method(TIME_CLASSES, f"__r{_name}__")(_on_times("reflected", _name))
for _name in ("neg", "pos", "abs", "bool"):
    method(TIME_CLASSES, f"__{_name}__")(_on_times("unary", _name))
for _name in ("astype", "view"):
    method(TIME_CLASSES, _name)(_on_times("as_type", _name))
for _name in ("dtype", "itemsize", "real", "imag", "conjugate", "item", "bit_count", "bit_length"):
    attribute(TIME_CLASSES, _name)(_on_times("fact", _name))
for _cls in TIME_CLASSES:
    handles(_cls)(_on_times("construct", _cls))
substitute_ufunc(np.isnat, _not_a_time)
