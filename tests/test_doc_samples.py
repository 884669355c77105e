"""Every Python sample of the manual and the READMEs runs, and does what its page shows.

A page's samples run in order and share their names, as the cells of a notebook do.
"""

import ast
import re
import runpy
import shutil
import warnings
from pathlib import Path

import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .manual import PAGES, ROOT, Sample, read, samples

# These samples need more than a script does, so each page has a test of its own.
RUN_ELSEWHERE = {
    "docs/bundles.md": "packages/oxide-codegen/tests/bundles/test_bundles_page.py",
    "docs/cpp.md": "packages/oxide-codegen/tests/toolchain/test_cpp_page.py",
    "docs/processes.md": "tests/test_dask.py",
    "docs/tuning.md": "packages/oxide-codegen/tests/tuning/test_saved.py",
}
OPTIONAL_LIBRARIES = {"torch", "cupy", "jax"}


def libraries_of(sample):
    return OPTIONAL_LIBRARIES.intersection(re.findall(r"(?:import|from) (\w+)", sample.code))


def skip_unless_runnable(sample):
    for library in libraries_of(sample):
        pytest.importorskip(library)
    device = rt.default_device()
    present = {"gpu": device.is_gpu, "nvcc": shutil.which("nvcc") is not None}
    for need in sample.needs:
        if not (present[need] if need in present else device.has(need)):
            pytest.skip(f"a sample needs {need}")


def printed_pattern(code):
    """The comment after a `print` is its output, unless it says what that needs."""
    comments = re.findall(r"^ *print\(.*?(?:  # (?!needs )(.*))?$", code, re.M)
    return "".join(re.escape(f"{line}\n") if line else "(?s:.*)" for line in comments)


def run_sample(sample, names, folder, capsys):
    """Checks what a sample raises and prints, and gives the names that it leaves."""
    folder.mkdir()
    script = folder / [*re.findall(r"\w+\.py", sample.report), "sample.py"][0]
    script.write_text(sample.code, "utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ox.DivergenceWarning)
        try:
            names = runpy.run_path(str(script), names, "__main__")
        except Exception as error:
            if not sample.report.startswith(f"{type(error).__name__}: "):
                raise
            report = f"{type(error).__name__}: {error}\n"
            # The page may break a long line.
            assert report.replace(str(script), script.name).split() == sample.report.split()
            return names
    printed = capsys.readouterr().out
    if sample.report:
        assert printed == sample.report
    else:
        assert re.fullmatch(printed_pattern(sample.code), printed), f"it printed:\n{printed}"
    for name, value in names.items():
        assert not isinstance(value, ox.Kernel) or value.specializations, f"{name} is not compiled"
    return names


def marked(page):
    needs_torch = any("torch" in libraries_of(sample) for sample in samples(page))
    marks = [pytest.mark.torch] if needs_torch else []
    # The README builds an f32 layer for 4,096 sizes.
    return pytest.param(page, marks=[*marks, pytest.mark.slow] if page == "README.md" else marks)


@pytest.mark.parametrize(
    "page", [marked(p) for p in PAGES if samples(p) and p not in RUN_ELSEWHERE]
)
def test_a_pages_samples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for number, sample in enumerate(samples(page)):
        skip_unless_runnable(sample)
        names = run_sample(sample, names, tmp_path / str(number), capsys)

    nodes = list(ast.walk(ast.parse("\n".join(sample.code for sample in samples(page)))))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    assert {f.name for f in nodes[0].body if isinstance(f, ast.FunctionDef)} <= used


@pytest.mark.parametrize(
    ("code", "report"),
    [
        ("print(1 + 1)  # 3\n", ""),
        ("print(2)\n", "3\n"),
        ("pass\n", "ZeroDivisionError: division by zero\n"),
        ("1 / 0\n", "ZeroDivisionError: another text\n"),
        ("import oxide.lang as ox\n@ox.kernel\ndef unused(): ...\n", ""),
    ],
)
def test_a_sample_that_misleads_fails(code, report, tmp_path, capsys):
    with pytest.raises(AssertionError):
        run_sample(Sample(code, [], report), {}, tmp_path / "sample", capsys)


def test_no_sample_is_overlooked():
    for page in PAGES:
        assert len(samples(page)) == len(re.findall(r"(?i)(?:```|~~~) *py", read(page))), page
    for page, test in RUN_ELSEWHERE.items():
        assert Path(page).name in (ROOT / test).read_text("utf-8")
