"""What is public stays as it is, and is documented."""

import difflib
import functools
import inspect

import pytest

from . import public_surface


def test_the_public_surface_is_the_pinned_one():
    pinned = public_surface.PINNED.read_text("utf-8").splitlines()
    changes = difflib.unified_diff(pinned, public_surface.text().splitlines(), n=0, lineterm="")
    if lines := [line for line in list(changes)[2:] if not line.startswith("@@")]:
        advice = (
            "Everything in tests/public_surface.txt is supported for good. A line may be added, or"
            " gain an optional parameter, but never be removed. If that is all that has happened,"
            " and you mean to support it, regenerate the file: python tests/public_surface.py"
        )
        pytest.fail("\n".join([advice, *lines]), pytrace=False)


def test_every_public_class_function_and_property_has_a_docstring():
    def is_undocumented(value):
        if inspect.isclass(value):
            # A dataclass or a named tuple with none gets its signature for one.
            text = value.__doc__ or f"{value.__name__}("
            return public_surface.is_ours(value) and text.startswith(f"{value.__name__}(")
        is_property = isinstance(value, property | functools.cached_property)
        needs_one = is_property or inspect.isroutine(value) or inspect.ismodule(value)
        return needs_one and not inspect.getdoc(value)

    entries = [entry for entry in public_surface.entries() if not entry[0].endswith("__")]
    assert [label for label, value in entries if is_undocumented(value)] == []
