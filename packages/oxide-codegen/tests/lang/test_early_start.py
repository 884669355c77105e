import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


def test_each_kernel_sees_all_that_the_one_before_wrote():
    @ox.kernel
    def reverse_and_add(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        ox.grid.wait_for_previous()
        out[i] = x[-1 - i] + 1

    a, b = rt.asarray(np.arange(1 << 16)), rt.zeros(1 << 16, np.int64)
    for _ in range(50):
        reverse_and_add.over(len(a))(a, b)
        reverse_and_add.over(len(a))(b, a)
    np.testing.assert_array_equal(a.to_numpy(), np.arange(1 << 16) + 100)


def reads_first(x):
    value = x[0]
    ox.grid.wait_for_previous()
    x[1] = value


def waits_in_a_branch(x):
    if ox.index() == 0:
        ox.grid.wait_for_previous()


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "cpu"])
@pytest.mark.parametrize(
    ("function", "problem"), [(reads_first, "comes before"), (waits_in_a_branch, "every thread")]
)
def test_misuse_is_refused_on_every_target(function, problem, target):
    with pytest.raises(ox.CompileError, match=problem):
        ox.kernel(function).compile(ox.spec(ox.f32), target=target)
