"""Links a kernel with C++ device code.

nvJitLink runs in a process of its own. It reports a wrong prototype or a double definition only on
stderr, while returning success, and after any error it may crash on its next use.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from oxide.codegen.ptx import linker_process

KERNEL = "kernel.ptx"
"""What the log calls the kernel."""

_ERROR = re.compile(r"\b(?:error|fatal) *:")
_NO_LTO_IR = re.compile("NO_MODULE_IN_PROGRAM|ERROR 8 in nvvmCompileProgram")


class NoLinkerError(Exception):
    """nvJitLink could not be started. The text says why."""


class LinkFailedError(Exception):
    """The text is nvJitLink's log."""


@functools.cache
def identity() -> str:
    import importlib.metadata  # Slow, and needed only to link.

    try:
        return importlib.metadata.version("nvidia-nvjitlink")
    except importlib.metadata.PackageNotFoundError:
        return "the toolkit's"


def link(ptx: bytes, libraries: Mapping[str, bytes], chip: str) -> bytes:
    """Link a kernel with libraries, by file name. Raises `LinkFailedError` or `NoLinkerError`."""
    inputs, options = {KERNEL: ptx, **libraries}, [f"-arch={chip}", "-lineinfo"]
    try:
        return _run(inputs, options)
    except LinkFailedError as failure:
        # The option is an error unless there is LTO-IR, which may be hidden in an object file.
        if not re.search("LTO|Undefined reference", str(failure)):
            raise
        try:
            return _run(inputs, [*options, "-lto"])
        except LinkFailedError as second:
            raise (failure if _NO_LTO_IR.search(str(second)) else second) from None


def _run(inputs: Mapping[str, bytes], options: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output, paths = Path(folder, "output"), [Path(folder, name) for name in inputs]
        for path, data in zip(paths, inputs.values(), strict=True):
            path.write_bytes(data)
        command = [sys.executable, "-P", linker_process.__file__, *options, "--", output, *paths]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
        try:
            done = subprocess.run(
                list(map(str, command)), capture_output=True, errors="replace", env=environment
            )
        except OSError as error:
            raise NoLinkerError(str(error)) from None
        log = (done.stderr + done.stdout).strip()
        if done.returncode == linker_process.MISSING:
            raise NoLinkerError(log)
        if done.returncode or _ERROR.search(log):
            log = log.replace("@E@", "") or f"nvJitLink ended with status {done.returncode}"
            raise LinkFailedError(log)
        return output.read_bytes()
