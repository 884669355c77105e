"""The dtypes in which `reduce` and `scan` work, which follow from the identity and the operands."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels import dtypes
from oxide.kernels.dtypes import DType
from oxide.kernels.structures import Structure, structure_of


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
        _require_alike(value, element)
    elif all(isinstance(number, np.generic) for number in numbers):
        operands = [number.dtype for number in numbers]
    else:
        operands = _transformed(transform, value, element, sources)
    found = [_promoted(number, dtype) for number, dtype in zip(numbers, operands, strict=True)]
    for dtype in found:
        dtypes.require_real(dtype, "identity")
    return found


_NUMBERS = (int, float, np.generic)
_MISFIT = "misfit"


def _promoted(number: Any, operand: DType) -> DType:
    if isinstance(number, np.generic):
        return number.dtype
    if isinstance(number, float) and not dtypes.is_float(operand):
        return np.dtype(ox.f64)
    return np.dtype(ox.i64) if operand.kind == "b" and not isinstance(number, bool) else operand


def _transformed(
    transform: Callable[[Any], Any], value: Structure, element: Structure, sources: Sequence[DType]
) -> list[DType]:
    """The dtypes that `transform` gives in a kernel. A trial on the host would see one branch."""
    numbers = tuple(dtype.type(1) for dtype in sources)
    names = _reported(name_operands.compile(transform, numbers, True, element, value).ir)
    if not names:  # It always raises, as the launch will report.
        return [sources[0]] * value.size
    if _MISFIT in names:
        raise TypeError("the results of `transform` do not have the structure of `identity`")
    # A Python float is weak, as it would be if it met the elements.
    floats = sorted(filter(dtypes.is_float, sources), key=lambda dtype: dtype.itemsize)
    return [floats[-1] if name == "float" and floats else np.dtype(name) for name in names]


@ox.kernel
def name_operands(
    transform: Any, numbers: Any, unknown: bool, element: ox.Const[Any], value: ox.Const[Any]
) -> None:
    """It is never launched. The message in its IR names the types that the compiler found."""
    names = _type_names(value, transform(element.build(numbers)))
    assert unknown, f"types of the operands: {names};"


def _type_names(value: Structure, operand: Any) -> str:
    if not value.fits(operand):
        return _MISFIT
    if value.kind is None:
        return type(operand).__name__ if isinstance(operand, _NUMBERS) else _MISFIT
    pairs = zip(value.parts, value.items(operand), strict=True)
    return " ".join([_type_names(part, item) for part, item in pairs])


@functools.lru_cache(maxsize=256)
def _reported(ir: str) -> list[str]:
    found = re.search(r"types of the operands: ([\w ]*);", ir)
    return found[1].split() if found else []


def _require_alike(value: Structure, element: Structure) -> None:
    if len(value.parts) != len(element.parts) or (value.names and value.kind is not element.kind):
        raise TypeError("the elements of `x` do not have the structure of `identity`")
    for part, other in zip(value.parts, element.parts, strict=True):
        _require_alike(part, other)
