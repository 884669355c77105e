"""Common code takes the instructions that it should on Hopper. No GPU is needed."""

import re
import subprocess

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.ptx.tools import find_tools


@pytest.fixture
def sass(tmp_path):
    """The instructions of a kernel whose arguments are contiguous 1-d arrays of some dtypes."""
    ptxas, nvdisasm = (next(iter(find_tools(name)), None) for name in ("ptxas", "nvdisasm"))
    if ptxas is None or nvdisasm is None:
        pytest.skip("needs ptxas and nvdisasm, from NVIDIA's wheels or on PATH")

    def run(function, *dtypes):
        source, binary = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
        specs = [ox.spec(dtype, 1, order="C") for dtype in dtypes]
        compiled = ox.kernel(block=128)(function).compile(*specs, target="sm_90a")
        source.write_text(compiled.ptx, encoding="utf-8")
        subprocess.run([ptxas, "-arch=sm_90a", "-o", binary, source], check=True)
        text = subprocess.check_output([nvdisasm, "-c", binary], text=True)
        return "\n".join(re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?) ?;", text))

    return run


@pytest.mark.parametrize("dtype", [ox.bf16, ox.u8, np.bool_])
def test_a_vector_is_not_unpacked_on_the_path_that_loads_it(sass, dtype):
    """That would wait for it before the next load could start."""
    count = 16 // np.dtype(dtype).itemsize

    def total(x: ox.Array, out: ox.Mut):
        runs = [ox.load_vector(x, (ox.index() + k) * count, count, fill=0) for k in (0, 256, 512)]
        out[ox.index()] = sum(ox.f32(v) for run in runs for v in run)

    paths = re.findall(r"LDG\.E\.128.*?BRA", sass(total, dtype, ox.f32), re.S)
    assert len(paths) == 3
    assert not any(re.search("PRMT|LOP3", path) for path in paths[:2])


def test_bytes_are_joined_without_masks(sass):
    def low_bytes(x: ox.Array, out: ox.Mut):
        start = 16 * ox.index()
        run = [ox.u8((x[0] * k).view(ox.u32)) for k in range(2, 18)]
        ox.store_vector(out, start, run, clip=True)

    assert not re.search(r"LOP3.*0xffff\b", sass(low_bytes, ox.f32, ox.u8))


def test_the_high_bf16_of_a_pair_is_widened_by_a_mask(sass):
    def product(x: ox.Array, out: ox.Mut):
        low, high = ox.bf16x2(bits=x[ox.index()]).to_f32()
        out[ox.index()] = low * high

    assert "0xffff0000" in sass(product, ox.u32, ox.f32)


def test_converged_tiles_reduce_by_shuffles_alone(sass):
    def greatest(x: ox.Array, out: ox.Mut):
        out[ox.index()] = ox.warp.tile(4).reduce(max, x[ox.index()])

    blocks = sass(greatest, ox.u32, ox.u32).split("BRA")
    first = next(at for at, block in enumerate(blocks) if "SHFL" in block)
    assert blocks[first].count("SHFL") == 2
    assert not re.search("MATCH|REDUX", "".join(blocks[: first + 1]))
