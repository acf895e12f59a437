"""Reading a tensor's value on the host: at once, as a task's argument, or with `await`.

A read waits for the storage's unfinished writes, and for its transfer if it is on a device. That
wait starts the graph that holds those writes, if it is still open. An export hands out memory that
the caller may write, so it also waits for the unfinished readers.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from runnext.core.lowlevel import DONE, Dependency, Failure, Future, Scheduler, WhenAll, current
from runnext.memory.domains import domain_of
from runnext.memory.history import AccessHistory, Work
from runnext.memory.layout import Array
from runnext.memory.ndarrays import hand_out
from runnext.memory.ordering import ReleaseToken, declared_conflicts
from runnext.memory.storage import Replica, Storage
from runnext.tensor.autograd_hooks import LISTENERS, is_held, note_export, note_number, note_read
from runnext.tensor.impl import TensorImpl
from runnext.tensor.runtime.transfers import replica_for, replica_to_read
from runnext_devices.cpu import HOST
from runnext_devices.sync.awaiting import until_done
from runnext_devices.sync.event import Event

_BUSY = 8  # with more accesses than this listed, some are taken to be unfinished


def settled_replica(storage: Storage) -> Replica | None:
    """Its replica on the host, if a reader would have nothing to wait for."""
    replica, writes = storage.replicas.get(HOST), storage.history.writes
    if replica is None or (writes and not _all_succeeded(writes)):
        return None
    return replica if replica.arrival is None or _all_succeeded({replica.arrival: None}) else None


def has_no_readers(storage: Storage) -> bool:
    """Whether a writer would have no reader to wait for."""
    return not (reads := storage.history.reads) or _all_succeeded(reads)


def _all_succeeded(listing: dict[Work, None]) -> bool:
    """Work stays listed for a moment after it is done, so a short list is looked through."""
    if len(listing) > _BUSY:
        return False
    for work in [*listing]:  # noqa: SIM110 (a generator would double the cost)
        if not work.done._done or work.done._exception is not None:
            return False
    return True


def host_replica(tensor: TensorImpl, needs: list[Future[Any]]) -> Replica:
    """Its replica on the host, fetched if need be. Adds what to wait for to `needs`."""
    return replica_for(tensor._dispatcher.scheduler, tensor._storage, HOST, needs)


def value_in(tensor: TensorImpl, block: Array) -> Any:
    """The tensor as NumPy would have it: an array over `block`, or a scalar."""
    return (tensor._layout or tensor._final_layout()).value(block)


def read_in_place(tensor: TensorImpl) -> Any:
    """Wait for the value, for a read that ends before the caller goes on."""
    return _wait_for_value(tensor, host_replica)


def read(tensor: TensorImpl) -> Any:
    """Like `read_in_place`, but it may return a copy: a small view on a device comes by itself."""
    if LISTENERS:
        note_read(tensor)
    return _wait_for_value(tensor, replica_to_read)


def _wait_for_value(
    tensor: TensorImpl, find: Callable[[TensorImpl, list[Future[Any]]], Replica]
) -> Any:
    if (recorder := tensor._dispatcher.recorder) is not None:
        recorder.forgone = (
            0.0  # a read ends a graph, so the ops before it could not have joined one
        )
    needs: list[Future[Any]] = []
    replica = find(tensor, needs)
    for future in needs:
        future.result()
    return value_in(tensor, replica.buffer)


def number_in(tensor: TensorImpl) -> Any:
    """For `float` and `complex`, which a gradient tape has to hear of."""
    note_number(tensor)
    return read(tensor)


def export(tensor: TensorImpl) -> Any:
    """Wait for the value and for its readers, and return memory that the caller may write."""
    value = read(tensor) if tensor._layout and tensor._layout.scalar else read_in_place(tensor)
    layout, storage = tensor._final_layout(), tensor._storage
    if layout.scalar:
        return value
    if LISTENERS and is_held(tensor):  # a tape would not see a write
        note_read(tensor)
        layout = layout._replace(writeable=False)
    wait_for_readers(storage.history)
    return hand_out(storage, host_replica(tensor, []).buffer, layout)


def convert(tensor: TensorImpl, dtype: DTypeLike | None, copy: bool | None) -> Any:
    """For `__array__`."""
    note_export(tensor, "converted to a NumPy array")
    if copy or (dtype is not None and np.dtype(dtype) != tensor._final_layout().dtype):
        return np.array(read(tensor), dtype, copy=copy)
    return np.asarray(export(tensor), copy=copy)


def synchronize_array(scheduler: Scheduler, array: Array, *, to_write: bool) -> None:
    """Wait for the tasks that declared this array's memory, and for ops on tensors over it."""
    domain = domain_of(array)
    for tokens in declared_conflicts(scheduler, domain, array, to_write=to_write):
        for token in tokens:
            token.result()
    for history in domain.addresses.histories_of(array):
        for work in [*history.writes]:
            work.done.result()
        if to_write:
            wait_for_readers(history)
            history.version += 1


def wait_for_readers(history: AccessHistory) -> None:
    for reader in _other_readers(history):
        if not reader._done:
            reader._wait(None)


def until_exportable(tensor: TensorImpl) -> Generator[Any, None, None]:
    """For `await`: return once `export` would not wait."""
    needs: list[Future[Any]] = [DONE]  # under trio, even a finished await is a checkpoint
    while True:  # other coroutines may issue ops on it meanwhile
        host_replica(tensor, needs)
        layout = tensor._layout_now()
        if layout is None or not layout.scalar:
            needs += _other_readers(tensor._storage.history)
        if not (needs := [future for future in needs if future is DONE or not future._done]):
            return
        for future in needs:
            yield from until_done(future)
        needs = []


def unfinished(tensor: TensorImpl) -> list[Future[Any]]:
    """The writes issued so far, and the transfer to the tensor's device if there is one."""
    storage, device = tensor._storage, tensor._device
    pending = [work.done for work in [*storage.history.writes]]
    replica = storage.replica_on(device) or tensor._view_copy or storage.replicas.get(device)
    if replica is not None and replica.arrival is not None:
        pending.append(replica.arrival.done)
    return pending


def completion_event(tensor: TensorImpl) -> Event:
    """For `Tensor.event`: it settles when all that is `unfinished` now has ended."""
    scheduler, pending = tensor._dispatcher.scheduler, unfinished(tensor)
    event = _WritesEvent(_platform=scheduler.platform)
    source = WhenAll(scheduler, "(writes)", pending) if len(pending) > 1 else (*pending, DONE)[0]
    source._subscribe(partial(event.settle_as, source))
    return event


class _WritesEvent(Event):
    """Its error counts as read only once someone asks the event for it."""

    __slots__ = ("_failure",)

    def settle_as(self, source: Future[Any]) -> None:
        if source._exception is None or source.cancelled():
            self.settle(source._error())
        else:
            self._failure: Failure = source._result
            self.settle(source._exception)

    def _error(self) -> BaseException | None:
        if hasattr(self, "_failure"):
            self._failure.is_read = True
        return super()._error()


class TaskArgument(Dependency):
    """A tensor as it is when a task is submitted. Later writes wait for that task."""

    __slots__ = ("is_copy", "reader", "replica", "tensor")

    def __init__(self, tensor: TensorImpl, reader: Future[Any], inputs: list[Future[Any]]) -> None:
        note_export(tensor, "passed to a task")
        inputs.append(DONE)  # a task with no inputs would not look for deferred arguments
        self.tensor = tensor
        self.reader = reader
        self.replica = replica_to_read(tensor, inputs)
        self.is_copy = self.replica is not tensor._storage.replicas.get(HOST)
        tensor._storage.history.add_read(Work(reader, reader, HOST))

    def _value(self) -> Any:
        layout, block = self.tensor._final_layout(), self.replica.buffer
        if layout.scalar:
            return value_in(self.tensor, block)
        if self.is_copy:
            part = layout.view(block)
            part.flags.writeable = False
            return part
        # It is ordered as a reader, so a write would land out of turn.
        return hand_out(self.tensor._storage, block, layout._replace(writeable=False), self.reader)


def _other_readers(history: AccessHistory) -> list[Future[Any]]:
    """A task that was given a tensor and also closes over it must not wait for itself."""
    runner = current.runner
    readers = [work.done for work in [*history.reads]]
    if runner is None:
        return readers
    own = {runner.task, *runner.callers}
    return [x for x in readers if (x.task if isinstance(x, ReleaseToken) else x) not in own]
