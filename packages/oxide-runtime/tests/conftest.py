"""A minimal kernel provider, and small kernels written in LLVM IR for either device."""

import itertools
import os
import subprocess
import sys
import textwrap
from functools import cache

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime import abi
from oxide.runtime.abi import cpu_entry, fault_record
from oxide.runtime.host import ArgumentGuards, Guard, Launchable, Selection, try_view

KEY = 0x0123456789ABCDEF
INDEX_SITE = abi.FaultSite(
    "model.py", 12, "lookup", IndexError, "index {} is out of range for {}", (np.dtype("i8"),) * 2
)


class Provider(Launchable):
    """Makes one image for each signature and device from `generate(params, device)`."""

    name = "sample"

    def __init__(self, generate, access, *, maps=(), sites=(), scalars=None, hidden=(), **contract):
        super().__init__()
        self.generate, self.access, self.maps, self.sites = generate, access, maps, sites
        self.scalars, self.hidden = scalars or {}, hidden
        self.contract = abi.LaunchContract(**contract)
        self.block, self.cluster = self.contract.block, self.contract.cluster
        self.images = {}

    def describe_call(self, args, kwargs):
        leaves = [try_view(arg) or arg for arg in args]
        return tuple(getattr(leaf, "spec", None) for leaf in leaves), leaves

    def select_image(self, signature, leaves, device, geometry, any_shape):
        self.device = device
        if (signature, device) not in self.images:
            params = tuple(itertools.starmap(self._param, enumerate(signature)))
            image = abi.KernelImage(
                self.name,
                "entry",
                "ptx" if device.is_gpu else "object",
                self.generate(params, device),
                params,
                self.maps,
                self.contract,
                self.sites,
                KEY,
                self.hidden,
            )
            self.images[signature, device] = Selection(image)
        return self.images[signature, device]

    def guard_arguments(self, signature, args, kwargs):
        leaves = tuple(Guard("leaf", type(arg), at) for at, arg in enumerate(args))
        return ArgumentGuards(Guard("items", parts=leaves), Guard("dict"), args)

    def _param(self, position, spec):
        if spec is None:
            return abi.ScalarParam(f"arg{position}", np.dtype(self.scalars.get(position, "i8")))
        access = self.access[position]
        return abi.ArrayParam(f"arg{position}", spec, access, access != "read")


@cache
def compile_llvm(text, is_gpu):
    llvm = pytest.importorskip("llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if is_gpu:
        machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_75")
    else:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return machine.emit_assembly(module).encode() if is_gpu else machine.emit_object(module)


GPU_ENTRY = """
define ptx_kernel void @entry({arguments}) {{
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %bid = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %width = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  call void @thread(i32 %bid, i32 %tid, i32 %width, {arguments})
  ret void
}}
"""

CPU_ENTRY = """
define i32 @entry(ptr %parameters, ptr %launch) {{
start:
  {loads}
  %width = load i32, ptr %launch.block
  %first = load i32, ptr %launch.first
  %count = load i32, ptr %launch.count
  %threads = mul i32 %count, %width
  br label %loop
loop:
  %n = phi i32 [0, %start], [%next, %loop]
  %nth = udiv i32 %n, %width
  %bid = add i32 %first, %nth
  %tid = urem i32 %n, %width
  call void @thread(i32 %bid, i32 %tid, i32 %width, {arguments})
  %next = add i32 %n, 1
  %more = icmp ult i32 %next, %threads
  br i1 %more, label %loop, label %end
end:
  ret i32 0
}}
"""

THREAD = """
define internal void @thread(i32 %bid, i32 %tid, i32 %width, {arguments}) {{
  %base = mul i32 %bid, %width
  %index = add i32 %base, %tid
  %i = zext i32 %index to i64
  {body}
  br label %done
done:
  ret void
}}
"""


def launch_fields():
    return "\n".join(
        f"%launch.{name} = getelementptr i8, ptr %launch, i64 {offset}"
        for name, (_, offset) in cpu_entry.LAUNCH.fields.items()
    )


def per_thread(write_body, hidden=()):
    """Run a body once for each thread along x. It sees `%i`, and each slot as `%s0`, `%s1`, ..."""

    def generate(params, device):
        slots = abi.parameter_slots(params, 0, hidden)
        arguments = ", ".join(f"i{8 * slot.size} %s{n}" for n, slot in enumerate(slots))
        loads = launch_fields() + "".join(
            f"\n%at{n} = getelementptr i8, ptr %parameters, i64 {slot.offset}"
            f"\n%s{n} = load i{8 * slot.size}, ptr %at{n}"
            for n, slot in enumerate(slots)
        )
        text = (GPU_ENTRY if device.is_gpu else CPU_ENTRY) + THREAD
        body = write_body(params, slots)
        return compile_llvm(text.format(arguments=arguments, loads=loads, body=body), device.is_gpu)

    return generate


def element_pointer(name, slot, ndim):
    """Point `%name` at element `%i`, in C order, of the array whose address is in `slot`."""
    lines = [f"%{name}.rest{ndim} = add i64 %i, 0", f"%{name}.at{ndim} = add i64 %s{slot}, 0"]
    for axis in reversed(range(ndim)):
        length, stride = f"%s{slot + 1 + axis}", f"%s{slot + 1 + ndim + axis}"
        lines += [
            f"%{name}.k{axis} = urem i64 %{name}.rest{axis + 1}, {length}",
            f"%{name}.rest{axis} = udiv i64 %{name}.rest{axis + 1}, {length}",
            f"%{name}.step{axis} = mul i64 %{name}.k{axis}, {stride}",
            f"%{name}.at{axis} = add i64 %{name}.at{axis + 1}, %{name}.step{axis}",
        ]
    return [*lines, f"%{name} = inttoptr i64 %{name}.at0 to ptr"]


def increment_body(params, slots):
    ndim, element = params[0].spec.ndim, f"i{8 * params[0].spec.dtype.itemsize}"
    return "\n".join(
        [
            "%size0 = add i64 1, 0",
            *(f"%size{n + 1} = mul i64 %size{n}, %s{2 + n}" for n in range(ndim)),
            f"%inside = icmp ult i64 %i, %size{ndim}",
            "br i1 %inside, label %work, label %done",
            "work:",
            *element_pointer("x", 1, ndim),
            *element_pointer("out", 2 + 2 * ndim, ndim),
            f"%value = load {element}, ptr %x",
            f"%result = add {element} %value, 1",
            f"store {element} %result, ptr %out",
        ]
    )


def echo_body(params, slots):
    lines = ["%out = inttoptr i64 %s1 to ptr"]
    for word, n in enumerate(range(4, len(slots))):
        lines.append(f"%to{n} = getelementptr i64, ptr %out, i64 {word}")
        lines.append(f"store i{8 * slots[n].size} %s{n}, ptr %to{n}")
    return "\n".join(lines)


def fail_body(params, slots):
    fields = {name: offset for name, (_, offset) in fault_record.RECORD.fields.items()}
    stores = [
        ("i32 0", fields["site"]),
        (f"i64 {KEY}", fields["key"]),
        ("i32 %bid", fields["block"]),
        ("i32 %tid", fields["thread"]),
        ("i64 %i", fields["values"]),
        ("i64 %s1", fields["values"] + 8),
        ("i32 1", fields["ready"]),
    ]
    return "\n".join(
        [
            "%bad = icmp uge i64 %i, %s1",
            "br i1 %bad, label %claim, label %done",
            "claim:",
            "%word = inttoptr i64 %s0 to ptr",
            "%old = atomicrmw xchg ptr %word, i32 1 monotonic",
            "%won = icmp eq i32 %old, 0",
            "br i1 %won, label %report, label %done",
            "report:",
            "%link = getelementptr i8, ptr %word, i64 8",
            "%record = load ptr, ptr %link",
            *(
                f"%field{n} = getelementptr i8, ptr %record, i64 {offset}\n"
                f"store volatile {value}, ptr %field{n}"
                for n, (value, offset) in enumerate(stores)
            ),
        ]
    )


SLOW_FILL_PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry entry(.param .u64 fault, .param .u64 out, .param .u64 length, .param .u64 stride,
                      .param .u64 value) {
  .reg .u64 %start, %now, %at, %length, %stride, %value;
  .reg .pred %more;
  mov.u64 %start, %globaltimer;
WAIT:
  mov.u64 %now, %globaltimer;
  sub.u64 %now, %now, %start;
  setp.lt.u64 %more, %now, 50000000;
  @%more bra WAIT;
  ld.param.u64 %at, [out];
  ld.param.u64 %length, [length];
  ld.param.u64 %stride, [stride];
  ld.param.u64 %value, [value];
FILL:
  st.u32 [%at], %value;
  add.u64 %at, %at, %stride;
  sub.u64 %length, %length, 1;
  setp.ne.u64 %more, %length, 0;
  @%more bra FILL;
  ret;
}
"""

SLOW_FILL_LLVM = """
declare i32 @usleep(i32)
define i32 @entry(ptr %parameters, ptr %launch) {
start:
  call i32 @usleep(i32 50000)
  %words = load {i64, i64, i64, i64, i32}, ptr %parameters
  %out = extractvalue {i64, i64, i64, i64, i32} %words, 1
  %length = extractvalue {i64, i64, i64, i64, i32} %words, 2
  %stride = extractvalue {i64, i64, i64, i64, i32} %words, 3
  %value = extractvalue {i64, i64, i64, i64, i32} %words, 4
  br label %fill
fill:
  %n = phi i64 [0, %start], [%next, %fill]
  %offset = mul i64 %n, %stride
  %address = add i64 %out, %offset
  %at = inttoptr i64 %address to ptr
  store i32 %value, ptr %at
  %next = add i64 %n, 1
  %more = icmp ne i64 %next, %length
  br i1 %more, label %fill, label %end
end:
  ret i32 0
}
"""


def slow_fill_code(params, device):
    return SLOW_FILL_PTX if device.is_gpu else compile_llvm(SLOW_FILL_LLVM, False)


class Kernels:
    """Factories of test kernels. Keywords go to `Provider`, and from there to the contract."""

    provider = Provider

    def increment(self, access="disjoint", **options):
        """`(x, out)`: `out = x + 1`, on the bits of the elements, with any strides."""
        generate = per_thread(increment_body, options.get("hidden", ()))
        return Provider(generate, ["read", access], **options)

    def echo(self, **options):
        """`(out, *args)`: write each slot of `args` to a word of `out`."""
        generate = per_thread(echo_body, options.get("hidden", ()))
        return Provider(generate, ["mut", *["read"] * 8], **options)

    def fail(self, site=INDEX_SITE):
        """`(n, *arrays)`: the threads from `n` on raise, and the arrays count as written."""
        return Provider(per_thread(fail_body), ["mut"] * 4, sites=(site,))

    def slow_fill(self):
        """`(out, value)`, for one thread: wait 50 ms, then fill an `int32` vector."""
        return Provider(slow_fill_code, ["mut"])

    def native(self, body, declarations="", **options):
        """For the CPU device: a whole entry point, which sees `%parameters` and `%launch.*`."""
        text = f"define i32 @entry(ptr %parameters, ptr %launch) {{\n{launch_fields()}\n{body}\n}}"
        return Provider(lambda *_: compile_llvm(declarations + text, False), ["mut"] * 4, **options)


@pytest.fixture
def kernels():
    return Kernels()


@pytest.fixture
def device():
    return rt.default_device()


@pytest.fixture
def run_python():
    """Run a script in a new interpreter. `kernels` is defined there if the script names it."""

    def run(script, **environment):
        prelude = f"import runpy; kernels = runpy.run_path({__file__!r})['Kernels']()\n"
        source = (prelude if "kernels." in script else "") + textwrap.dedent(script)
        return subprocess.run(
            [sys.executable, "-c", source],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run
