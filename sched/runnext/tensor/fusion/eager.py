"""Deferral for one thread that runs its own batches, one at a time."""

from collections.abc import Callable
from threading import get_ident

from runnext.core.scheduler import Scheduler
from runnext.tensor.deferred import Awaited
from runnext.tensor.fusion.batch import Batch, EagerBatch
from runnext.tensor.fusion.deferral import Deferrer
from runnext.tensor.fusion.draft import Draft
from runnext.tensor.fusion.elision import Understudy, elide
from runnext.tensor.fusion.tiling import is_large
from runnext.tensor.record import OpRecord

_MAX_UNDERSTUDIES = 4  # each holds on to the memory that it would read


class EagerDeferrer(Deferrer):
    """A batch that has failed stays, so that each later `flush` raises its error."""

    _is_worth_a_pass = staticmethod(is_large)  # as a call runs no two ops at once

    def __init__(self, scheduler: Scheduler, run: Callable[[Draft], None]) -> None:
        super().__init__(scheduler)
        self._run = run
        self._thread = get_ident()
        self._understudies: list[Understudy] = []  # oldest first

    def flush(self) -> None:
        """Run what has been deferred, and wait for it."""
        if self._understudies:
            self._keep_understudies(_MAX_UNDERSTUDIES)
        self._finish_open()

    def finish(self) -> None:
        """As `flush`, and give every value that is still held its memory."""
        self._keep_understudies(0)
        self._finish_open()

    def _keep_understudies(self, most: int) -> None:
        """One with work is put off, since its values may yet be dropped unread."""
        kept = [x for x in reversed(self._understudies) if x.has_work()][:most]
        for understudy in self._understudies:
            if understudy not in kept:
                understudy.batch.result()
        self._understudies = kept[::-1]

    def run_for_last_op(self) -> None:
        """As `flush`, while the last op's caller still holds its operands."""
        if (batch := self.open.get(self._thread)) is not None:
            batch.extend({}, lambda draft, _: self._elide(batch, draft))
        self._finish_open()

    def _elide(self, batch: Batch, draft: Draft) -> None:
        if (understudy := elide(self.scheduler, batch, draft.entries)) is not None:
            self._understudies.append(understudy)

    def _finish_open(self) -> None:
        if (batch := self.open.get(self._thread)) is not None:
            batch.result()
            self.open.pop(self._thread, None)

    def _batch_for(self, batch: Batch | None, awaited: Awaited) -> Batch:
        if batch is None or batch.draft is None:
            self.flush()
            batch = self.open[self._thread] = EagerBatch(self.scheduler, self._run)
        awaited.pop(batch, None)
        while awaited:
            future, is_needed = awaited.popitem()
            if is_needed:
                future.result()
            elif not future._done:
                future._wait(None)
        return batch

    def _hold(self, batch: Batch, record: OpRecord) -> None:
        """Its owner flushes before it returns."""
