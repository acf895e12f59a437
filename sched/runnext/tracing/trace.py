"""`with executor.trace() as t`."""

import os
from typing import Self

from runnext.core.lowlevel import Scheduler
from runnext.tracing import perfetto
from runnext.tracing.log import WIDTH, Log, LogSnapshot
from runnext.tracing.recorder import attach, detach
from runnext.tracing.spans import build_timeline
from runnext.tracing.summary import Summary, summarize
from runnext.tracing.timeline import Timeline

DEFAULT_MAX_EVENTS = 500_000


class Trace:
    """A record of what an executor does during a `with` block. `Executor.trace` makes one.

    You can read it after the block, or inside the block for what has happened so far. It holds no
    reference to any task or array. Entering it a second time raises `RuntimeError`.
    """

    _log: Log | None = None  # while the block is open
    _recording: LogSnapshot | None = None  # afterwards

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
        """Write the trace to `path`, as JSON in Chrome's trace format, which Perfetto opens.

        Raises `RuntimeError` if the `with` block has not begun.
        """
        perfetto.save(self._timeline(), path)

    def summary(self) -> Summary:
        """Return the time and bytes by op and by line, the utilisation and the critical path.

        Raises `RuntimeError` if the `with` block has not begun.
        """
        return summarize(self._timeline())

    def _timeline(self) -> Timeline:
        log = self._log
        recording = self._recording if log is None else log.so_far()
        if recording is None:
            raise RuntimeError("the trace has not begun; use `with executor.trace() as t:`")
        return build_timeline(recording)
