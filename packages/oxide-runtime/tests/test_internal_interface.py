"""Modules use only those private members of the public classes that the README declares."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import oxide.runtime as rt

README = Path(__file__).parents[1] / "README.md"


def private_attributes(source, of_self):
    return {
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and re.match("_[a-z]", node.attr)
        and (getattr(node.value, "id", None) == "self") == of_self
    }


@pytest.mark.parametrize("cls", [rt.Device, rt.ArrayView, rt.DeviceArray, rt.Stream, rt.Event])
def test_other_modules_use_only_the_declared_members(cls):
    (row,) = re.findall(rf"^\| {cls.__name__} \| (.+?) \|", README.read_text("utf-8"), re.M)
    declared = set(re.findall(r"`(\w+)`", row))
    members = private_attributes(inspect.getsource(cls), of_self=True) | set(dir(cls))
    assert declared <= members
    for path in Path(rt.__file__).parent.rglob("*.py"):
        if path != Path(inspect.getfile(cls)):
            source = path.read_text("utf-8")
            # A name that the module's own classes have too is taken to be theirs.
            used = private_attributes(source, of_self=False) - private_attributes(source, True)
            assert used & members <= declared, path
