"""Code that is written as in the manual passes mypy, and its mistakes do not."""

import os
import re
import shutil
import subprocess
import symtable
import sys

import pytest

from .manual import PAGES, ROOT, read, samples

# A user's settings. Only NumPy is followed of the other libraries, which is quicker, and gives one
# result whatever is installed.
SETTINGS = f"""\
[mypy]
check_untyped_defs = true
cache_dir = {os.devnull}

[mypy-cuda.*,cupy.*,dask.*,distributed.*,jax.*,llvmlite.*,matplotlib.*,rich.*,torch.*]
ignore_missing_imports = true
follow_imports = skip
follow_imports_for_stubs = true
"""

# Each comment is the code of the error that mypy must give for its line.
MISTAKES = """\
from dataclasses import dataclass

import numpy as np
import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir


@dataclass
class Arrays:
    source: ox.Array[ox.bf16]
    target: ox.Disjoint


@ox.kernel(blok=32)  # call-overload
def misspelt(): ...


@ox.kernel(block=32)
def careless(x: ox.Array, out: ox.Disjoint[ox.f32], width: ox.Const[int]):
    row, col = ox.index()  # misc
    x[0] = 1  # index
    out.reshape(2, 2)  # union-attr
    width.upper()  # attr-defined
    ox.block.synchronize()  # attr-defined
    ox.thread_idx.w  # attr-defined
    ox.warp.shuffle(x[0], 0.5)  # arg-type
    ox.atomic.add(out, 0, 1, order="strict")  # arg-type


Arrays(np.zeros(4), rt.zeros(4))
careless.over(32, blocks=2)  # call-arg
rt.zeros(4).numpy()  # attr-defined
ok.sum(np.zeros(4), dim=0)  # call-arg
ir.parse(b"")  # arg-type
"""


def sample_modules(page):
    """Each sample as a module, which imports what it takes from the page's earlier ones."""
    text, homes = read(page), {}
    for sample in samples(page):
        line = text[: text.index(f"```python\n{sample.code}")].count("\n") + 1
        module = re.sub(r"\W", "_", f"{page}_{line}")
        symbols = symtable.symtable(sample.code, page, "exec").get_symbols()
        own = [symbol.get_name() for symbol in symbols if symbol.is_local()]
        imports = [f"from {home} import {name}" for name, home in homes.items() if name not in own]
        yield module, "; ".join(imports) + "\n" * line + sample.code
        homes |= dict.fromkeys(own, module)


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The lines of one run's report. A sample's line numbers are those of its page."""
    pytest.importorskip("mypy")
    folder = tmp_path_factory.mktemp("user")
    (folder / "mypy.ini").write_text(SETTINGS, "utf-8")
    (folder / "mistakes.py").write_text(MISTAKES, "utf-8")
    for example in ROOT.glob("docs/examples/*.py"):
        shutil.copy(example, folder)
    for page in PAGES:
        for module, source in sample_modules(page):
            (folder / f"{module}.py").write_text(source, "utf-8")
    # mypy finds Oxide on Python's path, as an installed package, and so needs its `py.typed`.
    command = [sys.executable, "-m", "mypy", "."]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if ": error: " in line]


def test_the_samples_and_examples_pass(errors):
    found = [line for line in errors if not line.startswith("mistakes.py:")]
    # The language's page shows how that mistake is refused.
    meant = re.compile(r'docs_language_md_.*Name "sqrt" is not defined')
    assert [line for line in found if not meant.match(line)] == []


def test_mistakes_are_caught(errors):
    lines = enumerate(MISTAKES.splitlines(), 1)
    expected = {(str(number), line.split("  # ")[1]) for number, line in lines if "  # " in line}
    found = re.findall(r"^mistakes\.py:(\d+):.*\[([\w-]+)\]$", "\n".join(errors), re.M)
    assert set(found) == expected
