"""The fallback for a function with no op: wait for its operands, and call it on the host.

It runs on the calling thread and not as a task. Its result could be a tuple, a scalar or a view,
and the caller cannot go on without knowing which. A function that may write to its arguments also
waits for the ops that still have to read them.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from runnext.memory.layout import Array, Layout, address
from runnext.memory.ndarrays import SMALL_BYTES
from runnext.tensor import access
from runnext.tensor.autograd_hooks import FallbackCall, TapeListener, listeners_of
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.devices.placement import follow
from runnext.tensor.impl import TensorImpl
from runnext_devices.cpu import HOST
from runnext_devices.registry import device_of

if TYPE_CHECKING:
    from runnext.tensor.dispatch import Dispatcher


def call_fallback(
    dispatcher: "Dispatcher",
    fn: Callable[..., Any] | str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    may_write: bool = True,
    name: str | None = None,
) -> Any:
    """Call `fn` on the tensors' values, and return its result with new arrays as tensors.

    If `fn` is a string, it names a method of the first argument.
    """
    name = name or (fn if isinstance(fn, str) else fn.__name__)
    if RECORDINGS and (recording := recording_here()):
        return recording.add_call(name, fn, args, kwargs or {})
    call = _Call(dispatcher, may_write)
    nbytes = dispatcher.cpu_fallbacks.bytes_to_fetch((*args, *kwargs.values()) if kwargs else args)
    args = call.unwrap(args)
    kwargs = {name: call.unwrap(value) for name, value in (kwargs or {}).items()}
    device = follow(tensor for _, tensor in call.tensors.values())
    if device is not HOST:
        dispatcher.cpu_fallbacks.count_fetched(name, nbytes)
        call.result_device = device if dispatcher.cost_placement is None else HOST
    if tapes := listeners_of(tensor for _, tensor in call.tensors.values()):
        operands = [*call.tensors.values()], [*call.plain.values()]
        return _on_tape(call, tapes, FallbackCall(name, fn, args, kwargs, *operands, may_write))
    return call.make(name, fn, args, kwargs)


def _on_tape(call: "_Call", tapes: list[TapeListener], described: FallbackCall) -> Any:
    name, fn, args, kwargs, *_ = described
    notes = [tape.before_call(described) for tape in tapes]
    try:
        result = call.make(name, fn, args, kwargs)
    except ValueError as error:
        if described.may_write and "read-only" in str(error):
            raise RuntimeError(
                f"{name!r} has no gradient, so it cannot write to a tensor that a Tape holds"
            ) from error
        raise
    for note in notes:
        note(result)
    return result


class _Call:
    """One call: it turns tensors into values on the way in, and back on the way out."""

    def __init__(self, dispatcher: "Dispatcher", may_write: bool) -> None:
        self.dispatcher = dispatcher
        self.may_write = may_write
        self.result_device = HOST
        # By the id of the value that the function sees, which each entry keeps alive.
        self.tensors: dict[int, tuple[Any, TensorImpl]] = {}
        self.plain: dict[int, Array] = {}

    def make(self, name: str, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(fn, str):
            fn, args = getattr(args[0], fn), args[1:]
        elif not self.tensors:
            # The tensors are in a container that `unwrap` does not open. NumPy's dispatch would
            # find them and come back here, so it is skipped.
            fn = getattr(fn, "_implementation", fn)
        if (tracer := self.dispatcher.scheduler.tracer) is not None:
            return self.wrap(tracer.call(name, fn, *args, **kwargs))
        return self.wrap(fn(*args, **kwargs))

    def unwrap(self, item: Any) -> Any:
        if isinstance(item, TensorImpl):
            value = access.export(item) if self.may_write else access.read_in_place(item)
            self.tensors[id(value)] = (value, item)
            return value
        if isinstance(item, np.ndarray):
            self.dispatcher.synchronize(item, to_write=self.may_write)
            self.plain[id(item)] = item
        elif type(item) in (list, tuple):
            return type(item)(map(self.unwrap, item))
        elif (device := device_of(item)) is not None:
            raise TypeError(
                f"wrap an array on {device} with Executor.tensor to mix it with tensors"
            )
        return item

    def wrap(self, result: Any) -> Any:
        if isinstance(result, np.number | np.bool_ | np.datetime64):
            return self.dispatcher.own(result, self.result_device)
        if type(result) is np.ndarray:
            return self._wrap_array(result)
        if type(result) in (list, tuple):
            return type(result)(map(self.wrap, result))
        if isinstance(result, tuple) and hasattr(result, "_make"):
            return result._make(map(self.wrap, result))
        return result

    def _wrap_array(self, array: Array) -> Any:
        if id(array) in self.tensors:
            return self.tensors[id(array)][1]
        if id(array) in self.plain or array.dtype.hasobject:
            return array
        if not array.flags.owndata:
            for value, tensor in self.tensors.values():
                if isinstance(value, np.ndarray) and np.may_share_memory(array, value):
                    offset = tensor._final_layout().offset + address(array) - address(value)
                    writeable = array.flags.writeable and tensor._final_layout().writeable
                    return tensor._view(
                        Layout(array.shape, array.dtype, array.strides, writeable, offset=offset)
                    )
            if any(np.may_share_memory(array, plain) for plain in self.plain.values()):
                return array  # a view of the user's own memory stays plain
        if array.nbytes > SMALL_BYTES:
            self.dispatcher.start_deferred()
        made = self.dispatcher.borrow(
            array, self.result_device
        )  # the results of one call may share memory
        made._storage.borrowed.is_users = False
        return made
