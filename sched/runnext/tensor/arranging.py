"""Indexing, reshaping, transposing and copying. NO_ROW leaves a case to NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from runnext.memory import views
from runnext.memory.layout import Array, Layout
from runnext.tensor import ops
from runnext.tensor.calls import as_operand, is_numeric
from runnext.tensor.handle import Handle
from runnext.tensor.record import NO_ROW, OpRecord
from runnext.tensor.rows import indexing


def get_item(tensor: Handle, key: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    if not views.is_basic_index(parts):
        return indexing.gather(tensor, parts)
    layout = _indexed(tensor, parts)
    if layout is None or (layout.scalar and not is_numeric(layout.dtype)):
        return NO_ROW
    if not layout.scalar:
        return tensor._view(layout)
    element = tensor._view(layout._replace(scalar=False))
    return tensor._dispatcher.dispatch(OpRecord(ops.ELEMENT, [element], {}))


def set_item(tensor: Handle, key: Any, value: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    if not views.is_basic_index(parts):
        return indexing.scatter(tensor, parts, value)
    layout = _indexed(tensor, parts)
    if layout is None or not is_numeric(layout.dtype):
        return NO_ROW
    if isinstance(value, Handle | np.ndarray):
        if layout.scalar and value.shape:  # type: ignore[union-attr]
            return NO_ROW
        value = as_operand(value)
        if value is NO_ROW:
            return NO_ROW
    else:
        # Python values convert by rules of their own, and fail here as they would in NumPy.
        shape = np.shape(value)
        converted = np.empty(shape[max(len(shape) - len(layout.shape), 0) :], layout.dtype)
        converted[() if layout.scalar else ...] = value
        value = converted
    target = tensor._view(layout._replace(scalar=False))
    if (
        isinstance(value, Handle)
        and value._storage is target._storage
        and value._layout == target._layout
        and layout.writeable
    ):
        return None  # the second half of `t[i] += v`
    return tensor._dispatcher.dispatch(OpRecord(ops.ASSIGN, [value], {}, [target]))


def permuted(tensor: Handle, rearrange: Callable[[Array], Array]) -> Any:
    """Apply a NumPy function that only reorders axes, by watching what it does to a stand-in."""
    layout = tensor._final_layout()
    if layout.scalar:
        return NO_ROW
    ndim = len(layout.shape)
    labelled = np.ndarray((1,) * ndim, np.bool_, b"\0", 0, tuple(range(ndim)))
    return tensor._view(views.permute(layout, rearrange(labelled).strides))


def reshaped(tensor: Handle, rearrange: Callable[[Array], Array]) -> Any:
    """Apply a NumPy function that only changes the shape, keeping the elements in C order."""
    layout = tensor._final_layout()
    if layout.scalar:
        return NO_ROW
    stand_in = np.ndarray(layout.shape, np.bool_, b"\0", 0, (0,) * len(layout.shape))
    shape = rearrange(stand_in).shape
    view = views.reshape(layout, shape)
    if view is not None:
        return tensor._view(view)
    return reshaped(copied(tensor, "C"), rearrange)


def raveled(tensor: Handle, *, always_copy: bool = False) -> Any:
    layout = tensor._final_layout()
    if not layout.scalar and (always_copy or not layout.is_c_contiguous()):
        tensor = copied(tensor, "C")
    return reshaped(tensor, lambda array: array.reshape(-1))


def copied(tensor: Handle, order: str) -> Any:
    if order not in ("C", "F", "K"):
        return NO_ROW
    return tensor._dispatcher.dispatch(OpRecord(ops.COPY, [tensor], {"order": order}))


def converted(tensor: Handle, dtype: DTypeLike) -> Any:
    dtype = np.dtype(dtype)
    if not (is_numeric(dtype) and is_numeric(tensor._dtype_now())):
        return NO_ROW
    return tensor._dispatcher.dispatch(OpRecord(ops.ASTYPE, [tensor], {"dtype": dtype}))


def _indexed(tensor: Handle, parts: tuple[Any, ...]) -> Layout | None:
    layout = tensor._final_layout()
    return None if layout.scalar else views.index(layout, parts)
