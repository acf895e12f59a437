"""Launching one op by itself: as a task on the host, or as a kernel on a device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from runnext.core.lowlevel import Cost, Scheduler, scope_for_op, settled
from runnext.memory.history import Work, enter
from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Replica
from runnext.ops.op import run_kernel
from runnext.ops.spec import check_against
from runnext.ops.special_errors import loud_special_functions, special_errstate
from runnext.tensor.bound_op import BoundOp, note_origin
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.host.single_op import run_on_host
from runnext.tensor.impl import TensorImpl
from runnext.tensor.issue_info import issue_info_of_task
from runnext.tensor.lowering.routes import PLAIN_PRODUCTS
from runnext.tensor.runtime import op_tasks
from runnext.tensor.runtime.backpressure import HostOp
from runnext.tensor.runtime.device_program import DeviceProgram
from runnext.tensor.runtime.hazards import Hazards
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.event import Event


def schedule(
    scheduler: Scheduler,
    bound: BoundOp,
    device: Device,
    cost: Cost,
    new: Sequence[TensorImpl],
    is_generated: bool = False,
    estimate: float = 0.0,
) -> Work:
    """Issue an op whose operands are tensors and scalars. `new` are its results, if any.

    With `is_generated` it runs as a generated kernel, and not through the device's array library.
    """
    hazards = Hazards(scheduler, bound, device, new)
    start: Callable[[], tuple[Event]]
    if is_generated:
        assert isinstance(device, StreamDevice)
        op_list = (program := DeviceProgram(device)).op_list
        op_list.add(bound, hazards.replicas, hazards.layouts, new)
        start = program.launch
    else:
        kernel = OpLaunch(
            scheduler, bound, device, hazards.replicas, hazards.layouts, new, estimate
        )
        start = kernel.start
    return issue(scheduler, bound.op.name, start, cost, hazards, bound.op.checks_values)


def issue(
    scheduler: Scheduler,
    name: str,
    start: Callable[[], tuple[Event]],
    cost: Cost,
    hazards: Hazards,
    checks_values: bool = False,
) -> Work:
    """Have `start` called once the hazards have passed, and list its work in their histories."""
    device, new, needs, follows = hazards.device, hazards.new, hazards.needs, hazards.follows
    scope = scope_for_op(scheduler) if scheduler.scopes else None
    try:
        if device is HOST:
            task = HostOp(scheduler, name, start, cost, needs, follows)
            scheduler.submit_op(task, scope)
            work = Work(task, task, HOST)
        else:
            follow = None
            if (tracer := scheduler.tracer) is not None:
                nbytes = sum(tensor._storage.nbytes() for tensor in new)
                follow = tracer.issue(f"{device} compute", name, nbytes, hazards.producers())
            (work,) = op_tasks.start_on(device, scheduler, name, start, needs, follows, 1, scope)
            if follow is not None:
                follow(work.done)
            # A device's graph fails as a whole. So readers wait for the end of an op that may fail,
            # and not just for its launch.
            if isinstance(device, StreamDevice) and (checks_values or not hazards.fit_easily()):
                work.launched = work.done
        hazards.enter(work)
    except BaseException as error:
        if hazards.outs:  # nobody can tell whether the write will happen, or when
            failed = settled(RuntimeError(f"a write to this tensor was cut short by {error!r}"))
            enter(Work(failed, failed, HOST), [], hazards.written)
        raise
    return work


def view_on(xp: Any, block: Any, layout: Layout) -> Any:
    """A layout's elements within a block of any device."""
    if xp is np:
        return layout.value(block)
    return xp.view_of(block, layout.shape, layout.dtype, layout.strides, layout.offset)


def conform(xp: Any, array: Array, layout: Layout) -> Array:
    """`array`, or a copy, in `layout`: views of the result that exist already assume that."""
    if array.shape != layout.shape or array.dtype != layout.dtype:
        raise RuntimeError(
            f"expected {layout.shape} {layout.dtype}, got {array.shape} {array.dtype}"
        )
    if array.strides == layout.strides or layout.has_strides(array.strides):
        return array
    block: Array = xp.empty(layout.nbytes, np.uint8)
    view_on(xp, block, layout)[...] = array
    return block


class OpLaunch:
    """One op on its way to a device. `start` hands it over, and the device then calls it."""

    __slots__ = (
        "bound",
        "device",
        "estimate",
        "info",
        "layouts",
        "loud",
        "new",
        "replicas",
        "scheduler",
        "site",
        "targets",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        bound: BoundOp,
        device: Device,
        replicas: list[Replica],
        layouts: list[Layout],
        new: Sequence[TensorImpl],
        estimate: float,
    ) -> None:
        self.estimate = estimate  # its seconds by the op table, for a trace
        self.scheduler = scheduler
        self.bound = bound
        self.device = device
        self.replicas = replicas
        self.layouts = layouts  # empty on the host, where they may not be known yet
        self.new = new
        self.targets = [result._storage.replicas[device] for result in new]
        # The six are this, `schedule`, and the four or more calls within the dispatcher.
        self.site = CallSite(user_frame(6))
        self.info = issue_info_of_task(self.site) if device is HOST else None
        self.loud = None if bound.op.in_numpy else loud_special_functions()

    @property
    def __name__(self) -> str:
        return self.bound.op.name

    def start(self) -> tuple[Event]:
        inputs = [replica.buffer for replica in self.replicas]
        sizes = () if self.device is HOST else [x._final_layout().nbytes for x in self.new]
        buffers, event = self.device.launch(self, inputs, sizes, len(self.bound.outs))
        for target, buffer in zip(self.targets, buffers, strict=True):
            target.buffer = buffer
        return (event,)

    def __call__(self, xp: Any, *blocks: Array) -> list[Array]:
        bound = self.bound
        try:
            values = self._views(xp, blocks) if self.layouts else self.on_host(blocks)
            if (info := self.info) is not None:
                run = partial(run_on_host, self.scheduler, bound, values, info)
                with nullcontext() if self.loud is None else special_errstate(self.loud):
                    # Each piece of a split product has its errors, where NumPy makes one call.
                    results = info.call(run, once=bound.op.name in PLAIN_PRODUCTS)
                if (tracer := self.scheduler.tracer) is not None:
                    tracer.describe(self.site.place, results, self.estimate)
            else:
                count = len(bound.inputs)
                results = run_kernel(bound.op, xp, values[:count], bound.params, values[count:])
            return list(map(self._conform, repeat(xp), results, self.new))
        except Exception as error:
            note_origin(error, bound.op.name, self.site.place)
            raise

    def on_host(self, blocks: Sequence[Array]) -> list[Any]:
        remaining, values = iter(blocks), []
        for x in self.bound.operands:
            is_tensor = isinstance(x, TensorImpl)
            values.append(x._final_layout().value(next(remaining)) if is_tensor else x)
        return values

    def _views(self, xp: Any, blocks: Sequence[Any]) -> list[Any]:
        remaining = zip(blocks, self.layouts, strict=True)
        return [
            view_on(xp, *next(remaining)) if isinstance(x, TensorImpl) else x
            for x in self.bound.operands
        ]

    def _conform(self, xp: Any, result: Any, tensor: TensorImpl) -> Array:
        array: Array = np.asarray(result) if xp is np else result
        if tensor._layout is not None:
            return conform(xp, array, tensor._layout)
        assert self.device is HOST
        check_against(tensor._expected, array.shape, array.dtype)
        tensor._storage.layout = Layout.of(array, scalar=isinstance(result, np.generic))
        return array
