"""The kernels of the benchmark `plain`, at sizes that fill no block, against their references."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from oxide.codegen.ptx.tools import find_tools

from .benchmarks.plain import oxide_kernels as kernels
from .benchmarks.plain.problems import PROBLEMS, Arrays
from .benchmarks.plain.rounding import sum_error

SIZE = 45**2


def assert_within(got, want, error):
    assert got.shape == want.shape
    wrong = ~(abs(got.astype(float) - want) <= error)
    assert not wrong.any(), f"at {np.argwhere(wrong)[0]}: {got[wrong][0]}, not {want[wrong][0]}"


def solved(name, size, misaligned=False, **options):
    problem = PROBLEMS[name](Arrays(misaligned), size)
    if problem.initial is None:
        problem.out.view(np.uint8)[...] = 255  # A float's NaN.
    problem.run(**options)
    assert_within(problem.out, *problem.reference())
    return problem


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_kernel_agrees_with_its_reference(name):
    solved(name, SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("misaligned", [False, True], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_coarsening_changes_no_bit(name, misaligned):
    size = SIZE if misaligned else 48**2
    coarse, fine = (solved(name, size, misaligned, coarsen=choice) for choice in (True, False))
    assert coarse.out.tobytes() == fine.out.tobytes() or not fine.repeatable


@pytest.mark.parametrize("kernel", [kernels.naive_matmul, kernels.tiled_matmul], ids=repr)
@pytest.mark.parametrize("depth", [0, 5, 53])
def test_a_matmul_that_is_not_square(kernel, depth):
    make = Arrays()
    a, b, c = make.normal(19, depth), make.normal(depth, 37), make.normal(19, 37)
    kernel[(3, 2), (kernels.TILE, kernels.TILE)](a, b, c)
    assert_within(c, a.astype(float) @ b, sum_error(depth, abs(a) @ abs(b)))


def test_a_value_outside_the_histogram_raises():
    with pytest.raises(IndexError, match="384"):
        kernels.histogram[1, 32](np.float32([0.5, 1.5]), np.zeros(kernels.BINS, np.int32))


@pytest.mark.parametrize("cols", [1, 77, 301])
def test_a_softmax_of_large_numbers(cols):
    # Without the largest taken off first, these would overflow.
    x, out = Arrays().normal(5, cols) + 100, np.full((5, cols), np.nan, np.float32)
    kernels.softmax[5, 128](x, out)
    want = np.exp(x.astype(float))
    want /= want.sum(1, keepdims=True)
    assert_within(out, want, sum_error(cols, want))


def test_the_cpp_compiles_and_takes_each_problems_arguments(tmp_path):
    if not (compilers := find_tools("nvcc")):
        pytest.skip("needs nvcc, from the nvidia-cuda-nvcc wheel or on PATH")
    source, ptx = Path(kernels.__file__).with_name("cuda_kernels.cu"), tmp_path / "kernels.ptx"
    subprocess.run([compilers[0], "-ptx", "-arch=sm_90", "-o", ptx, source], check=True)
    entries = re.findall(r"\.entry (\w+)\((.*?)\)", ptx.read_text(), re.S)
    found = {name: re.findall(r"\.param \.(\w+)", parameters) for name, parameters in entries}

    def types(problem):
        numbers = {int: "u32", float: "f32"}
        return [numbers.get(type(a), "u64") for a in (*problem.arguments, *problem.lengths)]

    assert found == {name: types(make(Arrays(), SIZE)) for name, make in PROBLEMS.items()}
