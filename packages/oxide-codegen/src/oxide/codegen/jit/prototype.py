"""The signature that a Python function and a C++ one share, read from Python's annotations."""

import inspect
import re
import typing
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.frontend.markers import ACCESS
from oxide.codegen.frontend.numbers.kinds import KINDS, Kind, type_of_dtype
from oxide.codegen.jit.annotations import evaluated
from oxide.runtime.abi import Access

_NARROW_FLOATS = {
    ir.F16: ("__half", "cuda_fp16.h"),
    ir.BF16: ("__nv_bfloat16", "cuda_bf16.h"),
    ir.F8E4M3: ("__nv_fp8_e4m3", "cuda_fp8.h"),
    ir.F8E5M2: ("__nv_fp8_e5m2", "cuda_fp8.h"),
}
_KEYWORDS = {ir.BOOL: "bool", ir.F32: "float", ir.F64: "double", None: "void"}
_SYMBOL = re.compile(r"[A-Za-z]\w*|_\w+", re.ASCII)
_RESERVED = re.compile(r"shared|table\d+|oxide_.*|__nv_.*|__assertfail|WARP_SZ|func_retval0")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Parameter(NamedTuple):
    name: str
    kind: Kind | None
    """Of the number, or of an array's elements; `None` if those may be anything."""
    access: Access | None
    """`None` for a number."""


@dataclass(frozen=True)
class Prototype:
    """What a function is called in C++, what it takes, and what it gives."""

    symbol: str
    parameters: tuple[Parameter, ...]
    result: Kind | None

    def declaration(self, *, with_lengths: bool) -> str:
        """The C++, with the headers that it needs. Python's names may be keywords there."""
        spelled = []
        for name, kind, access in self.parameters:
            type = f"{'const ' * (access == 'read')}{_in_cpp(kind)}{'*' * (access is not None)}"
            spelled.append(f"{type} /* {name} */")
            if access and with_lengths:
                spelled.append(f"size_t /* len({name}) */")
        types = [kind.type for kind in (self.result, *(p.kind for p in self.parameters)) if kind]
        headers = {_NARROW_FLOATS[type][1] for type in types if type in _NARROW_FLOATS}
        lines = [f"#include <{header}>" for header in sorted({"stdint.h", *headers})]
        head = f'extern "C" __device__ {_in_cpp(self.result)} {self.symbol}'
        return "\n".join([*lines, f"{head}({', '.join(spelled)});", ""])


def read_prototype(function: Any, name: str | None, scope: dict[str, Any]) -> Prototype:
    """Raises `TypeError` for a signature that C++ cannot have, and `ValueError` for such a name."""
    if not isinstance(function, FunctionType):
        raise TypeError(f"expected a plain function, not {type(function).__name__}")
    symbol = function.__name__ if name is None else name
    if not isinstance(symbol, str) or not _SYMBOL.fullmatch(symbol) or _RESERVED.fullmatch(symbol):
        raise ValueError(f"{symbol!r} cannot name a device function; pass another as `name`")
    signature, parameters = inspect.signature(function), []
    for parameter in signature.parameters.values():
        subject = f"parameter `{parameter.name}` of {function.__name__}"
        if parameter.kind not in _POSITIONAL:
            raise TypeError(f"{subject} is not positional, as all of a C++ function's are")
        annotation = evaluated(function, parameter.name, parameter.annotation, scope)
        parameters.append(_parameter(parameter.name, annotation, subject))
    result = evaluated(function, "return", signature.return_annotation, scope)
    if result is not None and _kind(result) is None:
        raise TypeError(
            f"{function.__name__} must be annotated with its result: a number, as in `-> ox.f32`,"
            " or `-> None`"
        )
    return Prototype(symbol, tuple(parameters), _kind(result))


def _parameter(name: str, annotation: Any, subject: str) -> Parameter:
    if kind := _kind(annotation):
        return Parameter(name, kind, None)
    origin, details = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    access = ACCESS.get(origin) if isinstance(origin, type) else None
    if access in ("read", "mut"):
        if not details:
            return Parameter(name, None, access)
        if isinstance(details[0], type) and (element := type_of_dtype(np.dtype(details[0]))):
            return Parameter(name, Kind(element), access)
    raise TypeError(
        f"{subject} must be annotated as a real number such as `ox.f32`, or an array of them such"
        " as `ox.Array[ox.f32]` or `ox.Mut[ox.f32]`"
    )


def _kind(annotation: Any) -> Kind | None:
    return KINDS.get(annotation) if isinstance(annotation, type) else None


def _in_cpp(kind: Kind | None) -> str:
    type = kind.type if kind else None
    if type is not None and type.is_integer:
        return f"{'u' * (type.kind == 'unsigned')}int{type.bits}_t"
    return _NARROW_FLOATS[type][0] if type in _NARROW_FLOATS else _KEYWORDS[type]
