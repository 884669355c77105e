"""`ox.result_type`: the dtypes that a function gives in a kernel."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import kind_of, numpy_type
from oxide.codegen.frontend.structure import as_record, describe, is_complex, python_type
from oxide.codegen.jit.dispatcher import kernel
from oxide.codegen.jit.examples import Example, lengths_of
from oxide.codegen.jit.specialization import without_frames
from oxide.runtime import default_device
from oxide.runtime.abi import as_dtype
from oxide.runtime.abi.signature import is_named_tuple
from oxide.runtime.symbolic import TRACER


def result_type(f: Callable[..., Any], /, *dtypes: Any) -> Any:
    """What `f` gives in a kernel for numbers of these dtypes, found by compiling it.

    That is a dtype, or a tuple or frozen dataclass of them as `f` has its numbers. Where a type
    depends on the path taken, it is one that holds them all. The classes `int`, `float` and `bool`
    stand for Python's own numbers. The result is `None` if `f` always raises. Raises `CompileError`
    if `f` cannot be compiled, or gives something other than numbers.
    """
    python = (int, float, bool, complex)
    classes = [d if any(d is cls for cls in python) else as_dtype(d).type for d in dtypes]
    signature, leaves = _call._parameters.describe((f, tuple(cls(1) for cls in classes)), {})
    target = default_device().target
    # No launch is described, since what `f` captures may be symbolic. But its small arrays need
    # their lengths.
    example = Example({name: n for name, n in lengths_of(leaves).items() if type(n) is int})
    with tracer.paused() if (tracer := TRACER.get()) else contextlib.nullcontext():
        try:
            build = _call._build(_call._lookup(signature, target), signature, target, example)
        except CompileError as error:
            raise without_frames(error) from None
    return build._result_type


@kernel
def _call(f: Any, numbers: Any) -> None:
    _note(f(*numbers))


@primitive
def _note(cx: Context, value: Any) -> None:
    cx.result_type = _dtypes(cx, value)


def _dtypes(cx: Context, value: Any) -> Any:
    cls: Any = python_type(value)
    if kind := kind_of(value):
        return np.dtype(numpy_type(kind.type))
    if is_complex(value):
        return np.dtype(cls)
    if issubclass(cls, tuple | list):
        items = [_dtypes(cx, item) for item in sequences.collect(cx, value)]
        return cls._make(items) if is_named_tuple(cls) else cls(items)
    if (record := as_record(value)) is None or cls in (range, slice):
        raise cx.error(f"the function gives {describe(value)}, which has no dtype")
    instance = object.__new__(cls)
    for name, field in record.fields.items():
        object.__setattr__(instance, name, _dtypes(cx, field))
    return instance
