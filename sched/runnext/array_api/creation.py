"""Making tensors, and choosing their executor and device."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from runnext.defaults import default_executor
from runnext.tensor.bound_device import BoundDevice, bind_device, resolve_device
from runnext.tensor.constructors import blank, make_tensor
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.handlers import views
from runnext.tensor.interop.interchange import import_dlpack
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.registry import device_of

__all__ = [
    "arange",
    "asarray",
    "astype",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]

DeviceLike: TypeAlias = Device | str | None
ShapeLike: TypeAlias = int | tuple[int, ...]


def destination(device: DeviceLike, *given: Any) -> tuple[Dispatcher, Device]:
    """Where a new tensor goes. What `device` does not say, the first tensor in `given` does."""
    if isinstance(device, BoundDevice):  # which spares making a default executor
        return device._dispatcher, device._device
    if (model := next(_tensors_in(given), None)) is not None:
        dispatcher, usual = model._dispatcher, model._device
    else:
        dispatcher, usual = default_executor()._dispatcher, HOST
    return (dispatcher, usual) if device is None else resolve_device(device, dispatcher)


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def operands(*values: Any) -> tuple[Any, ...]:
    """The values, of which one at least is a tensor, so that NumPy gives a tensor for them."""
    for value in values:
        if isinstance(value, Tensor):
            return values
    # A Python number stays one if it can, since it then takes the dtype of the other operand.
    at = next((i for i, x in enumerate(values) if type(x) not in (int, float, complex)), 0)
    return (*values[:at], asarray(values[at]), *values[at + 1 :])


def as_array(value: Any) -> Any:
    """A tensor that is no scalar."""
    return views.as_array(value) if isinstance(value, Tensor) else asarray(value)


def as_arrays(*values: Any) -> list[Any]:
    """`as_array` of each. The others go to the executor and device of the first tensor."""
    home = bind_device(*destination(None, *values))
    return [as_array(x) if isinstance(x, Tensor) else asarray(x, device=home) for x in values]


def asarray(
    obj: Any, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """Make a tensor of a tensor, an array, a buffer, a number, or nested sequences of those.

    A tensor is copied only if `copy` is True or its dtype or device has to change. Other data is
    copied unless `copy` is False, which borrows it: leave it alone while ops on it are pending.
    With `copy=False`, raises `ValueError` if a copy cannot be avoided.
    """
    dispatcher, target = destination(device, obj)
    if isinstance(obj, list | tuple) and copy is not False and [*_tensors_in(obj)]:
        where = bind_device(dispatcher, target)
        return _as_tensor(np.stack([asarray(x, dtype=dtype, device=where) for x in obj]))
    if isinstance(obj, Tensor):
        source, is_fresh = obj, False
    else:
        source = make_tensor(dispatcher, obj, dtype, copy is not False, None)
        is_fresh, dtype = True, None
        if device is None and device_of(obj) is not None:
            target = source._device  # a CuPy array stays on its card
    moves, converts = target is not source._device, dtype is not None and dtype != source.dtype
    if copy is False and (moves or converts):
        change = f"move it to {target}" if moves else f"convert it to {np.dtype(dtype)}"
        raise ValueError(f"copy=False, but it takes a copy to {change}")
    moved = source._on(dispatcher, target)
    if converts:
        return _as_tensor(moved.astype(dtype))
    return _as_tensor(moved.copy("K")) if (copy or moves) and not is_fresh else moved


def _as_tensor(result: Any) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"a tensor holds plain data, not references; got dtype {result.dtype}")
    return result


def astype(
    x: Tensor, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None, **options: Any
) -> Tensor:
    """Convert `x` to `dtype`. With `copy=False`, return `x` itself if nothing has to change."""
    moved = asarray(x, device=device)
    return _as_tensor(moved.astype(dtype, copy=bool(copy), **options))


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """Make a tensor of any array that has `__dlpack__`. `copy` means what it does for `asarray`."""
    if not isinstance(x, Tensor) and device_of(x) is None:
        x = import_dlpack(x, copy)
    return asarray(x, device=device, copy=copy)


def empty(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Make a tensor whose elements are not set. The default dtype is float64."""
    dispatcher, target = destination(device)
    return blank(dispatcher, np.empty, shape, dtype, target)


def zeros(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Make a tensor of zeros. The default dtype is float64."""
    dispatcher, target = destination(device)
    return blank(dispatcher, np.zeros, shape, dtype, target)


def ones(shape: ShapeLike, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Make a tensor of ones. The default dtype is float64."""
    return full(shape, 1, dtype=np.dtype(dtype), device=device)


def full(
    shape: ShapeLike, fill_value: Any, *, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    """Make a tensor whose elements are all `fill_value`, which also gives the default dtype."""
    value = as_array(asarray(fill_value, dtype=dtype, device=device))
    return _as_tensor(np.broadcast_to(value, shape).copy())


def _like(fn: Callable[..., Any], x: Any, dtype: Any, device: DeviceLike, *value: Any) -> Tensor:
    (x,) = operands(x)
    dispatcher, target = destination(device, x)
    if dispatcher is not x._dispatcher or target is not x._device:
        # Only the form of `x` matters, so a model of one element stands in and `x` is not sent.
        one = blank(dispatcher, np.empty, (), x.dtype, target)
        return _as_tensor(fn(one, *value, dtype=dtype, shape=x.shape))
    return _as_tensor(fn(x, *value, dtype=dtype))


def empty_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Like `empty`, with the shape of `x`, and by default its dtype and device."""
    return _like(np.empty_like, x, dtype, device)


def zeros_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Like `zeros`, with the shape of `x`, and by default its dtype and device."""
    return _like(np.zeros_like, x, dtype, device)


def ones_like(x: Tensor, /, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Like `ones`, with the shape of `x`, and by default its dtype and device."""
    return _like(np.ones_like, x, dtype, device)


def full_like(
    x: Tensor, /, fill_value: Any, *, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    """Like `full`, with the shape of `x`, and by default its dtype and device."""
    return _like(np.full_like, x, dtype, device, fill_value)


def from_numpy(fn: Callable[..., Any], device: DeviceLike, *numbers: Any, **options: Any) -> Tensor:
    """Call a NumPy function that makes a new array from numbers, which may be 0-d tensors."""
    dispatcher, target = destination(device, *numbers)
    array = fn(*[np.array(x)[()] if isinstance(x, Tensor) else x for x in numbers], **options)
    return make_tensor(dispatcher, array, None, True, None)._on(dispatcher, target)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Tensor:
    """Make a tensor of the values from `start`, in steps of `step`, up to but without `stop`."""
    return from_numpy(np.arange, device, start, stop, step, dtype=dtype)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Tensor:
    """Make a tensor of `num` evenly spaced values from `start` to `stop`."""
    return from_numpy(np.linspace, device, start, stop, num, dtype=dtype, endpoint=endpoint)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Tensor:
    """Make a matrix with ones on diagonal `k`, and zeros elsewhere."""
    return from_numpy(np.eye, device, n_rows, n_cols, k, dtype=dtype)
