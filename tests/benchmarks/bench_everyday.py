"""Ten everyday kernels with their checks on, against unchecked CUDA C++ and against Numba."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

import nvcc
from everyday import oxide_kernels
from everyday.oxide_kernels import BINS, SOFTENING, SQUARE, TILE
from everyday.rounding import escape_counts, sum_error
from harness import Baseline, Case
from timing import Call

CUDA_SOURCE = Path(__file__).with_name("everyday") / "cuda_kernels.cu"
MEDIAN_TARGETS = {"nvcc": 0.97}
TARGET = 0.90
THREADS = 256


def saxpy(n: int = 2**26) -> Case:
    a, x, initial = 2.5, _randn(n), _randn(n)
    y = torch.empty_like(initial)
    return _case(
        "saxpy",
        f"{n:,} elements",
        _covering((n,), (THREADS,)),
        arguments=(a, x, y),
        lengths=(n,),
        work=3 * x.nbytes,
        unit="GB/s",
        initial=initial,
        expected=a * x.double() + initial,
        atol=sum_error(2, a * x.abs() + initial.abs()),
    )


def matmul(name: str, n: int = 1536) -> Case:
    a, b = _randn(n, n), _randn(n, n)
    return _case(
        name,
        f"{n} cubed",
        _covering((n, n), (TILE, TILE)),
        arguments=(a, b, torch.empty_like(a)),
        lengths=(n, n, n),
        work=2 * n**3,
        unit="GFLOP/s",
        expected=a.double() @ b.double(),
        atol=sum_error(n, a.abs() @ b.abs()),
    )


def stencil(n: int = 8192) -> Case:
    def smoothed(u: torch.Tensor) -> torch.Tensor:
        out = u.clone()
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        out[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + neighbours)
        return out

    u = _randn(n, n)
    return _case(
        "stencil",
        f"{n} squared",
        _covering((n, n), (32, 8)),
        arguments=(u, torch.empty_like(u)),
        lengths=(n, n),
        work=2 * u.nbytes,
        unit="GB/s",
        expected=smoothed(u.double()),
        atol=sum_error(5, smoothed(u.abs())),
    )


def transpose(n: int = 8192) -> Case:
    a = _randn(n, n)
    grid, _ = _covering((n, n), (SQUARE, SQUARE))
    return _case(
        "transpose",
        f"{n} squared",
        (grid, (SQUARE, 8)),
        arguments=(a, torch.empty_like(a)),
        lengths=(n, n),
        work=2 * a.nbytes,
        unit="GB/s",
        expected=a.T,
        atol=0.0,
    )


def histogram(n: int = 2**27) -> Case:
    x = torch.rand(n, device="cuda")
    counts = torch.empty(BINS, dtype=torch.int32, device="cuda")
    blocks = 8 * torch.cuda.get_device_properties(x.device).multi_processor_count
    return _case(
        "histogram",
        f"{n:,} elements",
        ((blocks,), (THREADS,)),
        arguments=(x, counts),
        lengths=(n,),
        work=x.nbytes,
        unit="GB/s",
        initial=torch.zeros_like(counts),
        expected=torch.bincount((x.double() * BINS).long(), minlength=BINS).double(),
        atol=0.0,
    )


def csr_matvec(n: int = 2**21, longest: int = 32) -> Case:
    lengths = torch.randint(longest + 1, (n,), device="cuda")
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    rows = torch.repeat_interleave(lengths)
    columns = torch.randint(n, rows.shape, device="cuda").int()
    values, x = _randn(len(rows)), _randn(n)
    terms = values.double() * x[columns.long()]
    return _case(
        "csr_matvec",
        f"{n:,} rows of 0 to {longest}",
        _covering((n,), (THREADS,)),
        arguments=(starts, columns, values, x, torch.empty_like(x)),
        lengths=(n,),
        work=starts.nbytes + columns.nbytes + values.nbytes + 2 * x.nbytes,
        unit="GB/s",
        expected=terms.new_zeros(n).index_add_(0, rows, terms),
        atol=sum_error(longest, terms.new_zeros(n).index_add_(0, rows, terms.abs())),
    )


@functools.cache
def _bodies(n: int) -> tuple[torch.Tensor, ...]:
    """Positions, masses, accelerations and tolerances. They take long, and there are many sets."""
    position, mass = _randn(n, 3), torch.rand(n, device="cuda")
    sums, magnitudes = [], []
    for some in position.double().split(512):
        apart = position.double() - some[:, None]
        pulls = apart * (mass * (apart.square().sum(2) + SOFTENING) ** -1.5)[:, :, None]
        sums.append(pulls.sum(1))
        magnitudes.append(pulls.abs().sum(1))
    return position, mass, torch.cat(sums), sum_error(n, torch.cat(magnitudes))


def nbody(n: int = 2**15) -> Case:
    position, mass, expected, atol = _bodies(n)
    return _case(
        "nbody",
        f"{n:,} bodies",
        _covering((n,), (128,)),
        arguments=(position.clone(), mass.clone(), torch.empty_like(position)),
        lengths=(n,),
        work=n * n,
        unit="G steps/s",
        expected=expected,
        atol=atol,
    )


def mandelbrot(n: int = 4096, limit: int = 256) -> Case:
    # With `n` a power of two, every point is exact in f32.
    left, top, step = -2.25, -1.5, 3 / n
    along = torch.arange(n, dtype=torch.float64, device="cuda") * step
    least, most = escape_counts(left + along, (top + along)[:, None], limit)
    exact = (least == most).double().mean().item()
    return _case(
        "mandelbrot",
        f"{n} squared, {exact:.1%} checked exactly",
        _covering((n, n), (32, 8)),
        arguments=(left, top, step, limit, torch.empty(n, n, dtype=torch.int32, device="cuda")),
        lengths=(n, n),
        work=least.sum().item(),
        unit="G steps/s",
        expected=(least + most) / 2,
        atol=(most - least) / 2,
    )


def softmax(rows: int = 16384, cols: int = 4096) -> Case:
    x = _randn(rows, cols)
    expected = x.double().softmax(1)
    return _case(
        "softmax",
        f"{rows} rows of {cols}",
        ((rows,), (THREADS,)),
        arguments=(x, torch.empty_like(x)),
        lengths=(cols,),
        work=2 * x.nbytes,
        unit="GB/s",
        expected=expected,
        atol=sum_error(cols, expected),
    )


Geometry = tuple[tuple[int, ...], tuple[int, ...]]


def _case(
    name: str,
    size: str,
    geometry: Geometry,
    arguments: Sequence[nvcc.Argument],
    lengths: Sequence[int],
    **details,
) -> Case:
    """The three kernels called `name`, which write their last argument. C++ also gets `lengths`."""
    kernel = getattr(oxide_kernels, name)
    compiled = nvcc.bind(CUDA_SOURCE, name, *geometry, [*arguments, *lengths])
    baselines = [Baseline("nvcc", compiled, TARGET)]
    if importlib.util.find_spec("numba"):
        baselines.append(Baseline("Numba", _numba_call(name, geometry, arguments), target=None))
    return Case(
        name=f"{name}, {size}",
        oxide=lambda: kernel[geometry](*arguments),
        baselines=baselines,
        inputs=[a for a in arguments[:-1] if torch.is_tensor(a)],
        out=arguments[-1],
        seconds=0.5,
        **details,
    )


def _numba_call(name: str, geometry: Geometry, arguments: Sequence[nvcc.Argument]) -> Call:
    # Left to the first call, where a failure costs only Numba's figure.
    @functools.cache
    def prepared() -> Call:
        kernels = importlib.import_module("everyday.numba_kernels")
        # Numba would otherwise wrap each tensor again at every launch.
        wrapped = [kernels.cuda.as_cuda_array(a) if torch.is_tensor(a) else a for a in arguments]
        # Its default stream is PyTorch's too.
        return functools.partial(getattr(kernels, name)[geometry], *wrapped)

    return lambda: prepared()()


def _covering(threads: tuple[int, ...], block: tuple[int, ...]) -> Geometry:
    return tuple(-(-n // size) for n, size in zip(threads, block, strict=True)), block


def _randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


CASES = [
    saxpy,
    functools.partial(matmul, "naive_matmul"),
    functools.partial(matmul, "tiled_matmul"),
    stencil,
    transpose,
    histogram,
    csr_matvec,
    nbody,
    mandelbrot,
    softmax,
]
