import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.abi import TensorMapParam

# Loads the 4 x 8 box at the origin of an int32 matrix, and copies it out.
LOAD_BOX_PTX = b"""
.version 8.0
.target sm_90
.address_size 64
.visible .entry entry(.param .align 64 .b8 map[128], .param .u64 fault,
    .param .u64 x, .param .u64 x1, .param .u64 x2, .param .u64 x3, .param .u64 x4,
    .param .u64 out, .param .u64 out1, .param .u64 out2, .param .u64 out3, .param .u64 out4) {
  .shared .align 128 .b8 box[128];
  .shared .align 8 .b64 barrier;
  .reg .u64 %map, %out, %offset;
  .reg .u32 %zero, %lane, %at, %value;
  .reg .pred %leader, %ready;
  mov.u32 %lane, %tid.x;
  setp.eq.u32 %leader, %lane, 0;
  mov.u64 %map, map;
  cvta.param.u64 %map, %map;
  mov.u32 %zero, 0;
  @%leader mbarrier.init.shared.b64 [barrier], 1;
  fence.proxy.async;
  bar.sync 0;
  @%leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 128;
  @%leader cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
      [box], [%map, {%zero, %zero}], [barrier];
WAIT:
  mbarrier.try_wait.parity.shared.b64 %ready, [barrier], 0;
  @!%ready bra WAIT;
  mov.u32 %at, box;
  mad.lo.u32 %at, %lane, 4, %at;
  ld.shared.u32 %value, [%at];
  ld.param.u64 %out, [out];
  mad.wide.u32 %out, %lane, 4, %out;
  st.u32 [%out], %value;
  ret;
}
"""


@pytest.mark.gpu
@pytest.mark.needs("tma")
@pytest.mark.parametrize("move", [np.asarray, rt.asarray])
def test_box_is_loaded_with_zeros_beyond_the_edges(kernels, move):
    maps = (TensorMapParam(0, (1, 0), (8, 4), 0),)
    launch = kernels.provider(lambda *_: LOAD_BOX_PTX, ["read", "mut"], maps=maps)[1, 32]
    matrix = np.arange(1, 97, dtype="i4").reshape(8, 12)
    moved = move(matrix)
    for key in (np.s_[:, :], np.s_[:3, :5], np.s_[2:, 4:], np.s_[:1, :3], np.s_[:, :]):
        out, corner = np.zeros((4, 8), "i4"), matrix[key][:4, :8]
        launch(moved[key], out)
        padding = [(0, 4 - corner.shape[0]), (0, 8 - corner.shape[1])]
        np.testing.assert_array_equal(out, np.pad(corner, padding))
    launch(rt.view(moved)[0].broadcast_to((4, 12)), out)
    np.testing.assert_array_equal(out, np.tile(matrix[0, :8], (4, 1)))


def launch_with_map(kernels, x, box, swizzle=0):
    """Launch a kernel that ignores its tensor map."""
    maps = (TensorMapParam(0, tuple(reversed(range(x.ndim))), box, swizzle),)
    if x.device.is_gpu:
        words = "".join(f", .param .u64 p{n}" for n in range(2 + 2 * x.ndim))
        code = (
            ".version 8.0\n.target sm_90\n.address_size 64\n"
            f".visible .entry entry(.param .align 64 .b8 map[128]{words}) {{ ret; }}"
        )
        kernel = kernels.provider(lambda *_: code.encode(), ["read"], maps=maps)
    else:
        kernel = kernels.native("ret i32 0", maps=maps)
    kernel[1, 1](x)


@pytest.mark.needs("tma")
@pytest.mark.parametrize(
    ("shape", "dtype", "box", "swizzle"),
    [
        ((100,), "u1", (64,), 0),
        ((1, 7), "f2", (64, 8), 128),
        ((3, 1, 8), "f4", (16, 1, 2), 64),
        ((2, 2, 2, 2, 2), "f8", (4, 1, 1, 1, 1), 32),
    ],
)
def test_legal_maps(kernels, shape, dtype, box, swizzle):
    launch_with_map(kernels, rt.zeros(shape, dtype), box, swizzle)


@pytest.mark.needs("tma")
@pytest.mark.parametrize(
    ("shape", "key", "box", "swizzle", "message"),
    [
        ((4, 7), ..., (4, 4), 0, "stride of 28 bytes, not a multiple of 16"),
        ((4, 8), np.s_[::-1], (4, 4), 0, "stride of -32"),
        ((4, 8), np.s_[:, ::2], (4, 4), 0, "stride of 8 bytes, not 4"),
        ((4, 8), np.s_[:, 1:], (4, 4), 0, "address .* not a multiple of 16"),
        ((0, 8), ..., (4, 4), 0, "length 0"),
        ((4, 8), ..., (4, 257), 0, "1 to 256"),
        ((4, 8), ..., (3, 4), 0, "12 bytes, not a multiple of 16"),
        ((4, 8), ..., (32, 4), 64, "128 bytes; the swizzle's limit is 64"),
        ((1,) * 6, ..., (4,) * 6, 0, "6 axes"),
    ],
)
def test_drivers_rules_hold_on_every_device(kernels, shape, key, box, swizzle, message):
    with pytest.raises(rt.LaunchError, match=f"'arg0' of kernel sample.*{message}"):
        launch_with_map(kernels, rt.zeros(shape, "f4")[key], box, swizzle)
