"""`ox.target`, and what a chip without a feature refuses."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


@pytest.mark.parametrize(
    ("device", "expected"), [("cpu", [1, 1, 0, 227]), ("cpu:sm_80", [0, 0, 0, 163])]
)
def test_a_kernel_can_ask_about_its_target(device, expected):
    @ox.kernel
    def ask(out: ox.Mut):
        chip = ox.target
        out[:] = chip.arch == "sm_90a", chip.has("tma"), chip.is_gpu, chip.max_shared_bytes // 1024

    out = np.full(4, -1)
    ask.configure(1, 1, device=rt.device(device))(out)
    assert out.tolist() == expected


def multiply(dtype, sums):
    square = ox.Fragment.left(ox.Tiles(1, (16, 16), dtype)[0], (0, 0), (16, 16))
    ox.WarpAccumulator((16, 16), sums).multiply(square, square.T, tf32=True)


@pytest.mark.parametrize(
    ("use", "feature", "target"),
    [
        (lambda: ox.MBarriers(1), "mbarrier", "sm_75"),
        (lambda: ox.MBarriers(1)[0].arrive(expect_bytes=16), "tma", "sm_80"),
        (lambda: ox.Pipeline(2, 1), "mbarrier", "sm_75"),
        (lambda: ox.cp_async.commit(), "async_copy", "sm_75"),
        (lambda: multiply(ox.bf16, ox.f32), "bf16", "sm_75"),
        (lambda: multiply(ox.f32, ox.f32), "tf32", "sm_75"),
        (lambda: multiply(ox.f64, ox.f64), "f64_mma", "cpu:sm_75"),
        (lambda: ox.fence_async(), "tma", "sm_86"),
        (lambda: ox.tma.commit(), "tma", "cpu:sm_80"),
        (lambda: ox.Accumulator(64), "wgmma", "sm_100a"),
        (lambda: ox.Accumulator(64), "wgmma", "cpu:sm_80"),
        (lambda: ox.warpgroup.set_registers(40), "setmaxnreg", "sm_120"),
    ],
)
def test_a_missing_feature_is_refused_unless_it_is_guarded(use, feature, target):
    @ox.kernel(block=128)
    def run(guarded: ox.Const[bool]):
        if not guarded or ox.target.has(feature):
            use()

    run.compile(True, target=target)
    message = f"needs {feature}, which {target.removeprefix('cpu:')} lacks"
    with pytest.raises(ox.CompileError, match=message) as caught:
        run.compile(False, target=target)
    assert "test_features.py" in str(caught.value)


def test_an_unknown_feature_lists_the_known_ones():
    @ox.kernel
    def ask():
        ox.target.has("tensor_cores")

    with pytest.raises(ox.CompileError, match=r"(?s)'tensor_cores'.*tma, wgmma"):
        ask.compile(target="sm_90a")
