"""The fallback for a function with no row: wait for its operands, and call it on the host.

Nothing says what such a function returns, so the caller waits to learn the form of
the result. One that may write to its arguments has them to itself.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from runnext.memory.layout import Array, Layout
from runnext.memory.plain import address
from runnext.tensor import access
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.handle import Handle
from runnext.tensor.placement import follow
from runnext_devices.cpu import HOST
from runnext_devices.registry import device_of


def call_opaque(
    dispatcher: Dispatcher,
    fn: Callable[..., Any] | str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    may_write: bool = True,
    name: str | None = None,
) -> Any:
    """Returns what `fn` returns, with the arrays that are ours to keep turned into tensors.

    A string names a method of the first argument.
    """
    name = name or (fn if isinstance(fn, str) else fn.__name__)
    call = _Call(dispatcher, may_write)
    args = call.unwrap(args)
    kwargs = {name: call.unwrap(value) for name, value in (kwargs or {}).items()}
    device = follow(tensor for _, tensor in call.tensors.values())
    if device is not HOST:
        dispatcher.fallbacks.count(name)
        call.home = device if dispatcher.cheapest is None else HOST
    if isinstance(fn, str):
        fn, args = getattr(args[0], fn), args[1:]
    elif not call.tensors:
        # They are in another kind of container, and NumPy's dispatch would ask us again.
        fn = getattr(fn, "_implementation", fn)
    return call.wrap(dispatcher.invoke(fn, args, kwargs, name))


class _Call:
    def __init__(self, dispatcher: Dispatcher, may_write: bool) -> None:
        self.dispatcher = dispatcher
        self.may_write = may_write
        self.home = HOST  # of the results
        # By the id of the value that the function sees, which each entry keeps alive.
        self.tensors: dict[int, tuple[Any, Handle]] = {}
        self.plain: dict[int, Array] = {}

    def unwrap(self, item: Any) -> Any:
        if isinstance(item, Handle):
            value = access.expose(item) if self.may_write else access.peek(item)
            self.tensors[id(value)] = (value, item)
            return value
        if isinstance(item, np.ndarray):
            self.dispatcher.settle(item, to_write=self.may_write)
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
            return self.dispatcher.adopt(result, self.home)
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
        return self.dispatcher.adopt(array, self.home)
