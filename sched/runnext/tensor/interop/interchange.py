"""Exchanging data with other libraries: a GPU's own arrays, and DLPack."""

from typing import TYPE_CHECKING, Any

import numpy as np

from runnext.core.lowlevel import DONE, Future
from runnext.memory.history import Work
from runnext.memory.layout import Layout
from runnext.memory.storage import Replica
from runnext.tensor import access
from runnext.tensor.autograd_hooks import note_export
from runnext.tensor.handlers import views
from runnext.tensor.impl import TensorImpl
from runnext.tensor.runtime.device_work import DeviceOp, take_over
from runnext.tensor.runtime.launch import view_on
from runnext.tensor.runtime.transfers import operand_on
from runnext_devices.cuda.discovery import CudaDevice, cuda_device, survey
from runnext_devices.streams.device import StreamDevice
from runnext_devices.streams.driver import DeviceArray, Stream, holds
from runnext_devices.sync.event import Event

if TYPE_CHECKING:
    from runnext.tensor.dispatch import Dispatcher

_DLPACK_HOST = (1, 0)  # a device type and a number
_DLPACK_CUDA = 2  # a device type
_DLPACK_NO_WAIT = -1  # as a stream: the producer need not synchronize


def from_device_array(
    dispatcher: "Dispatcher", array: DeviceArray, device: StreamDevice, copy: bool
) -> Any:
    """A tensor of a CuPy or simulated array, ordered after the caller's current stream."""
    dispatcher.devices.find(device)  # raises if this executor does not have it
    replica = Replica()
    layout, event = admit(array, device, copy, replica)
    tensor = dispatcher.pending(layout, device)
    tensor._storage.replicas[device] = replica
    done = DeviceOp(dispatcher.scheduler, "tensor")
    done.follow(event)
    tensor._storage.history.add_write(Work(DONE, done, device))
    return tensor


def admit(
    array: DeviceArray, device: StreamDevice, copy: bool, replica: Replica, any_order: bool = True
) -> tuple[Layout, Event]:
    """Give `replica` the array or a dense copy of it, and return its layout and when it is ready.

    A borrowed array is read-only, because a write that ran on the CPU would never reach it.
    """
    fortran = any_order and array.flags.f_contiguous and not array.flags.c_contiguous
    as_it_is = not copy and (fortran or array.flags.c_contiguous)
    order = None if as_it_is else "F" if fortran else "C"
    replica.buffer, event = device._parts.external.admit(array, order)
    axes = range(array.ndim)[:: -1 if fortran else 1]
    return Layout.dense(array.shape, array.dtype, axes)._replace(writeable=copy), event


def native_copy(tensor: TensorImpl) -> TensorImpl:
    """A dense, aligned copy in native byte order."""
    dtype = tensor._final_layout().dtype.newbyteorder("=")
    if not holds(dtype):
        raise TypeError(f"a GPU has no arrays of dtype {dtype}")
    copy: TensorImpl = views.converted(tensor, dtype)
    return copy


def to_device_array(tensor: TensorImpl, user: Stream | None = None) -> DeviceArray:
    """Wait for the value, and return a copy as an array of the tensor's device.

    When it is dropped, its memory is not reused until the stream `user` is done with it. The
    default is the current stream.
    """
    device = tensor._device
    if not isinstance(device, StreamDevice):
        device = tensor._dispatcher.devices.find("cuda:0")
        assert isinstance(device, StreamDevice)
    needs: list[Future[Any]] = []
    replica, layout = operand_on(device, native_copy(tensor), needs)
    for future in needs:
        future.result()
    arrays = []

    # The view is taken in a kernel, because a kernel runs once its buffer is on the device, and
    # its event settles once the value is there. Traces show the function's name.
    def cupy(xp: Any, block: DeviceArray) -> tuple[()]:
        arrays.append(view_on(xp, block, layout))
        return ()

    try:
        device.launch(cupy, [replica.buffer], (), 0)[1].wait()
    except Exception as error:
        take_over(error)
        raise
    return device._parts.external.release(arrays.pop(), user)


def import_dlpack(source: Any, copy: bool | None) -> Any:
    """Another library's array as a CuPy array if it is on a CUDA card, or else as a NumPy array."""
    if not hasattr(source, "__dlpack__"):
        raise AttributeError(f"a {type(source).__name__} has no __dlpack__; use asarray for it")
    kind, index = source.__dlpack_device__()
    if kind == _DLPACK_CUDA:
        cuda_device(index)  # raises the reason if CuPy or that card is missing
        return survey().cupy.from_dlpack(source)
    if kind == _DLPACK_HOST[0]:
        return np.from_dlpack(source)
    return np.from_dlpack(source, device="cpu", copy=copy)


def dlpack_device(tensor: TensorImpl) -> tuple[int, int]:
    if isinstance(tensor._device, CudaDevice):
        return _DLPACK_CUDA, tensor._device._driver.index
    return _DLPACK_HOST


def to_dlpack(tensor: TensorImpl, stream: Any, max_version: Any, dl_device: Any, copy: Any) -> Any:
    note_export(tensor, "exported through DLPack")
    if isinstance(device := tensor._device, CudaDevice):
        if copy is False:
            raise BufferError("a tensor leaves a GPU as a copy, so copy=False cannot be honoured")
        if dl_device is None or tuple(dl_device) != _DLPACK_HOST:
            if stream is not None and not (isinstance(stream, int) and stream >= _DLPACK_NO_WAIT):
                raise ValueError(f"stream must be None, -1 or a stream's handle, not {stream!r}")
            array = to_device_array(tensor, device._driver.consumer_stream(stream))
            # It is finished, so the consumer has nothing to wait for.
            return array.__dlpack__(
                stream=_DLPACK_NO_WAIT, max_version=max_version, dl_device=dl_device
            )
    array = access.export(tensor)[...]
    return array.__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy)
