"""Adding an op to a batch, in its place in the order of reads and writes."""

from collections.abc import Mapping
from functools import partial
from threading import get_ident
from typing import Any

from runnext.core.scheduler import Scheduler
from runnext.core.scope import scope_for_op
from runnext.memory.history import Work
from runnext.tensor import ops, pacing
from runnext.tensor.deferred import MAX_OPS, Awaited, OpenTasks, merge
from runnext.tensor.fusion.batch import Batch
from runnext.tensor.fusion.draft import Draft
from runnext.tensor.fusion.eligibility import can_fuse, forms_of, may_drop_imaginary
from runnext.tensor.fusion.program import run_program
from runnext.tensor.fusion.tiling import is_large, is_worth_a_pass
from runnext.tensor.handle import Handle
from runnext.tensor.hazards import Hazards
from runnext.tensor.plans import Plan
from runnext.tensor.record import OpRecord
from runnext.tensor.sites import Site
from runnext.tensor.spec import is_known
from runnext_devices.cpu import HOST


class Deferrer:
    _is_worth_a_pass = staticmethod(is_worth_a_pass)

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._tasks: OpenTasks[Batch] = OpenTasks()
        self.open = self._tasks.by_thread

    def is_worthwhile(self, record: OpRecord, plan: Plan) -> bool:
        """A small op is deferred only so as not to force a batch that it has to follow."""
        if not record.op.pattern or (forms := forms_of(record.operands)) is None:
            return False
        is_reduction = record.op.pattern == ops.REDUCTION
        shape: Any = getattr(forms[0], "shape", ()) if is_reduction else plan.shape
        if not is_known(shape):  # an operand's producer has ended since the plan was made
            return False
        rounds_otherwise = is_reduction and is_large(shape)  # in a batch than out of one
        if not self._is_worth_a_pass(shape) and (
            rounds_otherwise or not self._follows_open_batch(record)
        ):
            return False
        if may_drop_imaginary(record, forms):
            return False
        results = plan.results(record)  # which raises the op's errors of type
        return can_fuse(record, forms, forms[-1] if record.outs else results[0])

    def defer(
        self, record: OpRecord, result: Handle | None, site: Site, errstate: Mapping[str, str]
    ) -> None:
        """`record` holds tensors and scalars only. `result` is its new tensor, unless it writes."""
        batch = self.open.get(get_ident())
        while True:
            hazards = Hazards(self.scheduler, record, HOST, () if result is None else (result,))
            awaited: Awaited = {}
            merge(awaited, [(future, False) for future in hazards.follows])
            merge(awaited, [(future, True) for future in hazards.needs])
            batch = self._batch_for(batch, awaited)
            add = partial(_add, record, result, site, errstate, hazards)
            if batch.extend(awaited, add):
                break
            batch = None
        if (draft := batch.draft) is not None and len(draft.entries) >= MAX_OPS:
            self.flush()
        else:
            self._hold(batch, record)

    def flush(self) -> None:
        """Set this thread's batch going."""
        if self.open and (batch := self.open.get(get_ident())) is not None:
            self._release(batch)
            self.open.pop(get_ident(), None)

    def _follows_open_batch(self, record: OpRecord) -> bool:
        batch = self.open.get(get_ident()) if self.open else None
        if batch is None or (work := batch.work) is None:
            return False
        return any(
            work in x._storage.history.writes for x in record.operands if isinstance(x, Handle)
        ) or any(work in x._storage.history.reads for x in record.outs if isinstance(x, Handle))

    def _batch_for(self, batch: Batch | None, awaited: Awaited) -> Batch:
        """The open one, if neither it nor the op would wait or fail for the other's sake.

        Other batches do not count, as they end unless their own outsiders hold them up. They are
        started here, so that two open ones never wait for each other. Takes `batch` from `awaited`.
        """
        scope = scope_for_op(self.scheduler) if self.scheduler.scopes else None
        outsiders: Awaited = {}
        for future, is_needed in awaited.items():
            if not isinstance(future, Batch):
                merge(outsiders, [(future, is_needed)])
                continue
            if future is not batch:
                future.start()
            if future.scope is scope and future._scheduler is self.scheduler and not future._done:
                merge(outsiders, [(x, y and is_needed) for x, y in future.outsiders.items()])
            else:
                merge(outsiders, [(future, is_needed)])
        if batch is not None and batch.draft is not None and batch.scope is scope:
            theirs: Awaited = {}
            merge(theirs, batch.outsiders.items())
            if theirs == outsiders and not batch._done:
                awaited.pop(batch, None)
                return batch
        self.flush()
        batch = Batch(self.scheduler, partial(_run, self.scheduler), scope, outsiders)
        self._tasks.add(batch)
        return batch

    def _hold(self, batch: Batch, record: OpRecord) -> None:
        batch.start_if_closed()
        if record.outs and record.outs[0]._storage.borrowed is not None:
            batch.must_run_by_exit()

    def _release(self, batch: Batch) -> None:
        if batch.draft is not None:
            batch.start()
            pacing.keep_pace(self.scheduler, pacing.BATCH_WINDOW.get())


def _add(
    record: OpRecord,
    result: Handle | None,
    site: Site,
    errstate: Mapping[str, str],
    hazards: Hazards,
    draft: Draft,
    work: Work,
) -> None:
    """The entry comes last, so that after Ctrl-C an op either runs in its turn or not at all."""
    hazards.enter(work)
    draft.add(record, result, site, errstate)


def _run(scheduler: Scheduler, draft: Draft) -> None:
    for alert in run_program(scheduler, draft.entries).alerts:
        alert.report()
