"""Builds CUDA C++ for the current GPU, and launches its kernels on PyTorch's tensors."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch
from cuda.bindings import driver
from filelock import FileLock

from timing import Call

Argument = torch.Tensor | int | float


def build(source: Path, *options: str) -> Path:
    """What `nvcc -O3` makes, built once for all workers. Raises FileNotFoundError with no nvcc."""
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise FileNotFoundError(f"building {source.name} needs the CUDA toolkit's nvcc on PATH")
    major, minor = torch.cuda.get_device_capability()
    command = [nvcc, "-O3", "-std=c++17", f"-arch=sm_{major}{minor}", *options]
    key = hashlib.sha256(repr(command).encode() + source.read_bytes()).hexdigest()
    output = Path(os.environ["OXIDE_CACHE_DIR"], f"{source.stem}-{key}")
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output.with_suffix(".lock")):
        if not output.exists():
            draft = output.with_suffix(".draft")
            subprocess.run([*command, "-o", draft, source], check=True)
            draft.replace(output)
    return output


def bind(
    source: Path,
    name: str,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[Argument],
) -> Call:
    """A launch of an `extern "C"` kernel on the current stream. Numbers go as C's int and float."""
    function = _checked(*driver.cuModuleGetFunction(_module(source), name.encode()))
    geometry = (*grid, 1, 1)[:3] + (*block, 1, 1)[:3]
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    values = [c_value(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))

    def launch(keep_alive: object = (values, arguments)) -> None:
        address = ctypes.addressof(pointers)
        _checked(*driver.cuLaunchKernel(function, *geometry, 0, stream, address, 0))

    return launch


@functools.cache
def _module(source: Path) -> driver.CUmodule:
    torch.cuda.synchronize()  # Makes PyTorch's context the current one.
    return _checked(*driver.cuModuleLoad(bytes(build(source, "-cubin"))))


def c_value(argument: Argument) -> ctypes.c_void_p | ctypes.c_int | ctypes.c_float:
    if not isinstance(argument, torch.Tensor):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)
    if not (argument.is_contiguous() and argument.numel() < 2**31):
        raise ValueError("the CUDA C++ kernels take contiguous tensors of under 2^31 elements")
    return ctypes.c_void_p(argument.data_ptr())


def _checked(status: driver.CUresult, result=None):
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {status.name}")
    return result
