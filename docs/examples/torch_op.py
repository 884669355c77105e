"""A fused SwiGLU, `silu(gate) * up`, as a PyTorch operator: `python torch_op.py`.

The forward and the backward are one launch each, with no array in between. It works under
`torch.compile`, on CUDA and CPU tensors of any float dtype.
"""

import math
import os

import torch

import oxide.lang as ox
import oxide.runtime as rt

RUN = 8  # Elements for each thread. With fewer, 16-bit loads are too small to keep memory busy.


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def forward(gate, up):
    return (gate * sigmoid(gate) * up,)


def backward(grad, gate, up):
    s = sigmoid(gate)
    return grad * up * s * (1 + gate * (1 - s)), grad * gate * s


def wide(value):
    return value if isinstance(value, ox.f64) else ox.f32(value)


@ox.kernel
def apply(function, inputs, outputs, runs_in_row: int):
    row, run = divmod(ox.index(), runs_in_row)
    if row < len(inputs[0]):
        loaded = [ox.load_vector(x[row], run * RUN, RUN, fill=0) for x in inputs]
        results = [function(*map(wide, values)) for values in zip(*loaded, strict=True)]
        for out, values in zip(outputs, zip(*results, strict=True), strict=True):
            ox.store_vector(out[row], run * RUN, values, clip=True)


def as_rows(tensor):
    """Half of a wider tensor stays a view in this shape, where flattening it would copy."""
    return torch.atleast_2d(tensor).flatten(end_dim=-2)


def launch(function, inputs, outputs):
    """A launch on CUDA tensors joins PyTorch's current stream, so nothing needs to wait."""
    if any(tensor.shape != inputs[0].shape for tensor in inputs):
        raise ValueError("the tensors must have one shape")
    inputs, outputs = tuple(map(as_rows, inputs)), tuple(map(as_rows, outputs))
    rows, width = inputs[0].shape
    runs_in_row, device = math.ceil(width / RUN), None if inputs[0].is_cuda else "cpu"
    apply.over(rows * runs_in_row, device=device)(function, inputs, outputs, runs_in_row)


def new_like(x):
    return x.new_empty(x.shape)


@torch.library.custom_op("example::swiglu", mutates_args=())
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = new_like(gate)
    launch(forward, (gate, up), (out,))
    return out


# The backward is an operator too, because the compiler traces it with tensors that have no memory.
@torch.library.custom_op("example::swiglu_backward", mutates_args=())
def swiglu_backward(
    grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    grads = new_like(gate), new_like(up)
    launch(backward, (grad, gate, up), grads)
    return grads


swiglu.register_fake(lambda gate, up: new_like(gate))
swiglu_backward.register_fake(lambda grad, gate, up: (new_like(gate), new_like(up)))
swiglu.register_autograd(
    lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def unfused(gate, up):
    return torch.nn.functional.silu(gate) * up


def gated(op, projected):
    return op(*projected.chunk(2, dim=-1))


if __name__ == "__main__":
    device = "cuda" if rt.default_device().is_gpu else "cpu"
    full_size = device == "cuda" and not os.environ.get("OXIDE_CHECK")
    tokens, width = (2048, 11008) if full_size else (16, 36)
    torch.manual_seed(0)
    projected = torch.randn(2, tokens, 2 * width, device=device, requires_grad=True)
    small = [torch.randn(16, 36, device=device, requires_grad=True) for _ in range(2)]
    torch.library.opcheck(swiglu, small)

    backend = "inductor" if device == "cuda" else "aot_eager"  # For a CPU, Inductor builds C++.
    compiled = torch.compile(gated, fullgraph=True, backend=backend)
    results = compiled(swiglu, projected), gated(unfused, projected)
    torch.testing.assert_close(*results)
    grad = torch.randn_like(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(y, projected, grad) for y in results))
    print("the compiled operator matches PyTorch's, forward and backward")
