"""A process that runs functions on request, and is replaced when it crashes or hangs."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection


class WorkerError(Exception):
    """A function raised, or its process did not answer."""


class WorkerLostError(WorkerError):
    """The process crashed, hung or can no longer work. The next call starts another."""


class Worker:
    """It keeps what it has compiled from one call to the next."""

    def __init__(self) -> None:
        self._process: multiprocessing.Process | None = None

    def call(self, timeout: float, function: Callable, *arguments):
        """What the function returns there. Raises WorkerError."""
        if self._process is None:
            spawn = multiprocessing.get_context("spawn")
            self._pipe, theirs = spawn.Pipe()
            self._process = spawn.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(timeout):
                raise TimeoutError(f"no answer in {timeout:g} s")
            error, result = self._pipe.recv()
        except (EOFError, OSError) as lost:
            self.stop()
            raise WorkerLostError(f"the worker crashed or hung ({lost!r})") from None
        if error is not None:
            raise WorkerError(error)
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def describe(error: Exception) -> str:
    """Print the traceback, and give its gist in one line."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _serve(pipe: Connection) -> None:
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, function(*arguments)))
        except Exception as error:
            pipe.send((describe(error), None))
