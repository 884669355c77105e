"""Runs a plain function in a kernel and in CPython, and compares what comes out."""

import contextlib
import dataclasses
import io
import math
import warnings

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


def make_runner(may_use_host=False, **settings):
    @ox.kernel(**settings)
    def show(function: ox.Const[object], arguments):
        print(repr(function(*arguments)))

    show._options = dataclasses.replace(show._options, may_use_host=may_use_host)
    return show


_show = make_runner(may_use_host=True, fma=False)
_show_from_device = make_runner(fma=False)


def runners(function, arguments):
    """The usual kernel; then, if the host did some of its arithmetic, one that does it all."""
    yield _show
    with contextlib.suppress(OverflowError, TypeError):  # The call itself was refused.
        signature, _ = _show.describe_call((function, arguments), {})
        build = _show._lookup(signature, rt.default_device().target)
        if build is not None and build._image.hidden:
            yield _show_from_device


def in_kernel(function, *arguments, runner=_show):
    """The repr of the result, with the arguments as run-time values."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runner[1, 1](function, arguments)
        rt.synchronize()
    return output.getvalue().removesuffix("\n")


def in_python(function, *arguments):
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        print(repr(function(*arguments)))
    return output.getvalue().removesuffix("\n")


def value_of(text):
    names = {"inf": math.inf, "nan": math.nan, "infj": complex(0, math.inf)}
    return eval(text, {"np": np, "nanj": complex(0, math.nan), **names})


def agrees(function, *cases, compare=None):
    """For each case, the kernel gives CPython's value with its type, or raises the same class."""
    for case in cases or [()]:
        arguments = case if type(case) is tuple else (case,)
        try:
            expected = in_python(function, *arguments)
        except Exception as error:
            for runner in runners(function, arguments):
                with pytest.raises(type(error)):
                    in_kernel(function, *arguments, runner=runner)
            continue
        for runner in runners(function, arguments):
            actual = in_kernel(function, *arguments, runner=runner)
            if compare is None:
                assert actual == expected, f"{actual} is not {expected}, for {arguments}"
            else:
                compare(value_of(actual), value_of(expected), arguments)


def equal_values(actual, expected, arguments):
    """For results whose types are merged from several paths."""
    assert actual == expected, f"{actual} is not {expected}, for {arguments}"


def within(ulps):
    def compare(actual, expected, arguments):
        if isinstance(expected, tuple):
            for pair in zip(actual, expected, strict=True):
                compare(*pair, arguments)
            return
        assert type(actual) is type(expected), f"{actual!r} is not {expected!r}, for {arguments}"
        inexact = np.issubdtype(type(expected), np.inexact)
        tolerance = ulps * float(np.finfo(type(expected)).eps) if inexact else 0
        np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=str(arguments))

    return compare


def refusal(function, *arguments):
    """The error that compiling a call of `function` gives."""
    with pytest.raises(ox.CompileError) as caught:
        _show.compile(function, arguments)
    return caught.value
