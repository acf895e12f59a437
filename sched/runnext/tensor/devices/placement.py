"""Which device an op belongs on, and whether that device can run it."""

from typing import Any

import numpy as np

from runnext.memory.layout import Layout
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.impl import TensorImpl
from runnext.tensor.lowering.routes import runs_on_a_gpu
from runnext.tensor.meta import OpMeta
from runnext.tensor.runtime.transfers import needs_view_copy
from runnext_devices.cpu import HOST
from runnext_devices.device import Device, Request
from runnext_devices.streams.device import StreamDevice


def follow(operands: Any) -> Device:
    """The device of these operands: the first that is not the host and has not failed."""
    for operand in operands:
        if isinstance(operand, TensorImpl):
            device = operand._device
            if device is not HOST and not device._is_retired:
                return device
    return HOST


def can_run(device: Device, bound: BoundOp, meta: OpMeta) -> bool:
    """Whether `device` gives NumPy's result for the op. The operands' layouts must be known."""
    verdict = meta.runs_on.get(device)
    if verdict is None:
        verdict = meta.runs_on[device] = _strides_are_whole(bound) and _has_op(device, bound, meta)
    if not verdict:
        return False
    for x in bound.operands:  # a signature has no offsets
        if (
            isinstance(x, TensorImpl)
            and (layout := x._layout)
            and layout.offset % layout.dtype.itemsize
        ):
            return False
    return not bound.outs or not any(must_be_written_on_host(x, device) for x in bound.outs)


def _has_op(device: Device, bound: BoundOp, meta: OpMeta) -> bool:
    if isinstance(device, StreamDevice) and meta.has_lowering:
        return runs_on_a_gpu(bound, meta.results(bound))
    return (
        (bound.op.on_devices or (device._runs_numpy and _has_foreseen_results(bound, meta)))
        and not _takes_an_axis_of_a_scalar(bound)
        and device._supports(_request(bound, meta))
    )


def _has_foreseen_results(bound: BoundOp, meta: OpMeta) -> bool:
    """A device is told the layout of what it will produce."""
    return not bound.outs and all(isinstance(x, Layout) for x in meta.results(bound))


def must_be_written_on_host(out: Any, device: Device) -> bool:
    """Whether the host's copy of this target has to stay the true one."""
    return (
        not isinstance(out, TensorImpl)
        or out._storage.borrowed is not None
        or out._storage.is_exposed()
        or needs_view_copy(out, device)
    )


def _takes_an_axis_of_a_scalar(bound: BoundOp) -> bool:
    """NumPy's reductions allow that, and CuPy's do not."""
    first = bound.inputs[0]
    return bound.params.get("axis") is not None and getattr(first, "shape", ()) == ()


def _strides_are_whole(bound: BoundOp) -> bool:
    """A GPU faults on an element that is not aligned."""
    forms = [x._final_layout() if isinstance(x, TensorImpl) else x for x in bound.operands]
    return not any(
        stride % form.dtype.itemsize
        for form in forms
        if isinstance(form, Layout | np.ndarray)
        for stride in form.strides
    )


def _request(bound: BoundOp, meta: OpMeta) -> Request:
    def dtype(x: Any) -> Any:
        return x._dtype_now() if isinstance(x, TensorImpl) else getattr(x, "dtype", x)

    name = bound.op.name if bound.op.in_numpy else ""
    outputs = bound.outs or meta.results(bound)
    return Request(name, tuple(map(dtype, bound.inputs)), tuple(map(dtype, outputs)), bound.params)
