"""Running an op on the thread that issues it.

Such an op ends before the thread issues its next one, so no history lists it. If it fails, its
results are poisoned: the error is raised when they are read, just as for a scheduled op.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from runnext import ops
from runnext.core.lowlevel import (
    Future,
    Scheduler,
    WatchedFailure,
    scope_for_op,
    settled,
)
from runnext.memory.history import Work
from runnext.memory.storage import Storage
from runnext.tensor import access
from runnext.tensor.bound_op import BoundOp, note_origin
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.host.single_op import run_on_host
from runnext.tensor.impl import TensorImpl
from runnext.tensor.meta import OpMeta
from runnext.tensor.readiness import is_plain
from runnext_devices.cpu import HOST

if TYPE_CHECKING:
    from runnext.tensor.dispatch import Dispatcher


def wait_and_run(dispatcher: "Dispatcher", bound: BoundOp, meta: OpMeta) -> list[Any]:
    """Wait for all that the op depends on, and then run it. Returns its new tensors."""
    needs: list[Future[Any]] = []
    replicas = [
        access.host_replica(x, needs) if isinstance(x, TensorImpl) else x for x in bound.operands
    ]
    for future in needs:
        if not future._done:
            future._wait(None)
        if future._exception is not None:
            return _fail(dispatcher, bound, meta, future)
    for out in bound.outs:
        if isinstance(out, TensorImpl):
            access.wait_for_readers(out._storage.history)
    values = [
        access.value_in(x, replica.buffer) if isinstance(x, TensorImpl) else x
        for x, replica in zip(bound.operands, replicas, strict=True)
    ]
    return run(dispatcher, bound, meta, values, True)


def run(
    dispatcher: "Dispatcher", bound: BoundOp, meta: OpMeta, values: list[Any], touches_plain: bool
) -> list[Any]:
    """`values` are the operands as NumPy would have them. Returns the op's new tensors."""
    scheduler, count = dispatcher.scheduler, len(bound.inputs)
    if touches_plain:
        for index, operand in enumerate(bound.operands):
            if isinstance(operand, np.ndarray):
                dispatcher.synchronize(operand, to_write=index >= count)
    for out in bound.outs:
        if isinstance(out, TensorImpl):
            out._storage.note_write(HOST, out._storage.replicas[HOST])
    try:
        if (tracer := scheduler.tracer) is None:
            results = run_on_host(scheduler, bound, values)
        else:
            results = tracer.call_op(
                bound.op.name, meta.seconds, run_on_host, scheduler, bound, values
            )
    except Exception as error:
        if any(map(is_plain, bound.outs)):
            raise
        failure = error.with_traceback(None)  # our own frames, which will hold its tensors
    else:
        return list(map(dispatcher.own, results))
    meta.results(bound)  # which raises an error of type here and now
    return _fail(dispatcher, bound, meta, failed_op(failure, bound.op))


def _fail(dispatcher: "Dispatcher", bound: BoundOp, meta: OpMeta, failed: Future[Any]) -> list[Any]:
    """Poison the op's results. A plain array cannot carry an error, so a write to one raises."""
    if any(map(is_plain, bound.outs)):
        failed.result()
    results = [dispatcher.pending(known, HOST) for known in meta.results(bound)]
    poison(dispatcher.scheduler, [x._storage for x in (*bound.outs, *results)], failed)
    return results


def poison(scheduler: Scheduler, storages: list[Storage], failed: Future[Any]) -> None:
    """Make every later read of these storages raise the error of `failed`."""
    if (scope := scope_for_op(scheduler)) is not None:
        scope.watch(failed)
    for storage in storages:
        storage.history.add_write(Work(failed, failed, HOST))


def failed_op(error: BaseException, op: ops.Op) -> Future[Any]:
    """A future that has failed with an op's error, which is logged if nobody reads it."""
    note_origin(error, op.name, CallSite(user_frame(2)).place)
    failed = settled(error)
    failed._result = WatchedFailure(error, op.name)
    return failed
