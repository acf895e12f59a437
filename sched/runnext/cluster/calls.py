"""`options(device="cluster").submit`: a user's function on the cluster.

A call is two tasks. The first waits for the arguments, pickles them and posts the call. The second
is the user's future, and takes the outcome from Dask. Between them the call holds no thread, and it
can be cancelled.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import distributed

from runnext.cluster import on_worker
from runnext.cluster.client_thread import ClientThread
from runnext.cluster.future import ClusterFuture
from runnext.cluster.requests import RemoteValue
from runnext.cluster.serialize import pack
from runnext.core.lowlevel import (
    Cost,
    Dependency,
    DeviceTarget,
    EventFuture,
    Future,
    Submitter,
    Task,
    label_of,
)
from runnext.memory.layout import Layout
from runnext.tensor.call_site import user_frame
from runnext.tensor.declared import Declared
from runnext.tensor.impl import TensorImpl
from runnext.tensor.interop.device_calls import bind_tensor, tensor_read_by
from runnext_devices.device import Device
from runnext_devices.sync.event import Event

_PICKLING = Cost(0.0, may_use_blas=False)


def place_on(device: Device, client_thread: ClientThread) -> DeviceTarget:
    return DeviceTarget(device, partial(_rewrite, device, client_thread), _ClusterSubmitter)


class _ClusterSubmitter(Submitter):
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        assert self._place is not None
        call, args, kwargs = self._place.rewrite(fn, args, kwargs)
        scheduler, caller = self._scheduler, user_frame(1)
        label = label_of(fn) if self._name is None else self._name
        call.value.name = label
        launcher: Task[Any] = Task(scheduler, call, args, kwargs or None, _PICKLING)
        ended = EventFuture(scheduler, label)
        future = ClusterFuture(self._place.device, call.client_thread, call.value, launcher, ended)
        try:
            scope, outer = self._mark(future), self._mark(launcher, is_part=True)
            for task in (launcher, future):
                task._stand_for(label, caller)
            self._link(launcher, args, kwargs)
            if (tracer := scheduler.tracer) is not None:
                tracer.issue(f"{self._place.device} compute", label, 0, [launcher])(ended)
            ended.follow_result(launcher, 0)
            scheduler.submit(launcher)
            scheduler.submit(future, even_if_closed=True)
            if scheduler.cancelling:  # it began between the two, and saw only the first
                future.cancel()
            if outer is not None:
                outer.confirm(launcher)
            if scope is not None:
                scope.confirm(future)
        except BaseException:
            scheduler.retract(future)
            scheduler.retract(launcher)
            raise
        return future


def _rewrite(
    device: Device,
    client_thread: ClientThread,
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Wraps the arguments that are to be used on the cluster, so that the host fetches none."""
    if inspect.iscoroutinefunction(fn):
        raise TypeError("an async function cannot run on the cluster")

    def bind(argument: Any) -> Any:
        if isinstance(argument, Declared):
            argument = tensor_read_by(argument)
        if isinstance(argument, TensorImpl):
            return _TensorArgument(argument, device)
        if isinstance(argument, ClusterFuture) and argument._device is device:
            return _ResultArgument(argument)
        if isinstance(argument, distributed.Future):
            if argument.client is not client_thread.client:
                raise ValueError("a distributed.Future argument must be of this device's client")
            return _RemoteArgument(RemoteValue.of(argument))
        return argument

    return (
        _ClusterCall(fn, client_thread),
        tuple(map(bind, args)),
        {k: bind(v) for k, v in kwargs.items()},
    )


class _RemoteArgument(NamedTuple):
    """An argument that is on the cluster already. The last two fields are as in `InputRef`."""

    value: RemoteValue
    layout: Layout | None = None
    is_packed: bool = False


class _TensorArgument(Dependency):
    """A tensor, which the call waits for on the cluster."""

    __slots__ = ("device", "layout", "replica", "tensor")

    def __init__(self, tensor: TensorImpl, device: Device) -> None:
        tensor._final_layout()
        self.tensor = tensor
        self.device = device

    def _bind(self, reader: Future[Any], inputs: list[Future[Any]]) -> Dependency:
        self.replica, self.layout = bind_tensor(self.device, self.tensor, reader, inputs)
        return self

    def _value(self) -> _RemoteArgument:
        return _RemoteArgument(self.replica.buffer.value, self.layout)


class _ResultArgument(Dependency):
    """The future of another function there, whose value is passed on without being fetched."""

    __slots__ = ("future",)

    def __init__(self, future: ClusterFuture) -> None:
        self.future = future

    def _bind(self, reader: Future[Any], inputs: list[Future[Any]]) -> Dependency:
        inputs.append(self.future)
        return self

    def _value(self) -> _RemoteArgument:
        return _RemoteArgument(self.future._result, is_packed=True)


class _ClusterCall:
    """The function of a call's first task. It posts the call, and returns the event of its end."""

    def __init__(self, fn: Callable[..., Any], client_thread: ClientThread) -> None:
        self.fn = fn
        self.client_thread = client_thread
        self.value = RemoteValue("", on_worker.call)  # made now, so that it can be cancelled

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Event]:
        value = self.value
        positions: dict[RemoteValue, int] = {}

        def placeholder(argument: Any) -> Any:
            if type(argument) is not _RemoteArgument:
                return argument
            position = positions.setdefault(argument.value, len(positions))
            return on_worker.InputRef(position, argument.layout, argument.is_packed)

        arguments = list(map(placeholder, args)), {k: placeholder(v) for k, v in kwargs.items()}
        call = (self.fn, value.name, *arguments, on_worker.errstate_to_send())
        payload = pack(call, f"{value.name!r} or one of its arguments")
        value.payload, value.inputs = payload, list(positions)
        self.client_thread.post(value)
        return (value.event,)
