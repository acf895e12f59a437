"""Which device an op belongs on, and whether that device can run it."""

from typing import Any

import numpy as np

from runnext.memory.layout import Layout
from runnext.tensor.graphs.routes import runs_on_a_gpu
from runnext.tensor.handle import Handle
from runnext.tensor.plans import Plan
from runnext.tensor.record import OpRecord
from runnext.tensor.transfers import travels_alone
from runnext_devices.cpu import HOST
from runnext_devices.device import Device, Request
from runnext_devices.streams.device import StreamDevice


def follow(operands: Any) -> Device:
    """Where these are; an accelerator wins over the host, and the first over a second."""
    for operand in operands:
        if isinstance(operand, Handle):
            device = operand._device
            if device is not HOST and not device._is_retired:
                return device
    return HOST


def can_run(device: Device, record: OpRecord, plan: Plan) -> bool:
    """The layouts of the operands must be known."""
    verdict = plan.runs_on.get(device)
    if verdict is None:
        verdict = plan.runs_on[device] = _strides_are_whole(record) and _has_op(
            device, record, plan
        )
    if not verdict:
        return False
    for x in record.operands:  # a plan knows no offsets
        if (
            isinstance(x, Handle)
            and (layout := x._layout)
            and layout.offset % layout.dtype.itemsize
        ):
            return False
    return not record.outs or not any(_must_be_written_on_host(x, device) for x in record.outs)


def _has_op(device: Device, record: OpRecord, plan: Plan) -> bool:
    if isinstance(device, StreamDevice) and plan.has_lowering:
        return runs_on_a_gpu(record, plan.results(record))
    return (
        (record.op.on_devices or (device._runs_numpy and _has_foreseen_results(record, plan)))
        and not _takes_an_axis_of_a_scalar(record)
        and device._supports(_request(record, plan))
    )


def _has_foreseen_results(record: OpRecord, plan: Plan) -> bool:
    """A device is told the layout of what it will produce."""
    return not record.outs and all(isinstance(x, Layout) for x in plan.results(record))


def _must_be_written_on_host(out: Any, device: Device) -> bool:
    return (
        not isinstance(out, Handle)
        or out._storage.borrowed is not None
        or out._storage.is_exposed()
        or travels_alone(out, device)
    )


def _takes_an_axis_of_a_scalar(record: OpRecord) -> bool:
    """NumPy's reductions allow that, and CuPy's do not."""
    first = record.inputs[0]
    return record.params.get("axis") is not None and getattr(first, "shape", ()) == ()


def _strides_are_whole(record: OpRecord) -> bool:
    """A GPU faults on an element that is not aligned."""
    forms = [x._final_layout() if isinstance(x, Handle) else x for x in record.operands]
    return not any(
        stride % form.dtype.itemsize
        for form in forms
        if isinstance(form, Layout | np.ndarray)
        for stride in form.strides
    )


def _request(record: OpRecord, plan: Plan) -> Request:
    def dtype(x: Any) -> Any:
        return x._dtype_now() if isinstance(x, Handle) else getattr(x, "dtype", x)

    name = record.op.name if record.op.in_numpy else ""
    outputs = record.outs or plan.results(record)
    return Request(
        name, tuple(map(dtype, record.inputs)), tuple(map(dtype, outputs)), record.params
    )
