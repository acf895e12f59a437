"""Scans, sorts, searches, and the reductions that are not simple enough to fuse."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runnext.memory.layout import Layout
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
from runnext.tensor.rows.splitting import Split, cut, in_pieces, is_large
from runnext.tensor.shapes import Params
from runnext.tensor.sharing import Share
from runnext.tensor.spec import Shape

_SORTING = 20  # nanoseconds for each element
_LANES_TO_FREE_THE_GIL = 512  # a scan of fewer keeps it, unless it is of just one
_LONG_LANE = 8192  # elements, which are worth a call of their own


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


def _fill_scan(fn: Callable[..., Any], array: Any, out: Any, axis: int, dtype: Any = None) -> None:
    if array.shape[axis] < _LONG_LANE:
        fn(array, axis, dtype, out)
        return
    lanes, targets = np.moveaxis(array, axis, -1), np.moveaxis(out, axis, -1)
    for index in np.ndindex(lanes.shape[:-1]):
        fn(lanes[index], 0, dtype, targets[index])


def _scan_split(fn: Callable[..., Any]) -> Split:
    return Split(
        lambda ndim, params: params.get("axis"),
        partial(_fill_scan, fn),
        lambda length: _LANES_TO_FREE_THE_GIL if length < _LONG_LANE else 1,
    )


def _fill_sorted(array: Any, out: Any, **params: Any) -> None:
    out[...] = array
    out.sort(**params)


_REDUCING = Split(lambda ndim, params: params.get("axis"), reduces=True)
_SPLITS = {
    "cumsum": _scan_split(np.cumsum),
    "cumprod": _scan_split(np.cumprod),
    "median": _REDUCING,
    "sort": Split(lambda ndim, params: params.get("axis", -1), _fill_sorted),
    "argsort": Split(lambda ndim, params: params.get("axis", -1)),
}


def _sort_out(xp: Any, array: Any, out: Any, share: Share | None = None, **params: Any) -> None:
    # The lanes of an array that is not dense may overlap.
    if share is not None and is_large(_SORT_IN_PLACE, out) and Layout.of(out).is_dense():
        np.zeros([1] * out.ndim, out.dtype).sort(**params)  # for NumPy's errors
        if where := cut(_SORT_IN_PLACE, _SPLITS["sort"], out, params):
            axis, spans = where
            share([partial(out[*[slice(None)] * axis, span].sort, **params) for span in spans])
            return
    out.sort(**params)


_SORT_IN_PLACE: Op = on_gpus(
    host_row(
        np.ndarray.sort,
        shapes.unchanged,
        per_element(_SORTING),
        "axis kind * stable",
        kernel=_sort_out,
        has_pieces=True,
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


def _quantile_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    kept, fractions = shapes.reduction(inputs[:1], params), inputs[1]
    return None if kept is None or fractions is None else (*fractions, *kept)


def _quantiles(fn: Callable[..., Any], whole: int) -> Handler:
    """`whole` is the `q` of the largest value."""
    cost, params = per_element(_SORTING), "axis * method keepdims"
    row = in_pieces(host_row(fn, _quantile_shape, cost, params, types_by_value=True), _REDUCING)

    def handle(tensor: Handle, given: dict[str, Any]) -> Any:
        array, q = given.pop("a"), as_operand(given.pop("q"))
        if array is not tensor or q is NO_ROW or isinstance(q, Handle):
            return NO_ROW
        values = np.asarray(q)
        if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size:
            return NO_ROW
        if not 0 <= values.min() <= values.max() <= whole:
            return NO_ROW
        # The dtype of a single quantile depends on whether there is a NaN.
        axis, shape = given.get("axis"), shape_of(tensor)
        if not values.ndim and (axis is None or shape is None or np.size(axis) >= len(shape)):
            return NO_ROW
        return issue(tensor, row, [array, q], given)

    return handler(f"a q | {params}", handle)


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
    if name in _SPLITS:
        row = in_pieces(row, _SPLITS[name])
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
    np.quantile: _quantiles(np.quantile, 1),
    np.percentile: _quantiles(np.percentile, 100),
    np.diff: handler("a | n axis", _diff),
    np.nonzero: handler("a |", _nonzero),
}
METHODS: dict[str, Handler] = {
    **{x: FUNCTIONS[getattr(np, x)] for x in ("cumsum", "cumprod", "argsort", "trace", "nonzero")},
    "sort": handler("a | axis kind * stable", _sort_in_place),
}
