"""Checks the configurations against a kernel, and puts one's constants among a call's arguments."""

import inspect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from oxide.codegen.jit.parameters import Parameters
from oxide.runtime.calls.reader import VARIADIC

Config = Mapping[str, Any]
Configs = Iterable[Config] | Mapping[str, Iterable[Any]]

SHAPE_NAMES = ("grid", "block", "cluster", "shared_bytes")


def listed(configs: Configs) -> tuple[Config, ...]:
    """A list of dicts, or every combination in a dict of lists. Raises as `autotune` does."""
    if isinstance(configs, Mapping):
        for name, values in configs.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"{name!r} needs a list of the values to try, not {values!r}")
        names = list(configs)
        configs = [dict(zip(names, c, strict=True)) for c in itertools.product(*configs.values())]
    if not isinstance(configs, Iterable):
        raise TypeError("`autotune` needs configurations, as in `@autotune({'TILE': [32, 64]})`")
    found = list(configs)
    for config in found:
        if not isinstance(config, Mapping):
            raise TypeError(f"a configuration is a dict such as {{'TILE': 64}}, not {config!r}")
    if not any(found):
        raise ValueError("`autotune` needs at least one configuration that sets something")
    return tuple(map(dict, found))


class _ValuesOfCall(tuple[Any, ...]):
    """Argument values, with the original call, for a kernel whose wrapper inspects `*args`."""

    call: tuple[tuple[Any, ...], dict[str, Any]]


class ConfigSpace:
    """The configurations of one kernel.

    Attributes:
        signature: The parameters that are left for the caller.
        names: Their names.
        constants: For each configuration, the value of every tuned parameter.
        is_plain: All parameters are positional, and the tuned ones come last.
    """

    def __init__(self, parameters: Parameters, configs: tuple[Config, ...]) -> None:
        self.configs, self._kernel, self._whole = configs, parameters.kernel, parameters.signature
        given = dict.fromkeys(name for config in configs for name in config)
        _check_names(parameters, given)
        tuned = [one for one in parameters.parameters if one.name in given]
        left = [one for one in parameters.parameters if one.name not in given]
        self.constants = [{one.name: self._value(c, one) for one in tuned} for c in configs]
        self.names = [one.name for one in left]
        self.signature = self._whole.replace(parameters=left)
        self._tuned_values = [tuple(constants.values()) for constants in self.constants]
        self._keeps_call = parameters.keeps_call
        self.is_plain = (
            parameters.parameters == left + tuned
            and all(one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters.parameters)
            and not self._keeps_call
        )

    def values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A call's argument for each of `names`. Raises `TypeError`."""
        if self.is_plain and not kwargs and len(args) == len(self.names):
            return args
        try:
            if taken := kwargs.keys() & self.constants[0].keys():
                raise TypeError(f"`{min(taken)}` is tuned; to set it, launch the `.kernel`")
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"kernel {self._kernel}({', '.join(self.names)}): {error}") from None
        bound.apply_defaults()
        if not self._keeps_call:
            return tuple(bound.arguments.values())
        values = _ValuesOfCall(bound.arguments.values())
        values.call = args, kwargs
        return values

    def named(self, at: int, values: tuple[Any, ...]) -> dict[str, Any]:
        """Every argument by name, with one configuration's constants."""
        return dict(zip(self.names, values, strict=True)) | self.constants[at]

    def arguments(self, at: int, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The kernel's own `args` and `kwargs` under one configuration."""
        if self.is_plain:
            return values + self._tuned_values[at], {}
        if isinstance(values, _ValuesOfCall):
            args, kwargs = values.call
            return args, kwargs | self.constants[at]
        bound = inspect.BoundArguments(self._whole, self.named(at, values))
        return bound.args, bound.kwargs

    def _value(self, config: Config, parameter: inspect.Parameter) -> Any:
        if parameter.name not in config and parameter.default is parameter.empty:
            raise TypeError(
                f"configuration {dict(config)} lacks `{parameter.name}`,"
                f" which has no default in kernel {self._kernel}"
            )
        return config.get(parameter.name, parameter.default)


def _check_names(parameters: Parameters, names: Iterable[str]) -> None:
    declared = zip(parameters.parameters, parameters.declarations, strict=True)
    constants = [p.name for p, d in declared if d.form == "constant" and p.kind not in VARIADIC]
    for name in names:
        if name in SHAPE_NAMES and name in parameters.signature.parameters:
            raise TypeError(
                f"`{name}` in a configuration is the launch's, so kernel {parameters.kernel}"
                " must give its parameter another name"
            )
        if name not in SHAPE_NAMES and name not in constants:
            raise TypeError(
                f"{name!r} is not a `Const` parameter of kernel {parameters.kernel};"
                f" a configuration may set {', '.join([*constants, *SHAPE_NAMES])}"
            )
