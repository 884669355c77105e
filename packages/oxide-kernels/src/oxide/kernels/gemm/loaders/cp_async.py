"""The loader of the sm80 kernel."""

import oxide.lang as ox
from oxide.kernels.gemm.loaders import CooperativeLoader, SwizzledStages
from oxide.kernels.gemm.schedulers import WorkTile, matrix_at


class CpAsyncLoader(SwizzledStages, CooperativeLoader[ox.Tiles]):
    """All threads copy with `cp.async`, and commit one group for each K tile."""

    def seek(self, work: WorkTile) -> None:
        self.work = work
        self.matrices = matrix_at(self.a, work.batch), matrix_at(self.b, work.batch)

    def start(self, k: int) -> None:
        (a, b), stages = self.matrices, len(self.a_stages)
        ox.cp_async.load(self.a_stages[k % stages], a, (self.work.m, k * self.tile_k))
        ox.cp_async.load(self.b_stages[k % stages], b, (k * self.tile_k, self.work.n))
        ox.cp_async.commit()

    def finish(self, k: int) -> None:
        ox.cp_async.wait(pending=len(self.a_stages) - 2)
