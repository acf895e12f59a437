"""`options(device=...).submit`: a user's function on a GPU, with its array arguments there.

A device admits such functions one at a time, and each waits for its turn as an `async` task.
Otherwise every queued call would hold a thread, and device memory for its arguments.
"""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from itertools import count
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from runnext.admission.device_gate import GatedCall
from runnext.core.lowlevel import DONE, Dependency, Future, blocking, current, label_of
from runnext.memory.history import Work
from runnext.memory.layout import Layout
from runnext.memory.storage import Replica
from runnext.tensor import access
from runnext.tensor.autograd_hooks import note_export
from runnext.tensor.declared import Declared
from runnext.tensor.impl import TensorImpl
from runnext.tensor.interop.interchange import native_copy
from runnext.tensor.interop.working_copy import WorkingCopy
from runnext.tensor.runtime.device_work import take_over
from runnext.tensor.runtime.launch import view_on
from runnext.tensor.runtime.transfers import operand_on
from runnext_devices.contexts import InternalReceive, admit_in_c_order, for_a_device
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.host_arrays import Array, as_words
from runnext_devices.registry import device_of
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.device import StreamDevice
from runnext_devices.streams.driver import holds
from runnext_devices.streams.function_scope import FunctionScope
from runnext_devices.sync.event import Event

_ranks = count()
_MAX_NESTING = 8  # of the containers in a result that are searched for arrays


class _Resident(NamedTuple):
    """An array argument on the device. With no layout, the block is the user's own array."""

    buffer: StreamBuffer
    layout: Layout | None
    is_tensor: bool = False
    is_declared: bool = False  # by `reads`, so it needs no working copy


def place_call(
    device: StreamDevice, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function and the arguments to submit in the place of the user's."""
    if inspect.iscoroutinefunction(fn):
        raise TypeError("an async function cannot run on a device: its stream belongs to a thread")

    def bind(argument: Any) -> Any:
        if isinstance(argument, Declared):
            return _TensorArgument(tensor_read_by(argument), device, is_declared=True)
        if isinstance(argument, TensorImpl):
            return _TensorArgument(argument, device)
        return _from_any_device(argument, device)  # here, to follow the submitter's stream

    return DeviceCall(fn, device), tuple(map(bind, args)), {k: bind(v) for k, v in kwargs.items()}


def tensor_read_by(declared: Declared) -> TensorImpl:
    if declared.to_write or not isinstance(declared.subject, TensorImpl):
        raise TypeError(
            "writes(), and reads() of a plain array, order host memory; a device works on copies"
        )
    return declared.subject


def lost_write(label: str, argument: int | str) -> ValueError:
    """The error for a write to an argument. `argument` is a keyword, or a position from 0."""
    which = repr(argument) if isinstance(argument, str) else argument + 1
    return ValueError(
        f"{label!r} wrote to its argument {which}, but a device works on copies, so the write "
        "would be lost; return a new array, or begin with `x = x.copy()`"
    )


def bind_tensor(
    device: Device, tensor: TensorImpl, reader: Future[Any], inputs: list[Future[Any]]
) -> tuple[Replica, Layout]:
    """Where `reader` will find the tensor as it is now. Later writes wait for that task."""
    note_export(tensor, "passed to a task")
    inputs.append(DONE)  # a task with no inputs would not look for deferred arguments
    if tensor._storage.is_exposed():
        tensor = tensor._dispatcher.own(access.read_in_place(tensor).copy("K"))
    place = operand_on(device, tensor, inputs)
    tensor._storage.history.add_read(Work(reader, reader, HOST))
    return place


class _TensorArgument(Dependency):
    __slots__ = ("device", "is_declared", "layout", "replica", "tensor")

    def __init__(self, tensor: TensorImpl, device: StreamDevice, is_declared: bool = False) -> None:
        _, dtype, strides, _, _, offset = tensor._final_layout()
        usable = holds(dtype) and not any(step % dtype.itemsize for step in (*strides, offset))
        self.tensor = tensor if usable else native_copy(tensor)
        self.device = device
        self.is_declared = is_declared

    def _bind(self, reader: Future[Any], inputs: list[Future[Any]]) -> Dependency:
        self.replica, self.layout = bind_tensor(self.device, self.tensor, reader, inputs)
        return self

    def _value(self) -> _Resident:
        return _Resident(self.replica.buffer, self.layout, True, self.is_declared)


def _from_any_device(value: Any, device: StreamDevice) -> Any:
    home = device_of(value)
    if home is None:
        return value
    if home is device:
        return _Resident(device._parts.external.admit(value, None)[0], None)
    if device._reaches(home):
        return _OnPeer(home, *admit_in_c_order(value, home), Layout.dense(value.shape, value.dtype))
    return _InTransit(InternalReceive(value))


class _OnPeer(NamedTuple):
    """An array on another GPU, from which this one can copy directly."""

    home: StreamDevice
    buffer: StreamBuffer
    written: Event
    layout: Layout


class _InTransit(NamedTuple):
    """An array on another GPU, on its way through the host."""

    first_leg: InternalReceive


class DeviceCall(GatedCall):
    """An `async` task, so that it holds a thread only while the function itself runs."""

    device: StreamDevice

    def __init__(self, func: Callable[..., Any], device: StreamDevice) -> None:
        self.func = func  # spelled as in `partial`, to lend the task its name
        self.device = device
        self.rank = next(_ranks)
        self._submitters_stream = device._parts.context.driver.current_stream()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        coroutine: Any = self._run([*args, *kwargs.values()], list(kwargs))
        coroutine.__qualname__ = label_of(self.func)
        return coroutine

    async def _run(self, values: list[Any], names: list[str]) -> Any:
        arrived: dict[int, Any] = {}  # by id, so that an array given twice is sent once
        for value in values:
            if id(value) not in arrived:
                arrived[id(value)] = await self._bring(value)
        values = [arrived[id(value)] for value in values]
        residents = [value for value in values if type(value) is _Resident]
        scope = FunctionScope(self.device, label_of(self.func), [x.buffer for x in residents])
        await _taking_over(scope.ready)
        has_copies = any(x.layout is not None and not x.is_declared for x in residents)
        follow = self._issue("compute", f"kernels of {label_of(self.func)}", 0)
        try:
            with blocking(), scope.running(self.turn.end):
                result, changed = self._call(values, names, scope)
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)  # which hold the memory that a retry needs
            if has_copies:
                error.add_note(
                    "arguments are copied on the device, except tensors in runnext.reads()"
                )
            raise
        finally:
            finished = scope.leave()
            if follow is not None:
                follow(finished)
            await self.turn.pass_on()
            await _taking_over(finished)
        for argument, flag in changed.items():
            if flag[0]:
                raise lost_write(label_of(self.func), argument)
        release = partial(self.device._parts.external.release, asker=self._submitters_stream)
        own = {id(x.buffer.block) for x in residents if x.layout is None}
        return self._map_arrays(lambda x: x if id(x) in own else release(x), result)

    async def _bring(self, value: Any) -> Any:
        """Start the send of an argument that is an array, and return any other as it is."""
        value = _from_any_device(value, self.device)  # a future's result
        if type(value) is _OnPeer:
            await value.written
            start = partial(self.device._peer_send, value.home, value.buffer)
            return self._send(start, value.layout)
        if type(value) is _InTransit:
            value = await value.first_leg
        if not isinstance(value, np.ndarray):
            return value
        array = for_a_device(value, self.device)
        layout = Layout.dense(array.shape, array.dtype)
        return self._send(partial(self.device.send, as_words(array)), layout)

    def _send(
        self, start: Callable[[], tuple[StreamBuffer, Event, Event]], layout: Layout
    ) -> _Resident:
        follow = self._issue("upload", "send", layout.nbytes)
        buffer, arrived, _ = start()
        if follow is not None:
            follow(arrived)
        return _Resident(buffer, layout)

    def _issue(self, stream: str, name: str, nbytes: int) -> Callable[[Event], None] | None:
        """Tell the tracer, if there is one. Returns what to call with the work's event."""
        assert current.runner is not None
        tracer = current.runner.scheduler.tracer
        return None if tracer is None else tracer.issue(f"{self.device} {stream}", name, nbytes)

    def _call(
        self, values: list[Any], names: list[str], scope: FunctionScope
    ) -> tuple[Any, dict[int | str, Array]]:
        """The result, and flags that will tell which arguments it has changed."""
        xp, blocks = self.device._parts.context.driver.namespace, iter(scope.blocks)
        split = len(values) - len(names)
        keys: list[int | str] = [*range(split), *names]
        copies: dict[tuple[StreamBuffer, Layout], tuple[int | str, WorkingCopy]] = {}
        arguments, tensors = [], []
        for key, value in zip(keys, values, strict=True):
            if type(value) is not _Resident:
                arguments.append(value)
                continue
            block, layout = next(blocks), value.layout
            if layout is None:
                arguments.append(block)
            elif value.is_declared or not layout.nbytes:
                arguments.append(view_on(xp, block, layout))
            else:
                if (place := (value.buffer, layout)) not in copies:
                    copies[place] = key, WorkingCopy(xp, block, layout)
                _, copy = copies[place]
                block = copy.block
                arguments.append(copy.array)
            if value.is_tensor:
                tensors.append(block)
        result = self.func(*arguments[:split], **dict(zip(names, arguments[split:], strict=True)))
        changed = {key: scope.fetch(copy.has_changed()) for key, copy in copies.values()}

        def detached(array: Any) -> Any:
            """A view would follow later writes to a tensor, or hold all of its working copy."""
            return array.copy() if any(xp.may_share_memory(array, x) for x in tensors) else array

        return self._map_arrays(detached, result) if tensors else result, changed

    def _map_arrays(self, fn: Callable[[Any], Any], item: Any, depth: int = 0) -> Any:
        """Apply `fn` to this device's arrays in a result, also inside tuples, lists and dicts."""
        kind = type(item)
        if depth >= _MAX_NESTING or not (kind in (list, tuple, dict) or hasattr(kind, "_make")):
            return fn(item) if device_of(item) is self.device else item
        old = item.values() if kind is dict else item
        new = [self._map_arrays(fn, part, depth + 1) for part in old]
        if all(map(is_, new, old)):
            return item
        return getattr(kind, "_make", kind)(zip(item, new, strict=True) if kind is dict else new)


async def _taking_over(work: Any) -> None:
    """The task reports the error, so the device's op that had it first must not."""
    try:
        await work
    except Exception as error:
        take_over(error)
        raise
