"""libdevice, NVIDIA's maths library, cut into one small cached module for each function."""

import functools
import os
import site
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from oxide.codegen.cache import cached, stamp
from oxide.codegen.errors import CompileError


@functools.cache
def _path() -> str:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return str(find_bitcode_lib("device"))
    except ImportError as error:
        details = [f"cuda-pathfinder, which looks for it, cannot be imported: {error}"]
    except RuntimeError as error:
        details = [*_places(), *str(error).splitlines()]
    raise CompileError(
        "\n    ".join(["`math` on a GPU needs libdevice, which was not found", *details]),
        "pip install nvidia-nvvm cuda-pathfinder, or set CUDA_HOME to a CUDA toolkit",
    )


def _places() -> list[str]:
    """Where cuda-pathfinder looks. Its own message names only the last."""
    packages = site.getsitepackages()
    packages += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    variables = ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")
    return [
        *(f"searched NVIDIA's wheels in {folder}" for folder in packages),
        *(f"searched {name}: {os.environ.get(name) or 'not set'}" for name in variables),
    ]


def files() -> list[str]:
    """The library, if it is there. A kernel that only calls `sqrt` and the like needs none."""
    try:
        return [_path()]
    except CompileError:
        return []


@functools.cache
def identity() -> str:
    """Changes when the library does."""
    return repr([(path, stamp(path)) for path in files()])


def link(module: Any, functions: Iterable[str]) -> None:
    """Give `module` private copies of `functions`."""
    for name in sorted(functions):
        with llvm.parse_bitcode(_slice(name), module._context) as piece:
            piece.triple, piece.data_layout = module.triple, module.data_layout
            module.link_in(piece)
        module.get_function(name).linkage = "internal"


@functools.cache
def _slice(name: str) -> bytes:
    return cached(f"{identity()} {name}", lambda: _cut(name))


def _cut(name: str) -> bytes:
    with open(_path(), "rb") as file:
        bitcode = file.read()
    with llvm.create_context() as context, llvm.parse_bitcode(bitcode, context) as library:
        _keep_only(name, library)
        return bytes(library.as_bitcode())


def _keep_only(name: str, library: Any) -> None:
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "external" if function.name == name else "internal"
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(library, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
