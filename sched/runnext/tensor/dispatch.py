"""The one way in for ops: place each record, then run it on the spot or schedule it."""

from math import inf
from typing import Any

import numpy as np

from runnext.core.future import Future, settled
from runnext.core.scheduler import Scheduler
from runnext.memory.history import Work
from runnext.memory.layout import Array, Layout
from runnext.memory.plain import borrow, is_frozen
from runnext.memory.storage import Storage
from runnext.tensor import access, launch, shapes
from runnext.tensor.handle import Handle
from runnext.tensor.inference import infer
from runnext.tensor.record import OpRecord, note_origin, run_kernel, source_line
from runnext.tensor.spec import Shape, TensorSpec, describe_shape, is_known
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.registry import DeviceRegistry

FOLD_SECONDS = 25e-6  # about what it costs to schedule an op
SMALL_BYTES = 256 * 1024  # a plain operand up to this size is copied, which takes about as long


class Dispatcher:
    def __init__(self, scheduler: Scheduler, devices: DeviceRegistry, face: type[Handle]) -> None:
        self.scheduler = scheduler
        self.devices = devices
        self.face = face  # the class of the tensors it makes
        self.fold_seconds = FOLD_SECONDS

    def own(self, value: Array | np.generic, device: Device = HOST) -> Any:
        """A tensor of a scalar, or of a fresh dense array that nobody else holds."""
        block = np.asarray(value)
        layout = Layout.of(block, scalar=block is not value)
        return self.face(self, Storage(HOST, block, layout), device, layout)

    def borrow(self, array: Array, device: Device = HOST) -> Any:
        storage = Storage(HOST, None, None)
        return self.face(self, storage, device, borrow(array, storage))

    def pending(self, known: Layout | TensorSpec, device: Device) -> Any:
        """A tensor whose producer is about to be recorded."""
        storage = Storage(device, None, known if isinstance(known, Layout) else None)
        return self.face(self, storage, device, known)

    def dispatch(self, record: OpRecord) -> Any:
        """Issue an op, and return its result or results: new tensors, or its `outs`."""
        op, device = record.op, _place(record)
        if record.outs or device is not HOST:
            # A write is checked in full first, and a device is told what it will produce.
            for operand in record.inputs:
                if isinstance(operand, Handle) and (device is not HOST or not operand._has_spec()):
                    operand._final_layout()
        dims: list[Any] = [
            x._shape_now() if isinstance(x, Handle) else getattr(x, "shape", ())
            for x in record.inputs
        ]
        shape: Any = op.shape(dims, record.params)
        if record.outs:
            shape = _fit_outs(record, shape)
        seconds = op.cost(dims, shape) if all(map(is_known, dims)) else inf

        if device is HOST and (
            (seconds <= self.fold_seconds and _is_ready(record))
            or self.scheduler.closed
            or _must_finish(record)
        ):
            results = self._run_here(record, shape)
        else:
            results = [self.pending(known, device) for known in infer(record, shape)]
            record.inputs = [self._detach(operand) for operand in record.inputs]
            launch.schedule(self.scheduler, record, device, min(seconds, 1.0), results)
        returned = record.outs or results
        return returned[0] if op.outputs == 1 else tuple(returned)

    def _run_here(self, record: OpRecord, shape: Shape) -> list[Any]:
        """Run it on this thread, after whatever it must follow. It then needs no record."""
        needs: list[Future[Any]] = []
        operands = (*record.inputs, *record.outs)
        replicas = [access.host_replica(x, needs) if isinstance(x, Handle) else x for x in operands]
        for future in needs:
            if not future._done:
                future._wait(None)
            if future._exception is not None:
                return self._fail(record, shape, future)
        count = len(record.inputs)
        values = []
        for index, (operand, replica) in enumerate(zip(operands, replicas, strict=True)):
            if isinstance(operand, Handle):
                if index >= count:
                    access.wait_for_readers(operand._storage.history)
                    operand._storage.note_write(HOST, replica)
                operand = access.value_in(operand, replica.buffer)
            elif isinstance(operand, np.ndarray):
                access.settle_plain(operand, to_write=index >= count)
            values.append(operand)
        try:
            results = run_kernel(record.op, np, values[:count], record.params, values[count:])
        except Exception as error:
            if any(map(_is_plain, record.outs)):
                raise
            failure = error
        else:
            return [self.own(result) for result in results]
        note_origin(failure, record.op, source_line())
        return self._fail(record, shape, settled(failure))

    def _fail(self, record: OpRecord, shape: Shape, failed: Future[Any]) -> list[Any]:
        """Fail just as a scheduled op would, so that folding never shows."""
        if any(map(_is_plain, record.outs)):
            failed.result()
        results = [self.pending(known, HOST) for known in infer(record, shape)]
        for tensor in (*record.outs, *results):
            tensor._storage.history.add_write(Work(failed, failed, HOST))
        return results

    def _detach(self, operand: Any) -> Any:
        """Replace an operand that the user could change by a tensor that they cannot."""
        if isinstance(operand, np.ndarray):
            access.settle_plain(operand, to_write=False)
            if operand.nbytes > SMALL_BYTES and is_frozen(operand):
                return self.borrow(operand)
            return self.own(operand.copy("K"))
        if _is_plain(operand):
            return self.own(access.peek(operand).copy("K"))
        return operand


def _place(record: OpRecord) -> Device:
    """An op runs where it writes, or else where its inputs are; an accelerator wins."""
    for out in record.outs:
        if _is_plain(out) or out._storage.borrowed or out._device is HOST:
            return HOST
    for operand in record.outs or record.inputs:
        if isinstance(operand, Handle) and operand._device is not HOST:
            return operand._device
    return HOST


def _fit_outs(record: OpRecord, shape: Shape) -> Shape:
    for out in record.outs:
        layout = out._final_layout() if isinstance(out, Handle) else None
        if layout is not None and layout.scalar:
            raise TypeError("a scalar tensor is immutable, so it cannot be written to")
        if not (out.flags.writeable if layout is None else layout.writeable):
            raise ValueError("the destination is read-only")
    dims = [out._shape_now() if isinstance(out, Handle) else out.shape for out in record.outs]
    full = shapes.broadcast([shape, *dims]) if record.op.broadcasts_to_out else shape
    for target in dims:
        if target != full:
            raise ValueError(
                f"cannot write a value of shape {describe_shape(shape)} into shape {target}"
            )
    return full


def _is_plain(operand: Any) -> bool:
    if isinstance(operand, Handle):
        return operand._storage.is_exposed()
    return isinstance(operand, np.ndarray)


def _is_ready(record: OpRecord) -> bool:
    for operand in (*record.inputs, *record.outs):
        if isinstance(operand, Handle):
            replica = operand._storage.replicas.get(HOST)
            if replica is None or (replica.arrival is not None and not replica.arrival.done._done):
                return False
            if not _all_done(operand._storage.history.writes):
                return False
    return all(_all_done(x._storage.history.reads) for x in record.outs if isinstance(x, Handle))


def _all_done(listing: dict[Work, None]) -> bool:
    return not listing or (len(listing) < 8 and all(work.done._done for work in listing.copy()))


def _must_finish(record: OpRecord) -> bool:
    """Plain memory can change behind our back, so an op on much of it ends before it returns."""
    if any(map(_is_plain, record.outs)):
        return True
    for operand in filter(_is_plain, record.inputs):
        if isinstance(operand, Handle):
            if operand._final_layout().nbytes > SMALL_BYTES:
                return True
        elif operand.nbytes > SMALL_BYTES and not is_frozen(operand):
            return True
    return False
