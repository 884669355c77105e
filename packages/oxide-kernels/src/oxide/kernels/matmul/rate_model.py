"""The costs that are common to the kernels which `cost_model` does not cover."""

from oxide.kernels.matmul.cost_model import shape_of
from oxide.kernels.matmul.problem import Problem

_DRAM = 1 / 3000
"""The nanoseconds for each byte of A, B and C, on an H100."""


def copy_time(problem: Problem) -> float:
    """Of `tensor_core_operands`."""
    shape = shape_of(problem)
    return shape.a.copy_time() + shape.b.copy_time()


def with_traffic(problem: Problem, time: float) -> float:
    """A kernel's `time`, overlapped with that of reading the operands and writing the result."""
    (m, n, _), (in_a, in_b) = problem.mnk, problem.elements
    a_size, b_size = problem.a.dtype.itemsize, problem.b.dtype.itemsize
    # C's dtype is not known here, and is seldom narrower than the operands'.
    in_c = problem.batch * m * n * max(a_size, b_size)
    traffic = _DRAM * (in_a * a_size + in_b * b_size + in_c)
    return float((time**3 + traffic**3) ** (1 / 3))
