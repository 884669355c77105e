"""The PTX says which Python line each instruction came from, and that changes no instruction."""

import dataclasses
import importlib.util
import inspect
import re
import struct
import subprocess
from functools import partial

import numpy as np
import pytest

import oxide.lang as ox
from oxide import ir
from oxide.codegen import ptx
from oxide.codegen.llvm.plan import make_plan
from oxide.codegen.ptx.tools import find_tools
from oxide.codegen.target import Target
from oxide.kernels.collective.device_reduce import reduce_rows
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import TmaStoreEpilogue
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import PersistentScheduler
from oxide.kernels.gemm.sm90 import kernel_for

from . import reduction_arguments
from .benchmarks.plain import oxide_kernels as plain

F32 = np.dtype(ox.f32)
SM90_COMPONENTS = partial(TmaLoader, "CC"), PersistentScheduler, TmaStoreEpilogue
VECTOR, MATRIX, HALVES = (
    ox.spec(dtype, ndim, order="C") for dtype, ndim in [(F32, 1), (F32, 2), (ox.bf16, 2)]
)


@pytest.fixture
def sections(tmp_path):
    """Assembles PTX, and gives the cubin's sections by name."""
    assemblers = find_tools("ptxas")
    if not assemblers:
        pytest.skip("needs ptxas, from the nvidia-cuda-nvcc wheel or on PATH")

    def assemble(text, *options):
        (tmp_path / "k.ptx").write_text(text, "ascii")
        command = [assemblers[0], "-arch=sm_90a", *options, "k.ptx", "-o", "k.cubin"]
        subprocess.run(command, check=True, cwd=tmp_path)
        elf = (tmp_path / "k.cubin").read_bytes()
        table, size, count, names = struct.unpack_from("<Q10x3H", elf, 40)
        headers = [struct.unpack_from("<I20xQQ", elf, table + n * size) for n in range(count)]
        return {
            elf[headers[names][1] + name :].partition(b"\0")[0].decode(): elf[start:][:length]
            for name, start, length in headers
        }

    return assemble


def without_lines(compiled):
    kernel = ir.parse(compiled.ir)
    for op in kernel.body.walk():
        op.location = None
    # The key by which a kernel names itself in a fault is a digest of its text.
    plan = dataclasses.replace(make_plan(kernel, Target.named("sm_90a"), []), text=compiled.ir)
    return ptx.emit(plan).code.decode()


@ox.kernel
def needs_each_workaround(x, narrow, a: ox.i64, b: ox.i64):
    i, total = ox.i32(x[0]), a
    while 0 <= i < 100:
        total = total * 3 + int(i)
        i -= 3
    x[1], x[2] = total, a if ox.i32(a) < ox.i32(b) else b
    narrow[0] = ox.u8(x[3])


@pytest.mark.parametrize(
    ("kernel", "args", "edits"),
    [
        (plain.tiled_matmul, [MATRIX] * 3, []),
        (plain.softmax, [MATRIX] * 2, []),
        (reduce_rows, reduction_arguments.ROWS, []),
        (
            kernel_for(GemmConfig(128, 256, 2)),
            [*[HALVES] * 3, GemmConfig(128, 256, 2), *SM90_COMPONENTS],
            [],
        ),
        (
            needs_each_workaround,
            [ox.spec(ox.i64), ox.spec(ox.u8), 1, 2],
            ['"nounroll"', "_low, ", "selp.b32 low", "%low0"],
        ),
    ],
    ids=["tiled_matmul", "softmax", "reduce_rows", "hopper", "workarounds"],
)
def test_the_machine_code_is_the_same_without_them(sections, kernel, args, edits):
    compiled = kernel.compile(*args, target="sm_90a")
    assert all(edit in compiled.ptx for edit in edits)
    lined, bare = sections(compiled.ptx, "-lineinfo"), sections(without_lines(compiled))
    assert ".debug_line" in lined
    assert ".debug_line" not in bare
    code = f".text.{compiled._image.symbol}"
    assert lined[code] == bare[code]


def position_of(instruction, text):
    number, line = re.findall(r"\.loc\t(\d+) (\d+)", text[: text.index(instruction)])[-1]
    return re.search(rf'\.file\t{number} "(.*)"', text)[1], int(line)


def load(path, source):
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location("helper", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


HELPER = "def store(x, value):\n    x[1] = value\n"


def test_instructions_are_at_the_users_lines(tmp_path):
    helper = load(tmp_path / "helper.py", HELPER)

    def body(x):
        value = x[0]
        value = ox.warp.shuffle(value, 3)
        helper.store(x, value)

    text, first = ox.kernel(body).compile(VECTOR, target="sm_80").ptx, body.__code__.co_firstlineno
    assert position_of("shfl.sync", text) == (inspect.getfile(body), first + 2)
    assert position_of("st.global", text) == (str(tmp_path / "helper.py"), 2)


def test_the_cache_keeps_no_old_line(tmp_path):
    for name, blank in [("a.py", 0), ("b.py", 0), ("b.py", 3)]:
        kernel = ox.kernel(load(tmp_path / name, "\n" * blank + HELPER).store)
        text = kernel.compile(VECTOR, ox.f32(1), target="sm_80").ptx
        assert position_of("st.global", text) == (str(tmp_path / name), blank + 2)


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("a b\\1 100%rd1 {$0};.py", "a b\\1 100%rd1 {$0};.py"),
        ('é"\n.py', "%C3%A9%22%0A.py"),
        ("\udcff.py", "%ED%B3%BF.py"),
    ],
    ids=["punctuation", "unspellable", "undecodable"],
)
def test_any_file_name_assembles(sections, tmp_path, name, spelled):
    kernel = ox.kernel(load(tmp_path / name, HELPER).store)
    text = kernel.compile(VECTOR, ox.f32(1), target="sm_90a").ptx
    assert position_of("st.global", text) == (str(tmp_path / spelled), 2)
    assert spelled.rpartition("\\")[2].encode() in sections(text)[".debug_line"]
