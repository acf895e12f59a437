"""Moving one array to or from a GPU, with no scheduler. Making a context starts it."""

from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np

from runnext_devices.device import Device
from runnext_devices.host_arrays import Array, as_words, require_plain_elements
from runnext_devices.registry import device_of, open_device
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.device import StreamDevice
from runnext_devices.streams.driver import DeviceArray, holds
from runnext_devices.sync.event import Event


class _Context:
    event: Event

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the array. Raises the transfer's error, or `TimeoutError`."""
        if not self.event.wait(timeout):
            raise TimeoutError
        return self._array()

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self.event.__await__()
        return self._array()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.event!r}>"

    def _array(self) -> Any:
        raise NotImplementedError


class SendContext(_Context):
    """Copies a host array, or another device's array, into a new C-ordered array on `device`.

    Leave `source` unchanged until `source_released` settles. `event` settles when it has arrived.
    """

    def __init__(self, source: Any, device: Device | str) -> None:
        target = open_device(device)
        if not isinstance(target, StreamDevice):
            raise ValueError(f"a send goes to a device such as 'cuda:0', not to {target.name!r}")
        if (home := device_of(source)) is None:
            source = for_a_device(source, target)
        self._target = target
        self._form = (source.shape, source.dtype)
        self._buffer = StreamBuffer(source.nbytes, evictable=False)
        self._handed_over: list[DeviceArray] = []  # the first entry counts
        context = target._parts.context
        self.event, self.source_released = context.event(), context.event()
        if home is None:
            self._start(source)
        elif target._reaches(home):
            buffer, written = admit_in_c_order(source, home)
            written._subscribe(lambda: self._copy_across(home, buffer, written))
        else:
            first_leg = InternalReceive(source)
            first_leg.event._subscribe(lambda: self._go_on_from(first_leg))

    def _start(self, source: Array) -> None:
        self._target._start_send(as_words(source), self._buffer, self.event, self.source_released)

    def _copy_across(self, home: StreamDevice, source: StreamBuffer, written: Event) -> None:
        if written._error() is None:
            events = self.event, self.source_released
            self._target._start_peer_send(home, source, self._buffer, *events)
        else:
            self.source_released.settle()
            self.event._follow(written)

    def _go_on_from(self, first_leg: "ReceiveContext") -> None:
        self.source_released.settle()
        if first_leg.event._error() is None:
            self._start(first_leg._array())
        else:
            self.event._follow(first_leg.event)

    def _array(self) -> DeviceArray:
        if not self._handed_over:
            parts, (shape, dtype) = self._target._parts, self._form
            driver, strides = parts.context.driver, _c_strides(shape, dtype.itemsize)
            view = partial(driver.namespace.view_of, self._buffer.block, shape, dtype, strides, 0)
            array = parts.context.call(driver.current_stream(), view)
            self._handed_over.append(parts.external.release(array))
        return self._handed_over[0]


class ReceiveContext(_Context):
    """Copies a device array, as the caller's current stream will leave it, to the host.

    It goes into `out`, or a new array. Leave both alone until `event` settles.
    """

    def __init__(self, source: DeviceArray, out: Array | None = None) -> None:
        device = device_of(source)
        if device is None:
            raise TypeError(f"a receive starts from a device's array, not {type(source).__name__}")
        if out is None:
            out = np.empty(source.shape, source.dtype)
        else:
            _check_destination(out, source)
        self._out = out
        buffer, _ = admit_in_c_order(source, device)
        self.event = device.receive(buffer, as_words(out))

    def _array(self) -> Array:
        return self._out


class InternalReceive(ReceiveContext):
    """A part of some other call. Race mode ends a step only where the user makes a context."""

    __init__ = ReceiveContext.__init__


def admit_in_c_order(array: DeviceArray, home: StreamDevice) -> tuple[StreamBuffer, Event]:
    """A buffer of the array as the caller's stream will leave it, and an event for that moment."""
    return home._parts.external.admit(array, None if array.flags.c_contiguous else "C")


def for_a_device(source: Any, device: Device) -> Array:
    """A plain array of a dtype that `device` has: `source` itself, unless it is byte-swapped."""
    if isinstance(source, np.ndarray):
        require_plain_elements(source)
    array: Array = np.asarray(source)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not holds(native):
        raise TypeError(f"{device.name} has no arrays of dtype {array.dtype}")
    return array.astype(native, copy=False)


def _check_destination(out: Array, source: DeviceArray) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    require_plain_elements(out)
    if out.shape != source.shape:
        raise ValueError(f"out has shape {out.shape}, but the source has {source.shape}")
    if out.dtype != source.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the source has {source.dtype}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")


def _c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))
