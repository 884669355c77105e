"""The dtypes in which `reduce` and `scan` work, from the identity, the operands and `op`."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.structures import Structure, structure_of
from oxide.kernels.user_operators import is_product, is_sum


def accumulated(identity: Any, results: Sequence[DType]) -> tuple[Any, ...]:
    """The identity's numbers, each in the type in which its result is accumulated."""
    pairs = zip(results, structure_of(identity).numbers(identity), strict=True)
    return tuple(_accumulator(dtype).type(number) for dtype, number in pairs)


def _accumulator(result: DType) -> DType:
    return dtypes.accumulator_dtype(result) if dtypes.is_float(result) else result


def is_float_product(op: Any, identity: Any, results: Sequence[DType]) -> bool:
    """Whether the call is a `prod` or a `cumprod` of floats by another name."""
    is_one = isinstance(identity, _NUMBERS) and bool(identity == 1)
    return is_one and is_product(op) and dtypes.is_float(results[0])


def field_dtypes(
    op: Any,
    identity: Any,
    element: Structure,
    sources: Sequence[DType],
    transform: Any,
    out: DType | None = None,
) -> list[DType]:
    """A NumPy scalar keeps its dtype. A Python number is weak, and takes that of its operands.

    It takes a wider one if `op` could outgrow that, or if a float `out` is wider.
    """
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
    weak = [not isinstance(number, np.generic) for number in numbers]
    if value.kind is None and weak[0]:
        if dtypes.is_float(found[0]) and out is not None and dtypes.is_float(out):
            return [dtypes.common_dtype(found[0], out)]
        if found[0].kind != "b" and (is_sum(op) or is_product(op)):
            # These wrap the same in a narrow `out` as they would on their way into it.
            wraps = found[0].kind in "iu" and out is not None and out.kind in "iu"
            return [dtypes.total_dtype(found[0], out if wraps else None, None)]
    return _with_room(op, value, found, weak)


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
    """The dtypes that `transform` gives in a kernel. A trial on the host would see one branch."""
    widest = max(
        filter(dtypes.is_float, sources), key=lambda d: d.itemsize, default=np.dtype(float)
    )
    one = widest.type(1)

    def operands(*numbers: Any) -> Any:
        given = _numbers_in(value, transform(element.build(numbers)))
        return [(number, number * one) for number in given]

    found = ox.result_type(operands, *sources)
    if found is None:  # It always raises, as the launch will report.
        return [sources[0]] * value.size
    if len(found) != value.size:
        raise TypeError("the results of `transform` do not have the structure of `identity`")
    # A Python float is weak, as it would be if it met the elements.
    return [product if dtype == ox.f64 else dtype for dtype, product in found]


def _with_room(op: Any, value: Structure, found: list[DType], weak: Sequence[bool]) -> list[DType]:
    """Widens the `weak` integers and bools, unless they hold all that `op` can give.

    So a maximum keeps the dtype of its operands, and a sum gets 64 bits.
    """
    free = [n for n, dtype in enumerate(found) if weak[n] and not dtypes.is_float(dtype)]
    if not free:
        return found

    def results(*numbers: Any) -> Any:
        return _numbers_in(value, op(value.build(numbers), value.build(numbers[value.size :])))

    both = [_accumulator(dtype) for dtype in found] * 2
    given = ox.result_type(results, *both)
    if given is None or len(given) != value.size:  # The launch will report it.
        return found
    sinks = tuple(np.zeros((), ox.f64) for _ in found)
    steps = _wrapping_steps(store_results.compile(results, [d.type(1) for d in both], sinks).ir)
    is_hash = not steps.get("u32", set()).isdisjoint({"mul", "shl"})
    free = [n for n in free if not (is_hash and found[n] == given[n] == ox.u32)]
    # One field can feed another, so all get room if any needs it.
    grows = any(
        f"{found[n].kind}{8 * found[n].itemsize}" in steps or not np.can_cast(given[n], found[n])
        for n in free
    )
    widened = list(found)
    for n in free:
        if dtypes.is_float(given[n]):
            widened[n] = np.dtype(ox.f64)
        elif grows and found[n].itemsize < 8 and not found[n].kind == given[n].kind == "b":
            widened[n] = np.dtype(ox.i64)
    return widened


@ox.kernel
def store_results(function: Any, numbers: Any, sinks: Any) -> None:
    """It is never launched. The stores keep the arithmetic of `function` in the IR."""
    for sink, number in ox.unroll(zip(sinks, function(*numbers), strict=True)):
        sink[()] = ox.f64(number)


@functools.lru_cache(maxsize=256)
def _wrapping_steps(ir: str) -> dict[str, set[str]]:
    """For each type of integer, the operations on it that the compiler cannot show to be exact."""
    steps: dict[str, set[str]] = {}
    for kind, step in re.findall(r": ([iu](?:8|16|32)) = (add|sub|mul|shl) (?!.*exact=True)", ir):
        steps.setdefault(kind, set()).add(step)
    return steps


def _numbers_in(value: Structure, result: Any) -> tuple[Any, ...]:
    """In a kernel. There are too few if `result` does not have the structure `value`."""
    if not value.fits(result):
        return ()
    if value.kind is None:
        return (result,) if isinstance(result, _NUMBERS) else ()
    pairs = zip(value.parts, value.items(result), strict=True)
    return tuple(number for part, item in pairs for number in _numbers_in(part, item))


def _require_alike(value: Structure, element: Structure) -> None:
    if len(value.parts) != len(element.parts) or (value.names and value.kind is not element.kind):
        raise TypeError("the elements of `x` do not have the structure of `identity`")
    for part, other in zip(value.parts, element.parts, strict=True):
        _require_alike(part, other)
