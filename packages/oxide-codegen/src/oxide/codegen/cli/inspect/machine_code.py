"""Assembles a kernel's PTX, to measure its registers and local memory and to list its SASS."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from oxide.codegen.errors import CompileError
from oxide.codegen.jit.specialization import Specialization
from oxide.codegen.ptx.tools import assemble, find_tools
from oxide.runtime import Device, DeviceError, devices


class ToolError(Exception):
    """No tool here could assemble or disassemble the kernel. The text says what to do."""


@dataclass(frozen=True)
class Resources:
    """The resources that each thread uses."""

    registers: int
    local_bytes: int
    """Its local arrays, stack frames and spilled registers."""
    spill_store_bytes: int | None
    """`None` if measured by the driver, which does not tell spills from other local memory."""
    spill_load_bytes: int | None
    measured_by: str


def measure(compiled: Specialization) -> Resources:
    """Measure with ptxas, or else with a matching GPU's driver. Raises `ToolError`."""
    problems = []
    for ptxas in find_assemblers():
        try:
            return from_ptxas(ptxas, compiled)
        except (OSError, ToolError) as error:  # It may be too old for the PTX.
            problems.append(f"{ptxas} failed: {error}")
    for device in devices():
        if device.target == compiled.target:
            try:
                return from_driver(device, compiled)
            except DeviceError as error:
                problems.append(f"the driver failed: {error}")
    problem = "; ".join(problems) or f"there is no ptxas, and no {compiled.target} GPU"
    raise ToolError(f"{problem}; `pip install -U nvidia-cuda-nvcc` gives a ptxas")


def find_assemblers() -> list[str]:
    """Every ptxas here, the one on `PATH` first."""
    return find_tools("ptxas")


def from_ptxas(ptxas: str, compiled: Specialization) -> Resources:
    """Assemble the kernel, and read the assembler's log."""
    is_linked = compiled._image.format == "cubin"
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(compiled.ptx, encoding="utf-8")
        command = [ptxas, "-v", f"-arch={compiled.target}", "-o", str(binary), str(source)]
        command += ["--compile-only"] * is_linked
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    log = done.stdout + done.stderr

    def numbers(unit: str) -> list[int]:
        return [int(number) for number in re.findall(rf"(\d+) {unit}", log)]

    if done.returncode or not numbers("registers"):
        raise ToolError(log.strip().partition("\n")[0] or "it printed nothing")
    # The log has a frame and spills for the kernel, and for each function that was not inlined.
    return Resources(
        registers=numbers("registers")[-1],
        local_bytes=max(numbers("bytes (?:stack frame|cumulative stack)"), default=0),
        spill_store_bytes=sum(numbers("bytes spill stores")),
        spill_load_bytes=sum(numbers("bytes spill loads")),
        measured_by="ptxas, without the C++ that it calls" if is_linked else "ptxas",
    )


def from_driver(device: Device, compiled: Specialization) -> Resources:
    """Load the kernel on a GPU, and ask for its attributes."""
    # These need cuda-bindings, which a machine with no GPU may lack.
    from oxide.runtime.cuda.backend import CudaBackend
    from oxide.runtime.cuda.driver import cu
    from oxide.runtime.cuda.program import Function

    assert isinstance(device._backend, CudaBackend)
    context = device._backend._context
    handle = Function(context, compiled._image).handle

    def attribute(name: str) -> int:
        which = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(context.call(cu.cuFuncGetAttribute, which, handle))

    return Resources(attribute("NUM_REGS"), attribute("LOCAL_SIZE_BYTES"), None, None, "the driver")


_REMEDY = "SASS needs `pip install -U nvidia-cuda-nvcc nvidia-cuda-nvdisasm`"


def disassemble(compiled: Specialization) -> str:
    """The listing of the first nvdisasm that can read it. Raises `ToolError`."""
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
    raise ToolError(f"{problem}; {_REMEDY}")


def _cubin(compiled: Specialization) -> bytes:
    image = compiled._image
    try:
        return image.code if image.format == "cubin" else assemble(image.code, compiled.target)
    except CompileError as error:
        raise ToolError(f"{error.problem}; {_REMEDY}") from None
