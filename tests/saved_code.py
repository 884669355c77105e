"""A pytest plugin that saves the code of each kernel, to prove that a refactoring changes none.

A file is named for its contents, so two runs' folders have the same names unless some code differs.
"""

import hashlib
import re
from pathlib import Path

import pytest

from oxide.codegen.jit.specialization import Specialization

LINE_TABLE = re.compile(r"^\s*\.(loc|file)\b.*\n", re.M)


def pytest_addoption(parser):
    parser.addoption("--save-code", type=Path, required=True, metavar="FOLDER")


def pytest_configure(config):
    folder, build = config.getoption("save_code").resolve(), Specialization.__init__
    folder.mkdir(parents=True, exist_ok=True)

    def build_and_save(compiled, *args):
        build(compiled, *args)
        text = LINE_TABLE.sub("", compiled.ptx) if compiled._target.is_gpu else compiled.llvm
        # These two numbers are hashes of the IR, which has the source's paths and lines.
        key = compiled._image.key
        text = re.sub(rf"\b({key}|{key % 2**31 | 1})\b", "KEY", text)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        name = re.sub(r"\W", "_", f"{compiled._image.name:.60}_{compiled.target}_{digest}")
        (folder / name).write_text(text, encoding="utf-8")

    patch = pytest.MonkeyPatch()
    patch.setattr(Specialization, "__init__", build_and_save)
    config.add_cleanup(patch.undo)
