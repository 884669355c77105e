"""`map`: its arguments, and the rules for the shapes and dtypes of its results."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.user_operators import Structure, structure_of, weak_result_dtypes
from oxide.kernels.dispatch.dtypes import DType, is_real, named_dtype, require_number, require_out
from oxide.kernels.dispatch.frame import Outputs, call
from oxide.kernels.dispatch.plan import Candidates, Plan

_NUMBERS = int, float, complex, np.generic
_ON_THE_HOST = {"": np.zeros((), bool)}
"""The input of a call that has only numbers, whose result is then NumPy's. `f` does not get it."""


def map(f: Callable[..., Any], /, *arrays: Any, out: Any = None, dtype: Any = None) -> Any:
    """`f` of the arrays' elements, with NumPy's broadcasting, in one kernel.

    Args:
        f: Takes one number from each array, and gives a number. A tuple gives a tuple of arrays.
        arrays: A number may stand for one, and reaches `f` as it is.
        out: An array, or a tuple with one for each result. It may be one of `arrays`.
        dtype: What each result is cast to. By default that of `out`, or else what `f` gives.

    Raises:
        TypeError: `f` is not a function or does not give numbers, an array holds something else,
            or `dtype` is not that of `out`.
        ValueError: The shapes do not broadcast together, or to that of `out`.
        CompileError: `f` cannot be compiled for these arguments, or its results do not fit `out`.
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function, not {type(f).__name__}")
    if isinstance(dtype, tuple):
        raise TypeError("`dtype` is one dtype for all results: convert each of several in `f`")
    if dtype is not None:
        dtype = named_dtype(dtype, "dtype", require_number)
    places, numbers, fixed = [], [], []
    kinds: list[type | None] = []
    for place, x in enumerate(arrays):
        if _is_varying(x.__class__):
            numbers.append(x)
        elif isinstance(x, _NUMBERS):
            fixed.append(x)
        else:
            places.append(place)
        kinds.append(x.__class__ if isinstance(x, _NUMBERS) else None)
    # The first input decides the result's kind, and `torch.compile` makes 0-d arrays of scalars.
    if places and type(first := arrays[places[0]]) is np.ndarray and not first.ndim:
        places.sort(key=lambda at: type(arrays[at]) is np.ndarray and not arrays[at].ndim)
    named = {f"arrays[{place}]": arrays[place] for place in places}
    if not named and out is None:
        named = _ON_THE_HOST
    outputs = Outputs(out) if isinstance(out, tuple) else out
    result = call(
        *(_plan, named, outputs, None, dtype, tuple(places), tuple(kinds)),
        custom=(f, *fixed),
        numbers=numbers,
        require=require_number,
    )
    return result if out is None else out


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | tuple[DType, ...] | None,
    asked: DType | None,
    places: tuple[int, ...],
    kinds: tuple[type | None, ...],
    f: Callable[..., Any],
    *fixed: Any,
) -> Candidates:
    """`kinds` has the class of each argument that is a number. `inputs` are those at `places`."""

    def operands(arrays: Sequence[rt.ArrayView], numbers: Iterable[Any]) -> list[Any]:
        given, varying, others = dict(zip(places, arrays, strict=False)), iter(numbers), iter(fixed)
        return [
            given[place] if kind is None else next(varying if _is_varying(kind) else others)
            for place, kind in enumerate(kinds)
        ]

    try:
        shape = rt.symbolic.broadcast_shapes(*(x.shape for x in inputs))
    except ValueError:
        shapes = ", ".join(str(x.shape) for x in inputs)
        raise ValueError(f"arrays of shapes {shapes} cannot be broadcast together") from None
    if out is None:
        samples = [kind(1) for kind in kinds if kind is not None and _is_varying(kind)]
        structure, dtypes = _results(f, operands(inputs, samples), asked)
    else:
        structure = structure_of(out)
        dtypes = list(structure.flatten(out))
        for dtype in dtypes:
            require_out(dtype, dtype if asked is None else asked, "`dtype`")

    def results(*elements: Any) -> tuple[Any, ...]:
        return structure.flatten(f(*elements), "`f` must give one number for each array of `out`")

    def by_elements(plan: Plan, *arrays: rt.ArrayView) -> None:
        plan.map(results, operands(arrays, plan.numbers), arrays[len(inputs) :])

    outputs = [(shape, dtype) for dtype in dtypes]
    found = Candidates(outputs, {"elements": by_elements}, is_elementwise=True)
    return found._replace(pack=structure.unflatten) if out is None else found


@functools.lru_cache
def _is_varying(cls: type) -> bool:
    """Whether it is a class of number whose value is no part of the plan cache's key."""
    if not issubclass(cls, np.generic) or cls is np.bool_:
        return cls in (int, float)
    return np.dtype(cls).type is cls and is_real(np.dtype(cls))


def _results(
    f: Callable[..., Any], operands: Sequence[Any], asked: DType | None
) -> tuple[Structure, list[DType]]:
    """How `f` nests its numbers, and the dtype of each."""
    sources = [x.dtype if hasattr(x, "dtype") else _python_type(x) for x in operands]
    found = ox.result_type(f, *sources)
    if found is None:  # It always raises, as the launch will report.
        return Structure(), [np.dtype(float) if asked is None else asked]
    structure = structure_of(found)
    dtypes = [] if isinstance(found, list) else list(structure.flatten(found))
    if not dtypes or not all(isinstance(dtype, np.dtype) for dtype in dtypes):
        raise TypeError("`f` must give a number, or a tuple of at least one")
    if asked is not None:
        return structure, [asked] * len(dtypes)
    if ox.f64 in dtypes:
        weak = weak_result_dtypes(lambda *numbers: structure.flatten(f(*numbers)), sources)
        return structure, weak or dtypes
    return structure, dtypes


def _python_type(number: complex) -> type:
    return next(cls for cls in (bool, int, float, complex) if isinstance(number, cls))
