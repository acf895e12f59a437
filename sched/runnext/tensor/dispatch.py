"""The dispatcher: it chooses the device of each op, and how the op runs there.

An op runs inline on the calling thread, joins that thread's open graph, or is scheduled by itself.
Views and functions that have no op never come here; see `handlers`. The choice goes by the op
table's estimate of the cost and never by a measured time, so it is the same in every run. An op
that fails inline raises at the next read, as a scheduled one does, so a program cannot tell which
way an op went.

In this package a *plain* operand is memory that the user can change with no op: a NumPy array, or a
tensor over whose memory the user holds one. An op either ends before the call returns, or works on
a copy of such an operand.
"""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, Literal

import numpy as np

from runnext import ops
from runnext.core.lowlevel import (
    Scheduler,
    name_of,
)
from runnext.memory.layout import Array, Layout
from runnext.memory.ndarrays import borrow
from runnext.memory.storage import Storage
from runnext.ops.spec import TensorSpec
from runnext.ops.special_errors import loud_special_functions
from runnext.tensor import access, inline
from runnext.tensor.autograd_hooks import listeners_of
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.devices import placement
from runnext.tensor.devices.cost_placement import CostPlacement
from runnext.tensor.devices.cpu_fallbacks import CpuFallbacks
from runnext.tensor.graphs.recorder import INLINE_SHARE, GraphRecorder, details_of
from runnext.tensor.impl import TensorImpl
from runnext.tensor.issue_info import IssueInfo, issue_info_now
from runnext.tensor.lowering.routes import Route, is_copied_in_order, route_on_host
from runnext.tensor.meta import MetaCache, OpMeta
from runnext.tensor.readiness import is_plain, must_finish, values_now
from runnext.tensor.runtime import backpressure, launch
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.registry import DeviceRegistry
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.awaiting import in_event_loop

INLINE_SECONDS = 25e-6  # about what it costs to schedule an op
_SMALL_SECONDS = 1e-6  # for a trace: an op that skips `dispatch` has no estimate of its own


class Dispatcher:
    """Each executor has one, and each tensor refers to its executor's. Any thread may call it."""

    in_race_mode = False  # race mode subclasses this, and has to see each access to an array

    def __init__(self, scheduler: Scheduler, devices: DeviceRegistry, by_cost: bool) -> None:
        self.scheduler = scheduler
        self.devices = devices
        self.inline_seconds = INLINE_SECONDS
        self.cpu_fallbacks = CpuFallbacks(scheduler)
        self.cost_placement = CostPlacement(scheduler, devices) if by_cost else None
        # Placement by cost weighs each op by itself.
        self.recorder: GraphRecorder | None = None if by_cost else GraphRecorder(scheduler)
        self.has_small_op_path = not by_cost  # small ops may skip `dispatch`; see `small_ops`
        self._meta_cache = MetaCache()

    @property
    def fuses_replays(self) -> bool:
        """Whether a captured graph may run as programs, which hide the accesses of its ops."""
        return self.recorder is not None and not self.in_race_mode

    @property
    def large_sums(self) -> Literal["engine", "reference", "numpy"]:
        """What computes a large sum outside a graph. It has to round as a graph here would."""
        if not self.in_race_mode:
            return "engine"
        return "numpy" if self.recorder is None else "reference"

    def own(self, value: Array | np.generic, device: Device = HOST) -> Any:
        """A tensor of a scalar, or of a new dense array to which nobody else has a reference."""
        if RECORDINGS and (recording := recording_here()):
            return recording.tensor_of(value, device)
        block = np.asarray(value)
        layout = Layout.of(block, scalar=block is not value)
        return Tensor(self, Storage(HOST, block, layout), device, layout)

    def borrow(self, array: Array, device: Device = HOST) -> Any:
        """A tensor over the memory of the user's array, with no copy."""
        if RECORDINGS and (recording := recording_here()):
            return recording.tensor_of(array, device, is_borrowed=True)
        self.note_shared(array)
        storage = Storage(HOST, None, None)
        return Tensor(self, storage, device, borrow(self.scheduler, array, storage))

    def note_shared(self, array: Array) -> None:
        """A hook for race mode: ops are about to use the user's own array."""

    def pending(self, known: Layout | TensorSpec, device: Device) -> Any:
        """A tensor with no value yet. The caller goes on to issue the op that writes it."""
        storage = Storage(device, None, known if isinstance(known, Layout) else None)
        return Tensor(self, storage, device, known)

    def synchronize(self, array: Array, *, to_write: bool) -> None:
        """Wait for the ops and the tasks that must come before this use of a plain array."""
        if RECORDINGS and (recording := recording_here()):
            recording.note_plain(array)
        access.synchronize_array(self.scheduler, array, to_write=to_write)

    def start_deferred(self) -> None:
        """Start this thread's open graphs.

        It turns to other large work, so they would only hold memory.
        """
        if self.recorder is not None:
            self.recorder.flush_all()

    def run_inline(self, fn: Callable[..., Any], *values: Any) -> Any:
        """For `small_ops`: a tensor of `fn(*values)`, or NOT_HANDLED if `dispatch` is to try."""
        if self.inline_seconds < 0:
            return NOT_HANDLED
        try:
            tracer = self.scheduler.tracer
            if tracer is None:
                value = fn(*values)
            else:
                value = tracer.call_op(name_of(fn), _SMALL_SECONDS, fn, *values)
        except Exception:
            return NOT_HANDLED
        return Tensor._fresh(self, value)

    def write_inline(
        self, target: TensorImpl, op: ops.Op, fn: Callable[..., Any], *values: Any
    ) -> Any:
        """Like `run_inline`, for a write.

        One that has begun cannot be tried again, so it poisons.
        """
        if self.inline_seconds < 0:
            return NOT_HANDLED
        try:
            tracer = self.scheduler.tracer
            fn(*values) if tracer is None else tracer.call_op(op.name, _SMALL_SECONDS, fn, *values)
        except (TypeError, ValueError, OverflowError, IndexError):  # raised before it writes
            return NOT_HANDLED
        except Exception as error:
            failure = error.with_traceback(None)
        else:
            return target
        inline.poison(self.scheduler, [target._storage], inline.failed_op(failure, op))
        return target

    def dispatch(self, bound: BoundOp) -> Any:
        """Issue an op, and return its result or results: new tensors, or its `outs`."""
        if (recorder := self.recorder) is not None:
            for x in bound.operands:
                if isinstance(x, TensorImpl):
                    result = recorder.repeat(bound.op, x, bound.operands, details_of(bound))
                    if result is not None:
                        return result
                    break
        all_on_host, touches_plain, is_taped = self.cost_placement is None, False, False
        for x in bound.operands:
            if isinstance(x, TensorImpl):
                if x._device is not HOST:
                    all_on_host = False
                storage = x._storage
                if storage.exports and storage.is_exposed():
                    touches_plain = True
                if storage.tapes:
                    is_taped = True
            elif type(x) is np.ndarray:
                touches_plain = True
        if is_taped:
            results = self._on_tape(bound, touches_plain)
        elif all_on_host and not RECORDINGS:
            results = self._on_host(bound, self._meta_cache.look_up(bound), touches_plain)
        else:
            results = self._place(bound, touches_plain)
        returned = bound.outs or results
        return returned[0] if len(returned) == 1 else tuple(returned)

    def _on_tape(self, bound: BoundOp, touches_plain: bool) -> list[Any]:
        """Issue an op, and show it to the gradient tapes that hold its operands."""
        callbacks = [tape.before_op(bound) for tape in listeners_of(bound.operands)]
        results = self._place(bound, touches_plain)
        for callback in callbacks:
            callback(results)
        return results

    def _on_host(self, bound: BoundOp, meta: OpMeta, touches_plain: bool) -> list[Any]:
        """Run an op inline, add it to a graph, or make a task of it. Returns its new tensors."""
        if (
            meta.seconds <= self.inline_seconds
            and (meta.is_sure or not in_event_loop())
            and (values := values_now(bound)) is not None
            and (touches_plain or not self._is_better_in_a_graph(bound, meta))
        ):
            return inline.run(self, bound, meta, values, touches_plain)
        is_on_its_own = self.scheduler.closed and not in_event_loop()
        if is_on_its_own or (touches_plain and must_finish(bound)):
            return inline.wait_and_run(self, bound, meta)
        if self.recorder is None:
            return self._schedule(bound, meta, HOST, touches_plain)
        if (info := self._issue_info_for(bound, meta)) is not None:
            return self._record(bound, meta, HOST, touches_plain, info)
        self.recorder.flush(HOST)
        backpressure.throttle(self.scheduler, backpressure.OP_WINDOW)
        return self._schedule(bound, meta, HOST, touches_plain)

    def _is_better_in_a_graph(self, bound: BoundOp, meta: OpMeta) -> bool:
        """Whether an op that could run inline is better off in a graph, after many like it."""
        return (
            meta.seconds > self.inline_seconds * INLINE_SHARE
            and meta.has_lowering
            and self.recorder is not None
            and self.recorder.would_pay(meta.seconds)
            and self._issue_info_for(bound, meta) is not None
            and meta.route is Route.FUSED
        )

    def _issue_info_for(self, bound: BoundOp, meta: OpMeta) -> IssueInfo | None:
        """What a graph on the host has to keep of the op, or None if the op cannot join one."""
        if (route := meta.route) is None:
            route = meta.route = route_on_host(bound, meta.results(bound), meta.seconds)
        op = bound.op
        if route is Route.TASK or self.scheduler.closed:
            return None
        if (bound.outs and is_copied_in_order(bound)) or (
            not op.in_numpy and loud_special_functions()
        ):
            return None
        info = issue_info_now(meta.seconds, 3)
        if info is not None and route is not Route.FUSED:
            info.context = None if route is Route.HUGE else copy_context()
            info.may_fail = route is not Route.LIBRARY
        return info

    def _place(self, bound: BoundOp, touches_plain: bool) -> list[Any]:
        """Choose the op's device, and issue it there. Returns its new tensors.

        A write runs where its target is. If the device lacks the op, the CPU computes it, and the
        results still belong to the device.
        """
        if RECORDINGS and (recording := recording_here()):
            return recording.add(bound)
        device = placement.follow(bound.outs or bound.inputs)
        if device is not HOST:
            for x in bound.operands:  # a device is told what it will produce
                if isinstance(x, TensorImpl) and x._layout is None:
                    x._final_layout()
        meta = self._meta_cache.look_up(bound)
        if self.cost_placement is not None and not bound.outs:
            chosen = self.cost_placement.choose(bound, meta)
            if chosen is HOST is not device and not placement.can_run(device, bound, meta):
                self.cpu_fallbacks.count(bound.op.name, bound.operands)
            device = chosen
        if device is HOST:
            return self._on_host(bound, meta, touches_plain)
        if placement.can_run(device, bound, meta):
            if isinstance(device, StreamDevice) and meta.has_lowering:
                return self._record(bound, meta, device, touches_plain)
            if self.recorder is not None:
                self.recorder.flush(device)
            # CuPy's library functions take no care over a target that overlaps an input.
            if not bound.outs or bound.op.broadcasts_to_out or bound.op.minds_overlap:
                return self._schedule(bound, meta, device, touches_plain)
            meta.results(bound)
            if self._write_in_two_steps(bound):
                return []
        self.cpu_fallbacks.count(bound.op.name, bound.operands)
        results = self._on_host(bound, meta, touches_plain)
        for result in results:
            result._device = device
        return results

    def _record(
        self,
        bound: BoundOp,
        meta: OpMeta,
        device: Device,
        touches_plain: bool,
        info: IssueInfo | None = None,
    ) -> list[Any]:
        """Add it to this thread's graph, or else issue it by itself."""
        results = [self.pending(known, device) for known in meta.results(bound)]
        if touches_plain:
            value = bound.inputs[0]
            is_number = bound.op is ops.ASSIGN and type(value) is np.ndarray and not value.ndim
            if is_number and value.dtype == bound.outs[0]._dtype_now():  # and so needs no send
                self.synchronize(value, to_write=False)
                bound = BoundOp(ops.ASSIGN, [value[()]], {}, bound.outs)
            bound = self._detached(bound)
        recorder = self.recorder
        if recorder is None or (template := recorder.record(bound, device, results, info)) is None:
            self._launch(bound, meta, device, results, is_generated=device is not HOST)
        elif not touches_plain and not (info and info.may_fail):
            recorder.remember(bound, device, template)
        return results

    def _write_in_two_steps(self, bound: BoundOp) -> bool:
        """Compute a new tensor and assign it.

        Returns False if `out`'s dtype would change the result.
        """
        (out,) = bound.outs
        first = BoundOp(bound.op, bound.inputs, bound.params)
        if self._meta_cache.look_up(first).results(first)[0].dtype != out._dtype_now():
            return False
        self.dispatch(BoundOp(ops.ASSIGN, [self.dispatch(first)], {}, [out]))
        return True

    def _schedule(
        self, bound: BoundOp, meta: OpMeta, device: Device, touches_plain: bool
    ) -> list[Any]:
        """Issue the op by itself: as a task on the host, or as one launch on a device."""
        results = [self.pending(known, device) for known in meta.results(bound)]
        if touches_plain:
            bound = self._detached(bound)
        self._launch(bound, meta, device, results, is_generated=False)
        return results

    def _launch(
        self, bound: BoundOp, meta: OpMeta, device: Device, results: list[Any], is_generated: bool
    ) -> None:
        work = launch.schedule(
            self.scheduler, bound, device, meta.cost, results, is_generated, meta.seconds
        )
        if self.cost_placement is not None:
            self.cost_placement.charge(device, bound, meta, work.done)

    def _detached(self, bound: BoundOp) -> BoundOp:
        inputs = [self.detach(operand) for operand in bound.inputs]
        return BoundOp(bound.op, inputs, bound.params, bound.outs)

    def detach(self, operand: Any) -> Any:
        """Replace an operand that the user could change by a tensor that they cannot."""
        if isinstance(operand, np.ndarray):
            self.synchronize(operand, to_write=False)
            return self.own(operand.copy("K"))
        if is_plain(operand):
            return self.own(access.read_in_place(operand).copy("K"))
        return operand
