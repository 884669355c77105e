import functools
import re
import subprocess
import sys
import threading
from typing import TypeVar

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir

T = TypeVar("T")


@ox.kernel
def saxpy(a: T, x: ox.Array[T], y: ox.Disjoint[T], bias: ox.Array | None = None):
    i = ox.index()
    if i < len(y):
        y[i] += a * x[i]
        if bias is not None:
            y[i] += bias[0]


@pytest.mark.parametrize(
    "launch",
    [
        lambda *args: saxpy.over(100)(*args),
        lambda *args: saxpy[2, 64](*args),
        lambda *args: saxpy.configure(4, 32)(*args),
        lambda *args: saxpy.configure(4, 32).bind(*args)(),
    ],
    ids=["over", "brackets", "configure", "bind"],
)
@pytest.mark.parametrize("place", [np.asarray, rt.asarray])
def test_the_launch_forms(launch, place):
    x, y = np.arange(100, dtype=np.float32), place(np.ones(100, np.float32))
    launch(2, place(x), y)
    np.testing.assert_array_equal(np.asarray(y), 2 * x + 1)


def test_a_repr_tells_one_variant_from_another():
    x = ox.spec(np.float32, order="C")
    assert repr(saxpy) == "<kernel saxpy(a, x, y, bias)>"
    assert repr(saxpy.compile(ox.f32(2), x, ox.spec(np.float32), target="cpu")) == (
        "<Specialization of saxpy(a: f32, x: f32[::1] aligned, y: f32[:], bias: None)"
        " for cpu:sm_90a>"
    )


@pytest.mark.parametrize(
    "name",
    [pytest.param("torch", marks=pytest.mark.torch), pytest.param("cupy", marks=pytest.mark.gpu)],
)
def test_other_libraries_arrays_are_used_in_place(name):
    library = pytest.importorskip(name)
    where = {"device": "cuda"} if name == "torch" and rt.default_device().is_gpu else {}
    x, y = library.arange(200.0, **where)[::2], library.ones(100, **where)
    saxpy.over(100)(2, x, y)
    assert y.tolist() == [4.0 * i + 1 for i in range(100)]


def test_keywords_defaults_and_optional_arrays():
    y = np.zeros(2)
    saxpy.over(2)(y=y, x=np.ones(2), a=3, bias=np.array([10]))
    assert y.tolist() == [13, 13]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, np.ones(2)), TypeError, "missing a required argument: 'y'"),
        ((1, [1, 2], np.ones(2)), TypeError, "`x` of kernel saxpy: expected an array, got list"),
        (
            (1, np.ones(2, "f4"), np.ones(2)),
            TypeError,
            "`y` of kernel saxpy is of float64, but `x`",
        ),
        ((0.5, np.ones(2, "i1"), np.ones(2, "i1")), TypeError, "`a` of kernel saxpy: expected i8"),
        ((300, np.ones(2, "i1"), np.ones(2, "i1")), OverflowError, "300 is out of bounds for i8"),
        (({1}, np.ones(2), np.ones(2)), TypeError, "`a` of kernel saxpy: a set cannot be passed"),
        ((1, ox.spec(ox.f64), np.ones(2)), TypeError, "needs real arguments"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        saxpy.over(2)(*arguments)


def test_annotated_scalars_convert():
    @ox.kernel
    def convert(a: ox.f32, b: int, c: float, d: ox.u8, out: "ox.Mut[ox.i64]"):
        assert (type(a), type(b), type(c), type(d)) == (ox.f32, int, float, ox.u8)
        out[0] = a + b + c + d

    out = np.zeros(1, np.int64)
    convert[1, 1](1, np.int16(2), 3, 4, out)
    convert[1, 1](1.0, 2, np.float32(3), np.int64(4), out)
    assert out[0] == 10
    assert len(convert.specializations) == 1
    with pytest.raises(TypeError, match="expected an array of int64, got one of float64"):
        convert[1, 1](1, 2, 3, 4, np.zeros(1))


def test_a_const_gets_a_specialization_for_each_value():
    @ox.kernel
    def pick(key: ox.Const[object], out):
        out[0] = len(repr(key))

    out, keys = np.zeros(1), [1, 1.0, True, (1,), (1.0,), 0.0, -0.0, "text"]
    for key in keys * 2:
        pick[1, 1](key, out)
        assert out[0] == len(repr(key))
    assert len(pick.specializations) == len(keys)
    with pytest.raises(TypeError, match="must be hashable"):
        pick[1, 1]([1], out)


def test_a_wrapped_kernel_keeps_its_annotations():
    def wrapped(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            if ox.index() == 0:
                function(*args, **kwargs)

        return wrapper

    @ox.kernel
    @wrapped
    def total(out, *arrays: ox.Array, size: ox.Const[int]):
        out[0] = sum(array[0] for array in arrays) + len(np.zeros(size))

    out = np.zeros(1)
    total[1, 8](out, np.ones(1), np.full(1, 2), size=4)
    assert out[0] == 7


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_compile_gives_each_stage_without_a_gpu(target):
    compiled = saxpy.compile(2.0, ox.spec(ox.f32), ox.spec(ox.f32, order="C"), target=target)
    assert ir.to_text(ir.parse(compiled.ir)) == compiled.ir
    assert "define ptx_kernel" in compiled.llvm
    assert f".target {target}" in compiled.ptx
    assert "fma.rn.f32" in compiled.ptx


def test_compile_takes_a_class_for_a_number():
    @ox.kernel(fma=False)
    def unfused(a: ox.f32, x):
        x[0] = a * x[0] + x[1]

    assert "fma" not in unfused.compile(ox.f32, ox.spec(ox.f32), target="sm_80").ptx
    with pytest.raises(ValueError, match="unknown target 'sm_12'"):
        unfused.compile(ox.f32, ox.spec(ox.f32), target="sm_12")


def read(x, i, out):
    out[0] = x[i, 1]


def test_an_index_error_says_where_and_the_device_goes_on():
    kernel, x, out = ox.kernel(read), np.arange(6.0).reshape(3, 2), np.zeros(1)
    line = read.__code__.co_firstlineno + 1
    pattern = rf"index -4 is out of bounds for axis 0 with length 3 .*s.py:{line}.*block.*thread"
    with pytest.raises(IndexError, match=pattern):
        kernel[1, 1](x, -4, out)
    with pytest.raises(IndexError, match="index 1 is out of bounds for axis 1 with length 1"):
        kernel[1, 1](x[:, :1], 0, out)
    kernel[1, 1](x, -1, out)
    assert out[0] == 5


def test_settings_for_checks():
    x, out = np.arange(6.0).reshape(3, 2), np.zeros(1)
    with pytest.raises(IndexError):
        ox.kernel(negative_indices=False)(read)[1, 1](x, -1, out)
    unchecked = ox.kernel(checks=False)(read)
    unchecked[1, 1](x, -1, out)
    assert out[0] == 5
    assert "= index" not in unchecked.specializations[0].ir


@pytest.mark.parametrize("settings", [{"block": 0}, {"block": (64, 64)}, {"min_blocks": 2}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match="block"):
        ox.kernel(**settings)


def test_a_declared_block_is_a_contract():
    with pytest.raises(rt.LaunchError):
        ox.kernel(block=32)(read)[1, 64](np.zeros((1, 2)), 0, np.zeros(1))


def test_annotations_limit_what_a_kernel_may_do():
    @ox.kernel
    def writes_an_input(x: ox.Array):
        x[1:][0] = 1

    @ox.kernel
    def strays(out: ox.Disjoint):
        out[ox.index() + 0] = 1

    with pytest.raises(ox.CompileError, match="`x` is read-only"):
        writes_an_input.over(1)(np.zeros(2))
    with pytest.raises(ox.CompileError, match="only an owned index opens"):
        strays.over(1)(np.zeros(2))
    x = np.ones(4)
    with pytest.raises(rt.AliasError):
        saxpy.over(4)(1, x, x)


def test_only_written_arrays_need_to_be_writable():
    x = np.broadcast_to(np.float64(1), (3, 2))
    ox.kernel(read)[1, 1](x, 0, np.zeros(1))
    with pytest.raises(rt.LaunchError, match="read-only"):
        ox.kernel(read)[1, 1](x, 0, x[0])


def test_threads_that_launch_together_compile_once():
    kernel, outs = ox.kernel(read), [np.zeros(1) for _ in range(4)]
    threads = [
        threading.Thread(target=kernel[1, 1], args=(np.ones((1, 2)), 0, out)) for out in outs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [out[0] for out in outs] == [1] * 4
    assert len(kernel.specializations) == 1


def test_gpu_names_say_that_they_need_a_kernel():
    with pytest.raises(RuntimeError, match="only inside a kernel"):
        ox.index()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the `type` statement")
def test_an_annotation_may_be_a_type_alias():
    aliases = {"ox": ox}
    exec("type Input[T] = ox.Array[T]\ntype Size = ox.Const[int]", aliases)
    given, size = aliases["Input"], aliases["Size"]

    @ox.kernel
    def write(x: given[ox.f32]):
        x[0] = 1

    @ox.kernel
    def measure(n: size, out):
        out[0] = len(np.zeros(n))

    out = np.zeros(1, np.float32)
    measure[1, 1](3, out)
    assert out[0] == 3
    with pytest.raises(ox.CompileError):
        write[1, 1](out)
    with pytest.raises(TypeError, match="expected an array of float32"):
        write[1, 1](np.zeros(1))


SCATTERED = """
import ctypes, mmap
import numpy as np
import oxide.lang as ox

@ox.kernel
def scale(x: ox.Mut):
    x[0] *= 1.25

x = np.ones(1)
scale.compile(x, target="cpu")
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
holes = {reserve(2**33) + 2**32 for _ in range(100)}
for hole in holes:
    libc.munmap(hole, mmap.PAGESIZE)
while reserve(mmap.PAGESIZE) not in holes:
    pass
scale.configure(1, 1, device="cpu")(x)
print(x[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's way of placing memory")
def test_a_cpu_kernel_loads_where_free_pages_lie_far_apart(tmp_path):
    """The CUDA driver leaves the address space like that."""
    (tmp_path / "scattered.py").write_text(SCATTERED)
    done = subprocess.run([sys.executable, tmp_path / "scattered.py"], capture_output=True)
    assert done.stdout.strip() == b"1.25", done.stderr.decode()
