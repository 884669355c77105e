"""A build that stops inside LLVM leaves nothing of LLVM's to the garbage collector.

The error's traceback holds the modules, and the collector may free a context before them.
"""

import math

import llvmlite.binding as llvm
import pytest

import oxide.lang as ox
from oxide.codegen.llvm import pipeline
from oxide.codegen.ptx import libdevice


@pytest.mark.parametrize(
    ("target", "owner", "step"),
    [
        ("sm_80", llvm.ModuleRef, "verify"),
        ("sm_80", llvm.ModuleRef, "as_bitcode"),
        ("sm_80", llvm.ModuleRef, "link_in"),
        ("sm_80", pipeline, "optimize"),
        ("cpu", pipeline, "optimize"),
    ],
)
def test_every_module_is_freed_at_once(target, owner, step, monkeypatch, tmp_path):
    modules, initialize = [], llvm.ModuleRef.__init__

    def record(module, *arguments):
        initialize(module, *arguments)
        modules.append(module)

    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    @ox.kernel
    def sine(x):
        x[0] = math.sin(x[0])

    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(libdevice, "_slice", libdevice._slice.__wrapped__)
    monkeypatch.setattr(llvm.ModuleRef, "__init__", record)
    monkeypatch.setattr(owner, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        sine.compile(ox.spec(ox.f32), target=target)
    assert {module.closed for module in modules} == {True}
