"""Checks a user's inline PTX with ptxas or nvJitLink, and maps an error to its Python line."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.ptx import linker
from oxide.codegen.ptx.tools import find_tools

_MARKER = re.compile(r"^\t// template (\d+)$", re.M)
_MESSAGE = re.compile(r"^(?:ptxas )?(?:.*, line (\d+); )?(?:error|fatal) *: (.*)", re.M)
_TOO_OLD = re.compile(r"Unsupported \.version|not defined for option|Unsupported \.target")
_NEWER = re.compile(r"requires PTX ISA \.version (\d+\.\d+)")


class Template(NamedTuple):
    """A call of `ox.ptx`."""

    location: ir.Location | None
    legend: str
    """What each operand is."""


def templates(kernel: ir.Kernel) -> list[Template]:
    """The kernel's calls of `ox.ptx`, in the order of the numbers that mark them in the PTX."""
    ops = (op for op in kernel.body.walk() if "legend" in op.attributes)
    return list(dict.fromkeys(Template(op.location, op.attributes["legend"]) for op in ops))


def marker(op: ir.Op, known: Sequence[Template]) -> str:
    """The comment that goes before a template. Unlike a `.loc`, LLVM never merges it away."""
    return f"// template {known.index(Template(op.location, op.attributes['legend']))}"


def verify(ptx: bytes, chip: str, known: Sequence[Template], *, whole: bool) -> None:
    """Raise `CompileError` if an assembler here refuses the PTX. With none, the driver will."""
    for ptxas in find_tools("ptxas"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_bytes(ptx)
            command = [ptxas, f"-arch={chip}", *([] if whole else ["--compile-only"]), "kernel.ptx"]
            try:
                done = subprocess.run(command, capture_output=True, errors="replace", cwd=folder)
            except OSError:
                continue
        if not done.returncode:
            return
        if error := refusal(ptx, known, done.stdout + done.stderr):
            raise error
    try:
        linker.link(ptx, {}, chip)
    except linker.NoLinkerError:
        pass
    except linker.LinkFailedError as failure:
        # A device function cannot be linked alone, so only the errors of assembling it count.
        if "PTX_COMPILE" in str(failure) and (error := refusal(ptx, known, str(failure))):
            raise error from None


def refusal(ptx: bytes, known: Sequence[Template], log: str) -> CompileError | None:
    """The `CompileError` for an assembler's log, or `None` if that does not blame a template."""
    first = _MESSAGE.search(log)
    if first is None or not known or _TOO_OLD.search(log):
        return None
    before = ptx.decode().splitlines()[: int(first[1] or 0)]
    number = int(("0", *_MARKER.findall("\n".join(before)))[-1])
    lines = [f"the assembler refuses this PTX: {first[2].strip()}"]
    if before and before[-1].strip() != "}":
        lines.append("  in " + re.sub(r"%(?:r|rs|rd|p|f)_(\d+)", r"$\1", before[-1].strip()))
    hint = known[number].legend
    if newer := _NEWER.search(log):
        hint = f'pass `version="{newer[1]}"`'
    elif before and before[-1].strip() == "}":
        hint = "end each instruction with `;`"
    return CompileError("\n".join(lines), hint, known[number].location)
