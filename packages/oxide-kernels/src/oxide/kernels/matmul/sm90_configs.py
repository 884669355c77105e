"""The configs of the sm90 kernel among which the cost model chooses.

Each is another kernel to compile. So a few usual ones are always listed, and any other only for a
product that it should make faster.
"""

from collections.abc import Iterator
from functools import cache
from typing import Literal

from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import SUBTILE_N, DirectEpilogue, Epilogue, TmaStoreEpilogue
from oxide.kernels.gemm.f64_epilogue import WarpStagedEpilogue
from oxide.kernels.gemm.sector_epilogue import SectorEpilogue
from oxide.kernels.gemm.split_k import stages_hold_partials
from oxide.kernels.gemm.staged_epilogue import StagedEpilogue

Kind = Literal["float", "fp8", "integer", "f64"]
"""Of operands. Each has its own limits on the accumulators."""

COMMON = (
    *(GemmConfig(128, n, multicast) for n in (256, 192, 128) for multicast in (1, 2)),
    *(GemmConfig(*tile) for tile in [(128, 64), (64, 128), (64, 64)]),
    *(GemmConfig(64, n, split_k=2) for n in (128, 64)),
)
"""Always listed."""
FOR_LAYERS = {
    config.name + suffix: config
    for config, suffix in (
        (GemmConfig(64, 32, split_k=2), "-transposed"),
        (GemmConfig(64, 128, multicast=2), "-transposed"),
        (GemmConfig(64, 144, split_k=2), "-transposed"),
        (GemmConfig(64, 160, split_k=4), ""),
        (GemmConfig(128, 88, multicast_a=2), "-transposed"),
        (GemmConfig(128, 96, split_k=2), "-transposed"),
        (GemmConfig(128, 96, multicast_a=2), ""),
        (GemmConfig(128, 112, multicast=2), "-transposed"),
        (GemmConfig(128, 128, multicast_a=2), ""),
        (GemmConfig(128, 144, multicast=2), "-transposed"),
        (GemmConfig(128, 176, multicast=2), "-transposed"),
        (GemmConfig(128, 192, multicast=2), ""),
        (GemmConfig(128, 224, multicast=2), "-transposed"),
        (GemmConfig(128, 240, multicast_a=2), ""),
        (GemmConfig(128, 256, multicast=2), ""),
        (GemmConfig(192, 104, multicast_a=2), "-transposed"),
    )
}
"""The default of a model's layer is one of these variants. Its M changes from call to
call, and with every config to choose from, a server would keep stopping to compile one."""

_MIN_STAGES = 3
_WIDEST = {
    "float": {64: 256, 128: 256, 192: 200, 256: 136},
    "integer": {64: 256, 128: 256, 192: 200, 256: 136},
    "fp8": {64: 128, 128: 128},
    "f64": {64: 128, 128: 128},
}
"""For each height of a tile. With more columns the accumulators would not fit the registers."""
_MULTICASTS = (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)
_SPLITS = 2, 3, 4, 6, 8


@cache
def usual_configs(kind: Kind, realigns: str) -> tuple[GemmConfig, ...]:
    """`COMMON`, and two that realign all the operands which `realigns` names."""
    configs = (
        [*COMMON] if kind != "f64" else [GemmConfig(*x) for x in ((128, 128), (128, 64), (64, 64))]
    )
    if realigns:
        configs += (GemmConfig(side, side, realigns=realigns) for side in (64, 128))
    return tuple(config for config in configs if _can_run(config, kind))


@cache
def narrow_configs(kind: Kind, realigns: str) -> tuple[GemmConfig, ...]:
    """Listed too for N up to 128, and transposed for M up to 128."""
    configs = [GemmConfig(64, 32, realigns=realigns)] if realigns else []
    splits = (1,) if kind == "f64" else (1, 2, 4)
    configs += (GemmConfig(64, n, split_k=split_k) for n in (16, 32) for split_k in splits)
    return tuple(config for config in configs if _can_run(config, kind))


@cache
def rare_configs(kind: Kind, realigns: str) -> tuple[GemmConfig, ...]:
    """All that realign just these operands, the usual ones included."""
    return tuple(config for config in _candidates(kind, realigns) if _can_run(config, kind))


def _candidates(kind: Kind, realigns: str) -> Iterator[GemmConfig]:
    for m, widest in _WIDEST[kind].items():
        for n in range(16, widest + 1, 8):
            for split_k in 1, *_SPLITS:
                yield GemmConfig(m, n, split_k=split_k, realigns=realigns)
            if kind != "f64" and not realigns:
                yield from (
                    GemmConfig(m, n, down, multicast_a=across) for down, across in _MULTICASTS
                )


def _can_run(config: GemmConfig, kind: Kind) -> bool:
    """For any strides and any epilogue."""
    n, stored_n = config.n, config.stored_n
    if n > _WIDEST[kind].get(config.m, 0) or n % (8 * config.multicast):
        return False
    # An f64 warp has half the columns, and wgmma has no wide i32 accumulator of other widths.
    if any(x % 16 and (kind == "f64" or (kind == "integer" and x > 32)) for x in (n, stored_n)):
        return False
    if config.realigns and config.consumers > 2:  # The producer would have too few registers.
        return False
    if "b" in config.realigns and n % 32 and n != 16:  # Its panels might be very narrow.
        return False
    is_wide = stored_n >= SUBTILE_N
    epilogues: list[type[Epilogue]] = [TmaStoreEpilogue]
    epilogues += [SectorEpilogue] * (is_wide or config.split_k == 1)
    epilogues += [StagedEpilogue] * is_wide
    if kind == "f64":
        epilogues = [WarpStagedEpilogue if config.split_k == 1 else DirectEpilogue]
    stages = config.stages(max(each.shared_bytes(config) for each in epilogues))
    if stages < _MIN_STAGES - (config.ctas_per_sm > 1):
        return False
    shares_the_reduction = stored_n * config.split_k <= 2 * max(n, 16)
    return shares_the_reduction and stages_hold_partials(config, stages, 8 if kind == "f64" else 4)
