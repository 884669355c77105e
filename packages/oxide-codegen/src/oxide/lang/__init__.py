"""The kernel language: `import oxide.lang as ox`."""

import importlib
from typing import TYPE_CHECKING

from oxide.codegen.errors import CompileError, DivergenceWarning
from oxide.codegen.frontend.markers import Const, unroll
from oxide.codegen.jit import (
    Kernel,
    Specialization,
    extern,
    fingerprint,
    kernel,
    result_type,
    spec,
)
from oxide.lang import atomic, cp_async, random, tma
from oxide.lang.access import Array, Disjoint, Mut
from oxide.lang.dtypes import (
    c64,
    c128,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from oxide.lang.groups.barriers import NamedBarrier
from oxide.lang.groups.block import block
from oxide.lang.groups.cluster import cluster
from oxide.lang.groups.grid import grid
from oxide.lang.groups.warp import warp
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import ptx
from oxide.lang.maths import byte_perm, clz, fma, mulhi, popcount, rsqrt
from oxide.lang.mbarrier import MBarrier, MBarriers
from oxide.lang.memory import (
    arrays_read,
    cache_hint,
    dynamic_shared,
    fence,
    fence_async,
    load_vector,
    prefetch,
    shared,
    store_vector,
    try_store,
)
from oxide.lang.pairs import bf16x2, f16x2
from oxide.lang.pipeline import Pipeline
from oxide.lang.position import (
    block_dim,
    block_idx,
    grid_dim,
    grid_stride,
    index,
    index_2d,
    index_3d,
    thread_idx,
)
from oxide.lang.promotion import promote
from oxide.lang.skewed_tiles import SkewedTiles, skew
from oxide.lang.tables import ConstantTable
from oxide.lang.tensor_cores.fragments import Fragment
from oxide.lang.tensor_cores.mma import WarpAccumulator
from oxide.lang.tensor_cores.wgmma import Accumulator
from oxide.lang.tile_copies import RegisterCopy
from oxide.lang.tiles import Swizzle, Tile, Tiles
from oxide.lang.timing import clock, global_timer, nanosleep
from oxide.lang.unaligned import UnalignedTile, UnalignedTiles
from oxide.runtime import untraced

__all__ = [
    "Accumulator",
    "Array",
    "CompileError",
    "Const",
    "ConstantTable",
    "Disjoint",
    "DivergenceWarning",
    "Fragment",
    "Kernel",
    "MBarrier",
    "MBarriers",
    "Mut",
    "NamedBarrier",
    "Pipeline",
    "RegisterCopy",
    "SkewedTiles",
    "Specialization",
    "Swizzle",
    "Tile",
    "Tiles",
    "TunedKernel",
    "Tuning",
    "UnalignedTile",
    "UnalignedTiles",
    "WarpAccumulator",
    "arrays_read",
    "atomic",
    "autotune",
    "bf16",
    "bf16x2",
    "block",
    "block_dim",
    "block_idx",
    "build",
    "byte_perm",
    "c64",
    "c128",
    "cache_hint",
    "clock",
    "cluster",
    "clz",
    "cp_async",
    "dynamic_shared",
    "export",
    "extern",
    "f8e4m3",
    "f8e5m2",
    "f16",
    "f16x2",
    "f32",
    "f64",
    "fence",
    "fence_async",
    "fingerprint",
    "fma",
    "global_timer",
    "grid",
    "grid_dim",
    "grid_stride",
    "i8",
    "i16",
    "i32",
    "i64",
    "index",
    "index_2d",
    "index_3d",
    "kernel",
    "load_vector",
    "mulhi",
    "nanosleep",
    "popcount",
    "precompile",
    "prefetch",
    "promote",
    "ptx",
    "random",
    "result_type",
    "rsqrt",
    "shared",
    "skew",
    "spec",
    "store_vector",
    "target",
    "thread_idx",
    "tma",
    "try_store",
    "u8",
    "u16",
    "u32",
    "u64",
    "unroll",
    "warp",
    "warpgroup",
]

_IMPORTED_ON_USE = {
    **dict.fromkeys(("build", "precompile"), "oxide.codegen.aot.building"),
    "export": "oxide.codegen.jit.exporting",
    **dict.fromkeys(("TunedKernel", "Tuning", "autotune"), "oxide.codegen.jit.tuning"),
    **dict.fromkeys(("bf16", "f8e4m3", "f8e5m2"), "oxide.lang.dtypes"),
}

if TYPE_CHECKING:
    from oxide.codegen.aot.building import build, precompile
    from oxide.codegen.jit.exporting import export
    from oxide.codegen.jit.tuning import TunedKernel, Tuning, autotune
    from oxide.lang.dtypes import bf16, f8e4m3, f8e5m2
else:

    @untraced
    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
        return globals().setdefault(name, untraced(value))


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]


for _name in {*__all__} - {*_IMPORTED_ON_USE}:
    untraced(globals()[_name])
