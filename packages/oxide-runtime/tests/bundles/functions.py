"""The source of `functions.oxk`, of version 2, for sm_75 and cpu:sm_75. Never build that again."""

import numpy as np

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

OFFSETS = np.arange(4, dtype=np.float32)


@ox.kernel(coarsen=False)
def shift(gain: ox.f32, x: ox.Array, y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] += gain * x[i] + OFFSETS[i % 4]


def scores(x, w, gain):
    if len(x) == 13:
        raise ValueError(f"{len(x)} rows are unlucky")
    product = ok.matmul(x, w.T)
    y = rt.zeros(len(x), ox.f32)
    shift.over(len(y))(gain, product[:, 0], y)
    return {"y": y, "second": product[:, 1].copy(), "pairs": len(x) // 2}


KERNELS = {
    scores: [(ox.spec(ox.f32, shape=(range(2, 20), 8)), ox.spec(ox.f32, shape=(8, 8)), float)]
}
