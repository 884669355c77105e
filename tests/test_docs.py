"""What the docs show is what the code does."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
from oxide import ir
from oxide.codegen.frontend.numbers.kinds import FLOAT, INT, Kind
from oxide.codegen.frontend.numbers.promotion import promote

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("README.md", "[0.  2.5 5.  7.5]"),
        ("packages/oxide-ir/README.md", "{\n  return\n}"),
        ("packages/oxide-codegen/README.md", ".target sm_90a"),
        ("packages/oxide-kernels/README.md", "[ 0  1  3  6 10]"),
    ],
)
def test_a_readmes_example_runs(page, shown, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(blocks(page, "python")[0], "utf-8")
    assert shown in subprocess.check_output([sys.executable, script], text=True)


def test_the_ir_sample_is_valid():
    (text,) = re.findall(
        r"^kernel .*?^}\n", (ROOT / "docs/architecture.md").read_text("utf-8"), re.S | re.M
    )
    kernel = ir.parse(text)
    ir.verify(kernel)
    assert ir.to_text(kernel) == text


def test_the_promotion_table_is_the_compilers():
    kinds = {"int": INT, "float": FLOAT} | {name: Kind(type) for name, type in ir.TYPES.items()}
    lines = (ROOT / "docs/numbers.md").read_text("utf-8").splitlines()
    rows = [re.findall(r"\w+", line) for line in lines if line.startswith("| **")]
    assert len(rows) == 17
    for left, *cells in rows:
        assert cells == [str(promote(kinds[left], kinds[right]) or "refused") for right, *_ in rows]


def test_the_checkers_report_is_the_one_shown(tmp_path):
    (tmp_path / "reverse.py").write_text(blocks("docs/checker.md", "python")[0], "utf-8")
    run = subprocess.run([sys.executable, tmp_path / "reverse.py"], capture_output=True, text=True)
    assert run.stderr.replace(f"{tmp_path}/", "").endswith(blocks("docs/checker.md", "text")[0])


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """Imports the Python samples of a page, as one module."""

    def load(page):
        name = f"samples_of_{page.replace('-', '_')}"
        code = ["import oxide.lang as ox\n", *blocks(f"docs/{page}.md", "python")]
        (tmp_path / f"{name}.py").write_text("\n".join(code), "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return load


def test_the_active_lanes_take_distinct_slots(samples):
    next_slot = samples("groups").next_slot

    @ox.kernel
    def compact(counter, out):
        if ox.index() % 3:
            out[next_slot(counter)] = ox.index()

    out = np.zeros(64, np.int64)
    compact[1, 96](np.zeros(1, np.int64), out)
    assert sorted(out) == [i for i in range(96) if i % 3]


@pytest.mark.needs("cluster")
def test_the_blocks_of_a_cluster_swap(samples):
    x = np.arange(512)
    samples("groups").swap.configure(4)(x)
    assert_array_equal(x, np.arange(512) ^ 128)


@pytest.mark.needs("tma")
def test_the_pipeline_sums_columns(samples):
    x, out = np.arange(640, dtype=np.int32).reshape(10, 64), np.zeros(64, np.int32)
    samples("copies").column_sums.configure(1)(x, out)
    assert_array_equal(out, x.sum(axis=0))


@pytest.mark.needs("wgmma")
def test_the_warpgroup_multiplies(samples):
    rng, out = np.random.default_rng(0), np.zeros((64, 64), np.float32)
    a, b = rng.integers(-3, 4, (64, 136)), rng.integers(-3, 4, (136, 64))
    samples("tensor-cores").product.configure(1)(a.astype("f2"), b.astype("f2"), out)
    assert_array_equal(out, a @ b)


def test_the_noise_is_the_generators_sequence(samples):
    out, generator = np.zeros(30, np.float32), ox.random.Philox(7, 0)
    samples("random").noise.over(8)(7, out)
    assert_array_equal(out, [generator.normal() for _ in out])


def test_tasks_await_their_sums_and_a_graph_is_replayed(samples, capsys):
    samples("streams")
    assert capsys.readouterr().out == "[1000.0, 10.0]\n500500.0\n"


@pytest.mark.parametrize(("page", "shown"), [("library", "8.0"), ("matmul", "[ 1.  9. 10.]")])
def test_the_librarys_samples(samples, capsys, page, shown):
    samples(page)
    assert capsys.readouterr().out == f"{shown}\n"
