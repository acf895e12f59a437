"""`with executor.trace() as t`."""

import os
from typing import Self

from runnext.core.lowlevel import Scheduler
from runnext.tracing import perfetto
from runnext.tracing.log import WIDTH, Log, Recording
from runnext.tracing.recorder import attach, detach
from runnext.tracing.replaying import replay
from runnext.tracing.summary import Summary, summarize
from runnext.tracing.timeline import Timeline

DEFAULT_MAX_EVENTS = 500_000


class Trace:
    """What an executor does during a `with` block. Read it afterwards, or in the block."""

    _log: Log | None = None  # while the block is open
    _recording: Recording | None = None  # afterwards

    def __init__(self, scheduler: Scheduler, max_events: int) -> None:
        self._scheduler = scheduler
        self._max_events = max_events

    def __enter__(self) -> Self:
        if self._log is not None or self._recording is not None:
            raise RuntimeError("a trace can be entered only once")
        self._log = Log(self._max_events)
        attach(self._scheduler, self._log)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if (log := self._log) is not None:
            detach(self._scheduler, log)
            self._recording, self._log = log.so_far(), None

    def __del__(self) -> None:
        # Ctrl-C can land as `__enter__` ends or as `__exit__` begins.
        if self._log is not None:
            detach(self._scheduler, self._log)

    def __repr__(self) -> str:
        log = self._log or self._recording
        if log is None:
            return "<Trace, not begun>"
        state = "recording" if isinstance(log, Log) else "ended"
        return f"<Trace, {state}, {len(log.fields) // WIDTH} events>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON that Perfetto opens."""
        perfetto.save(self._timeline(), path)

    def summary(self) -> Summary:
        """Time and bytes by op and by line, utilisation and the critical path. Print it."""
        return summarize(self._timeline())

    def _timeline(self) -> Timeline:
        log = self._log
        recording = self._recording if log is None else log.so_far()
        if recording is None:
            raise RuntimeError("the trace has not begun; use `with executor.trace() as t:`")
        return replay(recording)
