"""The GEMM core: rare configs forced on small products, new components, and its generated code."""

import random
import re
from functools import partial

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.gemm import sm90
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import DirectEpilogue, Epilogue, TmaStoreEpilogue
from oxide.kernels.gemm.loaders import ProducerLoader
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.schedulers import PersistentScheduler, TileScheduler, WorkTile
from oxide.kernels.gemm.staged_epilogue import StagedEpilogue
from oxide.kernels.matmul import api, variants
from oxide.kernels.matmul import sm90 as sm90_variants
from oxide.kernels.matmul.sm90_configs import COMMON, rare_configs

from .reference import A100, H100, assert_same, integers
from .test_matmul_variants import checked, exact

pytestmark = pytest.mark.needs("wgmma")

ROW_MAJOR = partial(TmaLoader, "CC")


@pytest.fixture
def forced(monkeypatch):
    def matmul(config, is_transposed, splits, a, b, **options):
        variant = partial(sm90_variants.run_sm90, config, splits)
        variant = partial(variants.run_transposed, variant) if is_transposed else variant
        name = f"{config.name}, {is_transposed}, {splits}"
        monkeypatch.setattr(api, "rank_variants", lambda problem: {name: variant})
        return ok.matmul(a, b, variant=name, **options)

    return matmul


def beyond_one_wave(config, is_transposed, k, dtype):
    """Two columns of tiles, of which a few are left for the last wave, with ragged edges."""
    tiles = config.resident_clusters(rt.default_device().sm_count) // 2 + 1
    lengths = tiles * config.cluster_tile[0] - 21, 2 * config.cluster_tile[1] - 11
    rows, cols = lengths[::-1] if is_transposed else lengths
    return integers((rows, k), dtype), integers((cols, k), dtype, seed=1).T


@pytest.mark.parametrize(
    ("config", "is_transposed", "splits", "k"),
    [
        (GemmConfig(128, 80, multicast=2), False, 3, 330),
        (GemmConfig(128, 96, multicast=4), True, 1, 70),
        (GemmConfig(64, 16), False, 27, 3500),
        # A short split ends while the tile before it is still being stored.
        (GemmConfig(128, 160), True, 5, 400),
    ],
    ids=str,
)
@pytest.mark.slow
def test_whole_tiles_and_then_a_split_last_wave(forced, config, is_transposed, splits, k):
    a, b = beyond_one_wave(config, is_transposed, k, ox.f16)
    with checked():
        assert_same(forced(config, is_transposed, splits, a, b), exact(a, b, ox.f16))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.slow
def test_an_epilogue_sees_each_element_once(forced, is_transposed):
    config = GemmConfig(128, 112)
    a, b = beyond_one_wave(config, is_transposed, 300, ox.i8)
    visits = np.zeros((len(a), b.shape[1]), np.int32)

    def epilogue(value, row, col):
        ox.atomic.add(visits, (row, col), 1)
        return value + ox.i32(1000 * row - col)

    result = forced(config, is_transposed, 2, a, b, epilogue=epilogue)
    rows, cols = np.indices(visits.shape, np.int32)
    assert_same(result, exact(a, b, ox.i32) + 1000 * rows - cols)
    assert (visits == 1).all()


def laid_out(shape, dtype, order, seed):
    x = integers(shape if order == "C" else (*shape[:-2], *shape[:-3:-1]), dtype, seed=seed)
    return x if order == "C" else x.swapaxes(-1, -2)


@pytest.mark.parametrize(
    ("config", "is_transposed", "dtype", "orders"),
    [
        (GemmConfig(64, 80, 2, multicast_a=2), True, ox.f16, "CF"),
        (GemmConfig(192, 72, multicast_a=4), False, ox.bf16, "FC"),
        (GemmConfig(128, 96, split_k=3), True, ox.f16, "FF"),
        (GemmConfig(64, 16, split_k=4), False, ox.i8, "CF"),
        (GemmConfig(128, 64, split_k=2), False, ox.f64, "CC"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_clusters_along_each_axis_with_edges_that_leave_ctas_empty(
    forced, config, is_transposed, dtype, orders
):
    a, b = laid_out((152, 336), dtype, orders[0], 0), laid_out((336, 104), dtype, orders[1], 1)
    with checked():
        found = forced(config, is_transposed, 1, a, b)
    assert_same(found, exact(a, b, found.dtype))


@pytest.mark.parametrize(
    ("realigns", "dtype", "orders", "splits"),
    [
        ("ab", ox.f16, "FC", 1),
        ("a", ox.f64, "CF", 2),
        ("b", ox.f8e4m3, "CF", 1),
    ],
)
@pytest.mark.slow
def test_unaligned_operands_need_no_copy(forced, realigns, dtype, orders, splits):
    a, b = laid_out((3, 69, 143), dtype, orders[0], 0), laid_out((3, 143, 77), dtype, orders[1], 1)
    a, b, config = a[:, 2:, 1:], b[:, 1:, :-2], GemmConfig(128, 64, realigns=realigns)
    with checked():
        found = forced(config, False, splits, a, b)
    assert_same(found, exact(a, b, found.dtype))
    plan, _ = plan_call(H100, partial(forced, config, False, 1), a, b)
    assert len(plan.launches) == 3 - len(realigns)


KINDS = [(ox.f16, "float"), (ox.i8, "integer"), (ox.f32, "float"), (ox.f8e4m3, "fp8")]
KINDS += [(ox.bf16, "float"), (ox.f64, "f64")]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(96))
def test_drawn_configs_when_the_whole_gpu_is_busy(forced, seed):
    chance, (dtype, kind) = random.Random(seed), KINDS[seed % len(KINDS)]
    realigns = chance.choice(["", "", "", "a", "b", "ab"])
    config, is_transposed = chance.choice(rare_configs(kind, realigns)), chance.random() < 0.5
    splits = 1 if config.split_k > 1 else chance.choice([1, 1, 2, 5])
    a, b = beyond_one_wave(config, is_transposed, 1104 + chance.randrange(2), dtype)
    # Half of the results have aligned lines.
    a, b = (a[: len(a) // 8 * 8], b[:, : b.shape[1] // 8 * 8]) if chance.random() < 0.5 else (a, b)
    a, b = (np.array(x, order=chance.choice("CF")) for x in (a, b))
    found = forced(config, is_transposed, splits, a, b, precision="tf32")
    assert_same(found, exact(a, b, found.dtype))


@pytest.mark.parametrize(("n", "k_tiles"), [(256, 3), (256, 5), (192, 1)])
def test_a_tile_is_stored_while_the_next_is_multiplied(n, k_tiles):
    a, b = integers((264, k_tiles * 64), ox.bf16), integers((k_tiles * 64, n), ox.bf16, seed=1)
    c, config = np.empty((len(a), n), ox.bf16), GemmConfig(128, n)
    launch = sm90.kernel_for(config).configure(1)
    launch(a, b, c, config, ROW_MAJOR, PersistentScheduler, TmaStoreEpilogue)
    assert_same(c, exact(a, b, ox.bf16))


class GroupedScheduler(TileScheduler):
    """One CTA multiplies rows `offsets[g]` to `offsets[g + 1]` of A by matrix `g` of B."""

    def __init__(self, offsets, operands, k_tiles):
        self.offsets, self.c, self.config, self.k_tiles = offsets, *operands[2:], k_tiles

    def tiles(self):
        for group in range(len(self.offsets) - 1):
            for m in range(self.offsets[group], self.offsets[group + 1], self.config.m):
                yield WorkTile((group,), m, 0, 0, self.k_tiles)

    def matrix(self, batch):
        return self.c[0, : self.offsets[batch[0] + 1]]


@pytest.mark.parametrize("epilogue", [DirectEpilogue, StagedEpilogue])
def test_a_ragged_grouped_product_needs_only_a_scheduler(epilogue):
    offsets, config = np.array([0, 3, 3, 77, 90]), GemmConfig(64, 64)
    a, b = integers((1, 90, 72), ox.f16), integers((4, 72, 64), ox.f16, seed=1)
    c, scheduler = np.zeros((1, 90, 64), ox.f32), partial(GroupedScheduler, offsets)
    with checked():
        sm90.kernel_for(config).configure(1)(a, b, c, config, ROW_MAJOR, scheduler, epilogue)
    groups = [exact(a[0, offsets[g] : offsets[g + 1]], b[g], ox.f32) for g in range(len(b))]
    assert_same(c[0], np.concatenate(groups))


class ConvertingLoader(ProducerLoader):
    """The whole producer warpgroup converts operands of whole tiles to f16."""

    threads = 128

    def __init__(self, operands, stages):
        self.a, self.b = operands[:2]
        self.a_stages, self.b_stages = (ox.Tiles(stages, (64, 64), ox.f16) for _ in "ab")

    @property
    def k_tiles(self):
        return len(self.b) // 64

    def load(self, work, pipeline):
        for k in range(0, 64 * work.k_tiles, 64):
            with pipeline.produce() as (stage, _):
                for element in ox.warpgroup.stride(64 * 64):
                    i, j = divmod(element, 64)
                    self.a_stages[stage][i, j] = ox.f16(self.a[work.m + i, k + j])
                    self.b_stages[stage][i, j] = ox.f16(self.b[k + i, work.n + j])
                ox.fence_async()


class AddingEpilogue(Epilogue):
    def __init__(self, context, acc):
        self.matrix, self.acc = context.matrix, acc

    def store(self, batch, m, n):
        for row, col, value in self.acc:
            self.matrix(batch)[m + row, n + col] += value


def test_a_conversion_needs_only_a_loader_and_a_store_path_only_an_epilogue():
    a, b = integers((128, 192), ox.f16), integers((192, 64), ox.i8, seed=1)
    c, config = np.ones((128, 64), ox.f32), GemmConfig(64, 64)
    with checked():
        launch = sm90.kernel_for(config).configure(1)
        launch(a, b, c, config, ConvertingLoader, PersistentScheduler, AddingEpilogue)
    assert_same(c, exact(a, b, ox.f32) + 1)


def default_on_an_h100(m, k, n):
    a, b = rt.placeholder((m, k), ox.bf16), rt.placeholder((n, k), ox.bf16)
    return plan_call(H100, ok.variants, ok.matmul, a, b.T)[1][0]


def test_only_a_size_that_fits_badly_gets_a_rare_kernel():
    assert default_on_an_h100(4096, 4096, 4096).startswith("wgmma-128x256")
    assert default_on_an_h100(16896, 8192, 400).startswith("wgmma-128x200")
    assert default_on_an_h100(128, 100_000, 128).endswith("-parts")
    assert "-row" in default_on_an_h100(248, 4232, 9552)
    assert "-unaligned" in default_on_an_h100(101, 30001, 5001)
    assert "-unaligned" not in default_on_an_h100(4001, 4003, 4005)
    assert "transposed" in default_on_an_h100(136, 4096, 16896)
    assert default_on_an_h100(136, 64, 400) in {f"wgmma-{c.name}" for c in COMMON}


@pytest.mark.parametrize(
    ("epilogue", "dtype"), [(TmaStoreEpilogue, ox.f16), (StagedEpilogue, ox.f32)]
)
def test_each_epilogue_has_all_the_stages_that_fit_beside_it(epilogue, dtype):
    config, a, c = GemmConfig(64, 64), rt.empty((64, 64), ox.f16), rt.empty((64, 64), dtype)
    arguments = a, a, c, config, ROW_MAJOR, PersistentScheduler, epilogue
    compiled = sm90.kernel_for(config).compile(*arguments, target="sm_90a")
    room = 228 * 1024 // config.ctas_per_sm - 1024  # The system takes 1 KiB for each CTA.
    assert 0 <= room - compiled.shared_bytes < (config.m + config.n) * config.k_bytes


def mainloops(ir):
    """The text of each innermost loop of the IR that has tensor-core instructions."""
    loop = r"^( +)(?:%[^=\n]*= )?(?:for|loop) \^.*\n(?=((?:\1 .*\n)*))"
    bodies = [body for _, body in re.findall(loop, ir, re.M) if re.search(r"mma\.|mma_async", body)]
    return [body for body in bodies if not any(other in body and other != body for other in bodies)]


MATRIX, HEADS = rt.placeholder((4096, 4096), ox.f16), rt.placeholder((2, 8, 4096, 128), ox.f16)
IMAGES, STEM, FILTERS = (
    rt.placeholder(shape, ox.f16).transpose(0, 3, 1, 2)
    for shape in [(128, 56, 56, 64), (64, 7, 7, 3), (128, 3, 3, 64)]
)
HOT_CALLS = {
    "matmul": partial(ok.matmul, MATRIX, MATRIX),
    "conv": partial(ok.conv2d, IMAGES, FILTERS, padding=1),
    "stem": partial(ok.conv2d, IMAGES[:, :3], STEM, stride=2, padding=3),
    "attention": partial(ok.attention, HEADS, HEADS, HEADS, causal=True),
}


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.arch)
@pytest.mark.parametrize("name", HOT_CALLS)
@pytest.mark.slow
def test_no_mainloop_checks_for_overflow(name, device):
    """Such checks made a 7x7 convolution a quarter slower."""
    launch, args = plan_call(device, HOT_CALLS[name])[0].launches[-1]
    loops = mainloops(launch.kernel.compile(*args, target=device.arch).ir)
    assert loops
    assert not any("overflowed" in loop for loop in loops)


def test_components_that_would_give_wrong_sums_together_are_refused(monkeypatch):
    a, b = rt.placeholder((64, 16384), ox.f16), rt.placeholder((16384, 64), ox.f16)
    monkeypatch.setattr(sm90_variants, "store_path", lambda *_: (AddingEpilogue, ()))
    with pytest.raises(ValueError, match="would bypass AddingEpilogue"):
        plan_call(H100, ok.matmul, a, b, variant="wgmma-64x64-parts")

    a, b = integers((64, 128), ox.f16), integers((128, 64), ox.i8)
    c, config = np.ones((64, 64), ox.f32), GemmConfig(64, 64, split_k=2)
    launch = sm90.kernel_for(config).configure(2, device="cpu:sm_90a")
    with pytest.raises((AssertionError, ox.CompileError), match="needs ClusterSplitKScheduler"):
        launch(a, b, c, config, ConvertingLoader, PersistentScheduler, AddingEpilogue)
