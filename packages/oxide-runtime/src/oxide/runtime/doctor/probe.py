"""A kernel that needs no compiler: thread `i` of the grid does `x[i] += i`."""

import importlib
from typing import Any

import numpy as np

from oxide.runtime import abi
from oxide.runtime.abi import cpu_entry
from oxide.runtime.backend import Device
from oxide.runtime.host import Geometry, Launchable, Selection, try_view

_BLOCKS, _THREADS = 4, 64
_X = abi.ArrayParam("x", abi.ArraySpec(np.dtype(np.int32), ndim=1), "mut", written=True)

PTX = b"""
.version 7.0
.target sm_75
.address_size 64

.visible .entry probe(.param .u64 flag, .param .u64 x, .param .u64 length, .param .u64 stride)
{
    .reg .u32 %block, %width, %thread, %i, %value;
    .reg .u64 %at, %step, %wide;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %i, %block, %width, %thread;
    cvt.u64.u32 %wide, %i;
    ld.param.u64 %at, [x];
    ld.param.u64 %step, [stride];
    mad.lo.u64 %at, %wide, %step, %at;
    ld.u32 %value, [%at];
    add.u32 %value, %value, %i;
    st.u32 [%at], %value;
    ret;
}
"""

# Each call runs the threads of `count` blocks, from block `first`.
_LLVM = """
define i32 @probe(ptr %parameters, ptr %launch) {{
start:
  %slots = load [4 x i64], ptr %parameters
  %x = extractvalue [4 x i64] %slots, 1
  %stride = extractvalue [4 x i64] %slots, 3
  %first.at = getelementptr i8, ptr %launch, i64 {first}
  %count.at = getelementptr i8, ptr %launch, i64 {count}
  %first = load i64, ptr %first.at
  %count = load i64, ptr %count.at
  %last = add i64 %first, %count
  %begin = mul i64 %first, {threads}
  %end = mul i64 %last, {threads}
  br label %thread
thread:
  %i = phi i64 [%begin, %start], [%next, %thread]
  %offset = mul i64 %i, %stride
  %address = add i64 %x, %offset
  %at = inttoptr i64 %address to ptr
  %old = load i32, ptr %at
  %narrow = trunc i64 %i to i32
  %new = add i32 %old, %narrow
  store i32 %new, ptr %at
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %thread, label %done
done:
  ret i32 0
}}
"""


def run(device: Device) -> bool:
    """Lend an array to the device, launch the kernel, and say whether the result is right."""
    indices = np.arange(_BLOCKS * _THREADS, dtype=np.int32)
    x = 1000 * indices + 7
    _Probe(device).configure(_BLOCKS, _THREADS, device=device)(x)
    return np.array_equal(x, 1001 * indices + 7)


class _Probe(Launchable):
    name = "probe"

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._image = abi.KernelImage(
            name=self.name,
            symbol=self.name,
            format="ptx" if device.is_gpu else "object",
            code=PTX if device.is_gpu else _native_code(),
            params=(_X,),
            tensor_maps=(),
            contract=abi.LaunchContract(),
            sites=(),
            key=int.from_bytes(b"probe"),
        )

    def describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        return (), [try_view(args[0])]

    def select_image(
        self, signature: Any, leaves: Any, device: Device, geometry: Geometry, any_shape: bool
    ) -> Selection:
        return Selection(self._image)


def _native_code() -> bytes:
    """Compile the kernel for this host. The CPU device needs LLVM to load code in any case."""
    llvm = importlib.import_module("llvmlite.binding")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    offsets = {name: field[1] for name, field in (cpu_entry.LAUNCH.fields or {}).items()}
    with llvm.parse_assembly(_LLVM.format(threads=_THREADS, **offsets)) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        return bytes(machine.emit_object(module))
