"""The programs in `docs/examples/`, each of which checks its own result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "docs/examples"
NEEDS = {"hopper_matmul.py": ["wgmma"], "warp_matmul.py": ["async_copy"]}


@pytest.mark.parametrize("checked", ["", "1"], ids=["plain", "checked"])
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(path, id=path.name, marks=pytest.mark.needs(*NEEDS.get(path.name, ())))
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
def test_an_example_runs(script, checked):
    if script.name in ("torch_op.py", "transformer_block.py"):
        pytest.importorskip("torch")
    environment = os.environ | {"OXIDE_CHECK": checked}
    assert "matches" in subprocess.check_output(
        [sys.executable, script], env=environment, text=True
    )
