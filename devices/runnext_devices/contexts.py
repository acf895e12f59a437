"""Moving one array to or from a GPU, with no executor. Making a context starts the transfer."""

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
        """Wait for the transfer, and return the array that it has filled.

        `timeout` is in seconds, and None means no limit. Raises `TimeoutError` once it has passed,
        and the transfer goes on. Raises the transfer's own error if it has failed.
        """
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
    """A copy of an array to a GPU, which starts when the context is made. It needs no executor.

    ```python
    send = runnext.SendContext(np.arange(10.0), "sim:0")
    on_device = send.result()  # or: await send
    ```

    Parameters:

    - `source`: a NumPy array with any strides, or an array on another device.
    - `device`: a device, or a name such as `"cuda:0"` or `"sim:0"`.

    `result()` and `await` give a new C-ordered array on the device, which on a CUDA device is a
    CuPy array. The context has two `Event` attributes:

    - `source_released` settles once `source` has been read. Do not change `source` before then.
    - `event` settles once the data has arrived, or fails with the transfer's error.

    Raises `DeviceError` if there is no such device, `ValueError` if it is not a GPU or a simulated
    one, and `TypeError` if the device has no arrays of that dtype, or if `source` is more than its
    elements, as a masked array is.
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
    """A copy of a GPU's array to the host, which starts when the context is made.

    It needs no executor. It sees the results of the kernels that are queued on the caller's current
    stream at that moment.

    ```python
    on_host = runnext.ReceiveContext(on_device).result()  # or await the context
    ```

    Parameters:

    - `source`: a CuPy array, or an array on a simulated device.
    - `out`: a writeable NumPy array to fill, with the same shape and dtype. By default it is new.

    `result()` and `await` give the NumPy array. The attribute `event` is an `Event` that settles
    once the data has arrived, or fails with the transfer's error. Until then, do not change
    `source` or use `out`.

    Raises `TypeError` if `source` is not on a device or if `out` has another type or dtype, and
    `ValueError` if `out` has another shape or is read-only.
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
    """A receive within some other call.

    Race mode ends a step only where the user makes a context.
    """

    __init__ = ReceiveContext.__init__


def admit_in_c_order(array: DeviceArray, home: StreamDevice) -> tuple[StreamBuffer, Event]:
    """Wrap a user's device array as a C-ordered buffer. The event settles once it is written."""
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
