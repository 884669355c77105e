"""Runs a user's Python file: as a script in this process or a new one, or imported as a module."""

import argparse
import contextlib
import importlib.util
import os
import runpy
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from oxide.runtime import OxideError
from oxide.runtime.doctor.report import INTERRUPTED


def run_script(path: str, arguments: Sequence[str]) -> int:
    """Do what `python path arguments` does, tracebacks included, and return its exit status."""
    with _as_program(path, arguments) as absolute:
        try:
            runpy.run_path(absolute, run_name="__main__")
        except SystemExit as end:
            if end.code is None or isinstance(end.code, int):
                return end.code or 0
            print(end.code, file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return INTERRUPTED
        except Exception as error:
            _print_traceback(error, absolute)
            return 1
    return 0


@contextlib.contextmanager
def imported(path: str) -> Iterator[ModuleType]:
    """The file as a module, for the length of the block. Raises `OxideError` if that fails."""
    # Use the name that `import` would give it: a bundle finds the file's exception classes by that.
    name = Path(path).stem
    with _as_program(path, ()) as absolute:
        loader = SourceFileLoader(name, absolute)
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(name, module)
        try:
            try:
                loader.exec_module(module)
            except (Exception, SystemExit) as error:
                _print_traceback(error, absolute)
                raise OxideError(f"{path} cannot be imported") from None
            yield module
        finally:
            if sys.modules.get(name) is module:
                del sys.modules[name]


def spawn_script(
    options: argparse.Namespace, wrapper: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> int:
    """Run the script in a new process, under any `wrapper` command, and return its exit status."""
    command = [*wrapper, sys.executable, options.script, *options.arguments]
    with subprocess.Popen(command, env=env) as child:
        # A terminal sends Ctrl-C to the script too, which decides whether and when to end.
        interrupt = signal.signal(signal.SIGINT, lambda *_: None)
        terminate = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        try:
            status = child.wait()
        finally:
            signal.signal(signal.SIGINT, interrupt)
            signal.signal(signal.SIGTERM, terminate)
    return status if status >= 0 else 128 - status  # As a shell reports a signal.


@contextlib.contextmanager
def stdout_to_stderr(is_wanted: bool) -> Iterator[None]:
    """Send all stdout to stderr, even from native code and children, to keep it out of JSON."""
    if not is_wanted:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _as_program(path: str, arguments: Sequence[str]) -> Iterator[str]:
    """Set `sys.argv` and `sys.path` as `python path arguments` would; yield the absolute path."""
    saved = sys.argv, sys.path[:]
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        # The file may change the directory. Its kernels' source must still be found after that.
        with contextlib.chdir(os.curdir):
            yield os.path.abspath(path)
    finally:
        sys.argv, sys.path[:] = saved


def _print_traceback(error: BaseException, file: str) -> None:
    """Print the traceback from the first frame in the user's file."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != file:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
