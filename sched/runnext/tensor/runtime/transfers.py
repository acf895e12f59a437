"""Bringing a tensor's bytes to the device that needs them.

A whole storage moves once, and stays there as a replica until the next write elsewhere. A view that
is at most half of its storage may move by itself: to a device as a dense *view copy*, or to the
host for a single read. Each transfer is recorded as a reader, so later writes wait for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from runnext.core.lowlevel import Future, Scheduler
from runnext.memory import views
from runnext.memory.history import AccessHistory
from runnext.memory.layout import Layout, axis_order
from runnext.memory.ordering import condense_writes
from runnext.memory.storage import Replica, Storage, ViewCopies
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.impl import TensorImpl
from runnext.tensor.runtime.device_work import Transfer
from runnext.tensor.runtime.op_tasks import start_on
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.host_arrays import as_words
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.event import Event

_MANY_WRITES = 32  # only declared ones pile up
_KEPT_SHARE = 1 / 64  # of a device's memory, for a view copy that no tensor holds
_ROUND_TRIP_BYTES = 1 << 18  # would cross in the time that any receive takes


def replica_for(
    scheduler: Scheduler, storage: Storage, device: Device, needs: list[Future[Any]]
) -> Replica:
    """The storage's replica on `device`. Starts a transfer if need be, and does not wait.

    Adds to `needs` the futures that a reader has to wait for.
    """
    if RECORDINGS and (recording := recording_here()):
        recording.refuse(
            "asks for a tensor's value, as `if`, `float`, `print`, `np.array`, a task or a "
            "NumPy array that it is assigned to does; return the tensor, choose with `np.where`, "
            "join with `np.stack`, or assign into `np.zeros_like(t)`"
        )
    replica = storage.replica_on(device) or _transfer(scheduler, storage, device)
    _wait_for(scheduler, storage, replica, device, needs)
    return replica


def replica_to_read(tensor: TensorImpl, needs: list[Future[Any]]) -> Replica:
    """A host replica in which at least this tensor's elements are right, in their usual places.

    For a small view of data on a device, it has only those, and the storage does not keep it.
    """
    scheduler, storage, layout = tensor._dispatcher.scheduler, tensor._storage, tensor._layout
    if layout is None or HOST in storage.replicas or not _is_received_in_part(storage, layout):
        return replica_for(scheduler, storage, HOST, needs)
    storage.read_in_parts += max(layout.nbytes, _ROUND_TRIP_BYTES)
    replica = _receive(scheduler, storage, layout)
    _wait_for(scheduler, storage, replica, HOST, needs)
    return replica


def _is_received_in_part(storage: Storage, layout: Layout) -> bool:
    """Whether to fetch only this view. Once parts have cost as much as the whole, that comes."""
    whole = storage.nbytes()
    is_small = 2 * layout.nbytes <= whole and storage.read_in_parts < whole
    return is_small and isinstance(_holder(storage), StreamDevice)


def _wait_for(
    scheduler: Scheduler,
    storage: Storage,
    replica: Replica,
    device: Device,
    needs: list[Future[Any]],
) -> None:
    if writes := storage.history.writes:
        if len(writes) > _MANY_WRITES:
            condense_writes(scheduler, storage.history)
        for work in [*writes]:
            needs.append(work.seen_from(device))
    if (arrival := replica.arrival) is not None:
        needs.append(arrival.done if device is HOST else arrival.launched)


def producers(histories: list[AccessHistory], replicas: list[Replica]) -> list[Future[Any]]:
    """What a stream waits for before it reads them. The host waits only for their launch."""
    writes = [work.done for history in histories for work in [*history.writes]]
    return writes + [x.arrival.done for x in replicas if x.arrival is not None]


def operand_on(
    device: Device, tensor: TensorImpl, needs: list[Future[Any]]
) -> tuple[Replica, Layout]:
    """Where a reader on `device` finds the tensor, whose layout must be known."""
    storage, layout = tensor._storage, tensor._final_layout()
    if needs_view_copy(tensor, device):
        return _send_view_copy(device, tensor, layout, needs)
    return replica_for(tensor._dispatcher.scheduler, storage, device, needs), layout


def needs_view_copy(tensor: TensorImpl, device: Device) -> bool:
    """Whether the tensor is a small view of host data that is not on `device` as a whole."""
    storage, layout = tensor._storage, tensor._layout
    return (
        layout is not None
        and HOST in storage.replicas
        and storage.replica_on(device) is None
        and 2 * layout.nbytes <= storage.nbytes() != 0
    )


def bytes_to_move(tensor: TensorImpl, device: Device) -> int:
    storage, layout = tensor._storage, tensor._final_layout()
    if storage.replica_on(device) is not None:
        return 0
    if device is HOST or not needs_view_copy(tensor, device):
        return storage.nbytes()
    key = device, _in_memory_order(layout)
    return 0 if storage.view_copies and storage.view_copies.find(key, storage) else layout.nbytes


def send_ahead(tensor: TensorImpl) -> None:
    """Start bringing a tensor to its own device, unless it is too large ever to be there whole."""
    storage, device = tensor._storage, tensor._device
    if RECORDINGS and recording_here():
        return
    if storage.is_exposed():  # the copy could go stale with no write that we see
        return
    if device is not HOST and needs_view_copy(tensor, device):
        operand_on(device, tensor, [])
    elif storage.nbytes() <= device._capacity():
        replica_for(tensor._dispatcher.scheduler, storage, device, [])


def _send_view_copy(
    device: Device, tensor: TensorImpl, layout: Layout, needs: list[Future[Any]]
) -> tuple[Replica, Layout]:
    storage, part = tensor._storage, _in_memory_order(layout)
    view_copies = storage.view_copies = storage.view_copies or ViewCopies()
    replica = view_copies.find((device, part), storage)
    if replica is None:
        replica = _send(tensor._dispatcher.scheduler, storage, device, part)
        view_copies.by_place[device, part] = replica
        if tensor._device is not device and layout.nbytes <= device._capacity() * _KEPT_SHARE:
            view_copies.recent.append(replica)  # as in a loop over `x @ weights[0]`
    tensor._view_copy = replica
    assert replica.arrival is not None
    needs.append(replica.arrival.launched)
    dense = Layout.dense(layout.shape, layout.dtype, axis_order(layout.strides))
    return replica, dense._replace(scalar=layout.scalar)


def _in_memory_order(layout: Layout) -> Layout:
    """The same for a view and its transposes."""
    ordered = views.permute(layout, tuple(axis_order(layout.strides)))
    return ordered._replace(writeable=False, scalar=False)


def _transfer(scheduler: Scheduler, storage: Storage, device: Device) -> Replica:
    if device is HOST:
        replica = _receive(scheduler, storage)
    elif (
        HOST not in storage.replicas
        and isinstance(device, StreamDevice)
        and isinstance(home := _holder(storage), StreamDevice)
        and device._reaches(home)
    ):
        replica = _send_across(scheduler, storage, home, device)
    else:
        replica = _send(scheduler, storage, device)
    storage.replicas[device] = replica
    return replica


def _holder(storage: Storage) -> Device:
    """Where to fetch data that the host lacks: from its last writer, unless that has failed."""
    writer, *others = [*storage.replicas]
    if writer._is_retired:
        for device in others:
            if device is not HOST and not device._is_retired and storage.replica_on(device):
                return device
    return writer


def _send(
    scheduler: Scheduler, storage: Storage, device: Device, part: Layout | None = None
) -> Replica:
    needs: list[Future[Any]] = []
    source = replica_for(scheduler, storage, HOST, needs)
    start = partial(_start_send, device, source, part)
    nbytes = storage.nbytes() if part is None else part.nbytes
    return _issue_send(scheduler, storage, device, start, nbytes, needs)


def _send_across(
    scheduler: Scheduler, storage: Storage, home: StreamDevice, device: StreamDevice
) -> Replica:
    """A copy between two GPUs. It starts once the data exists, so a slow one holds up no other."""
    source = replica_for(scheduler, storage, home, [])
    needs = producers([storage.history], [source])

    def start(target: Replica) -> tuple[Event, Event]:
        target.buffer, arrived, released = device._peer_send(home, source.buffer)
        return arrived, released

    return _issue_send(scheduler, storage, device, start, storage.nbytes(), needs)


def _issue_send(
    scheduler: Scheduler,
    storage: Storage,
    device: Device,
    start: Callable[[Replica], tuple[Event, Event]],
    nbytes: int,
    needs: list[Future[Any]],
) -> Replica:
    replica = Replica(version=storage.history.version)
    follow = None
    if (tracer := scheduler.tracer) is not None:
        follow = tracer.issue(f"{device} upload", "send", nbytes, needs)
    fill = partial(start, replica)
    replica.arrival, staged = start_on(
        device, scheduler, "send", fill, needs, events=2, kind=Transfer
    )
    if follow is not None:
        follow(replica.arrival.done)
    storage.history.add_read(staged)
    return replica


def _start_send(
    device: Device, source: Replica, part: Layout | None, target: Replica
) -> tuple[Event, Event]:
    array = source.buffer.ravel("K") if part is None else part.view(source.buffer)
    target.buffer, arrived, released = device.send(as_words(array))
    return arrived, released


def _receive(scheduler: Scheduler, storage: Storage, part: Layout | None = None) -> Replica:
    needs: list[Future[Any]] = []
    device = _holder(storage)
    source = replica_for(scheduler, storage, device, needs)
    replica = Replica(version=storage.history.version)
    start = partial(_start_receive, device, storage, source, part, replica)
    follow = None
    if (tracer := scheduler.tracer) is not None:
        inputs = producers([storage.history], [source])
        nbytes = storage.nbytes() if part is None else part.nbytes
        follow = tracer.issue(f"{device} download", "receive", nbytes, inputs)
    (replica.arrival,) = start_on(device, scheduler, "receive", start, needs, kind=Transfer)
    if follow is not None:
        follow(replica.arrival.done)
    storage.history.add_read(replica.arrival)
    return replica


def _start_receive(
    device: Device, storage: Storage, source: Replica, part: Layout | None, target: Replica
) -> tuple[Event]:
    assert storage.layout is not None
    target.buffer = np.empty(storage.layout.nbytes, np.uint8)
    if part is None:
        return (device.receive(source.buffer, target.buffer.data),)
    # Pages that are never touched take no memory, and the view keeps the strides that NumPy's has.
    assert isinstance(device, StreamDevice)
    return (device._receive_part(source.buffer, part.view(target.buffer), part.offset),)
