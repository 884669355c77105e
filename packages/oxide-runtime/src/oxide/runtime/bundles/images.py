"""Kernel images in the manifest. A launch trusts an image, so each is checked in full here."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide.runtime.abi import (
    MAX_THREADS,
    ArrayParam,
    ArraySpec,
    Dim3,
    KernelImage,
    LaunchContract,
    Param,
    PrintLog,
    ScalarParam,
    TensorMapParam,
    parameter_slots,
)
from oxide.runtime.bundles.dtypes import MAX_AXES, read_dtype, read_number_type, write_dtype
from oxide.runtime.bundles.fields import Field
from oxide.runtime.bundles.messages import read_format, read_site, write_format, write_site

_MAX_PARAMS = 1024
_SYMBOL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LOG_SPEC = ArraySpec(np.dtype(np.uint64), 1, unit_axis=0)


def write_image(image: KernelImage) -> dict[str, Any]:
    """All of an image but its name and its code."""
    log = image.print_log
    slots = parameter_slots(image.params, len(image.tensor_maps))
    return {
        "format": image.format,
        "symbol": image.symbol,
        "key": f"{image.key:016x}",
        "params": [_write_param(param) for param in image.params],
        "tensor_maps": [request._asdict() for request in image.tensor_maps],
        "slots": slots,
        "contract": image.contract._asdict(),
        "sites": [write_site(site) for site in image.sites],
        "print_log": log
        and {"position": log.position, "formats": [write_format(each) for each in log.formats]},
    }


def read_image(field: Field, name: str, code: bytes) -> KernelImage:
    symbol, key = field["symbol"], field["key"]
    symbol.require(_SYMBOL.fullmatch(symbol.text()), "must be an identifier")
    key.require(re.fullmatch("[0-9a-f]{16}", key.text()), "must be 16 hexadecimal digits")
    params = tuple(_read_param(item) for item in field["params"].items(most=_MAX_PARAMS))
    maps = tuple(_read_map(item, params) for item in field["tensor_maps"].items(most=_MAX_PARAMS))
    slots = [list(slot) for slot in parameter_slots(params, len(maps))]
    field["slots"].require(field["slots"].value == slots, "must be those of the parameters")
    return KernelImage(
        name=name,
        symbol=symbol.text(),
        format=field["format"].choice(("ptx", "cubin", "object")),
        code=code,
        params=params,
        tensor_maps=maps,
        contract=_read_contract(field["contract"]),
        sites=tuple(read_site(item) for item in field["sites"].items()),
        key=int(key.text(), 16),
        print_log=field["print_log"].optional(lambda log: _read_log(log, params)),
    )


def read_dim3(field: Field) -> Dim3:
    x, y, z = (length.integer(1, MAX_THREADS) for length in field.row(3))
    return x, y, z


def _write_param(param: Param) -> dict[str, Any]:
    if isinstance(param, ScalarParam):
        return {"name": param.name, "kind": "scalar", "dtype": param.dtype.name}
    spec = param.spec._asdict() | {"dtype": write_dtype(param.spec.dtype)}
    use = {"access": param.access, "written": param.written}
    return {"name": param.name, "kind": "array", **spec, **use}


def _read_param(field: Field) -> Param:
    name = field["name"].text()
    if field["kind"].choice(("scalar", "array")) == "scalar":
        return ScalarParam(name, read_number_type(field["dtype"], real=True).dtype)
    ndim = field["ndim"].integer(0, MAX_AXES)
    spec = ArraySpec(
        read_dtype(field["dtype"]),
        ndim,
        field["unit_axis"].optional(lambda axis: axis.integer(0, ndim - 1)),
        field["aligned"].flag(),
        field["narrow"].flag(),
    )
    access = field["access"].choice(("read", "mut", "disjoint"))
    return ArrayParam(name, spec, access, field["written"].flag())


def _read_map(field: Field, params: Sequence[Param]) -> TensorMapParam:
    source = field["source"].integer(0, len(params) - 1)
    array = params[source]
    if not isinstance(array, ArrayParam):
        raise field["source"].error("must be the position of an array")
    ndim = array.spec.ndim
    axes = tuple(axis.integer(0, ndim - 1) for axis in field["axes"].row(ndim))
    box = tuple(length.integer() for length in field["box"].row(ndim))
    return TensorMapParam(source, axes, box, field["swizzle"].integer())


def _read_contract(field: Field) -> LaunchContract:
    return LaunchContract(
        block=field["block"].optional(read_dim3),
        cluster=field["cluster"].optional(read_dim3),
        index_dims=field["index_dims"].integer(0, 3),
        max_blocks=field["max_blocks"].optional(Field.integer),
        shared_bytes=field["shared_bytes"].integer(),
        cooperative=field["cooperative"].flag(),
        early_start=field["early_start"].flag(),
        grid_barrier=field["grid_barrier"].flag(),
    )


def _read_log(field: Field, params: Sequence[Param]) -> PrintLog:
    position = field["position"].integer(0, len(params) - 1)
    log = params[position]
    is_log = isinstance(log, ArrayParam) and log.spec == _LOG_SPEC
    field["position"].require(is_log, "must be that of an array of 64-bit words")
    return PrintLog(position, tuple(read_format(item) for item in field["formats"].items()))
