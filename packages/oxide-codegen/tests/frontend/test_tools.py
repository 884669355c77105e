"""Kernels under the shells, notebooks, import hooks and decorators that users run them with."""

import ast
import importlib.machinery
import importlib.util
import os
import py_compile
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import in_kernel, refusal

MODULE = """\
import dataclasses, functools
import numpy as np
import oxide.lang as ox

_GAIN = 2

@dataclasses.dataclass
class Scaler:
    gain: int

    def __call__(self, v: float) -> float:
        product: float = v * self.gain
        return product

def plus_one(function):
    @functools.wraps(function)
    def wrapper(v: float):
        return function(v) + 1
    return wrapper

@plus_one
def factor(v: float) -> float:
    def inner(w: float) -> float:
        return Scaler(_GAIN)(
            w
        )
    return inner(v)

def offset(by: float):
    def add(v: float) -> float:
        return v + by
    return add

@ox.kernel
def scale(f, x: ox.Disjoint) -> None:
    i = ox.index()
    if i < len(x):
        assert x[i] < 100
        x[i] = f(factor(x[i]))

def go():
    x = np.ones(1)
    scale.over(1)(lambda v: v * _GAIN, x)
    scale.over(1)(offset(0.5), x)
    return x.item()
"""
RESULT = "13.5"


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Writes some files, runs Python among them, and gives the last line that it printed."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def run(files, *arguments, **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip().rpartition("\n")[2] or done.stderr

    return run


def test_python_dash_c(python):
    assert python({}, "-Bc", f"import sys; sys.argv.clear()\n{MODULE}print(go())", "x") == RESULT


@pytest.mark.skipif(sys.version_info < (3, 13), reason="older prompts keep no text")
def test_the_prompt(python):
    typed = MODULE.replace("\n\n    def", "\n    def").replace("def go", "\ndef go")
    assert python({}, "-i", input=f"{typed}\nprint(go())\n") == RESULT


SHELL = """\
import os, time
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
def cell(text):
    shell.run_cell(text, store_history=True).raise_error()
"""


def test_timing_magics(python):
    pytest.importorskip("IPython")
    cells = [
        f"%%time\n%xmode Plain\n{MODULE}x = np.zeros(1)",
        "%time scale[1, 1](lambda v: v + 1, x)",
        "%timeit -q -n 1 -r1 scale[1, 1](lambda v: v + 2, x)",
        "%%timeit -n1 -r1 f = lambda v: v + by\nby = 3\nscale[1, 1](f, x)",
        "%%time\nscale[1, 1](lambda v: v + 4, x)",
        "print(go(), x.item())",
    ]
    script = SHELL + "".join(f"cell({text!r})\n" for text in cells)
    assert python({"main.py": script}, "main.py") == f"{RESULT} 41.0"


@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_autoreload_updates_helpers_and_imported_kernels(python, mode):
    pytest.importorskip("IPython", "9.0")
    script = SHELL + textwrap.dedent(f"""\
        def edit(old, new, seconds):
            text = open("library.py").read().replace(old, new)
            open("library.py", "w").write(text)
            os.utime("library.py", (time.time() + seconds,) * 2)
            cell("x[0] = 0; scale[1, 1](abs, x); launch(abs, x); seen.append(x.item())")
        cell("%load_ext autoreload")
        cell("%autoreload {mode}")
        cell("import numpy as np; from library import scale")
        cell("x, seen, launch = np.zeros(1), [], scale[1, 1]")
        edit("", "", 0)
        edit("v * self.gain", "v * self.gain + 1", 5)
        edit("f(factor(x[i]))", "f(factor(x[i])) + 10", 10)
        cell("print(seen)")
    """)
    assert python({"library.py": MODULE, "main.py": script}, "main.py") == "[3.0, 6.0, 36.0]"


@pytest.mark.tools
def test_a_marimo_notebook(python):
    pytest.importorskip("marimo")
    cells = ["import oxide.lang as ox", MODULE.replace("import oxide.lang as ox\n", "")]
    cells.append("def _twice(v):\n    return 2 * v\nx = np.zeros(1)\nscale[1, 1](_twice, x)")
    cells.append("print(go(), x.item())")
    script = "import marimo\napp = marimo.App()\n"
    script += "".join(
        f"@app.cell\ndef _():\n{textwrap.indent(c, '    ')}\n    return\n" for c in cells
    )
    assert python({"main.py": f"{script}app.run()\n"}, "main.py") == f"{RESULT} 2.0"


def test_pytests_assertion_pass_hook(python):
    files = {
        "test_it.py": f"{MODULE}def test_go():\n    assert go() == {RESULT}\n",
        "pytest.ini": "[pytest]\nenable_assertion_pass_hook = true\n",
    }
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in python(files, "-m", "pytest", "-q", env=environment)


HOOKS = {
    "beartype": "import beartype.claw; beartype.claw.beartype_package('package')",
    "typeguard": "import typeguard; typeguard.install_import_hook('package')",
    "jaxtyping": "import jaxtyping; jaxtyping.install_import_hook('package', 'beartype.beartype')",
}
DECORATORS = {
    "beartype": "from beartype import beartype as watch",
    "typeguard": "from typeguard import typechecked as watch",
    "jaxtyping": "import jaxtyping; watch = jaxtyping.jaxtyped(typechecker=None)",
    "line_profiler": "import line_profiler; watch = line_profiler.LineProfiler()",
}


@pytest.mark.tools
@pytest.mark.parametrize("tool", HOOKS)
def test_a_type_checkers_import_hook(python, tool):
    pytest.importorskip(tool)
    if "beartype" in HOOKS[tool]:
        pytest.importorskip("beartype")
    files = {"package/__init__.py": "", "package/library.py": MODULE}
    files["main.py"] = f"{HOOKS[tool]}\nfrom package.library import go\nprint(go())"
    assert python(files, "-W", "error::UserWarning", "main.py") == RESULT


@pytest.mark.tools
@pytest.mark.parametrize("tool", DECORATORS)
def test_a_decorator_that_only_watches(python, tool):
    pytest.importorskip(tool)
    text = MODULE
    for start in ("def factor", "def scale", "    def add", "    def __call__", "    def wrapper"):
        indent = start[: start.index("def")]
        text = text.replace(f"\n{start}", f"\n{indent}@watch\n{start}")
    assert python({"main.py": f"{DECORATORS[tool]}\n{text}print(go())"}, "main.py") == RESULT


HELPER = "def f(v):\n    for _ in range(2):\n        v = v + 1\n    return v\n"


def imported(path, rewrite):
    """The module at `path`, loaded by an import hook that rewrites its syntax tree."""

    class Loader(importlib.machinery.SourceFileLoader):
        def source_to_code(self, data, path):
            tree = ast.parse(data)
            rewrite(tree.body[0])
            return compile(ast.fix_missing_locations(tree), path, "exec")

    path.write_text(HELPER)
    spec = importlib.util.spec_from_file_location(
        "hooked", path, loader=Loader("hooked", str(path))
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def inserting(statement):
    def rewrite(function):
        for body in (function.body[0].body, function.body):
            body.insert(0, ast.parse(statement).body[0])

    return rewrite


@pytest.mark.parametrize("probe", ["pass", "HITS[0] += 1", "trace('f', line=1)", "import sys"])
def test_an_import_hook_that_adds_probes(tmp_path, probe):
    assert in_kernel(imported(tmp_path / "hooked.py", inserting(probe)).f, 1) == "3"


@pytest.mark.parametrize("change", ["v = 0", "v *= 2", "change(v)", "return 0", "assert READY"])
def test_an_import_hook_that_changes_the_result_is_not_skipped(tmp_path, change):
    error = refusal(imported(tmp_path / "hooked.py", inserting(change)).f, 1)
    assert "import hook" in error.problem


def test_a_file_edited_under_an_import_hook_is_never_compiled(tmp_path):
    module = imported(tmp_path / "hooked.py", inserting("trace()"))
    (tmp_path / "hooked.py").write_text(HELPER.replace("+ 1", "+ 20"))
    assert "no longer holds" in refusal(module.f, 1).problem


def test_a_module_without_source_is_pointed_to_bundles(tmp_path):
    source, compiled = tmp_path / "shipped.py", str(tmp_path / "shipped.pyc")
    source.write_text("def fill(out):\n    out[0] = 1\n")
    py_compile.compile(source, compiled)
    source.unlink()
    spec = importlib.util.spec_from_file_location("shipped", compiled)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with pytest.raises(ox.CompileError, match="into a bundle"):
        ox.kernel(module.fill)[1, 1](np.zeros(1))


APP = """\
import importlib, math, numpy as np, oxide.kernels as ok, oxide.lang as ox

importlib.import_module("cuda.bindings.driver")  # As the runtime does on a GPU.

@ox.kernel
def wave(x):
    x[0] = math.sin(x[0])

assert "fma" in wave.compile(np.ones(1), target="sm_80").ptx
print(ok.sum(np.ones(3)), ok.softmax(np.ones(2, "f4")))
"""


@pytest.mark.tools
@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CUDA bindings or libdevice")
def test_pyinstaller(python, tmp_path, monkeypatch):
    pytest.importorskip("PyInstaller")
    monkeypatch.setenv("PYINSTALLER_CONFIG_DIR", str(tmp_path / "config"))
    # These are only optional imports of NumPy's and ours, and take minutes to freeze.
    unused = ("torch", "scipy", "IPython", "pytest", "setuptools", "dask", "matplotlib", "rich")
    options = [*(f"--exclude-module={name}" for name in unused), "--add-data=app.py:."]
    python({"app.py": APP}, "-m", "PyInstaller", *options, "app.py")
    (tmp_path / "app.py").unlink()
    assert subprocess.check_output([tmp_path / "dist/app/app"], text=True) == "3.0 [0.5 0.5]\n"
