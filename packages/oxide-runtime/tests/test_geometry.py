import itertools
import math

import numpy as np
import pytest

import oxide.runtime as rt


@pytest.fixture
def out():
    return rt.zeros(1, "u8")


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_over_covers_the_shape_in_whole_warps(kernels, ndim):
    for shape in itertools.product([1, 3, 33, 1000, 1_000_000], repeat=ndim):
        launch = kernels.echo().over(shape)
        assert math.prod(launch.block) % 32 == 0
        for length, blocks, width in zip(shape[::-1], launch.grid, launch.block, strict=False):
            assert (blocks - 1) * width < length <= blocks * width
        assert launch.block[ndim:] == launch.grid[ndim:] == (1,) * (3 - ndim)


def test_declared_shapes_are_the_defaults(kernels):
    kernel = kernels.echo(block=(32, 8, 1), cluster=(2, 1, 1))
    assert (kernel.over((17, 65)).grid, kernel.configure(2).block) == ((4, 3, 1), (32, 8, 1))


def test_lists_and_numpy_integers(kernels):
    assert kernels.echo()[[2, 3], np.int32(4)].grid == (2, 3, 1)
    assert kernels.echo().over(np.array([2, 64]), [32, 1]).grid == (2, 2, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 1025), "1025 threads; the limit is 1024"),
        ((1, (1, 1, 65)), "65 along z; the limit is 64"),
        (((1, 65536), 1), "65536 along y; the limit is 65535"),
        ((-1, 1), "the least is 0"),
        ((1, 0), "the least is 1"),
        (((1, 1, 1, 1), 1), "1 to 3 axes"),
        ((3, 1, 2), "whole number of clusters"),
        ((16, 1, 16), "16 blocks; the limit is 8"),
        ((1, 1, None, -1), "negative"),
    ],
)
def test_limits_of_every_gpu(kernels, arguments, message):
    with pytest.raises(rt.LaunchError, match=message):
        kernels.echo().configure(*arguments)


def test_malformed_launches(kernels):
    kernel = kernels.echo()
    with pytest.raises(TypeError, match=r"sample\.over\(n\)"):
        kernel(1)
    with pytest.raises(TypeError, match=r"sample\[grid, block\]"):
        kernel[4]
    with pytest.raises(TypeError, match="integer"):
        kernel[2.5, 32]
    with pytest.raises(TypeError, match="declares no block"):
        kernel.configure(1)
    with pytest.raises(TypeError, match="Stream"):
        kernel[1, 1, "fast"]


def test_contract_is_enforced(kernels, out):
    with pytest.raises(rt.LaunchError, match=r"declares block \(64, 1, 1\)"):
        kernels.echo(block=(64, 1, 1))[1, 32](out)
    with pytest.raises(rt.LaunchError, match="would repeat along y"):
        kernels.echo(index_dims=1)[1, (32, 2)](out)


def test_shared_memory_up_to_the_devices_limit(kernels, device, out):
    kernel, limit = kernels.echo(shared_bytes=1024), device.max_shared_bytes
    kernel[1, 1, 0, limit - 1024](out, 5)
    assert out.item() == 5
    with pytest.raises(rt.LaunchError, match=f"needs {limit + 1} bytes.* is {limit}"):
        kernel[1, 1, 0, limit - 1023](out, 5)


def test_older_chip_has_no_clusters(kernels):
    with pytest.raises(rt.LaunchError, match="no clusters"):
        kernels.echo().configure(2, 1, cluster=2, device="cpu:sm_80")(np.zeros(1))


def test_cooperative_grid_must_be_resident(kernels, device, out):
    kernel = kernels.echo(cooperative=True, shared_bytes=device.max_shared_bytes)
    kernel[device.sm_count, 32](out, 7)
    assert out.item() == 7
    with pytest.raises(rt.LaunchError, match=f"resident at once.* is {device.sm_count}"):
        kernel[device.sm_count + 1, 32](out, 7)


def test_empty_grid_does_nothing(kernels, out):
    kernels.echo().over((0, 5))(out, 1)
    kernels.echo()[0, 32].bind(out, 1)()
    assert out.item() == 0
