"""The one way in for ops: place each, then run it inline or schedule it."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

import numpy as np

from runnext import ops
from runnext.core.lowlevel import (
    Future,
    Scheduler,
    Task,
    WatchedFailure,
    name_of,
    scope_for_op,
    settled,
)
from runnext.memory.history import Work
from runnext.memory.layout import Array, Layout
from runnext.memory.ndarrays import SMALL_BYTES, borrow
from runnext.memory.storage import Storage
from runnext.ops.spec import TensorSpec
from runnext.ops.special_errors import loud_special_functions
from runnext.tensor import access
from runnext.tensor.autograd_hooks import listeners_of
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp, note_origin
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.devices import placement
from runnext.tensor.devices.cost_placement import CostPlacement
from runnext.tensor.devices.cpu_fallbacks import CpuFallbacks
from runnext.tensor.graphs.notes import Note, note_for
from runnext.tensor.graphs.pending import PendingGraph
from runnext.tensor.graphs.recorder import RUN_SHARE, Recorder, details_of
from runnext.tensor.graphs.routes import (
    Route,
    is_copied_in_order,
    route_on_host,
)
from runnext.tensor.impl import TensorImpl
from runnext.tensor.meta import MetaCache, OpMeta
from runnext.tensor.runtime import backpressure, launch
from runnext.tensor.runtime.cpu_kernels import run_on_host
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.registry import DeviceRegistry
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.awaiting import in_event_loop

INLINE_SECONDS = 25e-6  # about what it costs to schedule an op
_SMALL_SECONDS = 1e-6  # for a trace: an op that skips `dispatch` has no estimate of its own


class Dispatcher:
    is_watched = False  # by race mode, which has to see each access to an array

    def __init__(self, scheduler: Scheduler, devices: DeviceRegistry, by_cost: bool) -> None:
        self.scheduler = scheduler
        self.devices = devices
        self.inline_seconds = INLINE_SECONDS
        self.cpu_fallbacks = CpuFallbacks(scheduler)
        self.cost_placement = CostPlacement(scheduler, devices) if by_cost else None
        # Placement by cost weighs each op by itself.
        self.recorder: Recorder | None = None if by_cost else Recorder(scheduler)
        self.allows_shortcuts = not by_cost  # small ops may skip `dispatch`; see `shortcuts`
        self._meta_cache = MetaCache()

    def own(self, value: Array | np.generic, device: Device = HOST) -> Any:
        """A tensor of a scalar, or of a fresh dense array that nobody else holds."""
        if RECORDINGS and (recording := recording_here()):
            return recording.tensor_of(value, device)
        block = np.asarray(value)
        layout = Layout.of(block, scalar=block is not value)
        return Tensor(self, Storage(HOST, block, layout), device, layout)

    def borrow(self, array: Array, device: Device = HOST) -> Any:
        if RECORDINGS and (recording := recording_here()):
            return recording.tensor_of(array, device, is_borrowed=True)
        self.note_shared(array)
        storage = Storage(HOST, None, None)
        return Tensor(self, storage, device, borrow(self.scheduler, array, storage))

    def note_shared(self, array: Array) -> None:
        """Ops are about to use the user's own array."""

    def pending(self, known: Layout | TensorSpec, device: Device) -> Any:
        """A tensor whose producer is about to be recorded."""
        storage = Storage(device, None, known if isinstance(known, Layout) else None)
        return Tensor(self, storage, device, known)

    def synchronize(self, array: Array, *, to_write: bool) -> None:
        """Wait for what must come before this use of a plain array."""
        if RECORDINGS and (recording := recording_here()):
            recording.note_plain(array)
        access.synchronize_array(self.scheduler, array, to_write=to_write)

    def start_deferred(self) -> None:
        """The program has turned to other large work, so a graph would only hold on to memory."""
        if self.recorder is not None:
            self.recorder.flush_all()

    def run_inline(self, fn: Callable[..., Any], *values: Any) -> Any:
        """The result of a small op on ready values. After NOT_HANDLED, `dispatch` is to try it."""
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
        """Likewise for a write, which cannot be tried twice once it has begun."""
        if self.inline_seconds < 0:
            return NOT_HANDLED
        try:
            tracer = self.scheduler.tracer
            fn(*values) if tracer is None else tracer.call_op(op.name, _SMALL_SECONDS, fn, *values)
        except (TypeError, ValueError, OverflowError, IndexError):  # which come before it
            return NOT_HANDLED
        except Exception as error:
            failure = error.with_traceback(None)
        else:
            return target
        self.poison([target._storage], _failed(failure, op))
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
        notes = [tape.before_op(bound) for tape in listeners_of(bound.operands)]
        results = self._place(bound, touches_plain)
        for note in notes:
            note(results)
        return results

    def _on_host(self, bound: BoundOp, meta: OpMeta, touches_plain: bool) -> list[Any]:
        if (
            meta.seconds <= self.inline_seconds
            and (meta.is_sure or not in_event_loop())
            and (values := _values_now(bound)) is not None
            and (touches_plain or not self._joins_a_run(bound, meta))
        ):
            return self._run(bound, meta, values, touches_plain)
        is_on_its_own = self.scheduler.closed and not in_event_loop()
        if is_on_its_own or (touches_plain and _must_finish(bound)):
            return self._wait_and_run(bound, meta)
        if self.recorder is None:
            return self._schedule(bound, meta, HOST, touches_plain)
        if (note := self._note_for(bound, meta)) is not None:
            return self._record(bound, meta, HOST, touches_plain, note)
        self.recorder.flush(HOST)
        backpressure.throttle(self.scheduler, backpressure.OP_WINDOW)
        return self._schedule(bound, meta, HOST, touches_plain)

    def _joins_a_run(self, bound: BoundOp, meta: OpMeta) -> bool:
        """Whether an op that could run inline is better off in a graph, after many like it."""
        return (
            meta.seconds > self.inline_seconds * RUN_SHARE
            and meta.has_lowering
            and self.recorder is not None
            and self.recorder.starts_a_run(meta.seconds)
            and self._note_for(bound, meta) is not None
            and meta.route is Route.FUSED
        )

    def _note_for(self, bound: BoundOp, meta: OpMeta) -> Note | None:
        """None if the op is not for a graph on the host."""
        if (route := meta.route) is None:
            route = meta.route = route_on_host(bound, meta.results(bound), meta.seconds)
        op = bound.op
        if route is Route.TASK or self.scheduler.closed:
            return None
        if (bound.outs and is_copied_in_order(bound)) or (
            not op.in_numpy and loud_special_functions()
        ):
            return None
        note = note_for(meta.seconds, 3)
        if note is not None and route is not Route.FUSED:
            note.context = None if route is Route.HUGE else copy_context()
            note.may_fail = route is not Route.LIBRARY
        return note

    def _place(self, bound: BoundOp, touches_plain: bool) -> list[Any]:
        """A write runs where its target is. Results stay there even if the CPU stands in."""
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
        note: Note | None = None,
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
        if recorder is None or (form := recorder.record(bound, device, results, note)) is None:
            self._launch(bound, meta, device, results, is_generated=device is not HOST)
        elif not touches_plain and not (note and note.may_fail):
            recorder.remember(bound, device, form)
        return results

    def _write_in_two_steps(self, bound: BoundOp) -> bool:
        """Compute, then assign. Returns False if the type of the target would have a say."""
        (out,) = bound.outs
        first = BoundOp(bound.op, bound.inputs, bound.params)
        if self._meta_cache.look_up(first).results(first)[0].dtype != out._dtype_now():
            return False
        self.dispatch(BoundOp(ops.ASSIGN, [self.dispatch(first)], {}, [out]))
        return True

    def _schedule(
        self, bound: BoundOp, meta: OpMeta, device: Device, touches_plain: bool
    ) -> list[Any]:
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

    def _wait_and_run(self, bound: BoundOp, meta: OpMeta) -> list[Any]:
        needs: list[Future[Any]] = []
        replicas = [
            access.host_replica(x, needs) if isinstance(x, TensorImpl) else x
            for x in bound.operands
        ]
        for future in needs:
            if not future._done:
                future._wait(None)
            if future._exception is not None:
                return self._fail(bound, meta, future)
        for out in bound.outs:
            if isinstance(out, TensorImpl):
                access.wait_for_readers(out._storage.history)
        values = [
            access.value_in(x, replica.buffer) if isinstance(x, TensorImpl) else x
            for x, replica in zip(bound.operands, replicas, strict=True)
        ]
        return self._run(bound, meta, values, True)

    def _run(
        self, bound: BoundOp, meta: OpMeta, values: list[Any], touches_plain: bool
    ) -> list[Any]:
        """Run it on this thread. It ends before the next op is issued, so no history lists it."""
        count = len(bound.inputs)
        if touches_plain:
            for index, operand in enumerate(bound.operands):
                if isinstance(operand, np.ndarray):
                    self.synchronize(operand, to_write=index >= count)
        for out in bound.outs:
            if isinstance(out, TensorImpl):
                out._storage.note_write(HOST, out._storage.replicas[HOST])
        try:
            if (tracer := self.scheduler.tracer) is None:
                results = run_on_host(self.scheduler, bound, values)
            else:
                results = tracer.call_op(
                    bound.op.name, meta.seconds, run_on_host, self.scheduler, bound, values
                )
        except Exception as error:
            if any(map(is_plain, bound.outs)):
                raise
            failure = error.with_traceback(None)  # our own frames, which will hold its tensors
        else:
            return list(map(self.own, results))
        meta.results(bound)  # which raises an error of type here and now
        return self._fail(bound, meta, _failed(failure, bound.op))

    def _fail(self, bound: BoundOp, meta: OpMeta, failed: Future[Any]) -> list[Any]:
        """Fail just as a scheduled op would, so that running inline never shows."""
        if any(map(is_plain, bound.outs)):
            failed.result()
        results = [self.pending(known, HOST) for known in meta.results(bound)]
        self.poison([x._storage for x in (*bound.outs, *results)], failed)
        return results

    def poison(self, storages: list[Storage], failed: Future[Any]) -> None:
        """Make every later read of them fail."""
        if (scope := scope_for_op(self.scheduler)) is not None:
            scope.watch(failed)
        for storage in storages:
            storage.history.add_write(Work(failed, failed, HOST))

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


def _failed(error: BaseException, op: ops.Op) -> Future[Any]:
    note_origin(error, op.name, CallSite(user_frame(2)).place)
    failed = settled(error)
    failed._result = WatchedFailure(error, op.name)
    return failed


def is_plain(operand: Any) -> bool:
    if isinstance(operand, TensorImpl):
        return operand._storage.is_exposed()
    return isinstance(operand, np.ndarray)


def _values_now(bound: BoundOp) -> list[Any] | None:
    """The operands as NumPy would have them, or None if the op has anything to wait for."""
    values = []
    for x in bound.operands:
        if isinstance(x, TensorImpl):
            if (replica := access.settled_replica(x._storage)) is None:
                return None
            x = access.value_in(x, replica.buffer)
        values.append(x)
    for out in bound.outs:
        if isinstance(out, TensorImpl) and not access.has_no_readers(out._storage):
            return None
    return values


def _must_finish(bound: BoundOp) -> bool:
    """Plain memory can change behind our back, so an op on much of it ends before it returns.

    So can a read-only array, through another view or map. But an op on one never waits for a
    future or a task of the user's, and takes a copy instead.
    """
    if any(map(is_plain, bound.outs)):
        return True
    if in_event_loop():  # which a copy holds up for less time than the op and its inputs would
        return False
    reads_much = False
    for operand in filter(is_plain, bound.inputs):
        if isinstance(operand, TensorImpl):
            if operand._final_layout().nbytes > SMALL_BYTES:
                return True
        elif operand.nbytes > SMALL_BYTES:
            if operand.flags.writeable:
                return True
            reads_much = True
    return reads_much and waits_only_for_ops(bound.inputs, bound.outs)


def waits_only_for_ops(inputs: Sequence[Any], outs: Sequence[Any] = ()) -> bool:
    """Whether an op on these would end with nothing more from the user's code."""
    works = [w for x in outs if isinstance(x, TensorImpl) for w in [*x._storage.history.reads]]
    stack = [work.done for work in works]
    for x in (*inputs, *outs):
        if isinstance(x, TensorImpl):
            stack += access.unfinished(x)
    seen = set()
    while stack:
        if (future := stack.pop())._done or future in seen:
            continue
        if not isinstance(future, Task) or future._is_users():
            return False
        seen.add(future)
        if isinstance(future, PendingGraph):  # first, as sealing moves these to its inputs
            stack += [*future.awaited]
        stack += future._inputs
    return True
