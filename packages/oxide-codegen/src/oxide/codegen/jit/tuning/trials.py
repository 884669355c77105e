"""Runs the configurations on copies of one call's arrays, to see which fit and which is fastest."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import oxide.runtime as rt
from oxide.codegen.jit.tuning import timing
from oxide.codegen.jit.tuning.progress import Progress
from oxide.codegen.jit.tuning.results import label
from oxide.codegen.jit.tuning.scratch import OnScratch, Scratch, is_on
from oxide.codegen.jit.tuning.survey import Survey
from oxide.codegen.jit.variants import Kernel
from oxide.runtime.backend import Queue
from oxide.runtime.host import ArrayView
from oxide.runtime.ordering import choose_queue, in_order
from oxide.runtime.scope import capturing


class Call(NamedTuple):
    """One launch of a tuned kernel, whose configuration is still open."""

    kernel: Kernel
    configs: Sequence[Mapping[str, Any]]
    leaves: list[Any]
    device: rt.Device
    stream: Any
    signature: Callable[[int], Any]
    launch: Callable[[int], rt.Launch]
    """Under the configuration with that number. Raises `LaunchError`."""

    def queue(self) -> Any:
        """Where the launch would go."""
        uses = [(leaf, False) for leaf in self.leaves if type(leaf) is ArrayView]
        return choose_queue(self.device, uses, self.stream)

    def is_captured(self) -> bool:
        """Whether Oxide or another library is recording a graph, so that nothing would run."""
        return bool(capturing() or self.queue().is_capturing())


class Trials:
    """The trials of one call. They raise a kernel's fault, and note what merely does not fit.

    Attributes:
        unfit: The error of each configuration that does not suit this call.
    """

    def __init__(self, call: Call, survey: Survey, progress: Progress) -> None:
        self._call, self._survey, self._progress = call, survey, progress
        self.unfit = dict(survey.unfit)

    def probe(self) -> None:
        """Run once each configuration that has preconditions, to learn whether they hold."""
        doubtful = [at for at, one in enumerate(self._survey.preconditions) if one.places]
        if doubtful:
            with self._apart() as (scratch, stream):
                self._try(doubtful, scratch, stream)

    def measure(self) -> dict[int, float]:
        """The seconds of each configuration that fits."""
        with self._apart() as (scratch, stream):
            launches = self._try(range(len(self._call.configs)), scratch, stream)
            restore = scratch.restore if scratch.needs_restoring else None
            return timing.compare(launches, restore, self._progress) if launches else {}

    @contextlib.contextmanager
    def _apart(self) -> Iterator[tuple[Scratch, rt.Stream]]:
        """On a stream of its own, a trial is never blamed for a fault of the caller's work."""
        call, survey = self._call, self._survey
        leaves = [*call.leaves, *survey.hidden]
        uses = [(leaf, False) for leaf in leaves if is_on(leaf, call.device)]
        in_order(call.queue(), uses, Queue.synchronize)
        read = survey.read.union(range(len(call.leaves), len(leaves)))
        with rt.Stream(call.device) as stream:
            try:
                yield Scratch(leaves, survey.written, read, call.device), stream
            except BaseException:
                with contextlib.suppress(Exception):  # A later fault must not outlive the first.
                    stream.synchronize()
                raise
            stream.synchronize()

    def _try(
        self, numbers: Sequence[int], scratch: Scratch, stream: rt.Stream
    ) -> dict[int, timing.Work]:
        call, launches = self._call, dict[int, timing.Work]()
        kernel = OnScratch(call.kernel, scratch)
        for done, at in enumerate(numbers):
            if at in self.unfit:
                continue
            self._progress.step("trying", done, len(numbers))
            try:
                launch = rt.Launch(kernel, call.launch(at)._geometry, stream, call.device)
                run = partial(launch, (call.signature(at), call.leaves))
                scratch.restore()
                run()
                stream.synchronize()
            except Exception as error:
                if not self._is_misfit(at, error):
                    error.add_note(f"while trying {label(call.configs[at])}")
                    raise
                self.unfit[at] = error.with_traceback(None)
            else:
                launches[at] = run
        return launches

    def _is_misfit(self, at: int, error: Exception) -> bool:
        if isinstance(error, AssertionError):
            return self._survey.preconditions[at].explain(error)
        return type(error) is rt.LaunchError


def reason(error: Exception) -> str:
    """Why a configuration was skipped, in one line."""
    return str(error).partition("\n")[0]


def none_fits(configs: Sequence[Mapping[str, Any]], errors: Mapping[int, Exception]) -> Exception:
    """The first configuration's error, with a note of them all."""
    first = errors[min(errors)]
    error = type(first)(*first.args)  # The original may be remembered, and would gather notes.
    lines = [f"  {label(configs[at])}: {reason(errors[at])}" for at in sorted(errors)]
    error.add_note("\n".join(["no configuration fits:", *lines]))
    return error
