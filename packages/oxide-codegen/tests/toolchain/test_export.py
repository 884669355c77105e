"""`ox.export`. Linking with nvcc's code needs no GPU."""

import inspect
import math
import operator
import re
import subprocess

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

TABLE = np.arange(4)


def falloff(x: ox.Array[ox.f32], at: int, rate: ox.f32) -> ox.f32:
    return math.exp(-rate * x[at]) + x[0] ** rate


def tally(counts: ox.Mut[ox.i32], default: ox.i8, h: ox.f16, again: bool) -> None:
    if again:
        ox.atomic.add(counts, default, ox.warp.reduce(operator.add, ox.i32(h)))


def factorial(n: ox.u8) -> ox.i32:
    if n > 20:
        raise ValueError(f"{n} is too größ")
    return 1 if n == 0 else int(n) * factorial(n - 1)


def halve(a: ox.bf16, b: ox.f8e4m3) -> ox.bf16:
    return (ox.f32(a) + ox.f32(b)) / 2


PROGRAM = """
#include <cstdio>
#include <cstdlib>
#include "exported.h"

__global__ void run(int at, int32_t* counts) {
    float x[3] = {2, 0, 1};
    tally(counts, 2, -1, __float2half(3), true);
    if (threadIdx.x == 0)
        printf("%.3f %d %.2f\\n", falloff(x, 3, at, 2), factorial(5),
               float(halve(__float2bfloat16(3), __nv_fp8_e4m3(0.5f))));
}

int main(int, char** arguments) {
    int32_t* counts;
    cudaMallocManaged(&counts, 8);
    counts[0] = counts[1] = 0;
    run<<<1, 32>>>(atoi(arguments[1]), counts);
    cudaError_t status = cudaDeviceSynchronize();
    if (status) return puts(cudaGetErrorName(status)), 1;
    printf("%d %d\\n", counts[0], counts[1]);
}
"""


@pytest.fixture(scope="module")
def program(nvcc):
    exports = {f"{f.__name__}.ptx": ox.export(f) for f in (falloff, tally, factorial, halve)}
    for name, exported in exports.items():
        (nvcc.folder / name).write_text(exported.ptx)
    (nvcc.folder / "exported.h").write_text("".join(e.declaration for e in exports.values()))
    (nvcc.folder / "main.cu").write_text(PROGRAM)
    arch = "-arch=sm_{}{}".format(*rt.default_device()._capability)
    nvcc(arch, "-dc", "main.cu", *exports)
    nvcc(arch, "main.o", *(name.replace(".ptx", ".o") for name in exports), "-o", "program")
    return nvcc.folder / "program"


def test_nvcc_links_the_functions_into_a_program(program):
    """Its linker compares the prototypes, so this also tests the calling convention."""
    content = program.read_bytes()
    assert all(f".text.{name}\0".encode() in content for name in ("falloff", "tally", "halve"))


@pytest.mark.gpu
def test_a_cpp_kernel_gets_pythons_answers(program):
    assert subprocess.check_output([program, "-2"], text=True) == "5.000 120 1.75\n0 3072\n"


@pytest.mark.gpu
def test_a_failed_check_stops_the_cpp_kernel(program):
    done = subprocess.run([program, "3"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1]) == (1, "cudaErrorAssert")
    assert f"{__file__}:{inspect.getsourcelines(falloff)[1] + 1}" in done.stderr + done.stdout
    assert "IndexError" in done.stderr + done.stdout


def test_the_declaration():
    assert ox.export(tally, name="count").declaration == (
        '#include <cuda_fp16.h>\n#include <stdint.h>\nextern "C" __device__ void count('
        "int32_t* /* counts */, size_t /* len(counts) */, int8_t /* default */, __half /* h */,"
        " bool /* again */);\n"
    )


def messages(ptx):
    arrays = re.findall(r"oxide_text\d+\[\d+\] = \{([^}]*)\}", ptx)
    return {bytes(map(int, array.split(","))).decode().rstrip("\0") for array in arrays}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (falloff, "IndexError: an index is out of bounds"),
        (factorial, "ValueError: ... is too größ"),
        (factorial, "OverflowError: ... is out of bounds for i32"),
        (tally, "DeadlockError: only ... of a group's lanes reached this collective"),
        (tally, "ValueError: atomics and PTX need this array to be in global memory"),
    ],
)
def test_each_way_to_raise_is_a_failed_assert(function, message):
    ptx = ox.export(function).ptx
    assert {message, __file__, function.__name__} <= messages(ptx)
    assert "trap;" in ptx


def test_the_line_table_has_only_the_users_file():
    assert re.findall(r'\.file\t\d+ "(.*)"', ox.export(falloff).ptx) == [__file__]


def test_a_table_is_in_constant_memory():
    table = ox.ConstantTable([3, 5], ox.i32)

    def pick(at: int) -> ox.i32:
        return table[at]

    assert "ld.const" in ox.export(pick).ptx


def test_checks_can_be_turned_off():
    assert "__assertfail" not in ox.export(falloff, checks=False).ptx


def test_a_kernel_can_call_an_exported_function(nvjitlink, machine_code):
    def model(x: ox.Array[ox.f32], length: ox.u64, at: int, rate: ox.f32) -> ox.f32:
        return falloff(x, at, rate)

    linked = ox.extern(ox.export(falloff).ptx.encode(), name="falloff")(model)

    @ox.kernel
    def call(x: ox.Array, out: ox.Disjoint):
        out[ox.index()] = linked(x, len(x), ox.index(), 0.5)

    x, out = np.linspace(1, 2, 32, dtype=np.float32), np.zeros(32, np.float32)
    assert call.compile(x, out, target="sm_90a")._image.format == "cubin"
    call[1, 32](x, out)
    np.testing.assert_allclose(out, np.exp(-0.5 * x) + 1, rtol=1e-6)


def block_sum(v: ox.f32) -> ox.f32:
    return ox.block.reduce(operator.add, v)


def meets() -> None:
    ox.NamedBarrier(64).sync()


def prints(v: int) -> None:
    print(v)


def looks_up(i: int) -> int:
    return TABLE[i]


def truncates(v: float) -> int:
    return v


def forgets(v: int) -> int:
    if v:
        return v


def writes(x: ox.Array[ox.f32]) -> None:
    x[0] = 1


def bad_ptx(v: ox.i32) -> None:
    ox.ptx("frob.b32 $0;", v)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (block_sum, "cannot allocate shared memory"),
        (meets, "cannot take a named barrier"),
        (prints, "cannot print"),
        (looks_up, "cannot reach the array `TABLE` by name"),
        (truncates, "the result must be int, not float"),
        (forgets, "the result must be int, not .*None"),
        (writes, "`x` is read-only"),
        (bad_ptx, "the assembler refuses"),
    ],
)
def test_what_cannot_be_exported_is_refused_at_its_line(assembled, function, message):
    with pytest.raises(ox.CompileError, match=message) as caught:
        ox.export(function)
    lines, first = inspect.getsourcelines(function)
    assert caught.value.file == __file__
    assert first <= caught.value.line < first + len(lines)


def test_wrong_arguments():
    def untyped(x: ox.Array) -> None: ...

    with pytest.raises(TypeError, match="needs a dtype"):
        ox.export(untyped)
    with pytest.raises(ValueError, match="unknown chip 'cpu'"):
        ox.export(falloff, target="cpu")
    for name in ("table0", "WARP_SZ", "func_retval0"):
        with pytest.raises(ValueError, match="cannot name"):
            ox.export(falloff, name=name)
    with pytest.raises(TypeError, match="plain function"):
        ox.export(len)
