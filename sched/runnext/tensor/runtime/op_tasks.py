"""Starting work on a device once what it needs is there."""

from collections.abc import Callable, Sequence
from typing import Any

from runnext.core.lowlevel import DONE, Cost, Future, InternalTask, Scheduler, Scope
from runnext.memory.history import Work
from runnext.tensor.runtime.device_work import DeviceOp, Transfer
from runnext_devices.device import Device
from runnext_devices.sync.event import Event

LAUNCH_COST = Cost(0.0, may_use_blas=False)


def start_on(
    device: Device,
    scheduler: Scheduler,
    name: str,
    start: Callable[[], Sequence[Event]],
    needs: list[Future[Any]],
    follows: Sequence[Future[Any]] = (),
    events: int = 1,
    scope: Scope | None = None,
    kind: type[Transfer] = DeviceOp,
) -> list[Work]:
    """Call `start` once `needs` have succeeded and `follows` have ended.

    Returns a `Work` for each of the `events` that `start` returns. With nothing to wait for,
    `start` is called on this thread, since every worker may be busy.
    """
    launched: Future[Any] = DONE
    for future in (DONE, *needs, *follows):
        if not future._done and (start_deferred := scheduler.deferred.get(future)):
            start_deferred()
        if not future._done or future._exception is not None or (scope and scope.cancelled):
            launched = task = InternalTask(scheduler, name, start, LAUNCH_COST, needs, follows)
            scheduler.submit_op(task, scope)
            break
    else:
        try:
            started = start()
        except Exception as error:
            launched = kind(scheduler, name)
            launched._record(None, error)
    work = []
    for index in range(events):
        done = kind(scheduler, name)
        if launched is DONE:
            done.follow(started[index])
        else:
            done.follow_result(launched, index)
        if scope is not None:
            scope.watch(done)
        work.append(Work(launched, done, device))
    return work
