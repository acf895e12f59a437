"""A call with `device=`: the executor launches its ops, and waits for those that check values."""

from typing import Any

import numpy as np

from runnext.core.future import Future
from runnext.decorator.authors import Authors
from runnext.decorator.dispatcher import CallDispatcher
from runnext.decorator.face import CallTensor
from runnext.decorator.journal import LAUNCHED
from runnext.decorator.worth import worth_of
from runnext.memory.layout import Array, Layout
from runnext.tensor import access
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.fusion.alerts import current_filters, may_raise
from runnext.tensor.fusion.eligibility import can_fuse, forms_of, may_drop_imaginary
from runnext.tensor.plans import Plan
from runnext.tensor.record import NO_ROW, OpRecord
from runnext.tensor.rows.indexing import trial_of
from runnext_devices.cpu import HOST
from runnext_devices.device import Device

_IN_FLIGHT = 256


class PlacingDispatcher(CallDispatcher):
    def __init__(self, parent: Dispatcher, authors: Authors, min_size: int) -> None:
        super().__init__(parent, authors, min_size)
        self._parent = parent
        self._filters = current_filters()
        self._begun: dict[Future[Any], None] = {}  # oldest first; those that failed stay

    def borrow(self, array: Array, device: Device = HOST) -> Any:
        self._parent.note_shared(array)
        return super().borrow(array, device)

    def finish(self) -> None:
        self.journal.waited_on_return = bool(self._begun)
        for future in self._begun:
            if not future._done:
                future._wait(None)
        super().finish()
        for future in self._begun:
            future.result()

    def close(self) -> None:
        super().close()
        self._begun = {}

    def _take(self, record: OpRecord) -> Any:
        spot = self.journal.here()
        errstate: Any = np.geterr()
        if any(isinstance(x, np.ndarray) for x in record.outs) or may_raise(errstate, spot.site):
            return NO_ROW
        try:
            plan = self._planner.plan(record)
            if not _can_launch(record, plan):
                return NO_ROW
        except Exception:
            return NO_ROW  # NumPy raises it in its own words
        inputs = list(map(self._copied, record.inputs))
        if record.op.checks_values:
            spot.waits["a check of the index"] += 1
        made = self._launch(OpRecord(record.op, inputs, record.params, record.outs))
        spot.ops[LAUNCHED, record.op.name] += 1
        self.journal.weigh(worth_of(record, made))
        self._track(access.unfinished(made))
        if record.outs:
            return made
        if not made._final_layout().scalar and current_filters() is self._filters:
            return CallTensor(self, made._storage, made._device, made._final_layout())
        spot.waits["a value"] += 1
        return self.adopt(access.peek(made), made._device)

    def _launch(self, record: OpRecord) -> Any:
        """An op that can fail on its values does so here, on its own line."""
        if not record.op.checks_values:
            return self._parent.dispatch(record)
        # A write that failed would spoil its target, which the function may go on to use.
        checked = self._parent.dispatch(trial_of(record) if record.outs else record)
        for future in access.unfinished(checked):
            future.result()
        return self._parent.dispatch(record) if record.outs else checked

    def _copied(self, operand: Any) -> Any:
        if not isinstance(operand, np.ndarray):
            return operand
        self.settle(operand, to_write=False)
        return self.own(operand.copy("K"))

    def _track(self, futures: list[Future[Any]]) -> None:
        self._begun.update(dict.fromkeys(futures))
        while len(self._begun) > _IN_FLIGHT:
            oldest = next(iter(self._begun))
            oldest.result()
            del self._begun[oldest]


def _can_launch(record: OpRecord, plan: Plan) -> bool:
    if (forms := forms_of(record.operands)) is None or record.op.outputs != 1:
        return False
    if may_drop_imaginary(record, forms):
        return False
    results = plan.results(record)
    result = forms[-1] if record.outs else results[0]
    if record.op.pattern:
        return can_fuse(record, forms, result)
    return record.op.on_devices and isinstance(result, Layout)
