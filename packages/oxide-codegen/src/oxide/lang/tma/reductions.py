"""The ways in which TMA can combine what it stores with what is there."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.lang import atomic

_BITWISE = ("int32", "uint32", "uint64")
_ORDERED = ("int32", "uint32", "int64", "uint64", "float16", "bfloat16")


@dataclass(frozen=True)
class Reduction:
    """Each element is updated as a relaxed atomic of the device's scope would update it."""

    mnemonic: str
    model: Callable[..., Any]
    dtypes: tuple[str, ...]
    run_dtypes: tuple[str, ...] = ()
    """The further ones of a run. With a tensor map of these, the instruction is illegal."""

    def spelled_for(self, dtype: np.dtype[Any]) -> str:
        """The operation and its type, for a copy that has no tensor map to give the type."""
        bits = 8 * dtype.itemsize
        if self.mnemonic in ("and", "or", "xor"):
            return f"{self.mnemonic}.b{bits}"
        if dtype.kind in "iu":
            is_signed = dtype.kind == "i" and self.mnemonic != "add"
            return f"{self.mnemonic}.{'s' if is_signed else 'u'}{bits}"
        exact = ".noftz" if self.mnemonic == "add" and bits == 16 else ""
        return f"{self.mnemonic}{exact}.{'bf' if dtype.name == 'bfloat16' else 'f'}{bits}"


def _skipping_nans(keep: Callable[..., Any]) -> Callable[..., None]:
    def model(array: Any, index: Any, value: Any) -> None:
        if value == value:
            if (old := atomic.load(array, index)) != old:
                atomic.compare_exchange(array, index, old, value)
            keep(array, index, value)

    return model


_ADDED = (*_BITWISE, "float16", "bfloat16", "float32")
_REDUCTIONS = (
    (operator.add, Reduction("add", atomic.add, _ADDED, ("int64", "float64"))),
    (min, Reduction("min", _skipping_nans(atomic.min), _ORDERED)),
    (max, Reduction("max", _skipping_nans(atomic.max), _ORDERED)),
    (operator.and_, Reduction("and", atomic.and_, _BITWISE, ("int64",))),
    (operator.or_, Reduction("or", atomic.or_, _BITWISE, ("int64",))),
    (operator.xor, Reduction("xor", atomic.xor, _BITWISE, ("int64",))),
)


def reduction_for(op: Any, dtype: np.dtype[Any], is_run: bool = False) -> Reduction:
    for function, reduction in _REDUCTIONS:
        if op is function:
            dtypes = reduction.dtypes + (reduction.run_dtypes if is_run else ())
            if dtype.name not in dtypes:
                raise CompileError(
                    f"TMA's {reduction.mnemonic} works on {', '.join(dtypes)}, not on {dtype}"
                )
            return reduction
    raise CompileError("TMA reduces with `min`, `max`, or `operator`'s add, and_, or_ and xor")
