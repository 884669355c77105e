"""Stand-ins for what means something else in a kernel: `math`, casts, and NumPy's constructors.

Each acts as its original outside an interpreted thread, since other host threads may see it.
"""

import cmath
import contextvars
import dis
import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import numpy as np

from oxide.codegen.debugger.arrays import UNWRITTEN, KernelArray, storable
from oxide.codegen.frontend.data.records import is_record_class
from oxide.codegen.frontend.guards import ml_dtypes_name
from oxide.codegen.frontend.intrinsics import INTERPRETER, handler_of
from oxide.codegen.frontend.kinds import COMPLEX_TYPES, FLOAT, Kind, kind_of_class
from oxide.codegen.frontend.library.maths import math_kind
from oxide.codegen.frontend.markers import Const, Mut
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.dispatcher import kernel
from oxide.runtime.abi.dtypes import dtype_named
from oxide.runtime.abi.signature import numba_source
from oxide.runtime.scope import launch_mode

_MODULES = ("math", "cmath", "numpy", "numpy.linalg", "oxide.lang", "numba", "numba.core.types")
_ROUNDINGS = (math.floor, math.ceil, math.trunc)
_UNTYPED = (
    *(math.isnan, math.isinf, math.isfinite, math.isclose, math.prod, math.isqrt, math.factorial),
    *(math.comb, math.perm, math.gcd, math.lcm, cmath.isnan, cmath.isinf, cmath.isfinite),
    cmath.isclose,
)
"""Their results do not depend on the arguments' float type."""
_ROUNDED_ONCE = ("nextafter", "fma")
"""In f32 these are not the rounded result of f64."""
_CALL_METHODS = (np.astype, np.ravel, np.reshape)
_PARTS = {cls: kind for kind, cls in COMPLEX_TYPES.items()}


def stand_in(value: Any) -> Any:
    """For a module or a function. Anything else stands for itself."""
    if type(value) is ModuleType and value.__name__ in _MODULES:
        return _module(value)
    value = _without_numba(value)
    if not callable(value) or isinstance(value, type | np.ufunc):
        return value
    module = getattr(value, "__module__", None)
    if module in ("math", "cmath") and type(value) is BuiltinFunctionType:
        return value if value in _UNTYPED or not handler_of(value) else _maths(value)
    if str(module).partition(".")[0] == "numpy" and handler_of(value):
        return _numpy(value)
    return _numba(value) if numba_source(value) else unobserved(value)


def _without_numba(value: Any) -> Any:
    """NumPy's class for one of Numba's number types."""
    is_type = type(value).__module__ == "numba.core.types.scalars"
    return dtype.type if is_type and (dtype := dtype_named(str(value))) else value


def _numba(function: Any) -> Callable[..., Any]:
    """Its Python source, with the conversions of any signature that the decorator was given."""
    from oxide.codegen.frontend.numba_helpers import closest_signature, facts_of

    source, _, signatures = facts_of(function) or ()

    def converted(name: str | None, value: Any) -> Any:
        dtype = dtype_named(name or "")
        return dtype.type(storable(dtype, value)) if dtype and np.isscalar(value) else value

    @_in_threads(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if type(function).__name__ == "DUFunc" and any(map(np.ndim, args)):
            items = np.broadcast(*args)
            return _numpy(np.array)([call(*each) for each in items]).reshape(items.shape)
        if not signatures:
            return source(*args, **kwargs)
        bound = inspect.signature(source).bind(*args, **kwargs)
        bound.apply_defaults()
        *parameters, result = closest_signature(signatures, bound.args)
        return converted(result, source(*map(converted, parameters, bound.args)))

    return call


@functools.cache
def _module(module: ModuleType) -> ModuleType:
    def attribute(name: str) -> Any:
        value = getattr(module, name)
        if INTERPRETER.get() is None:
            return value
        value = _without_numba(value)
        if is_integer_class(value):
            # The class itself is needed as a dtype, or in `type(x) is ox.u8`.
            frame = sys._getframe(1)
            return cast_to(value) if frame.f_lasti in callee_offsets(frame.f_code) else value
        if name not in known:
            known[name] = stand_in(value)
            if known[name] is getattr(module, name):
                setattr(proxy, name, value)
        return known[name]

    known: dict[str, Any] = {}
    proxy = ModuleType(module.__name__, module.__doc__)
    vars(proxy).update(__getattr__=attribute, __dir__=functools.partial(dir, module))
    return proxy


def rounded(number: Any, ndigits: Any = None) -> Any:
    """`round`, which the classes of ml_dtypes lack."""
    if not ml_dtypes_name(type(number)):
        return round(number, ndigits)
    return round(float(number)) if ndigits is None else np.round(number, ndigits)


def is_integer_class(value: object) -> bool:
    return type(value) is type and issubclass(value, np.integer) and bool(kind_of_class(value))


@functools.cache
def cast_to(cls: type) -> Callable[..., Any]:
    dtype: np.dtype[Any] = np.dtype(cls)

    def cast(value: Any = 0, /) -> Any:
        return cls(value if INTERPRETER.get() is None else storable(dtype, value))

    return cast


@functools.lru_cache(1024)
def callee_offsets(code: CodeType) -> frozenset[int]:
    """The instructions that load what is then called, as `ox.u8` is in `ox.u8(x)`.

    Of the expressions that start at one place, the callee is the longest short of a call.
    """
    last: dict[tuple[int | None, int | None], int] = {}
    offsets = set()
    for step in dis.get_instructions(code):
        if step.positions is None or step.opname in ("PRECALL", "KW_NAMES", "PUSH_NULL"):
            continue
        start = step.positions.lineno, step.positions.col_offset
        if step.opname == "CALL" and start in last:
            offsets.add(last[start])
        last[start] = step.offset
    return frozenset(offsets)


def _in_threads(original: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(interpreted: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return (original if INTERPRETER.get() is None else interpreted)(*args, **kwargs)

        call.__name__ = call.__qualname__ = original.__name__
        return call

    return decorate


@functools.cache
def _maths(function: Any) -> Callable[..., Any]:
    @_in_threads(function)
    def rounding(number: Any, /) -> Any:
        return function(number.item() if isinstance(number, np.generic | np.ndarray) else number)

    @_in_threads(function)
    def computing(*args: Any) -> Any:
        if function is math.dist:
            args = tuple(map(tuple, args))
        elif KernelArray in map(type, args):  # A 0-d array stands for its element.
            args = tuple(arg[()] if isinstance(arg, np.ndarray) else arg for arg in args)
        operands = sum(args, ()) if function is math.dist else args
        kind = _float_kind(*map(type, operands[: 1 if function is math.ldexp else None]))
        if kind != FLOAT and function.__name__ in _ROUNDED_ONCE:
            return _typed(kind, _compiled(function, args))
        if kind != FLOAT and len(args) > 1 and function not in (math.dist, math.ldexp):
            args = tuple(
                _typed(kind, arg * 1.0) if type(arg) in (int, float) else arg for arg in args
            )
        elif function is math.ldexp:
            args = args[0], int(args[1])
        try:
            return _typed(kind, function(*args))
        except (ArithmeticError, ValueError):
            return _typed(kind, _compiled(function, args))

    return rounding if function in _ROUNDINGS else computing


@functools.cache
def _float_kind(*classes: type) -> Kind:
    return math_kind(FLOAT, *(_PARTS.get(cls) or kind_of_class(cls) or FLOAT for cls in classes))


def _typed(kind: Kind, result: Any) -> Any:
    if type(result) is tuple:
        return tuple(_typed(kind, part) for part in result)
    if type(result) is float:
        return kind.python_type(result)
    return COMPLEX_TYPES[kind](result) if type(result) is complex else result


@kernel
def _evaluate(function: Const[Any], args: Any, out: Mut) -> None:
    out[0] = function(*args)


def _compiled(function: Any, args: tuple[Any, ...]) -> Any:
    """The CPU device's result, where Python raises and a kernel follows IEEE 754."""
    out = np.zeros(1, complex if function.__module__ == "cmath" else float)

    def launch() -> None:
        with launch_mode(None):
            _evaluate.configure(1, 1, device="cpu")(function, args, out)

    contextvars.Context().run(launch)
    return out.item()


@functools.cache
def _numpy(function: Any) -> Callable[..., Any]:
    @_in_threads(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        launch: Any = INTERPRETER.get()
        args = tuple(launch.dtype(arg) if is_record_class(arg) else arg for arg in args)
        if function not in _CALL_METHODS:  # NumPy's own code may reshape what a kernel may not.
            args = tuple(np.asarray(arg) if isinstance(arg, KernelArray) else arg for arg in args)
        if is_record_class(kwargs.get("dtype")):
            kwargs["dtype"] = launch.dtype(kwargs["dtype"])
        result = _CONSTRUCTORS.get(function, function)(*args, **kwargs)
        if type(result) is not np.ndarray:
            return result
        return result[()] if function is np.where and not result.ndim else launch.adopt(result)

    return call


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    if dtype is None and is_record_class(type(fill_value)):
        launch: Any = INTERPRETER.get()
        dtype = launch.dtype(type(fill_value))
    if dtype is None:
        return np.full(shape, fill_value)
    array = np.empty(shape, dtype)
    array[...] = storable(array.dtype, fill_value)
    return array


def _array(source: Any, dtype: Any = None, **options: Any) -> Any:
    values = source if dtype is None else storable(np.dtype(dtype), source)
    return np.array(values, dtype, **options)


def _unwritten(make: Any, *args: Any, **kwargs: Any) -> Any:
    """So that a rerun gives the same."""
    array = make(*args, **kwargs)
    np.ndarray(array.nbytes, np.uint8, array)[:] = UNWRITTEN
    return array


_CONSTRUCTORS: dict[Any, Callable[..., Any]] = {
    np.full: _full,
    np.array: _array,
    **{make: functools.partial(_unwritten, make) for make in (np.empty, np.empty_like)},
}
