"""Indexing, reshaping and other views, which need a layout but no value; and plain copies."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from runnext import ops
from runnext.memory import views
from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Replica
from runnext.tensor import access
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.handlers import indexing
from runnext.tensor.handlers.binding import Handler, as_operand, is_numeric
from runnext.tensor.handlers.helpers import Functions, handler
from runnext.tensor.impl import TensorImpl
from runnext_devices.cpu import HOST


def get_item(tensor: TensorImpl, key: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    if not views.is_basic_index(parts):
        return indexing.gather(tensor, parts)
    whole = tensor._final_layout()
    if whole.scalar:
        return get_item(as_array(tensor), key) if is_numeric(whole.dtype) else NOT_HANDLED
    layout = views.index(whole, parts)
    if layout.scalar and not is_numeric(layout.dtype):
        return NOT_HANDLED
    if not layout.scalar:
        return tensor._view(layout)
    element = tensor._view(layout._replace(scalar=False))
    return tensor._dispatcher.dispatch(BoundOp(ops.ELEMENT, [element], {}))


def set_item(tensor: TensorImpl, key: Any, value: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    whole = tensor._final_layout()
    if whole.scalar:
        return _set_scalar(tensor, key, value)
    if not views.is_basic_index(parts):
        return indexing.scatter(tensor, parts, value)
    layout = views.index(whole, parts)
    if not is_numeric(layout.dtype):
        return NOT_HANDLED
    if isinstance(value, TensorImpl | np.ndarray):
        if layout.scalar and value.shape:  # type: ignore[union-attr]
            return NOT_HANDLED
        value = as_operand(value)
        if value is NOT_HANDLED:
            return NOT_HANDLED
    else:
        # Python values convert by rules of their own, and fail here as they would in NumPy.
        shape = np.shape(value)
        converted = np.empty(shape[max(len(shape) - len(layout.shape), 0) :], layout.dtype)
        converted[() if layout.scalar else ...] = value
        value = converted
    target = tensor._view(layout._replace(scalar=False))
    if (
        isinstance(value, TensorImpl)
        and value._storage is target._storage
        and value._layout == target._layout
        and layout.writeable
    ):
        return None  # the second half of `t[i] += v`
    return tensor._dispatcher.dispatch(BoundOp(ops.ASSIGN, [value], {}, [target]))


def _set_scalar(tensor: TensorImpl, key: Any, value: Any) -> Any:
    """NumPy refuses this, but in the array API standard the result of `sum` is a 0-d array."""
    layout, storage = tensor._final_layout(), tensor._storage
    if not is_numeric(layout.dtype) or (RECORDINGS and recording_here()):
        return NOT_HANDLED
    # Tensors cache a scalar's value for as long as its replica is the same, so it gets a new one.
    # Nothing may be pending on the old one then.
    access.read_in_place(tensor)
    access.wait_for_readers(storage.history)
    storage.replicas[HOST] = Replica(storage.replicas[HOST].buffer)
    cast("Any", tensor._view(layout._replace(scalar=False, writeable=True)))[key] = value
    return None


def permuted(tensor: TensorImpl, rearrange: Callable[[Array], Array]) -> Any:
    """Apply a NumPy function that only reorders axes.

    It runs on a dummy whose strides are the numbers of its axes, so its result shows the order.
    """
    layout = tensor._final_layout()
    if layout.scalar:
        return NOT_HANDLED
    ndim = len(layout.shape)
    labelled = np.ndarray((1,) * ndim, np.bool_, b"\0", 0, tuple(range(ndim)))
    return tensor._view(views.permute(layout, rearrange(labelled).strides))


def reshaped(tensor: TensorImpl, rearrange: Callable[[Array], Array]) -> Any:
    """Apply a NumPy function that only changes the shape, keeping the elements in C order."""
    layout = tensor._final_layout()
    if layout.scalar:
        return NOT_HANDLED
    shape = rearrange(_dummy(layout)).shape
    view = views.reshape(layout, shape)
    if view is not None:
        return tensor._view(view)
    return reshaped(copied(tensor, "C"), rearrange)


def raveled(tensor: TensorImpl, *, always_copy: bool = False) -> Any:
    layout = tensor._final_layout()
    if not layout.scalar and (always_copy or not layout.is_c_contiguous()):
        tensor = copied(tensor, "C")
    return reshaped(tensor, lambda array: array.reshape(-1))


def copied(tensor: TensorImpl, order: str) -> Any:
    if order not in ("C", "F", "K"):
        return NOT_HANDLED
    return tensor._dispatcher.dispatch(BoundOp(ops.COPY, [tensor], {"order": order}))


def converted(tensor: TensorImpl, dtype: DTypeLike) -> Any:
    dtype = np.dtype(dtype)
    if not (is_numeric(dtype) and is_numeric(tensor._dtype_now())):
        return NOT_HANDLED
    return tensor._dispatcher.dispatch(BoundOp(ops.ASTYPE, [tensor], {"dtype": dtype}))


def as_array(tensor: TensorImpl) -> Any:
    """The tensor itself, or for a scalar a 0-d copy, of which views can be taken."""
    if tensor._shape_now() or not (layout := tensor._final_layout()).scalar:
        return tensor
    return copied(tensor._view(layout._replace(scalar=False)), "C")


def component(tensor: TensorImpl, name: str) -> Any:
    """The attribute `real` or `imag`."""
    dtype = tensor._dtype_now()
    if name == "real" and dtype is not None and dtype.kind in "biuf":
        return tensor
    layout = tensor._final_layout()
    if layout.dtype.kind != "c":
        return NOT_HANDLED
    return tensor._view(views.component(layout, name == "imag"))


def _view_by(params: str, rule: Callable[..., Layout]) -> Handler:
    """A handler for a view whose layout `rule` makes from the tensor's and the parameters."""
    first = params.split()[0]

    def handle(tensor: TensorImpl, given: dict[str, Any]) -> Any:
        if given.pop(first) is not tensor:
            return NOT_HANDLED
        layout = tensor._final_layout()
        if layout.scalar or (view := rule(layout, **given)).scalar:
            return NOT_HANDLED
        return tensor._view(view)

    return handler(params, handle)


def _dummy(layout: Layout) -> Array:
    """An array of this shape that takes one byte, on which NumPy can check the arguments."""
    return np.ndarray(layout.shape, np.bool_, b"\0", 0, (0,) * len(layout.shape))


def _flipped(layout: Layout, axis: Any = None) -> Layout:
    ndim = len(layout.shape)
    axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)
    return views.index(
        layout, tuple(slice(None, None, -1 if x in axes else 1) for x in range(ndim))
    )


def _broadcast(layout: Layout, shape: Any) -> Layout:
    return views.broadcast(layout, np.broadcast_to(_dummy(layout), shape).shape)


def _diagonal(layout: Layout, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Layout:
    _dummy(layout).diagonal(offset, axis1, axis2)  # for its errors
    ndim = len(layout.shape)
    rows, columns = (normalize_axis_index(axis, ndim) for axis in (axis1, axis2))
    key = [slice(None)] * ndim
    key[columns if offset > 0 else rows] = slice(abs(int(offset)), None)
    labels = [rows if axis == columns else axis for axis in range(ndim)]
    wanted = [*(axis for axis in labels if axis != rows), rows]
    return views.relabel(views.index(layout, tuple(key)), labels, wanted)._replace(writeable=False)


METHODS: dict[str, Handler] = {"diagonal": _view_by("a | offset axis1 axis2", _diagonal)}
FUNCTIONS: Functions = {
    np.diagonal: METHODS["diagonal"],
    np.flip: _view_by("m | axis", _flipped),
    np.flipud: _view_by("m |", lambda layout: _flipped(layout, 0)),
    np.fliplr: _view_by("m |", lambda layout: _flipped(layout, 1)),
    np.broadcast_to: _view_by("array shape |", _broadcast),
    np.real: handler("val |", lambda tensor, given: component(tensor, "real")),
    np.imag: handler("val |", lambda tensor, given: component(tensor, "imag")),
}
