"""Assembles PTX ahead of time, so that the driver need not."""

import subprocess
import tempfile
from pathlib import Path

from oxide.codegen.errors import CompileError
from oxide.codegen.ptx.tools import find_tools


def assemble(ptx: bytes, chip: str) -> bytes:
    """The cubin from the first ptxas that takes the PTX. Raises `CompileError`."""
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        for ptxas in find_tools("ptxas"):
            command = [ptxas, f"-arch={chip}", "-lineinfo", "-o", "kernel.cubin", "kernel.ptx"]
            try:
                done = subprocess.run(command, capture_output=True, errors="replace", cwd=folder)
            except OSError as error:
                problems.append(f"{ptxas} failed: {error}")
                continue
            if not done.returncode:
                return Path(folder, "kernel.cubin").read_bytes()
            problems.append(f"{ptxas} failed: {(done.stdout + done.stderr).strip()}")
    raise CompileError(
        f"cannot make a cubin for {chip}: {'; '.join(problems) or 'there is no ptxas'}",
        "`pip install -U nvidia-cuda-nvcc` gives a ptxas; a bundle also works without cubins",
    )
