"""`zeros_like` and its kin. Once the model's layout is known, it is no operand of theirs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from runnext.memory.layout import axis_order
from runnext.tensor import shapes
from runnext.tensor.calls import Handler, as_operand, is_numeric
from runnext.tensor.handle import Handle
from runnext.tensor.inference import miniature_of
from runnext.tensor.ops import Dims, Op
from runnext.tensor.record import NO_ROW, OpRecord
from runnext.tensor.rows.building import Functions, handler, host_row, issue, per_element
from runnext.tensor.shapes import Params
from runnext.tensor.spec import Shape
from runnext_devices.cpu import HOST


def _shape(inputs: Sequence[Shape], params: Params) -> Shape:
    shape: Shape = params["shape"] if "shape" in params else inputs[0]
    shapes.check_assignable(inputs[-1], shape)
    return shape


def _allocate(xp: Any, value: Any, shape: Dims, dtype: Any, axes: Dims) -> Any:
    block = xp.empty(tuple(shape[axis] for axis in axes), dtype)
    back = tuple(map(axes.index, range(len(axes))))
    return block if back == tuple(range(len(axes))) else block.transpose(back)


def _fill(xp: Any, value: Any, **form: Any) -> Any:
    array = _allocate(xp, value, **form)
    array[...] = value
    return array


def _rehearse(xp: Any, value: Any, shape: Dims, **form: Any) -> Any:
    return _fill(xp, np.zeros((), value.dtype), shape=tuple(min(x, 2) for x in shape), **form)


def _like(
    fn: Callable[..., Any], alone: Op, with_model: Op, tensor: Handle, given: dict[str, Any]
) -> Any:
    if given.pop("a") is not tensor or given.pop("subok", True) not in (True, False):
        return NO_ROW
    layout, shape = tensor._layout_now(), given.pop("shape", None)
    values = [given.pop("fill_value")] if "fill_value" in given else []
    if layout is None:
        return issue(tensor, with_model, [tensor, *values], given) if shape is None else NO_ROW
    dtype = layout.dtype if given.get("dtype") is None else np.dtype(given["dtype"])
    value = as_operand(values[0]) if values else 0
    if not is_numeric(dtype) or value is NO_ROW:
        return NO_ROW
    if not isinstance(value, Handle | np.ndarray):
        value = fn(np.empty((), dtype), *values)[()]
    if tensor._device is not HOST and getattr(value, "_device", HOST) is not tensor._device:
        if not isinstance(value, np.generic):
            return NO_ROW
        value = tensor._dispatcher.own(value, tensor._device)  # the op follows it there
    shape = layout.shape if shape is None else np.empty(shape, np.dtype([])).shape
    small = [min(size, 2) for size in shape]
    sample = np.empty_like(miniature_of(layout), bool, given.get("order", "K"), shape=small)
    params = {"shape": shape, "dtype": dtype, "axes": tuple(axis_order(sample.strides))}
    return tensor._dispatcher.dispatch(OpRecord(alone, [value], params))


def _handler(fn: Callable[..., Any], required: str = "a") -> Handler:
    is_empty = fn is np.empty_like
    cost = per_element(0 if is_empty else 0.5)
    alone = Op(fn.__name__, _shape, cost, _allocate if is_empty else _fill, rehearsal=_rehearse)
    with_model = host_row(fn, _shape, cost, "dtype order")
    return handler(f"{required} | dtype order subok shape", partial(_like, fn, alone, with_model))


FUNCTIONS: Functions = {
    **{fn: _handler(fn) for fn in (np.empty_like, np.zeros_like, np.ones_like)},
    np.full_like: _handler(np.full_like, "a fill_value"),
}
