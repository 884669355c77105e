"""The few operations over which `oxide.lang` defines everything else, in the kernel language.

They check only what the IR needs; the names that `lang` builds on them check the rest.
"""

# ruff: noqa: F401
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
from oxide.codegen.frontend.primitives.memory import (
    address,
    allocate_shared,
    as_element,
    dynamic_shared,
    is_homogeneous,
    load_adjacent,
    memory_space,
    naturally_aligned,
    reinterpreted,
    store_adjacent,
    tensor_map,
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
from oxide.codegen.frontend.primitives.threads import (
    aligned_barrier,
    assume_uniform,
    atomic,
    barrier,
    call_site_id,
    cluster_barrier,
    fence,
    flat_position,
    grid_barrier,
    is_convergent,
    map_to_cluster,
    mbarrier_wait,
    named_barriers,
    own,
    pooled_shared,
    position,
    volume,
)
