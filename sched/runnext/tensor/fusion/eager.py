"""Deferral for one thread that runs its own batches, one at a time."""

from collections.abc import Callable
from threading import get_ident

from runnext.core.scheduler import Scheduler
from runnext.tensor.fusion.batch import Awaited, Batch, EagerBatch
from runnext.tensor.fusion.deferral import Deferrer
from runnext.tensor.fusion.draft import Draft
from runnext.tensor.fusion.elision import elide_operands
from runnext.tensor.record import OpRecord


class EagerDeferrer(Deferrer):
    """A batch that has failed stays, so that each later `flush` raises its error."""

    def __init__(self, scheduler: Scheduler, run: Callable[[Draft], None]) -> None:
        super().__init__(scheduler)
        self._run = run
        self._thread = get_ident()
        self._understudy: Batch | None = None  # see `elision`

    def flush(self) -> None:
        """Run what has been deferred, and wait for it."""
        if self._understudy is not None:
            self._understudy.result()
            self._understudy = None
        self._finish_open()

    def run_for_last_op(self) -> None:
        """As `flush`, while the last op's caller still holds its operands."""
        if (batch := self.open.get(self._thread)) is not None:
            batch.extend({}, lambda draft, _: self._elide(batch, draft))
        self._finish_open()

    def _elide(self, batch: Batch, draft: Draft) -> None:
        self._understudy = elide_operands(self.scheduler, batch, draft.entries)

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
