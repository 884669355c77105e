"""The manual's GPT-2 block, `docs/examples/transformer_block.py`, against PyTorch's graphs."""

import importlib
import sys
from functools import partial
from pathlib import Path

import torch

import oxide.lang as ox
import oxide.runtime as rt
from harness import Baseline, Case

sys.path.append(str(Path(__file__).parents[2] / "docs/examples"))
example = importlib.import_module("transformer_block")

SHAPE = BATCH, LENGTH, WIDTH = 8, 1024, 768


def replayed(name: str, forward) -> Baseline:
    forward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = forward()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    replay.inputs = forward  # A graph does not keep them alive.
    return Baseline(name, replay, target=None, allocates=True)


def block() -> Case:
    weights = example.converted(example.random_block(WIDTH, ox.f16), rt.asarray)
    tensors = example.converted(weights, torch.from_dlpack)
    x = torch.randn(SHAPE, device="cuda", dtype=torch.float16)
    with rt.capture() as graph:
        y = example.forward(weights, rt.asarray(x))
    theirs = {"PyTorch": example.in_pytorch, "torch.compile": torch.compile(example.in_pytorch)}
    return Case(
        name=f"GPT-2's block in f16, {BATCH} x {LENGTH} x {WIDTH}",
        work=x.numel() * (24 * WIDTH + 2 * LENGTH),
        unit="TFLOP/s",
        oxide=graph.replay,
        baselines=[replayed(name, partial(each, tensors, x)) for name, each in theirs.items()],
        inputs=[x, *(tensor for layer in tensors for tensor in layer)],
        out=torch.from_dlpack(y),
        expected=example.in_pytorch(example.converted(tensors, torch.Tensor.float), x.float()),
        rtol=2**-10,
        atol=2**-7,
    )


CASES = [block]
