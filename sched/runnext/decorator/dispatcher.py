"""The ops of one call. Those that a subclass does not take are NumPy's own, on their own line."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np

from runnext.core.text import name_of
from runnext.decorator.authors import Authors
from runnext.decorator.face import CallTensor
from runnext.decorator.journal import DIRECT, FOLDED, Journal
from runnext.memory.history import History
from runnext.memory.layout import Array
from runnext.memory.plain import borrow
from runnext.memory.realm import Realm
from runnext.memory.storage import Storage
from runnext.tensor import access, ops
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.fusion.tiling import is_large
from runnext.tensor.handle import Handle
from runnext.tensor.pacing import HostOp
from runnext.tensor.record import NO_ROW, OpRecord, run_kernel
from runnext_devices.cpu import HOST
from runnext_devices.device import Device

WRAPPED_KINDS = "fiubc"


class CallDispatcher(Dispatcher):
    """Only the calling thread defers. Other threads, and tensors that outlive it, get NumPy."""

    def __init__(self, parent: Dispatcher, authors: Authors, min_size: int) -> None:
        super().__init__(parent.scheduler, parent.devices, CallTensor, by_cost=False)
        self.fallbacks, self._planner, self.deferrer = parent.fallbacks, parent._planner, None
        self.authors = authors
        self.journal = Journal()
        self.alive: weakref.WeakValueDictionary[int, CallTensor] = weakref.WeakValueDictionary()
        self.thread: int | None = get_ident()  # None once the call is over
        self._min_size = min_size
        # Plain NumPy code waits for no task that declared its arrays, and neither does this.
        self._realm = Realm(None)
        self._arguments: list[Storage] = []

    def take_arguments(self, arrays: Iterable[Array], device: Device) -> list[CallTensor]:
        """Those that overlap act as one storage: with one history, and exposed together."""
        tensors = [self.borrow(array, device) for array in arrays]
        self._arguments = [tensor._storage for tensor in tensors]
        claims: dict[History, Any] = {}
        for storage in self._arguments:
            storage.claims = claims.setdefault(storage.history, set())
        return tensors

    def finish(self) -> None:
        """Wait for everything that the call has begun, and raise the first failure."""
        for storage in self._arguments:  # an executor's tensor may have met one in an op
            for work in [*storage.history.reads]:
                if isinstance(work.done, HostOp) and not work.done._done:
                    work.done._wait(None)

    def close(self) -> None:
        self.thread, self.journal, self._arguments = None, Journal(), []

    def borrow(self, array: Array, device: Device = HOST) -> Any:
        storage = Storage(HOST, None, None)
        layout = borrow(self.scheduler, array, storage, self._realm)
        tensor = CallTensor(self, storage, device, layout)
        tensor._plain = array
        return tensor

    def settle(self, array: Array, *, to_write: bool) -> None:
        access.settle_borrowers(self._realm, array, to_write=to_write)

    def fold(self, fn: Callable[..., Any], *values: Any) -> Any:
        return self.adopt(self._call(FOLDED, name_of(fn), fn, values, {}), HOST)

    def fold_write(self, target: Handle, op: ops.Op, fn: Callable[..., Any], *values: Any) -> Any:
        self._call(FOLDED, op.name, fn, values, {})
        return target

    def invoke(
        self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], name: str
    ) -> Any:
        operands = (getattr(fn, "__self__", None), *args, *kwargs.values())
        return self._call(_action_on(operands), name, fn, args, kwargs)

    def note_direct(self, name: str, operands: Iterable[Any]) -> None:
        self.journal.here().ops[_action_on(operands), name] += 1

    def adopt(self, value: Array | np.generic, device: Device) -> Any:
        """An array stays plain unless it is worth fusing later ops on it."""
        if type(value) is not np.ndarray or self.thread != get_ident():
            return value
        if is_large(value.shape):
            self.start_deferred()
        elif value.size < self._min_size:
            return value
        return self.borrow(value, device) if value.dtype.kind in WRAPPED_KINDS else value

    def missing_attribute(self, tensor: Handle, name: str) -> Any:
        """Such as `base`, or a mapped file's `flush`."""
        assert isinstance(tensor, CallTensor)
        plain = tensor._plain
        if plain is None and name == "flush":  # of a slice
            whole = [x._plain for x in self.alive.values() if x._storage is tensor._storage]
            plain = next((x for x in whole if type(x) is np.memmap), None)
        if name.startswith("_") or not hasattr(np.ndarray if plain is None else plain, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if name == "base" and plain is None and tensor._layout is tensor._storage.layout:
            return None
        exposed = access.expose(tensor)
        # `resize` could move the memory from under its tensors.
        return getattr(exposed if plain is None or name == "resize" else plain, name)

    def offer(self, record: OpRecord) -> Any:
        if self.thread != get_ident():
            return NO_ROW
        for x in record.operands:
            if isinstance(x, Handle) and x._dispatcher is not self:
                return NO_ROW
        return self._take(record)

    def dispatch(self, record: OpRecord) -> Any:
        """For a copy, which the caller needs as a tensor."""
        if (result := self.offer(record)) is not NO_ROW:
            return result
        (source,) = record.inputs
        return self.own(self._run_now(record, [access.peek(source)]), source._device)

    def _take(self, record: OpRecord) -> Any:
        """The op's result, or NO_ROW. It runs on the calling thread, on this call's tensors."""
        raise NotImplementedError

    def _run_now(self, record: OpRecord, values: list[Any]) -> Any:
        arguments = record.op, np, values, record.params, ()
        call = self.journal.here().call
        if (tracer := self.scheduler.tracer) is not None:
            call = partial(tracer.call, record.op.name, call)
        (result,) = call(run_kernel, arguments, {})
        self.note_direct(record.op.name, [result])
        return result

    def _call(
        self, action: str, name: str, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        spot = self.journal.here()
        spot.ops[action, name] += 1
        result, tracer = None, self.scheduler.tracer
        try:
            if tracer is not None:
                tracer.enter(name, spot.site.place)
            result = spot.call(fn, args, kwargs)
            return result
        except BaseException as error:
            if (ours := error.__traceback__) is not None and ours.tb_next is not None:
                ours.tb_next = ours.tb_next.tb_next  # the stand-in, which would repeat their line
            del ours
            raise
        finally:
            if tracer is not None:
                tracer.leave(result)


def _action_on(operands: Iterable[Any]) -> str:
    for x in operands:
        if type(x) in (list, tuple):
            if _action_on(x) is DIRECT:
                return DIRECT
        elif isinstance(x, np.ndarray) and is_large(x.shape):
            return DIRECT
    return FOLDED
