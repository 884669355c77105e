"""NVIDIA's assembler accepts the generated PTX, for every target and with no GPU."""

import math
import operator
import re
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.ptx import tools
from oxide.codegen.ptx.tools import find_tools
from oxide.kernels.collective.device_reduce import reduce_columns, reduce_rows, reduce_short_rows
from oxide.kernels.dispatch.elementwise import Indexing, map_elements
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import (
    DirectEpilogue,
    PredicatedEpilogue,
    TmaStoreEpilogue,
)
from oxide.kernels.gemm.loaders.strided import StridedLoader
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import PersistentScheduler, SwizzledScheduler
from oxide.kernels.gemm.simt import gemm_simt
from oxide.kernels.gemm.sm90 import kernel_for
from oxide.kernels.gemm.split_k import ClusterSplitKScheduler
from oxide.kernels.gemm.staged_epilogue import StagedEpilogue
from oxide.runtime.abi import ARCHITECTURES

from . import reduction_arguments

pytestmark = pytest.mark.slow

F32, I64 = np.dtype(ox.f32), np.dtype(ox.i64)
SIMT_COMPONENTS = partial(StridedLoader, "CC", "ab", F32), SwizzledScheduler, PredicatedEpilogue
TUNED_FOR = ("sm_80", "sm_90a")

main_targets = pytest.mark.parametrize("target", TUNED_FOR)
every_target = pytest.mark.parametrize("target", ARCHITECTURES)


@pytest.fixture
def assemble(tmp_path):
    """Compiles and assembles a kernel, and gives the assembler's report."""
    ptxas = next(iter(find_tools("ptxas")), None)
    if ptxas is None:
        pytest.skip("needs ptxas, from the nvidia-cuda-nvcc wheel or on PATH")

    def run(kernel, *args, target):
        source, binary = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
        source.write_text(kernel.compile(*args, target=target).ptx, encoding="utf-8")
        command = [ptxas, "--verbose", f"--gpu-name={target}", "--output-file", binary, source]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert binary.read_bytes().startswith(b"\x7fELF")
        return done.stdout + done.stderr

    return run


def assert_in_registers(report):
    assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", report)


def packed(dtype, ndim=1):
    return ox.spec(dtype, ndim, order="C")


@pytest.mark.parametrize(
    ("dtype", "orders", "result", "config"),
    [
        (ox.bf16, "CC", ox.bf16, GemmConfig(128, 256)),
        (ox.bf16, "CF", ox.bf16, GemmConfig(128, 256, multicast=2)),
        (ox.f16, "FC", ox.f16, GemmConfig(64, 64, split_k=4)),
        (ox.f16, "FF", ox.f32, GemmConfig(64, 16, split_k=2)),
        (ox.f8e4m3, "CF", ox.bf16, GemmConfig(128, 128)),
        (ox.bf16, "CF", ox.f32, GemmConfig(128, 208, multicast=2)),
    ],
)
def test_the_sm90_gemm_keeps_the_tensor_cores_asynchronous(assemble, dtype, orders, result, config):
    a, b = (ox.spec(dtype, 2, order=order) for order in orders)
    wide = StagedEpilogue if result is ox.f32 else TmaStoreEpilogue
    scheduler = partial(ClusterSplitKScheduler, F32) if config.split_k > 1 else PersistentScheduler
    components = partial(TmaLoader, orders), scheduler, DirectEpilogue if config.n < 64 else wide
    arguments = a, b, packed(result, 2), config, *components
    report = assemble(kernel_for(config), *arguments, target="sm_90a")
    assert_in_registers(report)
    assert "Potential Performance Loss" not in report


def test_prefetching_a_residual_keeps_the_tensor_cores_asynchronous(assemble, tmp_path):
    a, b, c, residual = (rt.zeros((128, 128), ox.bf16, "cpu") for _ in range(4))
    bias, turned, config = residual[0], residual.T, GemmConfig(128, 64)

    def epilogue(value, row, col, batch):
        return value + ox.f32(bias[col]) + ox.f32(residual[row, col]) + ox.f32(turned[row, col])

    components = partial(TmaLoader, "CC"), PersistentScheduler, StagedEpilogue
    arguments = a, b, c, config, *components, (epilogue,)
    report = assemble(kernel_for(config), *arguments, target="sm_90a")
    assert "Potential Performance Loss" not in report
    assert "prefetch.global.L2" in (tmp_path / "kernel.ptx").read_text("utf-8")


@pytest.mark.parametrize(
    ("dtype", "epilogue"),
    [(ox.f16, DirectEpilogue), (ox.bf16, DirectEpilogue), (ox.bf16, TmaStoreEpilogue)],
)
def test_no_sum_is_read_before_its_wait(assemble, tmp_path, dtype, epilogue):
    """The assembler would round some of these early, and lose the last step of the product."""
    nvdisasm = next(iter(find_tools("nvdisasm")), None)
    if nvdisasm is None:
        pytest.skip("needs nvdisasm, from the nvidia-cuda-nvdisasm wheel or on PATH")
    a, b, c = (rt.zeros((256, 256), dtype, "cpu") for _ in range(3))
    config = GemmConfig(64, 128, multicast=2)
    components = partial(TmaLoader, "CF"), PersistentScheduler, epilogue
    result = c if epilogue is TmaStoreEpilogue else c.T
    assemble(kernel_for(config), a, b.T, result, config, *components, target="sm_90a")
    code = subprocess.check_output([nvdisasm, "-c", tmp_path / "kernel.cubin"], text=True)
    unfinished, wait, _ = code[code.rindex("HGMMA") :].partition("DEPBAR.LE gsb0, 0x0")
    assert wait
    assert "F2FP" not in unfinished


def test_a_waits_watchdog_keeps_the_tensor_cores_asynchronous(assemble):
    """The assembler cannot tell that a warp's threads agree on this loop's length."""

    @ox.kernel(block=128)
    def product(steps: ox.Array, out):
        tile, barrier = ox.Tiles(1, (64, 64), ox.f16)[0], ox.MBarriers(1)[0]
        total = ox.Accumulator(64)
        for step in range(steps[ox.block.rank]):
            barrier.wait(step)
            total.multiply(tile, tile)
            total.wait(pending=1)
        total.wait()
        for row, col, value in total:
            out[row, col] = value

    report = assemble(product, packed(I64), packed(F32, 2), target="sm_90a")
    assert "injected" not in report
    assert "Potential Performance Loss" not in report


@every_target
def test_the_whole_sum(assemble, target):
    report = assemble(reduce_rows, *reduction_arguments.ROWS, target=target)
    if target in TUNED_FOR:
        assert_in_registers(report)


@pytest.fixture
def assemble_calls(assemble):
    """Plans a function of library calls for a target, and gives the report on each launch."""

    def run(function, target):
        plan, _ = plan_call(rt.device(f"cpu:{target}").info, function)
        return [assemble(launch.kernel, *args, target=target) for launch, args in plan.launches]

    return run


@main_targets
def test_attention_a_convolution_a_norm_and_quantisation(assemble_calls, target):
    x = rt.placeholder((128, 16, 16, 64), ox.bf16)
    images = x.transpose(0, 3, 1, 2)

    def calls():
        ok.attention(x, x, x, causal=True)
        ok.conv2d(images, rt.placeholder((64, 3, 3, 64), x.dtype).transpose(0, 3, 1, 2))
        ok.softmax(x)
        ok.quantize(x, ox.f8e4m3, block=32)

    reports = assemble_calls(calls, target)
    assert len(reports) == 4
    for report in reports if target == "sm_90a" else ():
        assert_in_registers(report)
        assert "Potential Performance Loss" not in report


@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
def test_compaction_a_gather_and_a_search(assemble_calls, target):
    x = rt.placeholder((2**12, 2**12), F32)

    def calls():
        ok.select(lambda v: v > 0, x)
        ok.take(x, ok.searchsorted(x[0], x[1]), 0)

    reports = assemble_calls(calls, target)
    assert len(reports) == 4
    for report in reports:
        assert_in_registers(report)


def test_the_rescaling_of_rare_rows_costs_the_norms_no_spill(assemble_calls):
    x = rt.placeholder((2, 4096), F32)
    reports = assemble_calls(lambda: (ok.rms_norm(x, x[0]), ok.layer_norm(x, x[0], x[1])), "sm_90a")
    assert len(reports) == 2
    for report in reports:
        assert_in_registers(report)


def test_nor_does_it_cost_a_long_row_a_resident_cta(assemble_calls):
    x = rt.placeholder((1024, 131_072), F32)
    (report,) = assemble_calls(lambda: ok.rms_norm(x, x[0]), "sm_90a")
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64


@pytest.mark.slow
def test_column_variances_and_a_strided_sum_do_not_spill(assemble_calls):
    def calls():
        for dtype in ox.f16, F32, ox.f64:
            ok.var(rt.placeholder((65_536, 4096), dtype), 0)
        ok.sum(rt.placeholder((8192, 8192), F32)[::2, ::2], variant="rows")
        ok.cumsum(rt.placeholder(100_000, F32), variant="cluster")

    for report in assemble_calls(calls, "sm_90a"):
        assert_in_registers(report)


@main_targets
def test_a_segmented_reduction(assemble_calls, target):
    x, offsets = rt.placeholder(2**24, F32), rt.placeholder(2**20, ox.i64)
    reports = assemble_calls(lambda: ok.segmented_reduce(operator.add, x, offsets, 0.0), target)
    assert len(reports) == 2
    for report in reports if target == "sm_90a" else ():
        assert_in_registers(report)


@main_targets
def test_topk(assemble_calls, target):
    x = rt.placeholder((64, 2**17), F32)
    reports = assemble_calls(lambda: (ok.topk(x, 50), ok.topk(x[:, :64], 8)), target)
    assert len(reports) == 4
    for report in reports:
        assert_in_registers(report)


@every_target
def test_the_histograms(assemble_calls, target):
    x, keys = rt.placeholder(2**24, F32), rt.placeholder(2**24, ox.u8)

    def calls():
        ok.bincount(keys)
        if target in TUNED_FOR:
            ok.histogram(x, 10**5, (0, 1))
            ok.bincount(keys, x, 100)

    reports = assemble_calls(calls, target)
    assert len(reports) >= (6 if target in TUNED_FOR else 2)
    for report in reports if target == "sm_90a" else ():
        assert_in_registers(report)


@every_target
def test_the_scans(assemble_calls, target):
    x = rt.placeholder((4096, 64), F32)

    def calls():
        ok.scan(operator.add, x, 0.0, variant="waves")
        for variant in ("warps", "blocks", "teams") if target in TUNED_FOR else ():
            ok.scan(operator.add, x, 0.0, axis=0, variant=variant)

    reports = assemble_calls(calls, target)
    assert len(reports) == (4 if target in TUNED_FOR else 1)
    for report in reports if target == "sm_90a" else reports[:1]:
        assert_in_registers(report)


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_a_load_into_the_blocks_own_memory_calls_no_routine_of_the_drivers(
    tmp_path, assemble, target
):
    """A bundle's code for sm_100 also runs on sm_120."""

    @ox.kernel(block=32)
    def load(line, matrix):
        run, tile = ox.shared(64, ox.f32), ox.Tiles(1, (64, 64), ox.f16)[0]
        barrier = ox.MBarriers(1)[0]
        ox.tma.load_run(run, line[:64], barrier)
        ox.tma.load(tile, matrix, (0, 0), barrier)
        barrier.wait(0)

    assemble(load, packed(F32), packed(ox.f16, 2), target=target)
    cubin = tools.assemble((tmp_path / "kernel.ptx").read_bytes(), "sm_120")
    assert b"__cuda_syscall" not in cubin


CAST = (ox.spec(ox.f64, 2),), (ox.spec(ox.bf16, 2),)


@main_targets
@pytest.mark.parametrize(
    ("kernel", "args"),
    [
        (gemm_simt, (*[ox.spec(ox.bf16, 3)] * 3, GemmConfig(64, 64), *SIMT_COMPONENTS)),
        (reduce_columns, reduction_arguments.COLUMNS),
        (reduce_short_rows, reduction_arguments.SHORT_ROWS),
        (map_elements, (lambda v: (v,), *CAST, (1,), Indexing(2, None, 0, ((0, 1),)))),
    ],
    ids=["gemm_simt", "columns", "short_rows", "map_elements"],
)
def test_the_general_kernels(assemble, kernel, args, target):
    assert_in_registers(assemble(kernel, *args, target=target))


def maths(x, counts):
    for v in (x[0], ox.f64(x[1])):
        x[2] += math.exp(v) + math.sin(v) + math.log(v) + math.tanh(v) + v**v
        x[3] += ox.rsqrt(v) + ox.fma(v, v, v) + math.sqrt(v)
    counts[0] = ox.popcount(counts[1]) + ox.clz(counts[2]) + ox.mulhi(counts[3], counts[4])


def atomics(x, counts):
    local = ox.shared(4, ox.u32)
    for order in ("relaxed", "acquire", "release", "acq_rel", "seq_cst"):
        for scope in ("block", "device", "system"):
            x[1] += ox.atomic.add(x, 0, 1, order, scope)
            ox.atomic.compare_exchange(x, 2, 0, 1, order, scope)
            ox.atomic.min(counts, 0, ox.atomic.xor(local, 0, 1, order, scope), order, scope)
    ox.fence()
    while ox.atomic.load(counts, 1, "acquire") == 0:
        ox.atomic.store(counts, 2, ox.atomic.exchange(local, 1, 1), "release")


def collectives(x, counts):
    i = ox.index()
    x[i], counts[i] = ox.block.scan(lambda a, b: (a[0] + b[0], max(a[1], b[1])), (x[i], counts[i]))
    counts[i] += ox.warp.tile(8).reduce(operator.add, ox.warp.ballot(ox.block.any(x[i] > 0)))
    if ox.target.has("mbarrier"):
        barrier = ox.MBarriers(1, arrivals=32)[0]
        barrier.arrive()
        barrier.wait(0)
    ox.grid.sync()


def narrow_floats(x, counts):
    for dtype in (ox.f16, ox.bf16, ox.f8e4m3, ox.f8e5m2):
        a, b, c = dtype(x[0]), dtype(ox.f64(x[1]) / 3), dtype(counts[0])
        x[2] += ox.f32(a * b + c)
        counts[1] += ox.i64(a) + int(a < b)


@every_target
@pytest.mark.parametrize("function", [maths, atomics, collectives, narrow_floats])
def test_users_kernels(assemble, function, target):
    report = assemble(ox.kernel(function), ox.spec(F32), ox.spec(I64), target=target)
    assert function.__name__ in report


def test_the_library_holds_no_raw_ptx():
    raw = re.compile(r"\basm\b|ox\.ptx|ox\.extern|\$\d|\.sync\.aligned|cp\.async|mbarrier\.\w")
    sources = list(Path(ok.__file__).parent.rglob("*.py"))
    assert sources
    # Docstrings name instructions, in backquotes.
    code = {str(path): re.sub("`.*?`", "", path.read_text(encoding="utf-8")) for path in sources}
    assert [name for name, text in code.items() if raw.search(text)] == []
