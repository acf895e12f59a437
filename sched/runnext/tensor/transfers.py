"""Starting work on a device, and bringing a storage's bytes to where they are needed."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any, cast

import numpy as np

from runnext.core.costs import Cost
from runnext.core.future import Future
from runnext.core.scheduler import Scheduler
from runnext.core.task import RankedTask, Task
from runnext.memory.history import Work
from runnext.memory.storage import Replica, Storage
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.event import Event

_SECONDS_PER_BYTE = 1e-10

_ranks = count(1)


def prepare(
    scheduler: Scheduler,
    name: str,
    start: Callable[[], Event | None],
    device: Device,
    cost: Cost,
    needs: list[Future[Any]],
    follows: Iterable[Future[Any]] = (),
) -> Work:
    """Tasks that call `start` after `needs` have succeeded and `follows` have ended."""
    launched: Task[Any] = RankedTask(scheduler, start, (), None, cost)
    launched._rank = next(_ranks)
    launched._name = name
    launched._depend_on((*needs, *follows), len(needs))
    if device is HOST:
        return Work(launched, launched, device)
    done: Task[Any] = Task(scheduler, _completion, (launched, start), None, Cost(0.0))
    done._name = f"{name} on {device.name}"
    done._depend_on((launched,), 1)
    return Work(launched, done, device)


def submit(scheduler: Scheduler, work: Work) -> None:
    # Tensors outlive their executor, and a value on a device must still be able to come home.
    scheduler.submit(cast("Task[Any]", work.launched), True)
    if work.done is not work.launched:
        scheduler.submit(cast("Task[Any]", work.done), True)


def replica_for(
    scheduler: Scheduler, storage: Storage, device: Device, needs: list[Future[Any]]
) -> Replica:
    """The storage's replica on `device`, sent for if need be. Adds what to wait for to `needs`."""
    replica = storage.replica_on(device) or _transfer(scheduler, storage, device)
    if writes := storage.history.writes:
        for work in writes.copy():
            needs.append(work.seen_from(device))
    if (arrival := replica.arrival) is not None:
        needs.append(arrival.done if device is HOST else arrival.launched)
    return replica


def _transfer(scheduler: Scheduler, storage: Storage, device: Device) -> Replica:
    needs: list[Future[Any]] = []
    replica = Replica(version=storage.history.version)
    nbytes = 0 if storage.layout is None else storage.layout.nbytes
    if device is HOST:
        remote = next(iter(storage.replicas))
        source = replica_for(scheduler, storage, remote, needs)
        name, start = "receive", partial(_receive, remote, source, replica, nbytes)
    else:
        remote = device
        source = replica_for(scheduler, storage, HOST, needs)
        name, start = "send", partial(_send, remote, source, replica)
    work = prepare(scheduler, name, start, remote, Cost(nbytes * _SECONDS_PER_BYTE), needs)
    submit(scheduler, work)
    storage.history.add_read(work)
    replica.arrival = work
    storage.replicas[device] = replica
    return replica


def _send(device: Device, source: Replica, target: Replica) -> Event:
    target.buffer, event = device.send(source.buffer.ravel("K").view(np.uint8).data)
    return event


def _receive(device: Device, source: Replica, target: Replica, nbytes: int) -> Event:
    target.buffer = np.empty(nbytes, np.uint8)
    return device.receive(source.buffer, target.buffer.data)


async def _completion(event: Event, inputs: object) -> None:
    """Holds `inputs` until the device has finished with them."""
    await event
