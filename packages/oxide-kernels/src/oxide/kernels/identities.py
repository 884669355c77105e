"""What `reduce` and `scan` demand of their arguments, and the dtypes that follow from those."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels import dtypes
from oxide.kernels.dtypes import DType
from oxide.kernels.structures import Structure, structure_of


def require_functions(op: Any, transform: Any) -> None:
    if not callable(op) or not (transform is None or callable(transform)):
        raise TypeError("`op` and `transform` must be functions")


def require_one_shape(inputs: Sequence[Any]) -> None:
    if any(x.shape != inputs[0].shape for x in inputs):
        raise ValueError(f"the arrays of `x` differ in shape: {[x.shape for x in inputs]}")


def accumulated(identity: Any, results: Sequence[DType]) -> tuple[Any, ...]:
    """The identity's numbers, each in the type in which its result is accumulated."""
    return tuple(
        (dtypes.accumulator_dtype(dtype) if dtypes.is_float(dtype) else dtype).type(number)
        for dtype, number in zip(results, structure_of(identity).numbers(identity), strict=True)
    )


def field_dtypes(
    identity: Any, element: Structure, sources: Sequence[DType], transform: Any
) -> list[DType]:
    """A NumPy scalar keeps its dtype. A Python number is weak, and takes that of its operands."""
    value = structure_of(identity)
    numbers = value.numbers(identity)
    if not numbers or not all(isinstance(number, _NUMBERS) for number in numbers):
        raise TypeError(
            f"`identity` must be a number, or a tuple or dataclass of them, not {identity!r}"
        )
    operands: Sequence[DType] = sources
    if transform is None:
        _require_alike(value, element, "the elements of `x`")
    elif all(isinstance(number, np.generic) for number in numbers):
        operands = [number.dtype for number in numbers]
    else:
        operands = _transformed(transform, value, element, sources)
    found = [_promoted(number, dtype) for number, dtype in zip(numbers, operands, strict=True)]
    for dtype in found:
        dtypes.require_real(dtype, "identity")
    return found


_NUMBERS = (int, float, np.generic)


def _promoted(number: Any, operand: DType) -> DType:
    if isinstance(number, np.generic):
        return number.dtype
    if isinstance(number, float) and not dtypes.is_float(operand):
        return np.dtype(ox.f64)
    return np.dtype(ox.i64) if operand.kind == "b" and not isinstance(number, bool) else operand


def _transformed(
    transform: Callable[[Any], Any], value: Structure, element: Structure, sources: Sequence[DType]
) -> list[DType]:
    """The dtypes that `transform` gives on the host, for an element of ones."""
    advice = "give each number of `identity` a dtype, as in `ox.f32(0)`"
    try:
        with np.errstate(all="ignore"):
            sample = transform(element.build([dtype.type(1) for dtype in sources]))
    except Exception as error:
        raise TypeError(f"`transform` cannot be tried on the host: {advice}") from error
    _require_alike(value, structure_of(sample), "the results of `transform`")
    numbers = value.numbers(sample)
    if not all(isinstance(number, _NUMBERS) for number in numbers):
        raise TypeError(f"on the host, `transform` gives {sample!r}: {advice}")
    # In a kernel `math` computes in its argument's type, where the host gives a Python float.
    floats = sorted(filter(dtypes.is_float, sources), key=lambda dtype: dtype.itemsize)
    return [floats[-1] if type(n) is float and floats else np.asarray(n).dtype for n in numbers]


def _require_alike(value: Structure, found: Structure, what: str) -> None:
    if len(value.parts) != len(found.parts) or (value.names and value.kind is not found.kind):
        raise TypeError(f"{what} do not have the structure of `identity`")
    for part, other in zip(value.parts, found.parts, strict=True):
        _require_alike(part, other, what)
