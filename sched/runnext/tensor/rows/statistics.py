"""Scans, sorts, searches, and the reductions that are not simple enough to fuse."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runnext.tensor import shapes
from runnext.tensor.calls import Handler, as_operand
from runnext.tensor.handle import Handle
from runnext.tensor.inference import shape_of
from runnext.tensor.library import scans, sorting
from runnext.tensor.ops import Op
from runnext.tensor.record import NO_ROW
from runnext.tensor.rows.building import (
    Functions,
    Rule,
    handler,
    handler_of,
    host_row,
    issue,
    on_gpus,
    per_element,
)
from runnext.tensor.shapes import Params
from runnext.tensor.spec import Shape

_SORTING = 20  # nanoseconds for each element


def _along(default_axis: int | None) -> Rule:
    """The shape stays, unless no axis is named and the array is flattened."""

    def rule(inputs: Sequence[Shape], params: Params) -> Shape:
        if params.get("axis", default_axis) is None or inputs[0] == ():
            return (shapes.size_of(inputs[0]),)
        return inputs[0]

    return rule


def _trace_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    (shape,) = inputs
    if shape is None:
        return None
    axes = normalize_axis_tuple((params.get("axis1", 0), params.get("axis2", 1)), len(shape))
    return shapes.reduction(inputs, {"axis": axes})


def _rehearse_trace(xp: Any, array: Any, offset: int = 0, **params: Any) -> Any:
    return np.trace(array, 0 * operator.index(offset), **params)


def _diff_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    (shape,) = inputs
    if shape is None:
        return None
    axis = normalize_axis_index(params.get("axis", -1), len(shape))
    size = shape[axis]
    return shapes.with_size(shape, axis, size and max(size - params.get("n", 1), 0))


_DIFF = host_row(
    np.diff,
    _diff_shape,
    per_element(1),
    "n axis",
    rehearsal=lambda xp, a, **params: a != a if a.dtype == np.bool_ else a - a,
)


def _diff(tensor: Handle, given: dict[str, Any]) -> Any:
    n = given.get("n", 1)
    if not isinstance(n, int | np.integer) or n < 1:  # with 0 the result is the operand itself
        return NO_ROW
    return issue(tensor, _DIFF, [given.pop("a")], {**given, "n": int(n)})


@lru_cache
def _nonzero_row(ndim: int) -> Op:
    def nonzero(array: Any) -> Any:
        return np.nonzero(array) if ndim > 1 else np.nonzero(array)[0]

    return host_row(nonzero, lambda inputs, params: (None,), per_element(2), outputs=ndim)


def _nonzero(tensor: Handle, given: dict[str, Any]) -> Any:
    array = as_operand(given["a"])
    if not (shape := shape_of(array)):
        return NO_ROW
    result = issue(tensor, _nonzero_row(len(shape)), [array], {})
    return (result,) if len(shape) == 1 and result is not NO_ROW else result


_SORT_IN_PLACE = on_gpus(
    host_row(
        np.ndarray.sort,
        shapes.unchanged,
        per_element(_SORTING),
        "axis kind * stable",
        kernel=lambda xp, array, out, **params: out.sort(**params),
    ),
    sorting.sort,
    minds_overlap=True,
)


def _sort_in_place(tensor: Handle, given: dict[str, Any]) -> Any:
    layout = tensor._final_layout()
    if layout.scalar:
        return NO_ROW
    result = issue(tensor, _SORT_IN_PLACE, [given.pop("a")], {**given, "out": tensor})
    return NO_ROW if result is NO_ROW else None


# Names, shape rule, nanoseconds for each element, and parameters.
_TABLE: list[tuple[str, Rule, float, str]] = [
    ("cumsum cumprod nancumsum nancumprod", _along(None), 3, "axis dtype out"),
    ("nansum nanprod nanmean", shapes.reduction, 4, "axis dtype out keepdims"),
    ("nanvar nanstd", shapes.reduction, 10, "axis dtype out ddof keepdims"),
    ("ptp nanmin nanmax", shapes.reduction, 2, "axis out keepdims"),
    ("nanargmin nanargmax", shapes.reduction, 5, "axis out * keepdims"),
    ("count_nonzero", shapes.reduction, 1, "axis * keepdims"),
    ("median", shapes.reduction, _SORTING, "axis * keepdims"),
    ("sort argsort", _along(-1), _SORTING, "axis kind * stable"),
    ("flatnonzero", lambda inputs, params: (None,), 2, ""),
]

_GPU_KERNELS: dict[str, Callable[..., Any]] = {
    "cumsum": partial(scans.scan, "cumsum"),
    "cumprod": partial(scans.scan, "cumprod"),
    "median": sorting.median,
    "sort": sorting.sort,
    "argsort": sorting.argsort,
}


def _row(name: str, rule: Rule, cost: float, params: str) -> Op:
    row = host_row(getattr(np, name), rule, per_element(cost), params)
    return on_gpus(row, _GPU_KERNELS[name]) if name in _GPU_KERNELS else row


FUNCTIONS: Functions = {
    **{
        getattr(np, name): handler_of(_row(name, rule, cost, params))
        for names, rule, cost, params in _TABLE
        for name in names.split()
    },
    np.trace: handler_of(
        host_row(
            np.trace,
            _trace_shape,
            per_element(0.1),
            "offset axis1 axis2 dtype",
            rehearsal=_rehearse_trace,
        )
    ),
    np.diff: handler("a | n axis", _diff),
    np.nonzero: handler("a |", _nonzero),
}
METHODS: dict[str, Handler] = {
    **{x: FUNCTIONS[getattr(np, x)] for x in ("cumsum", "cumprod", "argsort", "trace", "nonzero")},
    "sort": handler("a | axis kind * stable", _sort_in_place),
}
