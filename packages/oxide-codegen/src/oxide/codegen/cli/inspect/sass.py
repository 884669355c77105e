"""A kernel's machine code, as text."""

import subprocess
import tempfile
from pathlib import Path

from oxide.codegen.errors import CompileError
from oxide.codegen.jit.specialization import Specialization
from oxide.codegen.ptx.cubins import assemble
from oxide.codegen.ptx.tools import find_tools

_REMEDY = "SASS needs `pip install -U nvidia-cuda-nvcc nvidia-cuda-nvdisasm`"


class SassUnknownError(Exception):
    """Nothing here could assemble the kernel, or disassemble it. The text says what to do."""


def disassemble(compiled: Specialization) -> str:
    """The listing of the first nvdisasm that can read it. Raises `SassUnknownError`."""
    problems = []
    if disassemblers := find_tools("nvdisasm"):
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(_cubin(compiled))
            for nvdisasm in disassemblers:
                command = [nvdisasm, "--print-code", "--print-line-info", str(binary)]
                try:
                    done = subprocess.run(command, capture_output=True, errors="replace")
                except OSError as error:
                    problems.append(f"{nvdisasm} failed: {error}")
                    continue
                if not done.returncode:
                    return str(done.stdout)
                problems.append(f"{nvdisasm} failed: {done.stderr.strip()}")
    problem = "; ".join(problems) or "there is no nvdisasm"
    raise SassUnknownError(f"{problem}; {_REMEDY}")


def _cubin(compiled: Specialization) -> bytes:
    image = compiled._image
    try:
        return image.code if image.format == "cubin" else assemble(image.code, compiled.target)
    except CompileError as error:
        raise SassUnknownError(f"{error.problem}; {_REMEDY}") from None
