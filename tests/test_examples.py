"""The programs in `docs/examples/`, each of which checks its own result."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oxide.runtime as rt

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = sorted(path.stem for path in DOCS.glob("examples/*.py"))
FEATURES = {"hopper_matmul": ["wgmma"], "warp_matmul": ["async_copy"]}
PLOTTED = ("heat", "particles", "path_tracer")
LIBRARIES = {"torch_op": "torch", "transformer_block": "torch"} | dict.fromkeys(
    PLOTTED, "matplotlib"
)
SLOW = ("particles", "path_tracer")
# On the CPU device only the checked run is made, since each run compiles its kernels afresh.
MODES = [pytest.param("", id="plain", marks=pytest.mark.gpu), pytest.param("1", id="checked")]


def examples(matmuls):
    names = [name for name in EXAMPLES if name.endswith("_matmul") == matmuls]
    return [pytest.param(name, marks=marks_of(name)) for name in names]


def marks_of(name):
    torch = [pytest.mark.torch] if LIBRARIES.get(name) == "torch" else []
    return [
        pytest.mark.needs(*FEATURES.get(name, ())),
        *torch,
        *[pytest.mark.slow] * (name in SLOW),
    ]


def path_of(name):
    return str(DOCS / f"examples/{name}.py")


def run(arguments, checked, folder):
    # The folder is not the current one, so a relative PYTHONPATH would be lost.
    search = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"OXIDE_CHECK": checked, "PYTHONPATH": search}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("checked", MODES)
@pytest.mark.parametrize("name", examples(matmuls=False))
def test_an_example_runs_and_writes_only_where_told(name, checked, tmp_path):
    if name in LIBRARIES:
        pytest.importorskip(LIBRARIES[name])
    options = ["--plot", "picture.png"] if name in PLOTTED else []
    assert "matches" in run([path_of(name), *options], checked, tmp_path).stdout
    assert os.listdir(tmp_path) == options[1:]


@pytest.mark.parametrize("checked", MODES)
@pytest.mark.parametrize("name", examples(matmuls=True))
@pytest.mark.slow
def test_a_matmul_runs_and_is_as_lean_as_its_page_says(name, checked, tmp_path):
    command = ["-m", "oxide.codegen.cli", "inspect", "--json", "--stage=none", path_of(name)]
    result = run(command, checked, tmp_path)
    assert "matches" in result.stderr
    (kernel,) = json.loads(result.stdout)["kernels"]
    allowed = ("assert ", "divmod(", "ox.tma.", "ox.Tiles(") if "hopper" in name else ("assert ",)
    for line in kernel["lines"]:
        assert not line["implicit_f64"]
        assert any(text in line["text"] for text in allowed)
    if kernel["resources"] is None:
        pytest.skip(f"the product is right, but spills are unknown: {kernel['resources_unknown']}")
    assert kernel["resources"]["local_bytes"] == 0


def test_the_manual_links_to_every_example():
    text = "".join((DOCS / page).read_text("utf-8") for page in ("examples.md", "matmul-steps.md"))
    assert [name for name in EXAMPLES if f"(examples/{name}.py)" not in text] == []


@pytest.mark.parametrize("comment", ["Both squares are whole.", "No thread still reads them."])
def test_the_tiled_matmul_races_without_either_barrier(comment, tmp_path):
    source = Path(path_of("tiled_matmul")).read_text("utf-8")
    broken = tmp_path / "broken.py"
    broken.write_text(source.replace(f"ox.block.sync()  # {comment}", ""), "utf-8")
    a, c = np.ones((32, 64), np.float32), np.empty((32, 32), np.float32)
    with rt.check(), pytest.raises(rt.RaceError):
        runpy.run_path(str(broken))["matmul"](a, a.T.copy(), c)


def test_a_full_hash_table_raises():
    example = runpy.run_path(path_of("hash_table"))
    reads, seen = example["sequence"](200), example["Counter"].with_room_for(8)
    with pytest.raises(MemoryError, match="all 8 slots are taken"):
        example["count"].over(len(reads))(reads, seen)
    assert len(set(seen.keys.to_numpy()) - {example["EMPTY"]}) == 8


@pytest.mark.torch
def test_the_operator_copies_no_half_of_a_projection():
    torch = pytest.importorskip("torch")
    example = runpy.run_path(path_of("torch_op"))
    for half in torch.ones(2, 3, 16).chunk(2, dim=-1):
        assert example["as_rows"](half).data_ptr() == half.data_ptr()


@pytest.mark.gpu
@pytest.mark.slow
def test_the_shipped_block_runs_on_a_gpu(tmp_path):
    """`nox -s runtime_only` runs it on the CPU device, with no compiler installed."""
    run([path_of("shipping/build"), "block.oxk"], "", tmp_path)
    assert "matches" in run([path_of("shipping/serve"), "block.oxk"], "", tmp_path).stdout
