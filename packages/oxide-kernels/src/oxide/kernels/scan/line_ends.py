"""Lets one long scan run through many lines, by marking where it has to start again."""

import numpy as np

import oxide.lang as ox
from oxide.kernels.scan.ring import Ring
from oxide.kernels.scan.rules import Rule, Value

_FAR = 2**20
"""Beyond any tile, so that longer distances need not be told apart and the rest fit 32 bits."""


class LineEnds:
    """Follows a block's tiles through lines of `length`, which is at least that of a run.

    An inclusive scan restarts at a line's first element. An exclusive one restarts at the last, as
    the identity, since that element is in no result. It divides only when it is made.
    """

    def __init__(self, ring: Ring, length: int, exclusive: bool) -> None:
        self.length, self.exclusive = length, exclusive
        padding = ring.tiles * ring.length - ring.size if ring.reverse else 0
        self.distance = (padding - int(exclusive) - ring.tile(0) * ring.length) % length
        self.drift = ox.grid_dim.x * ring.length % length
        self.period = ox.i32(min(length, _FAR))
        self.phases = [ox.i32(place) % self.period for place in ring.places()]

    def mark(self, rule: Rule, tile: list[list[Value]]) -> list[list[Value]]:
        """This thread's runs of the block's next tile, as operands of `Restarting(rule)`."""
        marked = []
        for run, phase in ox.unroll(zip(tile, self.phases, strict=True)):
            restart = ox.i32(min(self.distance, _FAR)) - phase
            restart += self.period if restart < 0 else ox.i32(0)
            marked.append([self._marked(rule, value, k == restart) for k, value in enumerate(run)])
        self.distance -= self.drift
        self.distance += self.length if self.distance < 0 else 0
        return marked

    def _marked(self, rule: Rule, value: Value, restarts: bool) -> Value:
        return (*(rule.identity if self.exclusive and restarts else value), np.bool_(restarts))
