"""Which build a launch, or `compile`, gets for its size; and what a `spec` says of lengths."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.jit import Kernel
from oxide.codegen.jit.examples import expected_example, is_length

LARGE = 2**18


@pytest.fixture
def builds(monkeypatch):
    """Every build that is made during the test."""
    made, build = [], Kernel._compile
    monkeypatch.setattr(Kernel, "_compile", lambda *args: made.append(build(*args)) or made[-1])
    return made


def sizes(builds):
    return [build._example.size for build in builds]


def shifted(x: ox.Array, y: ox.Disjoint, shift: int):
    i = ox.index()
    if i < len(y):
        y[i] = x[i + shift]


def row_sums(x: ox.Array, out: ox.Mut):
    i = ox.index()
    if i < len(out):
        out[i] = x[i, 0] + x[i, 1]


def transpose(x: ox.Array, out: ox.Disjoint):
    row, col = ox.index_2d()
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] = x[col, row]


def count(x: ox.Array, bins: ox.Mut):
    i = ox.index()
    if i < len(x):
        ox.atomic.add(bins, int(x[i]), 1)


def test_each_size_class_has_its_own_chain_of_builds(builds):
    kernel, x = ox.kernel(shifted), np.arange(LARGE, dtype=np.int32)
    for n in (8, LARGE, 100, LARGE - 5):
        for shift in (0, -1, 0):
            y = np.zeros(n, np.int32)
            kernel.over(n)(x, y, shift)
            assert np.array_equal(y, np.roll(x, -shift)[:n])
    assert sizes(builds) == [None, None, *[(4, 1024, 1, 1)] * 2]
    assert all(build._example.quantities for build in builds)


@pytest.mark.parametrize(("coarsen", "size"), [(False, None), (True, (64, 1024, 1024, 64))])
def test_a_setting_gives_one_build_for_all_sizes(builds, coarsen, size):
    kernel, x = ox.kernel(coarsen=coarsen)(shifted), np.zeros(LARGE, np.int8)
    for n in (8, LARGE):
        kernel.over(n)(x, x[:n].copy(), 0)
    assert sizes(builds) == [size]
    assert coarsen or builds[0].not_coarsened == "it has coarsen=False"


def test_the_setting_is_a_bool():
    with pytest.raises(TypeError, match="True, False or None, not 4"):
        ox.kernel(coarsen=4)


def test_what_keeps_a_launch_from_being_coarsened(builds):
    x = np.zeros(8, np.int8)
    ox.kernel(shifted).over(8)(x, x.copy(), 0)
    ox.kernel(coarsen=True)(shifted).configure(1, 8, shared_bytes=16)(x, x.copy(), 0)
    assert [(build.tile, build.not_coarsened) for build in builds] == [
        (None, "the launch is too small to gain"),
        (None, "the launch has dynamic shared memory"),
    ]


@pytest.mark.parametrize(
    ("function", "shapes", "launched"),
    [
        (shifted, [4 * LARGE, LARGE], LARGE),
        (shifted, [LARGE, 100], 100),
        (row_sums, [(LARGE // 2, 4), LARGE // 2], LARGE // 2),
        (transpose, [(4, LARGE // 4), (LARGE // 4, 4)], (LARGE // 4, 4)),
        (count, [LARGE, 16], LARGE),
    ],
)
def test_over_launches_what_compile_gave(builds, function, shapes, launched):
    kernel = ox.kernel(function)
    arguments = [rt.zeros(shape, np.int32) for shape in shapes] + [0] * (function is shifted)
    compiled = kernel.compile(*arguments)
    kernel.over(launched)(*arguments)
    assert builds == [compiled]
    assert kernel.compile(*arguments) is compiled
    ox.kernel(function).over(launched)(*arguments)
    assert builds[1].ir == compiled.ir


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((None, None), (64, 1024, 1024, 1)),
        ((None, 3), (64, 4, 1024, 1)),
        ((range(1, 8), range(1, 32)), None),
        ((range(1, 100), range(1, 100)), (1, 64, 64, 1)),
        ((512, range(1025)), (4, 1024, 64, 1)),
    ],
)
def test_a_spec_counts_as_the_largest_array_that_it_allows(shape, size):
    compiled = ox.kernel(transpose).compile(ox.spec(ox.f32, 2), ox.spec(ox.f32, shape=shape))
    assert compiled._example.size == size


def test_a_spec_gives_lengths_and_with_an_order_strides():
    def known(**layout):
        options = ox.kernel(coarsen=False)(shifted)._options
        found = expected_example([ox.spec(ox.f32, **layout)], options, None).quantities
        return {name: number for name, number in found.items() if not is_length(name)}

    assert known(shape=(None, 3)) == {2: 3}
    aligned = {("alignment", 3): 4, ("alignment", 4): 4}
    assert known(shape=(None, 3), order="C") == {0: 0, 2: 3, 3: 12, 4: 4} | aligned
    assert known(shape=(range(3, 4), None), order="F") == {0: 0, 1: 3, 3: 4, 4: 12} | aligned
    assert ox.spec(ox.f32, shape=(None, 3), order="C").array == rt.view(
        rt.zeros((5, 3), "f4")
    ).spec._replace(narrow=False)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"shape": (None, -1)}, ValueError),
        ({"shape": (range(0),)}, ValueError),
        ({"shape": (range(-1, 4),)}, ValueError),
        ({"shape": (3,), "ndim": 2}, ValueError),
        ({"ndim": -1}, ValueError),
        ({"shape": (2.0,)}, TypeError),
        ({"shape": 3}, TypeError),
    ],
)
def test_a_spec_of_no_array(arguments, error):
    with pytest.raises(error, match=r"no array|shape is a tuple"):
        ox.spec(ox.f32, **arguments)


def test_a_placeholder_compiles_as_the_array_that_it_stands_for():
    arrays = [
        [make((LARGE, 2), np.int32), make(LARGE, np.int32)] for make in (rt.placeholder, rt.zeros)
    ]
    planned, real = (ox.kernel(row_sums).compile(*each) for each in arrays)
    assert planned._example == real._example


def test_a_kernel_that_is_never_coarsened_has_one_build_for_all_sizes(builds):
    @ox.kernel(block=32)
    def swap(x: ox.Mut):
        other = x[ox.index() ^ 1]
        ox.block.sync()
        x[ox.index()] = other

    for n in (64, LARGE, 32):
        swap.over(n)(x := np.arange(n, dtype=np.int32))
        assert np.array_equal(x, np.arange(n) ^ 1)
    assert len(builds) == 1
    assert f"({__file__}:" in builds[0].not_coarsened


def test_a_launch_too_tall_for_the_physical_grid_is_not_coarsened(builds):
    kernel, x = ox.kernel(coarsen=True)(transpose), rt.view(rt.zeros((8, 8), np.float32))
    signature, leaves = kernel.describe_call((x, x), {})
    images = [
        kernel.select_image(
            signature, leaves, x.device, kernel[grid, (1, 1024)]._geometry, False
        ).image
        for grid in [(1, 65535), (1, 1), (1, 65535)]
    ]
    assert [image.contract.tiling is None for image in images] == [True, False, True]
    assert "over 65,535 blocks" in builds[1].not_coarsened
    assert len(builds) == 2


def test_a_tuned_kernel_is_coarsened(builds):
    tuned = ox.autotune({"block": [32, 64]})(ox.kernel(coarsen=True)(shifted))
    x = rt.asarray(np.arange(1001, dtype=np.int32))
    for _ in range(4):
        tuned.over(1000)(x, y := rt.zeros(1000, np.int32), 1)
        assert np.array_equal(y.to_numpy(), np.arange(1, 1001))
    assert {build.tile is None for build in builds} == {False}
