"""`ox.extern`. Linking needs no GPU. A launch runs the C++ on a GPU, and else the model."""

import inspect
import operator

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.cli.inspect.machine_code import measure
from oxide.codegen.ptx import linker

F32 = ox.spec(ox.f32, order="C")

CUB = """
#include <cub/warp/warp_reduce.cuh>
extern "C" __device__ float warp_sum(float value) {
    using Reduce = cub::WarpReduce<float>;
    __shared__ Reduce::TempStorage storage[32];
    return __shfl_sync(~0u, Reduce(storage[threadIdx.x / 32]).Sum(value), 0);
}
"""
PLAIN = """
#include <cuda_fp16.h>
#include <stdint.h>
extern "C" __device__ void scale(const float* x, float* out, int32_t count, float by) {
    for (int i = 0; i < count; i++) out[i] = x[i] * by;
}
extern "C" __device__ __half mix(__half h, int8_t a, uint16_t b, bool flip, double c, int64_t d) {
    return __float2half(__half2float(h) + (flip ? -1 : 1) * (a + b / 1000 + c + (d >> 40)));
}
extern "C" __device__ int8_t lower(int8_t a) { return a - 1; }
"""
FORMATS = {"ptx": ["-ptx"], "cubin": ["-cubin"], "ltoir": ["-dlto", "-ltoir"], "o": ["-c"]}


def constant_function(name, value):
    return f""".version 7.4
    .target sm_75
    .address_size 64
    .visible .func (.param .b32 result) {name}() {{ st.param.b32 [result], {value}; ret; }}
    """.encode()


@pytest.fixture(scope="module")
def chip(machine_code):
    return rt.default_device().arch


@pytest.fixture(scope="module")
def build(nvcc, nvjitlink, chip):
    def build(name, source, format):
        library = nvcc.folder / f"{name}.{format}"
        if not library.exists():
            (nvcc.folder / f"{name}.cu").write_text(source)
            arch = chip.rstrip("a")
            nvcc(f"-arch={arch}", "-rdc=true", *FORMATS[format], f"{name}.cu", "-o", library)
        return library

    return build


def assert_linked(kernel, *args, target, symbol):
    image = kernel.compile(*args, target=target)._image
    assert (image.format, image.code[:4]) == ("cubin", b"\x7fELF")
    assert f".text.{symbol}\0".encode() in image.code
    assert f".text.{image.symbol}\0".encode() in image.code
    assert b".debug_line" in image.code


def test_a_cub_warp_primitive(build, chip):
    @ox.extern(build("cub", CUB, "ptx"))
    def warp_sum(value: ox.f32) -> ox.f32:
        return ox.warp.reduce(operator.add, value)

    @ox.kernel
    def sums(x: ox.Array, out: ox.Disjoint):
        staged = ox.shared(12 * 1024, ox.f32)  # With CUB's own, over the default limit.
        staged[ox.block.rank] = x[ox.index()]
        out[ox.index()] = warp_sum(staged[ox.block.rank])

    x, out = np.arange(128, dtype=np.float32), np.zeros(128, np.float32)
    assert_linked(sums, x, out, target=chip, symbol="warp_sum")
    sums[2, 64](x, out)
    np.testing.assert_array_equal(out, x.reshape(4, 32).sum(1).repeat(32))


@pytest.mark.gpu
def test_the_shared_memory_of_the_cpp_counts_towards_the_limit(nvjitlink, machine_code):
    library = b""".version 7.4
    .target sm_75
    .address_size 64
    .visible .func keep() { .shared .b8 kept[4096]; st.volatile.shared.u8 [kept], 1; ret; }
    """

    @ox.extern(library)
    def keep() -> None: ...

    @ox.kernel
    def fill(out):
        keep()
        out[0] = len(ox.dynamic_shared(ox.u8))

    out, limit = np.zeros(1, np.int64), rt.default_device().max_shared_bytes
    with pytest.raises(rt.LaunchError, match="shared memory"):
        fill.configure(1, 1, shared_bytes=limit)(out)
    fill.configure(1, 1, shared_bytes=limit - 8192)(out)
    assert out[0] == limit - 8192


def scale_model(x: ox.Array[ox.f32], out: ox.Mut[ox.f32], count: ox.i32, by: ox.f32 = 2) -> None:
    for i in range(count):
        out[i] = x[i] * by


@pytest.mark.parametrize("format", FORMATS)
def test_arrays_in_every_memory_and_libraries_in_every_format(build, chip, format):
    @ox.kernel
    def relay(scale, x: ox.Array, out):
        local, shared = np.empty(4, ox.f32), ox.shared(4, ox.f32)
        scale(x, local, len(x))
        scale(local, shared, 4, by=3)
        scale(shared, out, 4)

    scale = ox.extern(build("plain", PLAIN, format), name="scale")(scale_model)
    x, out = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    assert_linked(relay, scale, x, out, target=chip, symbol="scale")
    assert [p.written for p in relay.compile(scale, x, out, target=chip)._image.params] == [0, 1]
    relay[1, 1](scale, x, out)
    np.testing.assert_array_equal(out, 12 * x)


def test_small_and_wide_numbers(build, nvcc, chip):
    library = build("plain", PLAIN, "ptx")

    @ox.extern(library)
    def mix(h: ox.f16, a: ox.i8, b: ox.u16, flip: bool, c: float, d: int) -> ox.f16:
        return h + (-1 if flip else 1) * (int(a) + int(b) // 1000 + c + (d >> 40))

    @ox.extern(library)
    def lower(a: ox.i8) -> ox.i8:
        return a - 1

    @ox.kernel
    def call(out, a, b):
        out[0] = mix(out[0], lower(a), b, a < 0, 0.25, 3 << 40)

    out = np.float16([0.5])
    assert_linked(call, out, -5, 60000, target=chip, symbol="mix")
    assert "without the C++" in measure(call.compile(out, -5, 60000, target=chip)).measured_by
    call[1, 1](out, -5, 60000)
    assert out[0] == 0.5 - (-6 + 60 + 0.25 + 3)
    with pytest.raises(OverflowError, match="out of bounds for u16"):
        call[1, 1](out, -5, ox.i32(-1))

    (nvcc.folder / "declared.cu").write_text(mix.declaration + lower.declaration + PLAIN)
    nvcc("-ptx", "declared.cu")


def test_a_declaration_lets_nvcc_find_what_the_linker_cannot(nvcc):
    @ox.extern(b"")
    def half(value: ox.i32) -> ox.f32: ...

    source = 'extern "C" __device__ float half(float value) { return value / 2; }'
    (nvcc.folder / "mistaken.cu").write_text(half.declaration + source)
    with pytest.raises(AssertionError, match="more than one instance"):
        nvcc("-ptx", "mistaken.cu")


def test_a_rebuilt_library_is_linked_again(nvjitlink, tmp_path):
    library = tmp_path / "answer.ptx"

    @ox.extern(library)
    def answer() -> ox.i32: ...

    @ox.kernel
    def ask(out):
        out[0] = answer()

    cubins = []
    for value in (0x1234567, 0x7654321, 0x1234567):
        library.write_bytes(constant_function("answer", value))
        compiled = ask.compile(F32, target="sm_80")
        assert ask.compile(F32, target="sm_80") is compiled
        assert value.to_bytes(4, "little") in compiled._image.code
        cubins.append(compiled._image.code)
    assert cubins[0] == cubins[2] != cubins[1]


@pytest.mark.gpu
def test_a_launch_runs_the_rebuilt_library(nvjitlink, machine_code, tmp_path):
    @ox.extern(tmp_path / "answer.ptx")
    def answer() -> ox.i32: ...

    @ox.kernel
    def ask(out):
        out[0] = answer()

    out = rt.zeros(1, ox.i32)
    for value in (41, 42):
        (tmp_path / "answer.ptx").write_bytes(constant_function("answer", value))
        ask[1, 1](out)
        assert out.to_numpy()[0] == value


def refusal(body, target="sm_80"):
    @ox.kernel
    def kernel(x: ox.Array, out):
        body(x, out)

    with pytest.raises(ox.CompileError) as caught:
        kernel.compile(F32, F32, target=target)
    assert caught.value.file == __file__
    return caught.value


def one() -> ox.i32: ...
def wide() -> ox.i64: ...


ONE = constant_function("one", 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ox.extern(ONE, name="two")(one), "none of the libraries defines `two`"),
        (ox.extern(ONE, name="one")(wide), "`one` is defined with other parameters"),
        (ox.extern(ONE, constant_function("one", 2))(one), "more than one of the libraries"),
        (ox.extern(b"__device__ int one() { return 1; }")(one), "unrecognized input"),
        (ox.extern(ONE.replace(b"sm_75", b"sm_86"))(one), "cannot link the kernel for sm_80"),
        (ox.extern("absent.ptx")(one), "cannot read the library"),
    ],
    ids=["missing", "signature", "twice", "source", "too new", "no file"],
)
def test_what_cannot_be_linked_is_refused_at_the_call(nvjitlink, function, message):
    def body(x, out):
        out[0] = function()

    error = refusal(body)
    assert message in error.problem
    assert error.line == inspect.getsourcelines(body)[1] + 1


def test_a_function_with_too_many_registers_for_the_block_is_refused(nvjitlink):
    loads = "".join(f"ld.volatile.b32 v{n}, [at];" for n in range(100))
    stores = "".join(f"st.volatile.b32 [at], v{n};" for n in range(100))
    library = f""".version 7.4
    .target sm_75
    .address_size 64
    .visible .func hoard(.param .b64 x) {{
        .reg .b64 at; .reg .b32 v<100>; ld.param.b64 at, [x]; {loads} {stores} ret;
    }}"""

    @ox.extern(library.encode())
    def hoard(x: ox.Mut) -> None: ...

    with pytest.raises(ox.CompileError, match="`hoard` needs more registers"):
        ox.kernel(block=1024)(lambda x: hoard(x)).compile(F32, target="sm_80")


def test_a_bad_template_beside_a_call_is_still_found(nvjitlink):
    function = ox.extern(ONE)(one)
    error = refusal(lambda x, out: ox.ptx("frob.b32 $0;", function()))
    assert "Not a name of any known instruction: 'frob'" in error.problem


def test_without_the_linker_the_hint_names_it(monkeypatch, tmp_path):
    (tmp_path / "cuda.py").write_text("raise ImportError('no CUDA here')")
    monkeypatch.setattr(linker.sys, "path", [str(tmp_path), *linker.sys.path])
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path))
    function = ox.extern(ONE)(one)
    error = refusal(lambda x, out: function())
    assert "no CUDA here" in error.problem
    assert error.hint == "pip install nvidia-nvjitlink"


def sneak(x: ox.Array[ox.f32]) -> None:
    x[0] = 0


scale, sneaking = ox.extern(ONE)(scale_model), ox.extern(ONE)(sneak)
narrow_one, wide_one = ox.extern(ONE)(one), ox.extern(ONE, name="one")(wide)


@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        (lambda x, out: scale(x, out), "sm_80", "needs a value for `count`"),
        (lambda x, out: scale(x, out, x[0]), "sm_80", "`count` of scale_model must be i32"),
        (lambda x, out: scale(np.zeros(2), out, 2), "sm_80", "must be an array of f32"),
        (lambda x, out: scale(out, x, 2), "sm_80", "`x` is read-only"),
        (lambda x, out: narrow_one() + wide_one(), "sm_80", "two different signatures"),
        (lambda x, out: narrow_one(), "cpu", "the CPU cannot run the C++ function `one`"),
        (lambda x, out: sneaking(out), "cpu", "the model writes `out`"),
    ],
)
def test_a_wrong_call_is_refused(body, target, message):
    assert message in refusal(body, target).problem


def no_result(a: int): ...
def no_type(a) -> None: ...
def owned(a: ox.Disjoint[ox.f32]) -> None: ...
def many(*a: int) -> None: ...


@pytest.mark.parametrize(
    ("declare", "exception", "message"),
    [
        (lambda: ox.extern(one), TypeError, "paths or bytes"),
        (lambda: ox.extern(ONE)(no_result), TypeError, "with its result"),
        (lambda: ox.extern(ONE)(no_type), TypeError, "parameter `a`"),
        (lambda: ox.extern(ONE)(owned), TypeError, "parameter `a`"),
        (lambda: ox.extern(ONE)(many), TypeError, "not positional"),
        (lambda: ox.extern(ONE, name='a"b')(one), ValueError, "cannot name"),
        (narrow_one, RuntimeError, "only inside a kernel"),
    ],
)
def test_a_wrong_declaration_is_refused(declare, exception, message):
    with pytest.raises(exception, match=message):
        declare()
