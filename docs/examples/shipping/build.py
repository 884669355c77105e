"""Builds GPT-2's block, with its weights, into one file: `python build.py block.oxk`.

`serve.py` runs that file where only `oxide-runtime` is installed.
"""

import sys
from pathlib import Path

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt

sys.path.append(str(Path(__file__).parents[1]))
from transformer_block import HEAD, converted, forward, random_block

# GPT-2's own size would take the CPU device minutes. Code for sm_75 is the quickest there, since it
# has no wgmma or TMA to model.
is_gpu = rt.default_device().is_gpu
width, lengths = (12 * HEAD, range(1, 1025)) if is_gpu else (2 * HEAD, range(1, 41))
device = rt.default_device() if is_gpu else rt.device("cpu:sm_75")
weights = random_block(width, ox.f16)


def block(x):
    return forward(weights, x)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    tokens = ox.spec(ox.f16, shape=(range(1, 9), lengths, width))
    ox.build(path, {block: [(tokens,)]}, targets=[device.target])

    # What `serve.py` compares its results with.
    x = np.random.default_rng(0).normal(size=(3, 37, width)).astype(ox.f16)
    y = forward(converted(weights, lambda array: rt.asarray(array, device)), rt.asarray(x, device))
    np.savez(path.with_suffix(".npz"), x=x, y=y.to_numpy())
