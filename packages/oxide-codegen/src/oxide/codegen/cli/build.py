"""`oxide build`: writes a bundle of the kernels that a Python file lists."""

import argparse
import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from oxide.codegen.cli.script import existing_file
from oxide.runtime import OxideError
from oxide.runtime.abi import ARCHITECTURES

_DESCRIPTION = """\
Import a Python file, and compile the kernels that it lists into a bundle, which
rt.load reads with no compiler installed. No GPU is needed."""
_EPILOG = """\
The file lists each kernel with its signatures, as ox.build takes them:
  KERNELS = {saxpy: [(ox.f32, ox.spec(ox.f32), ox.spec(ox.f32))]}

example:
  oxide build ops.py --target sm_80 --target sm_90a --target cpu"""


def add_command(commands: Any) -> None:
    """Add `build` to argparse's subcommands."""
    parser = commands.add_parser(
        "build",
        help="compile a file's kernels into a bundle",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", type=existing_file, help="the Python file with the kernels")
    parser.add_argument(
        "--target",
        action="append",
        required=True,
        help=f"one of {', '.join(ARCHITECTURES)} and cpu; may be repeated",
    )
    parser.add_argument("-o", "--output", help="by default the file's name with .oxk, here")
    parser.add_argument(
        "--kernels", default="KERNELS", metavar="NAME", help="the file's dict; by default KERNELS"
    )
    parser.add_argument("--cubins", action="store_true", help="add machine code; needs ptxas")


def run(options: argparse.Namespace) -> int:
    """Build the bundle, and return the exit status."""
    # This loads the compiler, which `oxide --help` need not wait for.
    from oxide.codegen.jit import build

    source = Path(options.file).absolute()
    output = Path(options.output or f"{source.stem}.oxk")
    if output.exists() and output.samefile(source):
        return _fail(f"the bundle would replace {options.file}; choose another with --output")
    with _registered(source) as (module, loader):
        try:
            loader.exec_module(module)
        except Exception:
            traceback.print_exc()
            return _fail(f"{options.file} cannot be imported")
        kernels = vars(module).get(options.kernels)
        if kernels is None:
            return _fail(f"{options.file} has no {options.kernels}; see `oxide build --help`")
        try:
            build(output, kernels, targets=options.target, cubins=options.cubins)
        except (OxideError, TypeError, ValueError, OverflowError, OSError) as error:
            return _fail("\n  ".join([str(error), *getattr(error, "__notes__", ())]))
    names = ", ".join(kernel.name for kernel in kernels)
    print(f"{output}: {names} for {', '.join(options.target)}; {output.stat().st_size:,} bytes")
    return 0


@contextlib.contextmanager
def _registered(source: Path) -> Iterator[tuple[ModuleType, SourceFileLoader]]:
    """The module has the name that importing it gives, by which a bundle finds its exceptions."""
    name = source.stem
    loader = SourceFileLoader(name, str(source))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module, path = importlib.util.module_from_spec(spec), sys.path[:]
    sys.modules.setdefault(name, module)
    sys.path.insert(0, str(source.resolve().parent))
    try:
        yield module, loader
    finally:
        sys.path[:] = path
        if sys.modules.get(name) is module:
            del sys.modules[name]


def _fail(problem: str) -> int:
    print(f"oxide: {problem}", file=sys.stderr)
    return 1
