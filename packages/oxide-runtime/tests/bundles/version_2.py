"""The source of `version_2.oxk`, for sm_75 and cpu. That file must never be built again."""

import oxide.lang as ox


@ox.kernel
def blend(x: ox.Array, y: ox.Disjoint, beta: float, step: int):
    i = ox.index()
    if i < len(y):
        y[i] += (1 - beta) / (1 - beta ** (step + 1)) * x[i]


@ox.kernel(coarsen=True)
def row_sums(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = sum(x[i, k] for k in range(x.shape[1]))


KERNELS = {
    blend: [(ox.spec(ox.f32), ox.spec(ox.f32), float, int)],
    row_sums: [(ox.spec(ox.f32, shape=(None, 3)), ox.spec(ox.f32))],
}
