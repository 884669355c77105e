"""Inside `torch.compile`, each call breaks the graph and gives what it does outside."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


@ox.kernel
def scale(x: ox.Disjoint, factor=3.0):
    for i in ox.grid_stride(len(x)):
        x[i] *= factor


@ox.kernel
def scale_by_f32(x: ox.Disjoint, factor: ox.f32):
    for i in ox.grid_stride(len(x)):
        x[i] *= factor


tuned = ox.autotune({"block": [32, 64]})(scale)


def launches(x):
    scale.over(len(x))(x)
    scale[1, 4](x, 2.0)
    scale.configure(1, 4)(x, factor=len(x))
    tuned.over(len(x))(x)
    return x


def bound_and_prepared(x):
    scale.over(4).bind(x)()
    scale.over(4).prepare(x)(rt.view(x))
    return x


def in_a_loop(x):
    for n in range(3):
        scale.over(4)(x, n + 1)
        x = x + 1
    return x


def blocks(x):
    with rt.capture() as graph:
        scale.over(4)(x)
    graph.replay()
    with rt.Stream() as stream:
        scale.over(4)(x)
    stream.synchronize()
    with rt.check():
        scale.over(4)(x)
    with rt.lend(x) as lent:
        scale.over(4)(lent)
    return x


def arrays(x):
    array = rt.asarray(x)
    other = rt.zeros(array.shape, x.dtype, array.device)
    other[1:] = array[:-1]
    out = rt.empty_like(x)
    rt.copy(out, other)
    return out + other[1].item() + len(other) + torch.from_dlpack(other).to(x.device)


def library(x):
    square = x[:, None] * x
    product = ok.matmul(square, square, epilogue=lambda v, row, col: v + x[col])
    noise = ok.random.uniform(seed=1, out=torch.empty_like(x))
    stored = ok.dequantize(ok.quantize(product, "int8"))
    return ok.softmax(ok.rms_norm(stored, None)) + ok.reduce(lambda a, b: a + b, x, 0.0) + noise


def numpy_values(x):
    scale_by_f32.over(4)(x, ox.f32(0.1))
    scale.over(4)(x, ox.f32(0.1))
    heads = x.reshape(1, 1, 2, 2)
    x = ok.attention(heads, heads, heads, scale=1 / np.sqrt(4.0)).flatten()
    x = ok.rms_norm(x, None, eps=ox.f32(0.1)) + ok.random.bernoulli(
        p=ox.f32(0.5), seed=ox.u8(1), out=torch.empty_like(x)
    )
    host = np.arange(4.0)
    scale.over(4)(host)
    return x + float(ok.sum(host)) + ok.reduce(max, x, ox.f32(0))


def defines_a_kernel(x):
    @ox.kernel
    def negate(x: ox.Mut):
        x[ox.index()] *= -1

    negate[1, 4](x)
    return x


def place():
    return "cuda" if rt.default_device().is_gpu else "cpu"


def assert_same_when_compiled(function, backend="eager"):
    def whole(x):
        return function(x + 1) * 2

    torch._dynamo.reset()
    compiled = torch.compile(whole, backend=backend)
    for start in range(4):
        x = torch.arange(start, start + 4.0, device=place())
        assert torch.equal(compiled(x), whole(x))


@pytest.mark.parametrize(
    "function",
    [
        launches,
        bound_and_prepared,
        in_a_loop,
        blocks,
        arrays,
        library,
        numpy_values,
        defines_a_kernel,
    ],
)
def test_the_result_is_the_eager_one(function):
    assert_same_when_compiled(function)


def test_a_library_function_and_a_bundle(tmp_path):
    ox.build(
        tmp_path / "k.oxk", {scale: [(ox.spec(ox.f32), 2.0)]}, targets=[rt.default_device().target]
    )
    bundle = rt.load(tmp_path / "k.oxk")

    def both(x):
        bundle.scale.over(4)(x, 2.0)
        return ok.cumsum(x)

    assert_same_when_compiled(both, "aot_eager")


@pytest.mark.parametrize("first", ["torch._dynamo", "oxide.kernels"])
def test_either_may_be_imported_first_and_only_the_users_code_is_compiled(first, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent(f"""\
            import sys, {first}
            print("torch" in sys.modules)
            import torch, oxide.kernels as ok

            graphs = []
            def backend(graph, inputs):
                graphs.append(graph)
                return graph

            compiled = torch.compile(lambda x: ok.cumsum(x + 1) * 2, backend=backend)
            print(compiled(torch.ones(3)).tolist(), len(graphs))
        """)
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    expected = [str(first.startswith("torch")), "[4.0, 8.0, 12.0] 2"]
    assert done.stdout.splitlines() == expected, done.stderr
