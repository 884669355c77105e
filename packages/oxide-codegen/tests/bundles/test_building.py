"""What `ox.build` puts in a file, and what it refuses to."""

import math
import operator
import os
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.ptx import tools
from oxide.codegen.ptx.tools import find_tools
from oxide.runtime.bundles import container

F64 = ox.spec(ox.f64)


@ox.kernel(coarsen=False)
def fill(value, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = value


FILL = {fill: [(float, F64)]}


def sections(path):
    return container.unpack(path.read_bytes())


def test_one_file_has_every_target_and_is_reproducible(tmp_path):
    for name in ("first", "second"):
        ox.build(tmp_path / name, FILL, targets=["sm_80", "sm_90a", "cpu", "cpu:sm_90a"])
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert list(sections(tmp_path / "first")) == ["manifest"] + [
        f"fill/0/{target}/{variant}.{format}"
        for target, format in [("sm_80", "ptx"), ("sm_90a", "ptx"), ("cpu:sm_90a", "object")]
        for variant in ("fast", "general")
    ]


def test_each_shape_of_a_plain_kernel_has_a_coarsened_variant(tmp_path):
    @ox.kernel
    def total(x: ox.Array, out: ox.Disjoint):
        if (i := ox.index()) < len(out):
            out[i] = sum(x[i, k] for k in range(x.shape[1]))

    @ox.kernel
    def swap(x: ox.Mut):
        other = x[ox.thread_idx.x ^ 1]
        ox.block.sync()
        x[ox.thread_idx.x] = other

    rows = [(ox.spec(ox.f32, shape=(None, n)), ox.spec(ox.f32)) for n in (2, 3, 3)]
    ox.build(tmp_path / "ops.oxk", {total: rows, swap: [(F64,)]}, targets=["sm_80"])
    assert list(sections(tmp_path / "ops.oxk"))[1:] == [
        *(f"total/0/sm_80/{name}.ptx" for name in ("fast", "general", "coarsened", "coarsened-2")),
        *(f"swap/0/sm_80/{name}.ptx" for name in ("fast", "general")),
    ]


def test_code_for_an_older_chip_runs_on_a_newer_one(bundled):
    kernel, out = bundled(fill, (float, F64), targets=["sm_75", "cpu:sm_75"]), np.zeros(2)
    kernel.over(2)(1.5, out)
    assert out.tolist() == [1.5, 1.5]
    with rt.check(), pytest.raises(rt.LaunchError, match="kernel fill, which is prebuilt"):
        kernel.over(2)(1.5, out)


def test_cubins(machine_code, tmp_path):
    if not find_tools("ptxas"):
        pytest.skip("needs ptxas, from the nvidia-cuda-nvcc wheel or on PATH")
    chip, out = rt.default_device().arch, np.zeros(2)
    ox.build(tmp_path / "ops.oxk", FILL, targets=[chip, f"cpu:{chip}"], cubins=True)
    assert sections(tmp_path / "ops.oxk")[f"fill/0/{chip}/fast.cubin"].startswith(b"\x7fELF")
    kernel = rt.load(tmp_path / "ops.oxk").fill
    kernel.over(2)(1.5, out)
    assert out.tolist() == [1.5, 1.5]
    (call,) = (match.choice for match in kernel._matcher._known.values())
    (selection,) = call.selections.values()
    assert selection.image.format == ("cubin" if rt.default_device().is_gpu else "object")


def test_cubins_need_ptxas(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "find_tools", lambda name: [])
    with pytest.raises(ox.CompileError, match="cannot make a cubin for sm_80: there is no ptxas"):
        ox.build(tmp_path / "ops.oxk", FILL, targets=["sm_80"], cubins=True)


SEVEN = b""".version 7.4
.target sm_75
.address_size 64
.visible .func (.param .b32 result) seven() { st.param.b32 [result], 7; ret; }
"""


def test_a_kernel_that_calls_cpp_is_stored_linked(nvjitlink, machine_code, tmp_path):
    @ox.extern(SEVEN)
    def seven() -> ox.i32:
        return ox.i32(7)

    @ox.kernel
    def call(out):
        out[0] = seven()

    chip, out = rt.default_device().arch, np.zeros(1)
    ox.build(tmp_path / "ops.oxk", {call: [(F64,)]}, targets=[chip, f"cpu:{chip}"])
    assert {name.rpartition(".")[2] for name in sections(tmp_path / "ops.oxk")} == {
        *("manifest", "cubin", "object")
    }
    rt.load(tmp_path / "ops.oxk").call[1, 1](out)
    assert out[0] == 7


@ox.kernel(block=64)
def numerics(x: ox.Array, halves, brains, out):
    i = ox.index()
    halves[i], brains[i] = ox.f16(x[i]) * halves[i], ox.bf16(x[i]) + brains[i]
    rounded = math.floor(x[i]) + np.rint(x[i]) + ox.popcount(i) + ox.clz(i)
    out[i] = ox.block.scan(operator.add, ox.fma(x[i], x[i], math.exp(x[i])) + rounded)
    ox.atomic.add(halves, 64, 1.0)


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    path = tmp_path_factory.mktemp("portable") / "ops.oxk"
    signature = F64, ox.spec(ox.f16), ox.spec(ox.bf16), F64
    ox.build(path, {numerics: [signature]}, targets=["cpu"])
    return path


def test_portable_code_computes_what_the_hosts_does(portable):
    results = []
    for kernel in (numerics, rt.load(portable).numerics):
        arrays = np.full(65, 3, ox.f16), np.full(64, 3, ox.bf16), np.zeros(64)
        kernel.configure(1, device="cpu")(np.linspace(-3, 3, 64), *arrays)
        results.append([array.astype(float) for array in arrays])
    for got, expected in zip(*results, strict=True):
        assert_allclose(got, expected, rtol=1e-14)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs objdump on x86-64"
)
def test_portable_code_has_no_instruction_of_a_later_processor(portable, tmp_path):
    (tmp_path / "code.o").write_bytes(sections(portable)["numerics/0/cpu:sm_90a/fast.object"])
    command = ["objdump", "-d", "--no-show-raw-insn", tmp_path / "code.o"]
    used = set(re.findall(r":\t(\w+)", subprocess.check_output(command, text=True)))
    assert "addsd" in used
    assert not [name for name in used if re.match("v|round|popcnt|lzcnt|shlx|mulx", name)]


def test_names_are_read_at_the_build(bundled):
    table, empty, offset = np.arange(12.0).reshape(3, 4).T[::-1], np.zeros((0, 3)), 100
    on_device = rt.asarray(np.array([1000, 2000], np.int32))

    @ox.kernel
    def look_up(out):
        print("before the arrays")
        out[0] = table[0, 2] + offset + on_device[1] + len(empty)

    kernel, out = bundled(look_up, (F64,)), rt.zeros(1)
    table[:], offset = 0, 0
    with rt.Stream():
        kernel[1, 1](out)
    assert out.to_numpy()[0] == 2111


class Shortfall(ArithmeticError):
    def __init__(self, amount, *, unit):
        super().__init__(f"{amount} {unit} short")
        self.amount = amount


def test_the_users_exceptions(bundled):
    class Local(KeyError, AttributeError):
        def __str__(self):
            return "never stored"

    @ox.kernel
    def spend(x: ox.Array, amount: int):
        assert amount >= 0, f"{amount} is negative"
        if amount == 0:
            raise Local(amount, "nothing")
        if amount > len(x):
            raise Shortfall(amount - len(x), unit="coins")

    kernel = bundled(spend, (F64, int))
    with pytest.raises(AssertionError, match=r"-1 is negative \(kernel spend, .*test_building"):
        kernel[1, 1](np.zeros(2), -1)
    with pytest.raises(Shortfall, match=r"3 coins short \(kernel spend") as caught:
        kernel[1, 1](np.zeros(2), 5)
    assert caught.value.amount == 3
    with pytest.raises(KeyError, match=r"0, nothing \(kernel spend") as caught:
        kernel[1, 1](np.zeros(2), 0)
    assert isinstance(caught.value, AttributeError)
    assert caught.type.__name__ == "Local"


def test_a_declared_block_is_the_default_and_a_contract(portable):
    kernel = rt.load(portable).numerics
    assert kernel.over(100).block == (64, 1, 1)
    with pytest.raises(rt.LaunchError, match=r"declares block \(64, 1, 1\)"):
        kernel.configure(1, 32, device="cpu")(
            np.zeros(64), np.zeros(65, ox.f16), np.zeros(64, ox.bf16), np.zeros(64)
        )


class Plain:
    def __init__(self):
        self.scale = 2.0


@ox.kernel
def with_default(out, op=operator.add):
    out[0] = op(1, 2)


@pytest.mark.parametrize(
    ("kernels", "error", "message"),
    [
        ({fill: [(lambda v: v, F64)]}, TypeError, "`value` .* cannot hold a function; build a"),
        ({fill: [((1, math), F64)]}, TypeError, "`value` .* cannot hold a module"),
        ({fill: [(Plain(), F64)]}, TypeError, "cannot hold a Plain, which is not a dataclass"),
        ({fill: [(Plain, F64)]}, TypeError, "cannot hold the class Plain"),
        ({fill: [({1: 2}, F64)]}, TypeError, "a dict whose keys are not strings"),
        ({fill: [(1, ox.spec("S4"))]}, TypeError, "`out` .* cannot hold the dtype .S4"),
        ({with_default: [(F64,)]}, TypeError, "`op` .* cannot hold .* which is its default"),
        ({fill: [(float,)]}, TypeError, "missing a required argument: 'out'"),
        ({fill: [(float, float)]}, TypeError, "`out` of kernel fill: expected an array"),
        ({fill: (float, F64)}, TypeError, r"is a tuple of its arguments.* write \{fill: \[\("),
        ({fill: F64}, TypeError, "expected a list of signatures for kernel fill"),
        ({fill: []}, ValueError, "kernel fill needs a signature"),
        ({}, ValueError, "a bundle needs a kernel"),
        ([fill], TypeError, "expected a dict from each `@ox.kernel`"),
        (FILL | {ox.kernel(fill.__wrapped__): []}, ValueError, "two kernels are called fill"),
    ],
)
def test_what_cannot_be_built(tmp_path, kernels, error, message):
    with pytest.raises(error, match=message):
        ox.build(tmp_path / "ops.oxk", kernels, targets=["cpu"])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        ("cpu", TypeError, r"write targets=\['cpu'\]"),
        ([], ValueError, "needs a target"),
        (["sm_90"], ValueError, "unknown target 'sm_90'; choose from"),
        (["check:sm_80"], ValueError, "cannot hold code for the checker"),
    ],
)
def test_wrong_targets(tmp_path, targets, error, message):
    with pytest.raises(error, match=message):
        ox.build(tmp_path / "ops.oxk", FILL, targets=targets)


def test_a_kernel_that_needs_a_layout_says_so(tmp_path):
    @ox.kernel
    def fetch(x: ox.Array):
        ox.tma.prefetch(x, (0, 0), ox.shared((1, 32), x.dtype))

    ox.build(tmp_path / "a", {fetch: [(ox.spec(ox.f32, 2, order="C"),)]}, targets=["sm_90a"])
    with pytest.raises(ox.CompileError, match="a `spec` with no `order` has any layout"):
        ox.build(tmp_path / "a", {fetch: [(ox.spec(ox.f32, 2),)]}, targets=["sm_90a"])


def test_an_array_beyond_the_size_limit(tmp_path):
    huge = np.broadcast_to(0.0, 2**40)

    @ox.kernel
    def first(out):
        out[0] = huge[0]

    with pytest.raises(rt.BundleError, match=r"cannot build .* the limit is 268,435,456"):
        ox.build(tmp_path / "ops.oxk", {first: [(F64,)]}, targets=["cpu"])


def test_a_failed_build_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "ops.oxk"
    path.write_bytes(b"old")
    with pytest.raises(ox.CompileError) as caught:
        ox.build(path, {fill: [("text", F64)]}, targets=["sm_80"])
    assert caught.value.__notes__ == ["while building fill for sm_80"]
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left on device: .*ops\.oxk"):
        ox.build(path, FILL, targets=["cpu"])
    assert (os.listdir(tmp_path), path.read_bytes()) == (["ops.oxk"], b"old")
