"""Call dispatch: inlining, intrinsics, constructors, and pure calls made at compile time."""

import functools
import inspect
import operator
import typing
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.arrays import load
from oxide.codegen.frontend.data.objects import construct, initialize, is_generated, special_method
from oxide.codegen.frontend.data.sequences import RUN_TIME, as_host
from oxide.codegen.frontend.faults import fail, literal
from oxide.codegen.frontend.flow.unions import split_union, split_unions
from oxide.codegen.frontend.guards import ml_dtypes_name
from oxide.codegen.frontend.inlining import inline, inline_function
from oxide.codegen.frontend.intrinsics import Handler, handler_of
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.suggestions import instead_of_calling, suggest
from oxide.codegen.frontend.values import (
    Array,
    Closure,
    Mutable,
    Partial,
    Union,
    Value,
    is_constant,
)

_LRU_CACHE = type(functools.cache(len))
_GETTERS: Any = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_IMMUTABLE = (str, bytes, int, float, complex, tuple, frozenset, range, slice, np.generic, np.dtype)
_PURE_MODULES = ("math", "cmath")
_PURE = (
    *(ascii, bin, chr, hex, oct, ord, bytes, frozenset, issubclass, hash),
    *(np.dtype, np.iinfo, np.finfo, np.issubdtype),
)
_PURE_IDS = frozenset(map(id, _PURE))
_ON_NUMBERS = frozenset(map(id, (complex, divmod, max, min, pow, round)))
_MATHS_MODULES = (*_PURE_MODULES, "oxide.codegen.frontend.library.maths")


def call(cx: Context, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if type(function) is FunctionType and function in cx.closures and not handler_of(function):
        return inline_function(cx, function, args, kwargs)
    if isinstance(function, Closure):
        return inline(cx, function, args, kwargs)
    if isinstance(function, Partial):
        return call(cx, function.function, (*function.args, *args), function.kwargs | kwargs)
    if isinstance(function, Union):
        return split_union(cx, function, lambda option: call(cx, option, args, kwargs))
    if handler := handler_of(function):
        return _call_intrinsic(cx, function, handler, args, kwargs)
    if is_pure(function):
        return call_on_host(cx, function, args, kwargs)
    if is_generated(function) and function.__name__ == "__init__" and isinstance(args[0], Mutable):
        initialize(cx, function, args[0], args[1:], kwargs)
        return None
    # The exact class: a proxy passes `isinstance`, and a subclass may override `__call__`.
    cls = type(function)
    if cls is FunctionType and not _is_foreign(function):
        return inline_function(cx, function, args, kwargs)
    if is_numbas(function):
        from oxide.codegen.frontend.numba_helpers import call_numba

        if (result := call_numba(cx, function, args, kwargs)) is not NotImplemented:
            return result
    if cls is MethodType:
        return call(cx, function.__func__, (cx.lift(function.__self__, "self"), *args), kwargs)
    if issubclass(cls, functools.partial) and cls.__call__ is functools.partial.__call__:
        given = cx.guards.contents(function.keywords)
        keywords = {name: cx.lift(value, name) for name, value in given}
        fixed = Partial(function.func, cx.lift(function.args, "args"), keywords)
        return call(cx, fixed, args, kwargs)
    if cls in _GETTERS:
        maker, made_from = function.__reduce__()[:2]
        return call(cx, call(cx, maker, made_from, {}), args, kwargs)
    if cls is _LRU_CACHE:
        return call(cx, function.__wrapped__, args, kwargs)
    if not isinstance(function, Value) and isinstance(typing.get_origin(function), type):
        return call(cx, typing.get_origin(function), args, kwargs)
    if issubclass(cls, type) and not _is_foreign(function):
        if special_method(cx, function, "__call__"):
            raise cx.error(
                f"a kernel cannot make a {function.__name__}: its metaclass has a `__call__`",
                "make it before the launch, or use a dataclass",
            )
        return construct(cx, function, args, kwargs)
    if (isinstance(function, Value) or not _is_foreign(function)) and (
        method := special_method(cx, function, "__call__")
    ):
        return call(cx, method, (function, *args), kwargs)
    if isinstance(function, Value) or not callable(function):
        raise cx.python_error(
            TypeError,
            f"{describe(function)} cannot be called",
            suggest(f"{describe(function)}()", ()),
        )
    name = getattr(function, "__name__", None) or cls.__name__
    problem = f"`{name}` cannot be called in a kernel"
    if function.__class__ is not cls:
        hint = "write the decorator as a plain function, which a kernel can inline"
        raise cx.error(f"{problem}: it is wrapped in a {cls.__name__}", hint)
    raise cx.error(problem, instead_of_calling(function, is_constant((*args, *kwargs.values()))))


def is_numbas(value: Any) -> bool:
    """Whether it is one of Numba's classes or functions, or an instance of such a class."""
    owner = value if issubclass(type(value), type | FunctionType) else type(value)
    return str(owner.__module__).startswith("numba.")


def _is_foreign(function: Any) -> bool:
    """Whether `function` is a host library's, where inlining would fail deep in its source."""
    module = getattr(function, "__module__", None)
    if type(function) is FunctionType:  # `functools.wraps` copies `__module__`.
        module = function.__globals__.get("__name__", module)
    is_exception = isinstance(function, type) and issubclass(function, BaseException)
    libraries = ("numpy", "numba", "torch", "cupy", "scipy", "random", "builtins", "itertools")
    return not is_exception and str(module).partition(".")[0] in libraries


def is_pure(function: Any) -> bool:
    if type(function) is BuiltinFunctionType:
        if function.__module__ in _PURE_MODULES or isinstance(function.__self__, _IMMUTABLE):
            return True
    elif type(function) is MethodDescriptorType:
        return issubclass(function.__objclass__, _IMMUTABLE)
    elif type(function) is np.ufunc:
        # One from `np.frompyfunc` has only a loop over objects, which runs any Python code.
        return not all("O" in loop for loop in function.types)
    elif type(function) is type and ml_dtypes_name(function) in ("finfo", "iinfo"):
        return True
    return id(function) in _PURE_IDS


def call_on_host(cx: Context, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a pure function on constant arguments at compile time, and guard its result."""
    name = getattr(function, "__name__", "this")
    args = as_host(cx, tuple(args))
    kwargs = {keyword: as_host(cx, value) for keyword, value in kwargs.items()}
    if any(value is RUN_TIME for value in (args, *kwargs.values())):
        problem = f"in a kernel, `{name}` works only on constants"
        raise cx.error(problem, instead_of_calling(function, on_constants=False))
    try:
        with np.errstate(all="ignore"):
            result = cx.guards.call(function, args, kwargs)
    except (ArithmeticError, LookupError, ValueError) as error:
        fail(cx, type(error), literal(str(error)))
    except Exception as error:
        raise cx.python_error(type(error), str(error)) from None
    if isinstance(result, list):
        return cx.new_mutable(list, tuple(result))
    return result


def _takes_numbers(function: Any) -> bool:
    """Whether a 0-d array among the function's arguments stands for its element."""
    return id(function) in _ON_NUMBERS or getattr(function, "__module__", None) in _MATHS_MODULES


def _call_intrinsic(
    cx: Context, function: Any, handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    # A join may leave one of several arrays, in different memories or of different dtypes.
    if any(type(one) is Union and Array in map(type, one.options) for one in args):
        return split_unions(
            cx, args, lambda *options: _call_intrinsic(cx, function, handler, options, kwargs)
        )
    if Array in map(type, args) and _takes_numbers(function):
        args = [load(cx, one) if type(one) is Array and not one.shape else one for one in args]
    try:
        return handler(cx, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(handler).bind(cx, *args, **kwargs)
        except TypeError as mistake:
            name = getattr(function, "__name__", "this").lstrip("_")
            raise cx.python_error(TypeError, f"{name}() in a kernel: {mistake}") from None
        raise
