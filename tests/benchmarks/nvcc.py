"""Builds CUDA C++ for the current GPU, and launches its kernels on PyTorch's tensors."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from cuda.bindings import driver

from timing import Call

Argument = torch.Tensor | int | float


def build(source: Path, output: Path, *options: str) -> None:
    """Run `nvcc -O3`. Raises FileNotFoundError if it is not on PATH."""
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise FileNotFoundError(f"building {source.name} needs the CUDA toolkit's nvcc on PATH")
    major, minor = torch.cuda.get_device_capability()
    command = [nvcc, "-O3", "-std=c++17", f"-arch=sm_{major}{minor}", *options]
    subprocess.run([*command, "-o", output, source], check=True)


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
    values = [_c_value(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))

    def launch(keep_alive: object = (values, arguments)) -> None:
        address = ctypes.addressof(pointers)
        _checked(*driver.cuLaunchKernel(function, *geometry, 0, stream, address, 0))

    return launch


def versions() -> dict[str, str]:
    """The version of nvcc, if there is one."""
    if shutil.which("nvcc") is None:
        return {}
    found = re.search(r"V(\d[\d.]+)", subprocess.getoutput("nvcc --version"))
    return {"nvcc": found[1] if found else "unknown"}


@functools.cache
def _module(source: Path) -> driver.CUmodule:
    torch.cuda.synchronize()  # Makes PyTorch's context the current one.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cubin")
        build(source, path, "-cubin")
        return _checked(*driver.cuModuleLoad(bytes(path)))


def _c_value(argument: Argument) -> ctypes.c_void_p | ctypes.c_int | ctypes.c_float:
    if not isinstance(argument, torch.Tensor):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)
    if not (argument.is_contiguous() and argument.numel() < 2**31):
        raise ValueError("the CUDA C++ kernels take contiguous tensors of under 2^31 elements")
    return ctypes.c_void_p(argument.data_ptr())


def _checked(status: driver.CUresult, result=None):
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {status.name}")
    return result
