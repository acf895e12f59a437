"""An op as a task: ordered after earlier accesses, and launched on its device by a worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.core.future import Future
from runnext.core.scheduler import Scheduler
from runnext.memory.history import Work
from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Replica
from runnext.tensor import transfers
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord, note_origin, run_kernel, source_line
from runnext.tensor.spec import check_against
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.event import Event


def schedule(
    scheduler: Scheduler, record: OpRecord, device: Device, seconds: float, new: Sequence[Handle]
) -> None:
    """`record` holds tensors and scalars only. `new` are its results, unless it has `outs`."""
    needs: list[Future[Any]] = []
    # Readers before writers: one that is superseded in between has left its successor.
    superseded: list[Work] = [w for out in record.outs for w in out._storage.history.reads.copy()]
    follows = [work.seen_from(device) for work in superseded]
    superseded += [work for out in record.outs for work in out._storage.history.writes.copy()]
    tensors = [x for x in (*record.inputs, *record.outs) if isinstance(x, Handle)]
    replicas = [transfers.replica_for(scheduler, x._storage, device, needs) for x in tensors]

    launch = _Launch(record, device, replicas, new)
    work = transfers.prepare(scheduler, record.op.name, launch, device, seconds, needs, follows)
    transfers.submit(scheduler, work)

    first_out = len(tensors) - len(record.outs)
    for tensor in tensors[:first_out]:
        tensor._storage.history.add_read(work)
    for out, replica in zip(record.outs, replicas[first_out:], strict=True):
        out._storage.history.add_write(work, superseded)
        out._storage.note_write(device, replica)
    for result in new:
        result._storage.history.add_write(work)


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
        self.source = source_line()

    def __call__(self) -> Event:
        inputs = [replica.buffer for replica in self.replicas]
        buffers, event = self.device.launch(self._kernel, inputs, len(self.new))
        for target, buffer in zip(self.targets, buffers, strict=True):
            target.buffer = buffer
        return event

    def _kernel(self, xp: Any, *blocks: Array) -> list[Array]:
        record, remaining = self.record, iter(blocks)

        def value(operand: Any) -> Any:
            if not isinstance(operand, Handle):
                return operand
            layout = operand._final_layout()
            array = layout.view(next(remaining))
            return array[()] if layout.scalar else array

        try:
            inputs = [value(operand) for operand in record.inputs]
            outs = [value(operand) for operand in record.outs]
            results = run_kernel(record.op, xp, inputs, record.params, outs)
            return [self._conform(xp, *pair) for pair in zip(results, self.new, strict=True)]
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
