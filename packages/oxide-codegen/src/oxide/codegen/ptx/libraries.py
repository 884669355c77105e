"""Links a kernel with the libraries that its `ox.extern` functions are in."""

import re
from collections.abc import Mapping

from oxide.codegen.cache import cached
from oxide.codegen.errors import CompileError
from oxide.codegen.llvm.plan import Plan
from oxide.codegen.ptx import linker, user_templates

_COMPLAINTS = (
    (
        r"Undefined reference to '([^']+)'",
        "none of the libraries defines `{}`",
        'define it as `extern "C" __device__`, and build with `nvcc -rdc=true`',
    ),
    (
        r"Prototype doesn't match for '([^']+)'",
        "`{}` is defined with other parameters, or another result, than are declared for it",
        "print the Python function's `declaration`, and compare it with the C++",
    ),
    (
        r"(?:Multiple definition of|Linking globals named) '([^']+)'",
        "more than one of the libraries defines `{}`",
        "",
    ),
    (
        r"max regcount of \d+ calls function '([^']+)'",
        "`{}` needs more registers than the kernel's `block` and `min_blocks` leave a thread",
        "declare smaller ones, or build a cubin with `nvcc -maxrregcount`",
    ),
)


def link_libraries(
    plan: Plan, ptx: bytes, libraries: Mapping[str, tuple[str, bytes]]
) -> bytes | None:
    """The cubin, if the kernel calls C++. `libraries` has the name and content for each digest.

    Raises `CompileError`.
    """
    calls = [op for op in plan.kernel.body.walk() if op.name == "target.extern"]
    if not calls:
        return None
    digests = list(dict.fromkeys(name for op in calls for name in op.attributes["libraries"]))
    chip, place = plan.target.architecture.name, calls[0].location
    inputs = {
        f"{at}-{re.sub(r'[^A-Za-z0-9.]', '_', libraries[digest][0])[-60:]}": libraries[digest][1]
        for at, digest in enumerate(digests, 1)
    }
    key = " ".join([linker.identity(), chip, *digests, ptx.decode()])
    try:
        return cached(key, lambda: linker.link(ptx, inputs, chip))
    except linker.NoLinkerError as error:
        problem = f"calling C++ needs nvJitLink, which did not start: {error}"
        raise CompileError(problem, "pip install nvidia-nvjitlink", place) from None
    except linker.LinkFailedError as failure:
        log = str(failure)
    for pattern, problem, hint in _COMPLAINTS:
        if found := re.search(pattern, log):
            call = next((op for op in calls if op.attributes["symbol"] == found[1]), calls[0])
            raise CompileError(problem.format(found[1]), hint, call.location)
    if f"({linker.KERNEL})" in log and (
        refusal := user_templates.refusal(ptx, user_templates.templates(plan.kernel), log)
    ):
        raise refusal
    raise CompileError(
        f"nvJitLink cannot link the kernel for {chip}:\n{log}",
        "a library is PTX or LTO-IR for this chip or an older one, or a cubin for this one,"
        " from `nvcc -rdc=true` of a version no newer than nvJitLink's",
        place,
    )
