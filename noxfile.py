"""Oxide's development tasks. `nox --list` names them, and docs/contributing.md explains them."""

import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import nox
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

nox.needs_version = ">=2025.2.9"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).resolve().parent
WORKSPACE = nox.project.load_toml(ROOT / "pyproject.toml")
PACKAGES = {
    path.parent.name: nox.project.load_toml(path)
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}

# Each worker holds its own LLVM and GPU context, so more than this gains little.
MAX_TEST_WORKERS = 8

# Together these use every dependency, and the parts of NumPy that change between releases.
FLOOR_TESTS = (
    "packages/oxide-runtime/tests",
    "packages/oxide-codegen/tests/bundles",
    "packages/oxide-codegen/tests/cli",
    "packages/oxide-codegen/tests/frontend",
    "packages/oxide-codegen/tests/jit",
    "packages/oxide-codegen/tests/lang/test_fp8.py",
    "packages/oxide-codegen/tests/lang/test_records.py",
    "packages/oxide-codegen/tests/toolchain",
    "packages/oxide-kernels/tests/test_calling.py",
    "packages/oxide-kernels/tests/test_reductions.py",
    "tests/test_completion.py",
    "tests/test_dask.py",
    "tests/test_demo.py",
    "tests/test_doc_samples.py",
    "tests/test_ptxas.py",
)


@nox.session
def tests(session: nox.Session) -> None:
    """Run every test but the slow ones. Arguments after `--` go to pytest."""
    session.install(*_group("test"), *_editable(*PACKAGES))
    _pytest(session, "-m", "not slow")


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests marked `slow`: the fuzzers, and the sweeps over the library's variants."""
    session.install(*_group("test"), *_editable(*PACKAGES))
    _pytest(session, "-m", "slow")


@nox.session
def integrations(session: nox.Session) -> None:
    """Run the tests marked `torch` or `tools`, with PyTorch and those tools installed."""
    session.install(*_group("test"), *_group("integrations"), *_editable(*PACKAGES))
    _pytest(session, "-m", "torch or tools")


@nox.session
def floors(session: nox.Session) -> None:
    """Run a part of the suite with the oldest version of each dependency that we declare."""
    pins = map(_at_floor, [*_third_party(), *_group("test")])
    session.install(*pins, *_editable(*PACKAGES))
    _pytest(session, "-o", f"testpaths={' '.join(FLOOR_TESTS)}")


@nox.session(default=False)
@nox.parametrize("name", list(PACKAGES), ids=list(PACKAGES))
def package(session: nox.Session, name: str) -> None:
    """Test one package with only its own dependencies installed."""
    session.install(*_group("test"), *_editable(*sorted(_with_siblings(name))))
    _pytest(session, "-o", f"testpaths=packages/{name}/tests")


@nox.session
def lint(session: nox.Session) -> None:
    """Check every file with ruff's linter and formatter."""
    session.install(*_group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Check the packages' source with strict mypy."""
    session.install(*_group("types"), *_third_party())
    session.run("mypy", *session.posargs)


@nox.session
def layers(session: nox.Session) -> None:
    """Check that imports follow the layers."""
    session.install(*_group("layers"))
    sources = os.pathsep.join(f"packages/{name}/src" for name in PACKAGES)
    session.run("lint-imports", env={"PYTHONPATH": sources})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/. A broken link fails it. `-- serve` shows it as you edit."""
    session.install(*_group("docs"), *_editable(*PACKAGES))
    session.run("mkdocs", *(session.posargs or ["build", "--strict"]))


@nox.session(reuse_venv=False)
def runtime_only(session: nox.Session) -> None:
    """Install only the runtime's wheel in a clean environment, and run the doctor and bundles."""
    if sysconfig.get_platform() != "linux-x86_64":
        session.skip("the bundle's CPU code is for Linux on x86-64")
    with tempfile.TemporaryDirectory() as folder:
        pip_wheel = ["python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder]
        session.run(*pip_wheel, "./packages/oxide-runtime", silent=True)
        (wheel,) = Path(folder).glob("*.whl")
        session.install(f"{wheel}[cpu]", env={"PYTHONPATH": None})
    session.run("python", "-I", "-m", "oxide.runtime")
    session.run("python", "-I", "packages/oxide-runtime/tests/bundles/service.py")
    with tempfile.TemporaryDirectory() as folder:
        # Only the process that builds is shown the compiler.
        compiler, bundle = Path(folder, "compiler"), Path(folder, "block.oxk")
        session.install("--target", str(compiler), *(f"./packages/{name}" for name in PACKAGES))
        example = "docs/examples/shipping"
        session.run("python", f"{example}/build.py", bundle, env={"PYTHONPATH": str(compiler)})
        session.run("python", "-I", f"{example}/serve.py", bundle)


@nox.session(default=False)
def build(session: nox.Session) -> None:
    """Build into dist/, then run the demo from each kind of install."""
    session.install(*_group("build"))
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    for name in PACKAGES:
        session.run("python", "-m", "build", "--outdir", dist, f"packages/{name}", silent=True)

    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        # The installs see only these third-party wheels. One that looked for an Oxide package on
        # an index, where the names are not ours, therefore fails and fetches nothing.
        wheelhouse = Path(folder, "wheelhouse")
        needed = [*WORKSPACE["build-system"]["requires"], *_third_party()]
        session.run("python", "-m", "pip", "download", "-d", wheelhouse, *needed, silent=True)

        clone = Path(folder, "clone")
        session.run("git", "clone", "--quiet", ROOT, clone, external=True)
        installs = {
            "clone": [clone],
            "git-url": [f"git+{ROOT.as_uri()}"],
            "wheels": sorted(dist.glob("*.whl")),
        }
        for kind, requirements in installs.items():
            venv = Path(folder, f"from-{kind}")
            scripts = venv / ("Scripts" if os.name == "nt" else "bin")
            pip_install = [scripts / "pip", "install", "--no-index", "--find-links", wheelhouse]
            env = {"PYTHONPATH": None, "OXIDE_CACHE_DIR": str(venv / "cache")}
            session.run("python", "-m", "venv", venv)
            session.run(*pip_install, *requirements, env=env, external=True, silent=True)
            session.run(scripts / "oxide", "demo", env=env, external=True)


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """Time the kernel library against cuBLAS and CUB. Needs a GPU and nvcc."""
    if shutil.which("nvidia-smi") is None:
        session.error("the benchmarks need an NVIDIA GPU, and nvidia-smi is not on PATH")
    session.install(*_group("benchmarks"), *_editable(*PACKAGES))
    session.run("python", "tests/benchmarks/run.py", *session.posargs)


def _pytest(session: nox.Session, *args: str) -> None:
    # A worker keeps to neighbouring tests, which share their kernels.
    workers = ["-n", "auto", "--dist=worksteal", f"--maxprocesses={MAX_TEST_WORKERS}"]
    session.run("python", "-m", "pytest", *workers, *args, *session.posargs)


def _group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(WORKSPACE, name)


def _extras(name: str) -> dict[str, list[str]]:
    return PACKAGES[name]["project"].get("optional-dependencies", {})


def _requirements(name: str) -> list[Requirement]:
    """What a package requires, its extras included."""
    lists = [PACKAGES[name]["project"]["dependencies"], *_extras(name).values()]
    return [Requirement(line) for lines in lists for line in lines]


def _with_siblings(name: str) -> set[str]:
    """A package, and the Oxide packages that it requires directly or not."""
    direct = [r.name for r in _requirements(name) if r.name in PACKAGES]
    return {name}.union(*map(_with_siblings, direct))


def _third_party() -> list[str]:
    """What any package requires from outside this repository."""
    return sorted(
        {str(r) for name in PACKAGES for r in _requirements(name) if r.name not in PACKAGES}
    )


def _at_floor(line: str) -> str:
    """A requirement pinned to its lower bound, which must therefore be a real release."""
    requirement = Requirement(line)
    (floor,) = (s.version for s in requirement.specifier if s.operator in (">=", "~="))
    requirement.specifier = SpecifierSet(f"=={floor}")
    return str(requirement)


def _editable(*names: str) -> list[str]:
    """Arguments for one `pip install`, which then resolves these names to this checkout."""
    extras = {name: f"[{','.join(_extras(name))}]" if _extras(name) else "" for name in names}
    return [f"--editable=packages/{name}{extras[name]}" for name in names]
