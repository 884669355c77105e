"""`oxide doctor`: checks the installation. It runs the runtime's checks, then the compiler's."""

import argparse
import contextlib
import itertools
import math
import os
from collections.abc import Iterator

import numpy as np

from oxide.codegen.cli import cache
from oxide.codegen.cli.parsing import Commands, add_parser
from oxide.runtime import Device, OxideError
from oxide.runtime.doctor import EXIT_STATUSES, checks
from oxide.runtime.doctor.report import Finding, Status, guarded, report

_DESCRIPTION = """\
Check the driver, the GPUs, LLVM, libdevice and the cache, launch a prebuilt and
a newly compiled kernel on each device, and give a remedy for each problem.
Where only the runtime is installed, use `python -m oxide.runtime`."""

_TOOLS = {
    "ptxas": ("`oxide inspect` and `oxide build --cubins`", "nvidia-cuda-nvcc"),
    "nvdisasm": ("the SASS of `oxide inspect`", "nvidia-cuda-nvdisasm"),
    "compute-sanitizer": ("`oxide sanitize`", "nvidia-cuda-sanitizer-api"),
}


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "check this machine, and say how to fix what is wrong"
    parser = add_parser(commands, "doctor", summary, _DESCRIPTION, EXIT_STATUSES)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    return parser


def run(options: argparse.Namespace) -> int:
    """Print every finding, and return the exit status."""
    findings = itertools.chain(checks.runtime_findings(needs_llvm=True), _compiler_findings())
    return report(findings, as_json=options.json)


def _compiler_findings() -> Iterator[Finding]:
    if checks.llvm_problem():
        for name in ("cache", "libdevice", "compile"):
            yield Finding(name, "note", "not tried, since it needs LLVM")
        return
    yield from guarded("cache", checks.REINSTALL, _cache)
    yield from guarded("libdevice", "pip install --force-reinstall nvidia-nvvm", _libdevice)
    yield from guarded("compile", checks.REINSTALL, _compile)
    yield from guarded("tools", checks.REINSTALL, _tools)


def _cache() -> Iterator[Finding]:
    try:
        facts = cache.facts_of(*cache.settings())
    except OxideError as error:
        yield Finding("cache", "error", str(error), "correct OXIDE_CACHE_SIZE, or unset it")
        return
    if not facts["limit"]:
        yield Finding("cache", "note", "turned off by OXIDE_CACHE_SIZE")
    elif facts["problem"]:
        remedy = "set OXIDE_CACHE_DIR to a folder that you, and only you, can write"
        yield Finding("cache", "warning", facts["problem"], remedy)
    else:
        size, limit = (cache.in_units(facts[key]) for key in ("size", "limit"))
        yield Finding("cache", "ok", f"{facts['folder']}, {size} of {limit}")


def _libdevice() -> Iterator[Finding]:
    from oxide.codegen.cli.sample_kernel import apply
    from oxide.codegen.errors import CompileError
    from oxide.codegen.ptx import libdevice

    try:
        path = libdevice._path()
    except CompileError as error:
        status: Status = "error" if checks.has_gpu() else "warning"
        yield Finding("libdevice", status, error.problem, error.hint)
        return
    # Only linking it shows that this LLVM can read it.
    with _without_cache():
        apply.compile(math.sin, np.zeros(1, np.float32), np.zeros(1, np.float32), target="sm_75")
    yield Finding("libdevice", "ok", path)


def _compile() -> Iterator[Finding]:
    from oxide.codegen.cli.sample_kernel import apply

    def square_on(device: Device) -> bool:
        x, out = np.arange(1000, dtype=np.float32), np.full(1000, np.nan, np.float32)
        with _without_cache():
            apply.over(len(x), device=device)(lambda v: v * v, x, out)
        return np.array_equal(out, x * x)

    yield from checks.on_each_device("compile", "a newly compiled kernel", square_on)


def _tools() -> Iterator[Finding]:
    from oxide.codegen.ptx.tools import find_tools

    for name, (use, package) in _TOOLS.items():
        if found := find_tools(name):
            yield Finding(name, "ok", found[0])
        else:
            detail = f"not found; it is optional, and used for {use}"
            yield Finding(name, "note", detail, f"pip install {package}")


@contextlib.contextmanager
def _without_cache() -> Iterator[None]:
    """Turn the disk cache off: a hit would hide a broken compiler, and a bad size would stop it."""
    limit = os.environ.get("OXIDE_CACHE_SIZE")
    os.environ["OXIDE_CACHE_SIZE"] = "0"
    try:
        yield
    finally:
        del os.environ["OXIDE_CACHE_SIZE"]
        if limit is not None:
            os.environ["OXIDE_CACHE_SIZE"] = limit
