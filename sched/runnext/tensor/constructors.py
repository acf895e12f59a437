"""Making tensors: from arrays, from other tensors, from futures, and of zeros."""

import concurrent.futures
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from runnext import ops
from runnext.core.lowlevel import Cost, Future, OpTask, adopt, scope_for_op
from runnext.memory.history import Work
from runnext.memory.layout import Array, Layout
from runnext.memory.ndarrays import borrow
from runnext.ops.spec import TensorSpec, check_against, is_known, merge_shapes, merge_specs
from runnext.tensor.autograd_hooks import OPEN_HERE
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.handlers import views
from runnext.tensor.handlers.binding import is_numeric
from runnext.tensor.impl import TensorImpl
from runnext.tensor.interop.interchange import admit, from_device_array
from runnext.tensor.interop.remote_result import RemoteResult
from runnext.tensor.runtime import op_tasks
from runnext.tensor.tensor import Tensor
from runnext_devices.contexts import InternalReceive
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.host_arrays import as_words, require_plain_elements
from runnext_devices.registry import device_of
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.event import Event

_UNKNOWN_SECONDS = 1e-3  # the cost of copying a future's array, whose size is not known yet

# Tensors that borrow one array find each other by its address. A future's array has none yet, so
# a second borrower is given the first one's tensor.
_borrowed: weakref.WeakKeyDictionary[concurrent.futures.Future[Any], Tensor] = (
    weakref.WeakKeyDictionary()
)


def make_tensor(
    dispatcher: Dispatcher,
    source: Any,
    dtype: DTypeLike | None,
    copy: bool,
    spec: TensorSpec | None,
) -> Tensor:
    """Does the work of `Executor.tensor`, except for the move to a device."""
    if spec is not None and not isinstance(spec, TensorSpec):
        raise TypeError(f"spec must be a TensorSpec, not {type(spec).__name__}")
    target = None if dtype is None else np.dtype(dtype)
    _check_dtype(target)
    if RECORDINGS and (recording := recording_here()):
        is_foreign = isinstance(source, concurrent.futures.Future) or device_of(source) is not None
        if is_foreign:
            recording.refuse("makes a tensor of a future or a device's array; do that beforehand")
    tensor: Tensor
    if isinstance(source, concurrent.futures.Future):
        return _from_future(dispatcher, source, target, copy, spec or TensorSpec())
    if (device := device_of(source)) is not None:
        converts = copy and target is not None and target != source.dtype
        source, copy = from_device_array(dispatcher, source, device, copy), converts
    if not isinstance(source, Tensor):
        array = _as_array(dispatcher, source, target, copy)
        tensor = dispatcher.own(array) if copy else dispatcher.borrow(array)
    elif copy:
        tensor = _copy_of(dispatcher, source, target, spec)
    elif target is None or target == source.dtype:
        tensor = source
    else:
        raise ValueError(f"cannot borrow a {source.dtype} tensor as {target}; use copy=True")
    # A copy checks its spec in its own op. A borrower has no op, so it is checked now.
    if spec is not None and merge_specs(tensor.spec, spec) != tensor.spec:
        check_against(spec, tensor.shape, tensor.dtype)
    return tensor


def _copy_of(
    dispatcher: Dispatcher, source: Tensor, dtype: np.dtype[Any] | None, spec: TensorSpec | None
) -> Tensor:
    """A copy that belongs to `dispatcher`, and knows all that `spec` and `source` do."""
    known = TensorSpec(source._shape_now(), source._dtype_now() if dtype is None else dtype)
    refined = known if spec is None else merge_specs(known, spec)
    if refined != known:
        fresh = source._dispatcher.dispatch(
            BoundOp(_REFINE, [source], {"dtype": dtype, "spec": refined})
        )
    elif dtype is None:
        fresh = source.copy("K")
    elif (fresh := views.converted(source, dtype)) is NOT_HANDLED:
        fresh = source.astype(dtype)
    return Tensor(dispatcher, fresh._storage, fresh._device, fresh._layout or refined)


def _checked_copy(xp: Any, value: Any, dtype: np.dtype[Any] | None, spec: TensorSpec) -> Any:
    check_against(spec, value.shape, value.dtype if dtype is None else dtype)
    return value.astype(value.dtype if spec.dtype is None else spec.dtype)


# A copy that fails unless the value fits a spec.
_REFINE = ops.Op(
    "tensor",
    lambda shapes, params: merge_shapes(shapes[0], params["spec"].shape),
    ops.COPY.cost,
    _checked_copy,
    on_devices=False,
    meta_kernel=lambda xp, value, dtype, spec: np.empty_like(value, spec.dtype),
)


def blank(
    dispatcher: Dispatcher, make: Callable[..., Array], shape: Any, dtype: Any, device: Device
) -> Tensor:
    """A new tensor on `device`, as `make` gives it. That is `np.empty` or `np.zeros`."""
    is_recorded = RECORDINGS and recording_here() and is_numeric(np.dtype(dtype))
    if device is HOST and not is_recorded:
        array = make(shape, dtype)
        _check_dtype(array.dtype)
        return cast("Tensor", dispatcher.own(array))
    zeros = np.broadcast_to(np.zeros((), dtype), np.empty(shape, np.dtype([])).shape)
    _check_dtype(zeros.dtype)
    if not is_recorded and (not is_numeric(zeros.dtype) or dispatcher.cost_placement is not None):
        return blank(dispatcher, make, shape, dtype, HOST)._on(dispatcher, device)
    # Only one zero is sent to the device, which makes the rest.
    one: Tensor = dispatcher.own(np.zeros((), zeros.dtype))._on(dispatcher, device)
    return cast("Tensor", one._view(Layout(zeros.shape, zeros.dtype, zeros.strides)).copy())


def _from_future(
    dispatcher: Dispatcher,
    future: concurrent.futures.Future[Any],
    dtype: np.dtype[Any] | None,
    copy: bool,
    spec: TensorSpec,
) -> Tensor:
    """A pending tensor, with a task that fills it in once the future is done."""
    if dtype is not None and spec.dtype is not None and dtype != spec.dtype:
        raise ValueError(f"dtype={dtype} contradicts the spec {spec}")
    earlier = None if copy else _borrowed.get(future)
    if earlier is not None and not any(write.cancelled() for write in earlier._unfinished()):
        return make_tensor(
            dispatcher, earlier, dtype, False, None if spec == TensorSpec() else spec
        )
    spec = TensorSpec(spec.shape, spec.dtype if dtype is None else dtype)
    _check_dtype(spec.dtype)
    shape: Any = spec.shape
    known: Layout | TensorSpec = spec
    if copy and is_known(shape) and spec.dtype is not None:
        known = Layout.dense(shape, spec.dtype)
    source = adopt(future)
    if isinstance(source, RemoteResult):
        if copy and source._device in dispatcher.devices.opened():
            distant: Tensor = dispatcher.pending(known, source._device)
            source._fill_there(dispatcher.scheduler, distant._storage, dtype, spec)
            return distant
        source = source._fetched()
    if dtype is None and isinstance(device := getattr(source, "_device", None), StreamDevice):
        return _from_device_task(dispatcher, source, device, copy, spec, known)
    tensor: Tensor = dispatcher.pending(known, HOST)
    fill = partial(_fill, tensor, tensor._storage.replicas[HOST], source, dtype, copy, spec)
    if copy and source._done:  # the caller may hold the array already, and change it next
        try:
            fill()
            return tensor
        except Exception:
            pass  # the task below fails in the same way, so the error comes at the read as usual
    cost = Cost(_UNKNOWN_SECONDS, may_use_blas=False)
    task = OpTask(dispatcher.scheduler, "tensor", fill, cost, [source])
    # This comes before the submit, since the task may give a borrowed storage another history.
    tensor._storage.history.add_write(Work(task, task, HOST))
    dispatcher.scheduler.submit_op(task, scope_for_op(dispatcher.scheduler))
    if not copy:
        _borrowed[future] = tensor
    return tensor


def _from_device_task(
    dispatcher: Dispatcher,
    source: Future[Any],
    device: StreamDevice,
    copy: bool,
    spec: TensorSpec,
    known: Layout | TensorSpec,
) -> Tensor:
    """For a function that runs on a device. Its result stays there."""
    tensor: Tensor = dispatcher.pending(known, dispatcher.devices.find(device))
    storage = tensor._storage
    replica = storage.replicas[device]

    def fill() -> tuple[Event]:
        value = source.result()
        if device_of(value) is device:
            check_against(spec, value.shape, value.dtype)
            layout, event = admit(value, device, copy, replica, any_order=storage.layout is None)
        else:
            array = _as_array(dispatcher, value, None, True, "C")
            check_against(spec, array.shape, array.dtype)
            array = np.asarray(array, spec.dtype)
            layout, (replica.buffer, event, _) = Layout.of(array), device.send(as_words(array))
        storage.layout = storage.layout or layout
        return (event,)

    scope = scope_for_op(dispatcher.scheduler)
    (work,) = op_tasks.start_on(device, dispatcher.scheduler, "tensor", fill, [source], scope=scope)
    storage.history.add_write(work)
    return tensor


def _fill(
    tensor: TensorImpl,
    replica: Any,
    source: Future[Any],
    dtype: np.dtype[Any] | None,
    copy: bool,
    spec: TensorSpec,
) -> None:
    """Give a pending tensor its future's result, as a copy or borrowed."""
    if OPEN_HERE.get() and isinstance(source.result(), TensorImpl):
        raise TypeError(
            "in a Tape's block, a tensor was taken from a future, where its gradient would be "
            "lost; use the future's result()"
        )
    order = "K" if tensor._layout is None else "C"
    array = _as_array(tensor._dispatcher, source.result(), dtype, copy, order)
    check_against(spec, array.shape, array.dtype)
    if not copy:
        if spec.dtype is not None and array.dtype != spec.dtype:
            raise ValueError(f"cannot borrow a {array.dtype} array as {spec.dtype}; use copy=True")
        borrow(tensor._dispatcher.scheduler, array, tensor._storage)
        return
    replica.buffer = array = np.asarray(array, spec.dtype)
    tensor._storage.layout = tensor._layout or Layout.of(array)


def _as_array(
    dispatcher: Dispatcher, source: Any, dtype: np.dtype[Any] | None, copy: bool, order: Any = "K"
) -> Array:
    if device_of(source) is not None:
        source = InternalReceive(source).result()
    if copy and isinstance(source, np.ndarray):
        dispatcher.synchronize(source, to_write=False)
    return plain_array(source, dtype, copy, order)


def plain_array(source: Any, dtype: np.dtype[Any] | None, copy: bool, order: Any) -> Array:
    """Convert `source` to an array that a tensor can hold, or raise the reason why not."""
    kind = type(source)
    if isinstance(source, np.ndarray):
        require_plain_elements(source)
    try:
        array: Array = np.array(source, dtype, copy=copy, order=order)
    except ValueError as error:
        if copy:
            raise
        as_type = "" if dtype is None else f" as {dtype}"
        raise ValueError(f"cannot borrow this {kind.__name__}{as_type}; use copy=True") from error
    _check_dtype(array.dtype, f" (made from a {kind.__name__})")
    return array


def _check_dtype(dtype: np.dtype[Any] | None, origin: str = "") -> None:
    if dtype is not None and dtype.hasobject:
        raise TypeError(f"a tensor holds plain data, not references; got dtype {dtype}{origin}")
