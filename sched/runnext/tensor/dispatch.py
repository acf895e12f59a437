"""The one way in for ops: place each record, then run it on the spot or schedule it."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import numpy as np

from runnext.core.failure import WatchedFailure
from runnext.core.future import Future, settled
from runnext.core.scheduler import Scheduler
from runnext.core.scope import scope_for_op
from runnext.core.text import name_of
from runnext.memory.history import Work
from runnext.memory.layout import Array, Layout
from runnext.memory.plain import SMALL_BYTES, borrow, is_frozen
from runnext.memory.storage import Storage
from runnext.tensor import access, launch, ops, pacing, placement
from runnext.tensor.cheapest import Cheapest
from runnext.tensor.fallbacks import Fallbacks
from runnext.tensor.graphs.notes import Note, note_for
from runnext.tensor.graphs.recorder import Recorder
from runnext.tensor.graphs.routes import (
    Route,
    is_copied_in_order,
    loud_special_functions,
    route_on_host,
)
from runnext.tensor.handle import Handle
from runnext.tensor.hosting import run_on_host
from runnext.tensor.plans import Plan, Planner
from runnext.tensor.record import NO_ROW, OpRecord, note_origin
from runnext.tensor.sites import Site, user_frame
from runnext.tensor.spec import TensorSpec
from runnext.tensor.taping import listeners_of
from runnext.tensor.tensor import Tensor
from runnext_devices.awaiting import in_event_loop
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.registry import DeviceRegistry
from runnext_devices.streams.device import StreamDevice

FOLD_SECONDS = 25e-6  # about what it costs to schedule an op
_BUSY = 8


class Dispatcher:
    is_watched = False  # by race mode, which has to see each access to an array

    def __init__(self, scheduler: Scheduler, devices: DeviceRegistry, by_cost: bool) -> None:
        self.scheduler = scheduler
        self.devices = devices
        self.fold_seconds = FOLD_SECONDS
        self.fallbacks = Fallbacks(scheduler)
        self.cheapest = Cheapest(scheduler, devices) if by_cost else None
        # Placement by cost weighs each op by itself.
        self.recorder: Recorder | None = None if by_cost else Recorder(scheduler)
        self.folds_on_sight = not by_cost  # small ops may skip `dispatch`; see `shortcuts`
        self._planner = Planner()

    def own(self, value: Array | np.generic, device: Device = HOST) -> Any:
        """A tensor of a scalar, or of a fresh dense array that nobody else holds."""
        block = np.asarray(value)
        layout = Layout.of(block, scalar=block is not value)
        return Tensor(self, Storage(HOST, block, layout), device, layout)

    def borrow(self, array: Array, device: Device = HOST) -> Any:
        self.note_shared(array)
        storage = Storage(HOST, None, None)
        return Tensor(self, storage, device, borrow(self.scheduler, array, storage))

    def note_shared(self, array: Array) -> None:
        """Ops are about to use the user's own array."""

    def pending(self, known: Layout | TensorSpec, device: Device) -> Any:
        """A tensor whose producer is about to be recorded."""
        storage = Storage(device, None, known if isinstance(known, Layout) else None)
        return Tensor(self, storage, device, known)

    def settle(self, array: Array, *, to_write: bool) -> None:
        """Wait for what must come before this use of a plain array."""
        access.settle_plain(self.scheduler, array, to_write=to_write)

    def start_deferred(self) -> None:
        """The program has turned to other large work, so a graph would only hold on to memory."""
        if self.recorder is not None:
            self.recorder.flush_all()

    def fold(self, fn: Callable[..., Any], *values: Any) -> Any:
        """The result of a small op on ready values. After NO_ROW, `dispatch` is to try it."""
        if self.fold_seconds < 0:
            return NO_ROW
        try:
            tracer = self.scheduler.tracer
            value = fn(*values) if tracer is None else tracer.call(name_of(fn), fn, *values)
        except Exception:
            return NO_ROW
        return Tensor._fresh(self, value)

    def fold_write(self, target: Handle, op: ops.Op, fn: Callable[..., Any], *values: Any) -> Any:
        """Likewise for a write, which cannot be tried twice once it has begun."""
        if self.fold_seconds < 0:
            return NO_ROW
        try:
            tracer = self.scheduler.tracer
            fn(*values) if tracer is None else tracer.call(op.name, fn, *values)
        except (TypeError, ValueError, OverflowError, IndexError):  # which come before it
            return NO_ROW
        except Exception as error:
            failure = error.with_traceback(None)
        else:
            return target
        self._spoil([target], _failed(failure, op))
        return target

    def dispatch(self, record: OpRecord) -> Any:
        """Issue an op, and return its result or results: new tensors, or its `outs`."""
        all_on_host, touches_plain, is_taped = self.cheapest is None, False, False
        for x in record.operands:
            if isinstance(x, Handle):
                if x._device is not HOST:
                    all_on_host = False
                storage = x._storage
                if storage.claims and storage.is_exposed():
                    touches_plain = True
                if storage.tapes:
                    is_taped = True
            elif type(x) is np.ndarray:
                touches_plain = True
        if is_taped:
            results = self._on_tape(record, touches_plain)
        elif all_on_host:
            results = self._on_host(record, self._planner.plan(record), touches_plain)
        else:
            results = self._place(record, touches_plain)
        returned = record.outs or results
        return returned[0] if len(returned) == 1 else tuple(returned)

    def _on_tape(self, record: OpRecord, touches_plain: bool) -> list[Any]:
        notes = [tape.before_op(record) for tape in listeners_of(record.operands)]
        results = self._place(record, touches_plain)
        for note in notes:
            note(results)
        return results

    def _on_host(self, record: OpRecord, plan: Plan, touches_plain: bool) -> list[Any]:
        if (
            plan.seconds <= self.fold_seconds
            and (plan.is_sure or not in_event_loop())
            and (values := _values_now(record)) is not None
        ):
            return self._run(record, plan, values, touches_plain)
        is_on_its_own = self.scheduler.closed and not in_event_loop()
        if is_on_its_own or (touches_plain and _must_finish(record)):
            return self._wait_and_run(record, plan)
        if self.recorder is None:
            return self._schedule(record, plan, HOST, touches_plain)
        if (note := self._note_for(record, plan)) is not None:
            return self._record(record, plan, HOST, touches_plain, note)
        self.recorder.flush(HOST)
        pacing.keep_pace(self.scheduler, pacing.OP_WINDOW)
        return self._schedule(record, plan, HOST, touches_plain)

    def _note_for(self, record: OpRecord, plan: Plan) -> Note | None:
        """None if the op is not for a graph on the host."""
        if (route := plan.route) is None:
            route = plan.route = route_on_host(record, plan.results(record), plan.seconds)
        op = record.op
        if route is Route.TASK or self.scheduler.closed:
            return None
        if (op is ops.ASSIGN and is_copied_in_order(record)) or (
            not op.in_numpy and loud_special_functions()
        ):
            return None
        note = note_for(plan.seconds, 3)
        if note is not None and route is not Route.FUSED:
            note.context, note.may_fail = copy_context(), route is Route.FALLIBLE
        return note

    def _place(self, record: OpRecord, touches_plain: bool) -> list[Any]:
        """A write runs where its target is. Results stay there even if the CPU stands in."""
        device = placement.follow(record.outs or record.inputs)
        if device is not HOST:
            for x in record.operands:  # a device is told what it will produce
                if isinstance(x, Handle) and x._layout is None:
                    x._final_layout()
        plan = self._planner.plan(record)
        if self.cheapest is not None and not record.outs:
            chosen = self.cheapest.choose(record, plan)
            if chosen is HOST is not device and not placement.can_run(device, record, plan):
                self.fallbacks.count(record.op.name, record.operands)
            device = chosen
        if device is HOST:
            return self._on_host(record, plan, touches_plain)
        if placement.can_run(device, record, plan):
            if isinstance(device, StreamDevice) and plan.has_lowering:
                return self._record(record, plan, device, touches_plain)
            if self.recorder is not None:
                self.recorder.flush(device)
            # CuPy's library functions take no care over a target that overlaps an input.
            if not record.outs or record.op.broadcasts_to_out or record.op.minds_overlap:
                return self._schedule(record, plan, device, touches_plain)
            plan.results(record)
            if self._write_in_two_steps(record):
                return []
        self.fallbacks.count(record.op.name, record.operands)
        results = self._on_host(record, plan, touches_plain)
        for result in results:
            result._device = device
        return results

    def _record(
        self,
        record: OpRecord,
        plan: Plan,
        device: Device,
        touches_plain: bool,
        note: Note | None = None,
    ) -> list[Any]:
        """Add it to this thread's graph, or else issue it by itself."""
        results = [self.pending(known, device) for known in plan.results(record)]
        if touches_plain:
            value = record.inputs[0]
            is_number = record.op is ops.ASSIGN and type(value) is np.ndarray and not value.ndim
            if is_number and value.dtype == record.outs[0]._dtype_now():  # and so needs no send
                self.settle(value, to_write=False)
                record = OpRecord(ops.ASSIGN, [value[()]], {}, record.outs)
            record = self._detached(record)
        if self.recorder is None or not self.recorder.record(record, device, results, note):
            is_generated = device is not HOST
            work = launch.schedule(self.scheduler, record, device, plan.cost, results, is_generated)
            if self.cheapest is not None:
                self.cheapest.charge(device, record, plan, work.done)
        return results

    def _write_in_two_steps(self, record: OpRecord) -> bool:
        """Compute, then assign. Returns False if the type of the target would have a say."""
        (out,) = record.outs
        first = OpRecord(record.op, record.inputs, record.params)
        if self._planner.plan(first).results(first)[0].dtype != out._dtype_now():
            return False
        self.dispatch(OpRecord(ops.ASSIGN, [self.dispatch(first)], {}, [out]))
        return True

    def _schedule(
        self, record: OpRecord, plan: Plan, device: Device, touches_plain: bool
    ) -> list[Any]:
        results = [self.pending(known, device) for known in plan.results(record)]
        if touches_plain:
            record = self._detached(record)
        work = launch.schedule(self.scheduler, record, device, plan.cost, results)
        if self.cheapest is not None:
            self.cheapest.charge(device, record, plan, work.done)
        return results

    def _wait_and_run(self, record: OpRecord, plan: Plan) -> list[Any]:
        needs: list[Future[Any]] = []
        replicas = [
            access.host_replica(x, needs) if isinstance(x, Handle) else x for x in record.operands
        ]
        for future in needs:
            if not future._done:
                future._wait(None)
            if future._exception is not None:
                return self._fail(record, plan, future)
        for out in record.outs:
            if isinstance(out, Handle):
                access.wait_for_readers(out._storage.history)
        values = [
            access.value_in(x, replica.buffer) if isinstance(x, Handle) else x
            for x, replica in zip(record.operands, replicas, strict=True)
        ]
        return self._run(record, plan, values, True)

    def _run(
        self, record: OpRecord, plan: Plan, values: list[Any], touches_plain: bool
    ) -> list[Any]:
        """Run it on this thread. It ends before the next op is issued, so no history lists it."""
        count = len(record.inputs)
        if touches_plain:
            for index, operand in enumerate(record.operands):
                if isinstance(operand, np.ndarray):
                    self.settle(operand, to_write=index >= count)
        for out in record.outs:
            if isinstance(out, Handle):
                out._storage.note_write(HOST, out._storage.replicas[HOST])
        try:
            if (tracer := self.scheduler.tracer) is None:
                results = run_on_host(self.scheduler, record, values)
            else:
                results = tracer.call(record.op.name, run_on_host, self.scheduler, record, values)
        except Exception as error:
            if any(map(is_plain, record.outs)):
                raise
            failure = error.with_traceback(None)  # our own frames, which will hold its tensors
        else:
            return list(map(self.own, results))
        plan.results(record)  # which raises an error of type here and now
        return self._fail(record, plan, _failed(failure, record.op))

    def _fail(self, record: OpRecord, plan: Plan, failed: Future[Any]) -> list[Any]:
        """Fail just as a scheduled op would, so that folding never shows."""
        if any(map(is_plain, record.outs)):
            failed.result()
        results = [self.pending(known, HOST) for known in plan.results(record)]
        self._spoil([*record.outs, *results], failed)
        return results

    def _spoil(self, tensors: list[Handle], failed: Future[Any]) -> None:
        if (scope := scope_for_op(self.scheduler)) is not None:
            scope.watch(failed)
        for tensor in tensors:
            tensor._storage.history.add_write(Work(failed, failed, HOST))

    def _detached(self, record: OpRecord) -> OpRecord:
        inputs = [self.detach(operand) for operand in record.inputs]
        return OpRecord(record.op, inputs, record.params, record.outs)

    def detach(self, operand: Any) -> Any:
        """Replace an operand that the user could change by a tensor that they cannot."""
        if isinstance(operand, np.ndarray):
            self.settle(operand, to_write=False)
            if operand.nbytes > SMALL_BYTES and is_frozen(operand):
                return self.borrow(operand)
            return self.own(operand.copy("K"))
        if is_plain(operand):
            return self.own(access.peek(operand).copy("K"))
        return operand


def _failed(error: BaseException, op: ops.Op) -> Future[Any]:
    note_origin(error, op.name, Site(user_frame(2)).place)
    failed = settled(error)
    failed._result = WatchedFailure(error, op.name)
    return failed


def is_plain(operand: Any) -> bool:
    if isinstance(operand, Handle):
        return operand._storage.is_exposed()
    return isinstance(operand, np.ndarray)


def _values_now(record: OpRecord) -> list[Any] | None:
    """The operands as NumPy would have them, or None if the op has anything to wait for."""
    values = []
    for x in record.operands:
        if isinstance(x, Handle):
            storage = x._storage
            replica, writes = storage.replicas.get(HOST), storage.history.writes
            if replica is None or (writes and not _all_succeeded(writes)):
                return None
            if replica.arrival is not None and not _all_succeeded({replica.arrival: None}):
                return None
            x = access.value_in(x, replica.buffer)
        values.append(x)
    for out in record.outs:
        if isinstance(out, Handle) and not _all_succeeded(out._storage.history.reads):
            return None
    return values


def _all_succeeded(listing: dict[Work, None]) -> bool:
    """Work stays listed for a moment after it is done, so a long list is a busy one."""
    if len(listing) > _BUSY:
        return False
    for work in [*listing]:  # noqa: SIM110 (a generator would double the cost)
        if not work.done._done or work.done._exception is not None:
            return False
    return True


def _must_finish(record: OpRecord) -> bool:
    """Plain memory can change behind our back, so an op on much of it ends before it returns."""
    if any(map(is_plain, record.outs)):
        return True
    if in_event_loop():  # which a copy holds up for less time than the op and its inputs would
        return False
    for operand in filter(is_plain, record.inputs):
        if isinstance(operand, Handle):
            if operand._final_layout().nbytes > SMALL_BYTES:
                return True
        elif operand.nbytes > SMALL_BYTES and not is_frozen(operand):
            return True
    return False
