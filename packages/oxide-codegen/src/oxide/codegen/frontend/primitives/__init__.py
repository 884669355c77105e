"""The few operations over which `oxide.lang` defines everything else, in the kernel language.

They check only what the IR needs; the names that `lang` builds on them check the rest.
"""

from oxide.codegen.frontend.primitives.assembly import asm
from oxide.codegen.frontend.primitives.compilation import (
    as_position,
    compiling_for,
    constant,
    declared_block,
    declared_cluster,
    expect,
    require,
)
from oxide.codegen.frontend.primitives.groups import (
    aligned_barrier,
    alike,
    call_number,
    cluster_barrier,
    in_cluster,
    is_whole,
    named_barriers,
    pooled_shared,
)
from oxide.codegen.frontend.primitives.memory import (
    address,
    allocate_shared,
    as_element,
    dynamic_shared,
    is_uniform,
    load_adjacent,
    memory_space,
    store_adjacent,
    unchecked,
)
from oxide.codegen.frontend.primitives.models import (
    in_other_block,
    model_state,
    rendezvous,
    shared_at,
    wait_while,
)
from oxide.codegen.frontend.primitives.numbers import (
    count_bits,
    map_numbers,
    maths_function,
    multiply_high,
)
from oxide.codegen.frontend.primitives.ordering import (
    atomic,
    barrier,
    fence,
    grid_barrier,
    mbarrier_wait,
)
from oxide.codegen.frontend.primitives.positions import flat_position, own, position, volume
from oxide.codegen.frontend.primitives.tensor_maps import tensor_map

__all__ = [
    "address",
    "aligned_barrier",
    "alike",
    "allocate_shared",
    "as_element",
    "as_position",
    "asm",
    "atomic",
    "barrier",
    "call_number",
    "cluster_barrier",
    "compiling_for",
    "constant",
    "count_bits",
    "declared_block",
    "declared_cluster",
    "dynamic_shared",
    "expect",
    "fence",
    "flat_position",
    "grid_barrier",
    "in_cluster",
    "in_other_block",
    "is_uniform",
    "is_whole",
    "load_adjacent",
    "map_numbers",
    "maths_function",
    "mbarrier_wait",
    "memory_space",
    "model_state",
    "multiply_high",
    "named_barriers",
    "own",
    "pooled_shared",
    "position",
    "rendezvous",
    "require",
    "shared_at",
    "store_adjacent",
    "tensor_map",
    "unchecked",
    "volume",
    "wait_while",
]
