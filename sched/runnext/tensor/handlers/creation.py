"""Calls of `zeros_like`, `ones_like`, `empty_like` and `full_like`.

Their first argument is the model. Once its layout is known the op does not take it as an operand,
so the op does not wait for its value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from runnext.memory.layout import axis_order
from runnext.ops.creation import creation_ops
from runnext.ops.dummies import dummy_of
from runnext.ops.op import Op
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.handlers.binding import Handler, as_operand, is_numeric
from runnext.tensor.handlers.helpers import Functions, handler, issue
from runnext.tensor.impl import TensorImpl
from runnext_devices.cpu import HOST


def _like(
    fn: Callable[..., Any], alone: Op, with_model: Op, tensor: TensorImpl, given: dict[str, Any]
) -> Any:
    if given.pop("a") is not tensor or given.pop("subok", True) not in (True, False):
        return NOT_HANDLED
    layout, shape = tensor._layout_now(), given.pop("shape", None)
    values = [given.pop("fill_value")] if "fill_value" in given else []
    if layout is None:
        return issue(tensor, with_model, [tensor, *values], given) if shape is None else NOT_HANDLED
    dtype = layout.dtype if given.get("dtype") is None else np.dtype(given["dtype"])
    value = as_operand(values[0]) if values else 0
    if not is_numeric(dtype) or value is NOT_HANDLED:
        return NOT_HANDLED
    if not isinstance(value, TensorImpl | np.ndarray):
        value = fn(np.empty((), dtype), *values)[()]
    if tensor._device is not HOST and getattr(value, "_device", HOST) is not tensor._device:
        if not isinstance(value, np.generic):
            return NOT_HANDLED
        value = tensor._dispatcher.own(value, tensor._device)  # the op follows it there
    shape = layout.shape if shape is None else np.empty(shape, np.dtype([])).shape
    small = [min(size, 2) for size in shape]
    sample = np.empty_like(dummy_of(layout), bool, given.get("order", "K"), shape=small)
    params = {"shape": shape, "dtype": dtype, "axes": tuple(axis_order(sample.strides))}
    return tensor._dispatcher.dispatch(BoundOp(alone, [value], params))


def _handler(fn: Callable[..., Any], required: str = "a") -> Handler:
    alone, with_model = creation_ops(fn)
    return handler(f"{required} | dtype order subok shape", partial(_like, fn, alone, with_model))


FUNCTIONS: Functions = {
    **{fn: _handler(fn) for fn in (np.empty_like, np.zeros_like, np.ones_like)},
    np.full_like: _handler(np.full_like, "a fill_value"),
}
