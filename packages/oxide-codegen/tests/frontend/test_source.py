import importlib.util
import itertools
import linecache
import subprocess
import sys

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees, in_kernel, refusal

_numbers = itertools.count()


def load(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    spec = importlib.util.spec_from_file_location(f"loaded{next(_numbers)}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_several_lambdas_on_a_line():
    add, double, nested, same = (
        lambda v: v + 1,
        lambda v: v * 2,
        lambda v: lambda w: v - w,
        lambda v: v,
    )
    assert [in_kernel(f, 5) for f in (add, double, same)] == ["6", "10", "5"]
    agrees(nested(9), 5)
    agrees(lambda v: nested(v)(1), 5)
    constants = lambda: 1, lambda: 2
    assert [in_kernel(f) for f in constants] == ["1", "2"]


def test_a_lambda_over_several_lines():
    # fmt: off
    agrees(
        lambda v: (
            v > 1
            and v < 5
        ),
        0, 3,
    )
    # fmt: on


def test_a_decorator_whose_argument_looks_like_a_definition():
    def tagged(tag):
        return lambda function: function

    @ox.kernel
    @tagged("0xabcdef def f(")
    def fill(out):
        out[0] = 7

    out = np.zeros(1)
    fill[1, 1](out)
    assert out[0] == 7


TEXT = "def größe(λ):\n    if λ > 0:\n        return λ * len('é')\n    return -λ\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("    ", "\t").rstrip().encode(),
        ("\f\n" + TEXT).encode(),
        ("# -*- coding: latin-1 -*-\n" + TEXT.replace("λ", "ñ")).encode("latin-1"),
        ("from __future__ import annotations\nif True:\n " + TEXT.replace("\n", "\n ")).encode(),
    ],
    ids=["utf-8", "crlf", "cr", "bom", "tabs", "form feed", "coding line", "indented"],
)
def test_however_the_file_was_saved(tmp_path, content):
    folder = tmp_path / "用户 100%"
    folder.mkdir()
    agrees(load(folder / "módulo.py", content).größe, 3, -2)


@pytest.mark.parametrize("name", ["函数", "exit", "sinf", "_", "main", "shared"])
def test_any_identifier_names_a_kernel(tmp_path, name):
    source = f"import math\ndef {name}(größe):\n    größe[0] = math.sin(größe[0])\n"
    kernel = ox.kernel(getattr(load(tmp_path / "named.py", source), name))
    x = np.float32([0.5])
    kernel[1, 1](x)
    assert x[0] == pytest.approx(np.sin(0.5))
    assert kernel.compile(x, target="sm_80").ptx.isascii()


@pytest.mark.parametrize("command", [[], ["print(1)\n"]], ids=["script", "python -c"])
def test_a_function_without_source_is_refused(monkeypatch, command):
    # Some Pythons keep the text of `-c` under the name that `eval` gives to its own.
    monkeypatch.setitem(linecache.cache, "<string>", (0, None, command, "<string>"))
    error = refusal(eval("lambda v: v"), 1)
    assert "source of `<lambda>` is not available" in error.problem
    assert "in a file" in error.hint


@pytest.mark.parametrize(
    "edited", ["def f(v):\n    return v + 2\n", "\n\ndef f(v):\n    return v - 1\n", "def f(v:\n"]
)
def test_a_file_edited_since_its_import_is_never_compiled(tmp_path, edited):
    module = load(tmp_path / "edited.py", "def f(v):\n    return v + 1\n")
    (tmp_path / "edited.py").write_text(edited)
    error = refusal(module.f, 1)
    assert "no longer holds the `f` that is running" in error.problem
    assert "reload" in error.hint


def test_a_kernel_keeps_the_text_that_it_was_defined_with(tmp_path):
    source = "import oxide.lang as ox\n@ox.kernel\ndef k(out):\n    out[0] = 1\n"
    module = load(tmp_path / "kept.py", source)
    (tmp_path / "kept.py").write_text(source.replace("= 1", "= 22"))
    out = np.zeros(1)
    module.k[1, 1](out)
    assert out[0] == 1


def test_a_reloaded_module_is_read_again(tmp_path):
    for value in (1, 22):
        module = load(tmp_path / "reloaded.py", f"def f(v):\n    return v + {value}\n")
        assert in_kernel(module.f, 0) == str(value)


NOTEBOOK = '''
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in [
    "import math, numpy as np, oxide.lang as ox",
    """
import operator
@ox.kernel
def apply(f, x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    out[i] = operator.pos(helper(f(x[i])))
def helper(v):
    return math.fabs(v)
""",
    "x = np.array([0.4, -0.2, 1.8, -1.2]); out = np.empty(4)",
    "apply[1, 4](lambda v: max(v, 0), x, out); print(out.tolist())",
    "%xmode Plain\\ndef helper(v): return 2 * v",
    "apply[1, 4](lambda v: v, x, out)\\nprint(out.tolist())",
]:
    shell.run_cell(cell, store_history=True).raise_error()
'''


def test_ipython_cells(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    run = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    printed = [line for line in run.stdout.splitlines() if line.startswith("[")]
    assert printed == ["[0.4, 0.0, 1.8, 0.0]", "[0.8, -0.4, 3.6, -2.4]"]
