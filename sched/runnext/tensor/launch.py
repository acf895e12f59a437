"""An op as a task: ordered after earlier accesses, and launched on its device by a worker."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from runnext.core.costs import Cost
from runnext.core.future import Future
from runnext.core.scheduler import Scheduler
from runnext.memory.history import Work, enter
from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Replica
from runnext.tensor import transfers
from runnext.tensor.access import value_in
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord, note_origin, run_kernel, source_line
from runnext.tensor.spec import check_against
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.event import Event


def schedule(
    scheduler: Scheduler, record: OpRecord, device: Device, cost: Cost, new: Sequence[Handle]
) -> None:
    """`record` holds tensors and scalars only. `new` are its results, unless it has `outs`."""
    needs: list[Future[Any]] = []
    follows: list[Future[Any]] = []
    superseded: list[Work] = []
    written = [tensor._storage.history for tensor in record.outs or new]
    if record.outs:
        # Readers before writers: one that is superseded in between has left its successor.
        for history in written:
            superseded += history.reads.copy()
        follows += [work.seen_from(device) for work in superseded]
        for history in written:
            superseded += history.writes.copy()
    replicas, read = [], []
    for operand in record.operands:
        if isinstance(operand, Handle):
            replicas.append(transfers.replica_for(scheduler, operand._storage, device, needs))
            read.append(operand._storage.history)

    launch = _Launch(record, device, replicas, new)
    work = transfers.prepare(scheduler, record.op.name, launch, device, cost, needs, follows)
    transfers.submit(scheduler, work)

    first_out = len(read) - len(record.outs)
    enter(work, read[:first_out], written, superseded)
    for index, out in enumerate(record.outs, first_out):
        out._storage.note_write(device, replicas[index])


class _Launch:
    __slots__ = ("device", "new", "record", "replicas", "source", "targets")

    def __init__(
        self, record: OpRecord, device: Device, replicas: list[Replica], new: Sequence[Handle]
    ) -> None:
        self.record = record
        self.device = device
        self.replicas = replicas
        self.new = new
        self.targets = [result._storage.replicas[device] for result in new]
        self.source = source_line(5)

    def __call__(self) -> Event:
        inputs = [replica.buffer for replica in self.replicas]
        buffers, event = self.device.launch(self._kernel, inputs, len(self.new))
        for target, buffer in zip(self.targets, buffers, strict=True):
            target.buffer = buffer
        return event

    def _kernel(self, xp: Any, *blocks: Array) -> list[Array]:
        record, values = self.record, []
        remaining = iter(blocks)
        try:
            for x in record.operands:
                values.append(value_in(x, next(remaining)) if isinstance(x, Handle) else x)
            count = len(record.inputs)
            results = run_kernel(record.op, xp, values[:count], record.params, values[count:])
            return list(map(self._conform, repeat(xp), results, self.new))
        except Exception as error:
            note_origin(error, record.op, self.source)
            raise

    def _conform(self, xp: Any, result: Any, tensor: Handle) -> Array:
        """Views of `tensor` may exist already, so its value must have the layout they assume."""
        array: Array = xp.asarray(result)
        layout = tensor._layout
        if layout is None:
            assert self.device is HOST
            check_against(tensor._expected, array.shape, array.dtype)
            scalar = isinstance(result, np.generic)
            tensor._storage.layout = Layout.of(array, scalar=scalar)
        elif array.shape != layout.shape or array.dtype != layout.dtype:
            raise RuntimeError(
                f"expected {layout.shape} {layout.dtype}, got {array.shape} {array.dtype}"
            )
        elif array.strides != layout.strides and not layout.has_strides(array.strides):
            block = xp.empty(layout.nbytes, np.uint8)
            layout.view(block)[...] = array
            array = block
        return array
