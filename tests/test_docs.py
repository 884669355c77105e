"""What the docs show is what the code does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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
