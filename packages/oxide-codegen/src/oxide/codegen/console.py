"""Coloured output and progress spinners, which appear only on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from oxide.runtime.doctor.report import is_styled


class Output(Console):
    """Standard output, which never wraps a line."""

    def __init__(self) -> None:
        super().__init__(
            color_system="auto" if is_styled(sys.stdout) else None, highlight=False, soft_wrap=True
        )

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with the status of a failure.


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner with `activity` on stderr. Yields a function that changes the text."""
    if not is_styled(sys.stderr):
        yield lambda activity: None
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(activity)
        yield lambda activity: display.update(task, description=activity)
