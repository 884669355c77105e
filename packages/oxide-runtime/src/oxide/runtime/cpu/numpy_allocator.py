"""A NumPy memory handler (NEP 49) that poisons what `np.empty` allocates, for the checker.

Only `malloc` differs from NumPy's default. It is native code, since an interpreter that is raising
an exception, or shutting down, cannot be called back.
"""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from oxide.runtime import poison, process_locks
from oxide.runtime.cpu.program import start_llvm
from oxide.runtime.errors import DeviceError
from oxide.runtime.host_stack import on_deep_stack
from oxide.runtime.layout import address_of

# Positions in the table of NumPy's C API, which never change.
_SET_HANDLER, _GET_HANDLER, _DEFAULT_HANDLER = 304, 305, 306
_CAPSULE_NAME = b"mem_handler"

_MALLOC = """
define ptr @poisoning_malloc(ptr %context, i64 %size) {{
start:
  %memory = call ptr inttoptr (i64 {malloc} to ptr)(ptr %context, i64 %size)
  %address = ptrtoint ptr %memory to i64
  %phase = urem i64 %address, {period}
  %pattern = getelementptr i8, ptr inttoptr (i64 {pattern} to ptr), i64 %phase
  %exists = icmp ne i64 %address, 0
  %is_small = icmp ule i64 %size, {limit}
  %is_wanted = and i1 %exists, %is_small
  br i1 %is_wanted, label %fill, label %end
fill:
  %done = phi i64 [0, %start], [%next, %fill]
  %left = sub i64 %size, %done
  %count = call i64 @llvm.umin.i64(i64 %left, i64 {period})
  %place = getelementptr i8, ptr %memory, i64 %done
  call void @llvm.memcpy.p0.p0.i64(ptr %place, ptr %pattern, i64 %count, i1 false)
  %next = add i64 %done, %count
  %more = icmp ult i64 %next, %size
  br i1 %more, label %fill, label %end
end:
  ret ptr %memory
}}
"""


class _Handler(ctypes.Structure):
    """`PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


class _Api(NamedTuple):
    get_handler: Any
    set_handler: Any
    default: object
    poisoning: object


def install() -> object | None:
    """Poison in this thread or task from now on, and return the handler that was replaced.

    A program's own handler is left in place, as is NumPy's where there is no LLVM to check with.
    """
    with process_locks.linker:
        try:
            api = _api()
        except DeviceError:
            return None
    return api.set_handler(api.poisoning) if api.get_handler() is api.default else None


@contextmanager
def poisoning() -> Iterator[None]:
    """Do what `install` does, for the length of a block."""
    replaced = install()
    try:
        yield
    finally:
        if replaced is not None:
            _api().set_handler(replaced)


@cache
def _api() -> _Api:
    python, pointer, text = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p

    def function(source: Any, *types: Any) -> Any:
        return ctypes.PYFUNCTYPE(*types)(
            (source, ctypes.pythonapi) if type(source) is str else source
        )

    contents = function("PyCapsule_GetPointer", pointer, python, text)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    table = ctypes.cast(contents(capsule, None), ctypes.POINTER(pointer))
    default = python.from_address(table[_DEFAULT_HANDLER]).value

    handler = _Handler.from_buffer_copy(_Handler.from_address(contents(default, _CAPSULE_NAME)))
    jit, library = on_deep_stack(_link, handler.malloc)
    handler.name, handler.malloc = b"oxide_checker", library["poisoning_malloc"]
    new_capsule = function("PyCapsule_New", python, pointer, text, pointer)
    poisoning = new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)
    # Arrays are allocated and freed through these until the process ends.
    function("Py_IncRef", None, python)(
        (handler, jit, library, poison.two_periods(), _CAPSULE_NAME)
    )
    get_handler = function(table[_GET_HANDLER], python)
    return _Api(get_handler, function(table[_SET_HANDLER], python, python), default, poisoning)


def _link(malloc: int) -> tuple[Any, Any]:
    llvm, pattern = start_llvm(), address_of(poison.two_periods())
    text = _MALLOC.format(
        malloc=malloc, pattern=pattern, period=poison.PERIOD, limit=poison.MAX_BYTES
    )
    jit = llvm.create_lljit_compiler()
    builder = llvm.JITLibraryBuilder().add_ir(text).add_current_process()
    return jit, builder.export_symbol("poisoning_malloc").link(jit, "oxide_allocator")
