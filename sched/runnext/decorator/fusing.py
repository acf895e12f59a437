"""A call on the CPU: which ops are deferred, and which make the batch run there and then."""

from collections import deque
from contextlib import suppress
from threading import get_ident
from typing import Any

import numpy as np

from runnext.decorator.authors import Authors
from runnext.decorator.dispatcher import CallDispatcher
from runnext.decorator.journal import FUSED
from runnext.decorator.worth import worth_of
from runnext.tensor import access
from runnext.tensor.deferred import MAX_OPS
from runnext.tensor.dispatch import SMALL_BYTES, Dispatcher, is_plain
from runnext.tensor.fusion.alerts import Alert, can_report, current_filters, may_raise
from runnext.tensor.fusion.draft import Draft
from runnext.tensor.fusion.eager import EagerDeferrer
from runnext.tensor.fusion.program import run_program
from runnext.tensor.handle import Handle
from runnext.tensor.record import NO_ROW, OpRecord
from runnext.tensor.sites import Site, user_frame
from runnext_devices.cpu import HOST

_RETURN = "return"


class FusingDispatcher(CallDispatcher):
    def __init__(self, parent: Dispatcher, authors: Authors, min_size: int) -> None:
        super().__init__(parent, authors, min_size)
        self._eager: EagerDeferrer | None = EagerDeferrer(self.scheduler, self._run_batch)
        self._filters = current_filters()  # `catch_warnings` puts another list in its place
        self._alerts: deque[Alert] = deque()  # whichever thread runs a batch adds to it
        self._reason: str | None = None  # why the batch runs, if not because a value is read

    def start_deferred(self) -> None:
        if self._eager is not None and self.thread == get_ident():
            self._eager.flush()

    def finish(self) -> None:
        assert self._eager is not None
        self._reason = _RETURN
        self._eager.finish()
        super().finish()
        self._report()

    def close(self) -> None:
        super().close()
        self._eager = None  # which refers back to this

    def _take(self, record: OpRecord) -> Any:
        eager = self._eager
        assert eager is not None
        if self._alerts:
            self._report()
        if not record.op.pattern:
            is_blank = not any(isinstance(x, Handle | np.ndarray) for x in record.operands)
            return self.adopt(self._run_now(record, [*record.inputs]), HOST) if is_blank else NO_ROW
        errstate: Any = np.geterr()
        try:
            plan = self._planner.plan(record)
            if not (eager.is_worthwhile(record, plan) and can_report(errstate)):
                return NO_ROW
        except Exception:
            return NO_ROW  # NumPy raises it in its own words
        spot = self.journal.here()
        result = None if record.outs else self.pending(plan.results(record)[0], HOST)
        site = Site.traced(user_frame(1)) if spot.site.is_returned() else spot.site
        reason = self._reason_to_wait(record, result, errstate, site)
        spot.ops[FUSED, record.op.name] += 1
        self.journal.weigh(worth_of(record, record.outs[0] if result is None else result))
        self._defer(eager, record, result, site, errstate, reason)
        if result is None:
            return record.outs[0]
        return access.peek(result) if result._layout.scalar else result

    def _reason_to_wait(
        self, record: OpRecord, result: Any, errstate: Any, site: Site
    ) -> str | None:
        if result is not None and result._layout.scalar:
            return "a scalar"
        for x in record.operands:
            if is_plain(x) and not _is_copied(x, record):
                return "an op on a plain array"
        if current_filters() is not self._filters:
            return "an op under other warning filters"
        return "an op that may raise" if may_raise(errstate, site) else None

    def _defer(
        self,
        eager: EagerDeferrer,
        record: OpRecord,
        result: Handle | None,
        site: Site,
        errstate: Any,
        reason: str | None,
    ) -> None:
        inputs = [self._as_tensor(x, record) for x in record.inputs]
        outs = [self._as_tensor(x, record) for x in record.outs]
        self._reason = reason or f"a batch of {MAX_OPS} ops"
        try:
            eager.defer(OpRecord(record.op, inputs, record.params, outs), result, site, errstate)
            if reason is not None:
                eager.run_for_last_op()
        finally:
            self._reason = None
        if reason is not None:
            self._report(site)

    def _as_tensor(self, operand: Any, record: OpRecord) -> Any:
        if not isinstance(operand, np.ndarray):
            return operand
        if not _is_copied(operand, record):
            return self.borrow(operand)
        self.settle(operand, to_write=False)
        return self.own(operand.copy("K"))

    def _run_batch(self, draft: Draft) -> None:
        outcome = run_program(self.scheduler, draft.entries)
        self._alerts += outcome.alerts
        self.journal.passes += len(outcome.passes)
        if self._reason == _RETURN:
            self.journal.waited_on_return = True
        elif self.thread == get_ident():
            self.journal.here().waits[self._reason or "a value"] += 1

    def _report(self, current: Site | None = None) -> None:
        """Earlier ops' alerts wait for the filters they were issued under, and never raise."""
        for _ in range(len(self._alerts)):
            alert = self._alerts.popleft()
            if alert.site is current:
                alert.report()
            elif current_filters() is self._filters or self._reason == _RETURN:
                _warn_only(alert)
            else:
                self._alerts.append(alert)


def _warn_only(alert: Alert) -> None:
    with suppress(RuntimeWarning, FloatingPointError):
        alert.report()


def _is_copied(operand: Any, record: OpRecord) -> bool:
    """A small plain input is, so that the op can wait for its turn."""
    return (
        isinstance(operand, np.ndarray)
        and operand.nbytes <= SMALL_BYTES
        and not any(operand is out for out in record.outs)
    )
