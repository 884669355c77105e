"""The workspace's files agree with each other."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))

each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_ci_runs_the_readme_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    command = re.findall(r"```sh\n(.+)\n```", readme)[1]
    assert command in (ROOT / ".ci/run").read_text(encoding="utf-8").splitlines()


def test_root_project_takes_every_package_from_the_checkout():
    urls = {r.name: r.url for r in map(Requirement, project(ROOT)["dependencies"])}
    assert urls == {path.name: f"{{root:uri}}/packages/{path.name}" for path in PACKAGES}


@each_package
def test_requirements_admit_the_sibling_versions(package):
    # Otherwise pip could not install the four from one checkout.
    versions = {path.name: project(path)["version"] for path in PACKAGES}
    for requirement in map(Requirement, project(package)["dependencies"]):
        if requirement.name in versions:
            assert versions[requirement.name] in requirement.specifier


@each_package
def test_oxide_is_a_namespace_of_typed_packages(package):
    namespace = package / "src/oxide"
    assert not (namespace / "__init__.py").exists()
    subpackages = {path.parent for path in namespace.glob("*/__init__.py")}
    assert subpackages == {path.parent for path in namespace.glob("*/py.typed")}


@each_package
def test_the_readme_names_each_folder_and_nothing_that_is_gone(package):
    readme = (package / "README.md").read_text(encoding="utf-8")
    (root,) = re.findall(r"^\| In `(.+)` \|", readme, re.M)
    cells = " ".join(re.findall(r"^\| (`.+?) \|", readme, re.M))
    named = {package / root / name for name in re.findall(r"`(.+?)`", cells)}
    assert [path for path in named if not path.exists()] == []
    folders = {path.parent for path in package.glob("src/oxide/*/*/__init__.py")}
    assert [folder for folder in folders if not named & {folder, folder.parent}] == []
