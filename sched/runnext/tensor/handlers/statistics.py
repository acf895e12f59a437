"""Calls of scans, sorts, searches, and the reductions that do not fuse."""

from collections.abc import Callable
from typing import Any

import numpy as np

from runnext.ops.statistics import BY_NAME, DIFF, SORT_IN_PLACE, TRACE, nonzero_op, quantile_op
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers.binding import Handler, as_operand
from runnext.tensor.handlers.helpers import Functions, handler, handler_of, issue
from runnext.tensor.impl import TensorImpl
from runnext.tensor.inference import shape_of


def _diff(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    n = given.get("n", 1)
    if not isinstance(n, int | np.integer) or n < 1:  # with 0 the result is the operand itself
        return NOT_HANDLED
    return issue(tensor, DIFF, [given.pop("a")], {**given, "n": int(n)})


def _nonzero(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    array = as_operand(given["a"])
    if not (shape := shape_of(array)):
        return NOT_HANDLED
    result = issue(tensor, nonzero_op(len(shape)), [array], {})
    return (result,) if len(shape) == 1 and result is not NOT_HANDLED else result


def _sort_in_place(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    layout = tensor._final_layout()
    if layout.scalar:
        return NOT_HANDLED
    result = issue(tensor, SORT_IN_PLACE, [given.pop("a")], {**given, "out": tensor})
    return NOT_HANDLED if result is NOT_HANDLED else None


def _quantiles(fn: Callable[..., Any], whole: int) -> Handler:
    """`whole` is the `q` of the largest value."""
    op = quantile_op(fn)

    def handle(tensor: TensorImpl, given: dict[str, Any]) -> Any:
        array, q = given.pop("a"), as_operand(given.pop("q"))
        if array is not tensor or q is NOT_HANDLED or isinstance(q, TensorImpl):
            return NOT_HANDLED
        values = np.asarray(q)
        if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size:
            return NOT_HANDLED
        if not 0 <= values.min() <= values.max() <= whole:
            return NOT_HANDLED
        # The dtype of a single quantile depends on whether there is a NaN.
        axis, shape = given.get("axis"), shape_of(tensor)
        if not values.ndim and (axis is None or shape is None or np.size(axis) >= len(shape)):
            return NOT_HANDLED
        return issue(tensor, op, [array, q], given)

    return handler("a q | axis * method keepdims", handle)


FUNCTIONS: Functions = {
    **{getattr(np, name): handler_of(op) for name, op in BY_NAME.items()},
    np.trace: handler_of(TRACE),
    np.quantile: _quantiles(np.quantile, 1),
    np.percentile: _quantiles(np.percentile, 100),
    np.diff: handler("a | n axis", _diff),
    np.nonzero: handler("a |", _nonzero),
}
METHODS: dict[str, Handler] = {
    **{x: FUNCTIONS[getattr(np, x)] for x in ("cumsum", "cumprod", "argsort", "trace", "nonzero")},
    "sort": handler("a | axis kind * stable", _sort_in_place),
}
