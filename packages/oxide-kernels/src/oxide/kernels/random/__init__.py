"""Arrays of random numbers, which depend on the seed and the offset alone.

Element `i` in C order is draw `offset + i` of `ox.random.Philox(seed, stream=0)`, on every device.
So `uniform(n, seed=s, offset=k)` is `uniform(n + k, seed=s)[k:]`. Both numbers fit a `u64`.

Each function gives a new `DeviceArray` on `device`, or fills `out` and gives that. `shape` may then
be left out, and `dtype` defaults to that of `out`.
"""

import sys

import oxide.runtime as rt
from oxide.kernels.random.api import bernoulli, normal, uniform

__all__ = ["bernoulli", "normal", "uniform"]

rt.untraced(sys.modules[__name__])
