"""Coarsened code is launched with its physical geometry, and is passed the logical one."""

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime import abi
from oxide.runtime.host import compile_shape_guards, size_class
from oxide.runtime.launching.geometry import geometry_of, geometry_over, physical_geometry

TILING = abi.Tiling((4, 2, 1), (32, 1, 1))


def directly(launch, out):
    launch(out, 7)


def on_a_stream(launch, out):
    stream = rt.Stream()
    launch.kernel.configure(launch.grid, launch.block, stream=stream)(out, 7)


def bound(launch, out):
    launch.bind(out, 7)()


def prepared(launch, out):
    launch.prepare(out, 7)(rt.view(out))


def in_a_routine(launch, out):
    routine = rt.Routine([rt.zeros(7, "u8")])
    routine.launch(launch, routine.views[0], 7)
    routine.finish()
    assert routine.repeat_if_usual([out]) == []


def in_a_graph(launch, out):
    with rt.capture() as graph:
        launch(out, 7)
    graph.replay()


@pytest.mark.parametrize("run", [directly, on_a_stream, bound, prepared, in_a_routine, in_a_graph])
def test_every_path_passes_the_logical_geometry(kernels, run):
    echo = kernels.echo(scalars={1: "i1"}, hidden=abi.LOGICAL_GEOMETRY, tiling=TILING)
    for _ in range(4):
        for grid, block in [((5, 4, 3), (8, 7, 2)), ((2, 1, 1), (100, 1, 1))]:
            out, launch = rt.zeros(7, "u8"), echo[grid, block]
            run(launch, out)
            assert out.to_numpy().tolist() == [7, *grid, *block]
            assert (launch.grid, launch.block) == (grid, block)


def test_the_physical_grid_is_the_least_that_covers_the_threads(kernels):
    increment = kernels.increment(tiling=TILING, hidden=abi.LOGICAL_GEOMETRY)
    for blocks, physical in [(1, 32), (2, 32), (3, 64)]:
        x, out = np.zeros(256, "i4"), np.zeros(256, "i4")
        increment[blocks, 64](x, out)
        assert out.sum() == physical
    physical = physical_geometry(geometry_of((5, 4, 3), (80, 3, 2), None, 0), TILING, "k")
    assert (physical.grid, physical.block) == ((4, 6, 6), (32, 1, 1))


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ((1, 32, None, 16), "dynamic shared memory"),
        (((1, 65535), (1, 3)), "65,535 blocks"),
        ((2**21, 1024), "32 bits"),
    ],
)
def test_a_geometry_that_cannot_be_tiled_is_refused(kernels, geometry, message):
    echo = kernels.echo(hidden=abi.LOGICAL_GEOMETRY, tiling=TILING)
    with pytest.raises(rt.LaunchError, match=message):
        echo.configure(*geometry)(rt.zeros(6, "u8"))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (2**9 - 256, None),
        (2**9, (1, 64, 1, 1)),
        (2**18 - 256, (1, 64, 1, 1)),
        (2**18, (4, 1024, 1, 1)),
        (2**20 - 256, (4, 1024, 1, 1)),
        (2**20, (16, 1024, 1, 1)),
        (2**33, (64, 1024, 1, 1)),
        ((2**20, 3), (64, 4, 1024, 1)),
        ((992, 1024), (4, 1024, 64, 1)),
        ((3, 2048, 2048), (64, 1024, 1024, 1)),
    ],
)
def test_size_classes(shape, expected):
    assert size_class(geometry_over(shape, None, None)) == expected


def test_a_stride_guard_fails_for_a_host_array_that_is_compacted():
    stride = abi.Quantity("stride", 0, 0)
    suits = compile_shape_guards([abi.ShapeGuard(((stride, 1),), -8)], allows_large_grids=True)
    arrays = {
        True: [np.zeros(8, "f4")[::2], rt.zeros(800, "f4")[::100]],
        False: [np.zeros(8, "f4"), np.zeros(8, ">f4")[::2], np.zeros(800, "f4")[::100]],
    }
    for expected, each in arrays.items():
        assert [suits([rt.view(array)], None) for array in each] == [expected] * len(each)


def test_a_guard_on_the_address_holds_where_the_strides_are_not_aligned():
    guard = abi.ShapeGuard(((abi.Quantity("misalignment", 0), -1),), 0)
    suits, pixels = compile_shape_guards([guard], True), rt.view(rt.zeros((8, 3), "f4"))
    assert not pixels.spec.aligned
    assert [suits([pixels[row:]], None) for row in range(5)] == [True, False, False, False, True]
