"""Calling a C++ device function from a kernel, and the prototype that the two languages share."""

import ast
import functools
import hashlib
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast

import numpy as np

from oxide import ir
from oxide.codegen.frontend import inlining
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.guards import reader
from oxide.codegen.frontend.intrinsics import handles, interpreted
from oxide.codegen.frontend.kinds import Kind, kind_of_class, number_kind, numpy_type, type_of_dtype
from oxide.codegen.frontend.markers import ACCESS
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import require_writable
from oxide.codegen.frontend.primitives import foreign
from oxide.codegen.frontend.source.finder import remember_source
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array, Scalar
from oxide.codegen.jit.decorators import Decorated, evaluated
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


class Prototype(NamedTuple):
    """What a function is called in C++, what it takes, and what it gives."""

    symbol: str
    parameters: tuple[Parameter, ...]
    result: Kind | None

    def declaration(self, *, with_lengths: bool) -> str:
        """The C++, with the headers that it needs. Names may be keywords, so are comments."""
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
    return kind_of_class(annotation)


def _in_cpp(kind: Kind | None) -> str:
    type = kind.type if kind else None
    if type is not None and type.is_integer:
        return f"{'u' * (type.kind == 'unsigned')}int{type.bits}_t"
    return _NARROW_FLOATS[type][0] if type in _NARROW_FLOATS else _KEYWORDS[type]


P = ParamSpec("P")
R = TypeVar("R")


class Extern(Decorated, Generic[P, R]):
    """A C++ device function, which kernels call like a Python one. See `extern`."""

    def __init__(
        self, function: Any, prototype: Prototype, libraries: tuple[Path | bytes, ...]
    ) -> None:
        super().__init__()
        functools.update_wrapper(self, function, updated=())
        remember_source(function)
        self._function, self._prototype, self._libraries = function, prototype, libraries

    @property
    def declaration(self) -> str:
        """The C++ prototype. Put it before the definition, and nvcc checks that they agree."""
        return self._prototype.declaration(with_lengths=False)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, interpreted(Extern.__call__)(self, *args, **kwargs))

    def __repr__(self) -> str:
        return f"<extern {self._prototype.symbol}>"


def extern(
    *libraries: str | os.PathLike[str] | bytes, name: str | None = None
) -> Callable[[Callable[P, R]], Extern[P, R]]:
    """Make an annotated function stand for an `extern "C" __device__` one, as a decorator.

    Its body is the model that runs on the CPU device and under the checker, or `...` for none.
    Numbers are passed by value, and an `ox.Array` or `ox.Mut` as a pointer to its first element.

    Args:
        libraries: The paths or the contents of PTX, cubins, LTO-IR or objects, built with
            `nvcc -rdc=true`. A kernel is linked again whenever one of the files changes.
        name: The symbol, if it is not the Python function's name.

    Raises:
        TypeError: There is no library, or an annotation is missing or has no C++ equivalent.
        ValueError: The name is not one that a device function can have.
        CompileError: When a kernel that calls it is compiled, if it cannot be linked.
    """
    if not libraries or not all(isinstance(one, str | os.PathLike | bytes) for one in libraries):
        raise TypeError('`extern` takes the paths or bytes of libraries: `@ox.extern("lib.ptx")`')
    fixed = tuple(one if isinstance(one, bytes) else Path(one).absolute() for one in libraries)
    scope = dict(sys._getframe(1).f_locals)
    return lambda function: Extern(function, read_prototype(function, name, scope), fixed)


@handles(Extern.__call__)
def _call(cx: Context, self: Extern[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    prototype = cx.guards.attribute(self, "_prototype", as_note=True)
    libraries = cx.guards.attribute(self, "_libraries", as_note=True)
    model = inlining.closure_of(cx, cx.guards.attribute(self, "_function"))
    symbol, result = prototype.symbol, prototype.result
    bound = inlining.bind(cx, model, args, kwargs)
    arguments = [_argument(cx, symbol, p, bound[p.name]) for p in prototype.parameters]
    written = tuple(at for at, p in enumerate(prototype.parameters) if p.access == "mut")
    if not cx.target.is_gpu:
        if all(map(_does_nothing, model.definition.body)):
            advice = "give its Python function a body, which does the same"
            raise foreign.without_model(cx, f"the C++ function `{symbol}`", advice)
        cx.emit("gpu.require", what="real_threads", value=True)
        given = foreign.call_model(cx, model, arguments, written, "annotate it as `ox.Mut`")
        if result:
            return foreign.as_declared(cx, given, result, "the model's result", wrap=True)
        if given is not None:
            raise cx.python_error(TypeError, f"the model must return None, not {describe(given)}")
        return None

    shape = tuple(p.access is None and p.kind and p.kind.type for p in prototype.parameters)
    signature = shape, result and result.type
    if cx.symbols.setdefault(symbol, signature) != signature:
        raise cx.error(f"this kernel calls `{symbol}` with two different signatures")
    values = [
        value.pointer.value if isinstance(value, Array) else to_ir(cx, value, number_kind(value))
        for value in arguments
    ]
    digests = tuple(_load(cx, library) for library in libraries)
    types = [result.type] if result else []
    op = cx.emit("target.extern", values, types, symbol=symbol, libraries=digests, writes=written)
    return Scalar(op.result, result.weak) if result else None


def _argument(cx: Context, symbol: str, parameter: Parameter, value: Any) -> Any:
    name, kind, access = parameter
    what = f"argument `{name}` of {symbol}"
    if access is None:
        assert kind is not None
        return foreign.as_declared(cx, value, kind, what)
    if not isinstance(value, Array) or (kind and value.dtype != numpy_type(kind.type)):
        wanted = f"an array of {kind}" if kind else "an array"
        raise cx.python_error(TypeError, f"{what} must be {wanted}, not {describe(value)}")
    if access == "mut":
        require_writable(cx, value)
    return foreign.addressable(cx, value)


def _does_nothing(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _load(cx: Context, library: Path | bytes) -> str:
    """Keep a library's content for the linker, and give its digest."""
    if isinstance(library, bytes):
        name, content = "library", library
    else:
        cx.guards.read(file_version, str(library))
        try:
            name, content = library.name, library.read_bytes()
        except OSError as error:
            raise cx.error(f"cannot read the library {library}: {error.strerror}") from None
    digest = hashlib.sha256(content).hexdigest()
    cx.libraries[digest] = name, content
    return digest


@reader
def file_version(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
