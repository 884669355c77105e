"""Runs the file that `build.py` wrote: `python serve.py block.oxk`. It needs only the runtime."""

import sys
from pathlib import Path

import numpy as np

import oxide.runtime as rt

path = Path(sys.argv[1])
block = rt.load(path).block
known = np.load(path.with_suffix(".npz"))


def check(y):
    """The attention is causal, so the first tokens' results do not depend on the later ones."""
    batch, length, _ = y.shape
    np.testing.assert_allclose(y, known["y"][:batch, :length], rtol=2**-10, atol=2**-7)


for batch, length in (1, 1), (2, 16), (3, 37):
    check(block(known["x"][:batch, :length]))

x = rt.empty(known["x"].shape, np.float16)
with rt.capture() as graph:
    y = block(x)
x[...] = known["x"]
graph.replay()
check(y.to_numpy())
print("the bundle matches the function")
