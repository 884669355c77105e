"""The forward pass of one of GPT-2's blocks, replayed as a graph: `python transformer_block.py`.

It takes seven kernels. The biases, the GELU and the residual sums are epilogues of the matmuls, and
attention reads its heads where the projection left them.
"""

import math
import os
from typing import Any, NamedTuple

import numpy as np

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

HEAD = 64


class Layer(NamedTuple):
    weight: Any
    bias: Any


class Block(NamedTuple):
    first_norm: Layer
    qkv: Layer
    merge: Layer
    second_norm: Layer
    expand: Layer
    contract: Layer


def gelu(x):
    """GPT-2's approximation. A sigmoid costs less than the tanh in which it is usually written."""
    return x / (1 + math.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def linear(x, layer, activation=None, residual=None):
    bias = layer.bias

    def epilogue(value, row, col):
        value += ox.f32(bias[col])
        if activation is not None:
            value = activation(value)
        return value if residual is None else value + ox.f32(residual[row, col])

    return ok.matmul(x, layer.weight.T, epilogue=epilogue)


def forward(block, x):
    """`x` is `(batch, length, width)`."""
    batch, length, width = x.shape
    x = x.reshape(batch * length, width)

    def heads(tokens):
        return tokens.reshape(batch, length, -1, HEAD).transpose(0, 2, 1, 3)

    qkv, mixed = linear(ok.layer_norm(x, *block.first_norm), block.qkv), rt.empty_like(x)
    q, k, v = (heads(qkv[:, n * width : (n + 1) * width]) for n in range(3))
    ok.attention(q, k, v, causal=True, out=heads(mixed))
    x = linear(mixed, block.merge, residual=x)
    hidden = linear(ok.layer_norm(x, *block.second_norm), block.expand, gelu)
    return linear(hidden, block.contract, residual=x).reshape(batch, length, width)


def random_block(width, dtype):
    rng = np.random.default_rng(0)

    def layer(weight):
        return Layer(weight.astype(dtype), rng.normal(0, 0.1, len(weight)).astype(dtype))

    def dense(outputs, inputs):
        return layer(rng.normal(0, (inputs * width) ** -0.5, (outputs * width, inputs * width)))

    norms = [layer(rng.normal(1, 0.1, width)) for _ in range(2)]
    return Block(norms[0], dense(3, 1), dense(1, 1), norms[1], dense(4, 1), dense(1, 4))


def converted(block, convert):
    return Block(*(Layer(*map(convert, layer)) for layer in block))


def in_pytorch(block, x):
    from torch.nn import functional

    batch, length, width = x.shape
    qkv = functional.linear(functional.layer_norm(x, [width], *block.first_norm), *block.qkv)
    q, k, v = qkv.view(batch, length, 3, -1, HEAD).permute(2, 0, 3, 1, 4).unbind()
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + functional.linear(mixed.transpose(1, 2).reshape(x.shape), *block.merge)
    hidden = functional.linear(functional.layer_norm(x, [width], *block.second_norm), *block.expand)
    return x + functional.linear(functional.gelu(hidden, approximate="tanh"), *block.contract)


if __name__ == "__main__":
    import torch

    # GPT-2's own size would take the CPU device minutes.
    is_gpu = rt.default_device().is_gpu and not os.environ.get("OXIDE_CHECK")
    shape = (8, 1024, 12 * HEAD) if is_gpu else (1, 40, 2 * HEAD)
    block, x = random_block(shape[2], ox.f16), rt.empty(shape, ox.f16)
    on_device = converted(block, rt.asarray)
    with rt.capture() as graph:
        y = forward(on_device, x)

    exact = converted(block, lambda array: torch.tensor(array, dtype=torch.float32))
    for seed in range(2):
        x[...] = tokens = np.random.default_rng(seed).normal(size=shape).astype(ox.f16)
        graph.replay()
        expected = in_pytorch(exact, torch.tensor(tokens, dtype=torch.float32))
        np.testing.assert_allclose(y.to_numpy(), expected.numpy(), rtol=2**-10, atol=2**-7)
    print("the block matches PyTorch's")
