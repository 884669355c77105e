"""A fused SwiGLU, `silu(gate) * up`, as a PyTorch operator: `python torch_op.py`.

It has a backward, and works under `torch.compile`, on CUDA and CPU tensors of any float dtype.
"""

import math

import torch

import oxide.lang as ox
import oxide.runtime as rt


def wide(value):
    return value if isinstance(value, ox.f64) else ox.f32(value)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@ox.kernel
def forward_kernel(gate: ox.Array, up: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        g = wide(gate[i])
        out[i] = g * sigmoid(g) * wide(up[i])


@ox.kernel
def backward_kernel(
    grad: ox.Array, gate: ox.Array, up: ox.Array, gate_grad: ox.Disjoint, up_grad: ox.Disjoint
):
    i = ox.index()
    if i < len(grad):
        g, incoming = wide(gate[i]), wide(grad[i])
        s = sigmoid(g)
        gate_grad[i] = incoming * wide(up[i]) * s * (1 + g * (1 - s))
        up_grad[i] = incoming * g * s


def new_like(x):
    return x.new_empty(x.shape)


def launch(kernel, *tensors):
    """A launch on CUDA tensors joins PyTorch's current stream, so nothing needs to wait."""
    first = tensors[0]
    if any(tensor.shape != first.shape for tensor in tensors):
        raise ValueError("the tensors must have one shape")
    flat = [tensor.reshape(-1) for tensor in tensors]
    kernel.over(first.numel(), device=None if first.is_cuda else "cpu")(*flat)


@torch.library.custom_op("example::swiglu", mutates_args=())
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = new_like(gate)
    launch(forward_kernel, gate, up, out)
    return out


# The backward is an operator too, because the compiler traces it with tensors that have no memory.
@torch.library.custom_op("example::swiglu_backward", mutates_args=())
def swiglu_backward(
    grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    grads = new_like(gate), new_like(up)
    launch(backward_kernel, grad, gate, up, *grads)
    return grads


swiglu.register_fake(lambda gate, up: new_like(gate))
swiglu_backward.register_fake(lambda grad, gate, up: (new_like(gate), new_like(up)))
swiglu.register_autograd(
    lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def loss(op, x, weight):
    gate, up = (x @ weight).chunk(2, dim=-1)
    return op(gate, up).square().mean()


if __name__ == "__main__":
    device = "cuda" if rt.default_device().is_gpu else "cpu"
    torch.manual_seed(0)
    x = torch.randn(16, 32, device=device)
    weight = torch.randn(32, 64, device=device, requires_grad=True)
    torch.library.opcheck(swiglu, (weight.detach().requires_grad_(), torch.randn_like(weight)))

    ours = torch.compile(loss, fullgraph=True)(swiglu, x, weight)
    theirs = loss(lambda gate, up: torch.nn.functional.silu(gate) * up, x, weight)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, weight) for y in (ours, theirs)))
    print("the compiled operator matches PyTorch's, forward and backward")
