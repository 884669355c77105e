"""CUB baselines: builds cub_baselines.cu with nvcc, and calls it on PyTorch's tensors."""

import ctypes
import functools
from pathlib import Path

import torch

import nvcc
from timing import Call

SOURCE = Path(__file__).with_name("cub_baselines.cu")


def bind(function_name: str, x: torch.Tensor, out: torch.Tensor, *more: nvcc.Argument) -> Call:
    """A call of one function of the C++ file on the current stream, its storage preallocated.

    `more` are the function's parameters after the stream. Numbers go as C's int and float.
    """
    if not (x.is_contiguous() and out.is_contiguous() and x.numel() < 2**31):
        raise ValueError("the CUB baselines take contiguous tensors of under 2^31 elements")
    library = _library()
    function = library[function_name]
    size = ctypes.c_size_t()
    arguments = (
        ctypes.byref(size),
        ctypes.c_void_p(x.data_ptr()),
        ctypes.c_void_p(out.data_ptr()),
        ctypes.c_int(x.numel()),
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        *map(nvcc.c_value, more),
    )

    def run(storage_address: int | None) -> None:
        if status := function(ctypes.c_void_p(storage_address), *arguments):
            raise RuntimeError(f"CUB's {function_name}: {library.error_text(status).decode()}")

    run(None)
    storage = torch.empty(max(size.value, 1), dtype=torch.uint8, device=x.device)
    return lambda kept=(x, out, more): run(storage.data_ptr())


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(nvcc.build(SOURCE, "-shared", "-Xcompiler=-fPIC")))
    library.error_text.restype = ctypes.c_char_p
    return library
