"""Scans, sorts, searches, and the reductions that are not simple enough to fuse."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runnext.memory.layout import Layout
from runnext.ops import shapes
from runnext.ops.builders import host_op, on_gpus
from runnext.ops.costs import per_element
from runnext.ops.gpu import scans, sorting
from runnext.ops.op import Op, ShapeRule
from runnext.ops.pieces import RunPieces
from runnext.ops.shapes import Params
from runnext.ops.spec import Shape
from runnext.ops.splitting import Split, cut, in_pieces, is_large

_SORTING = 20  # nanoseconds for each element
_LANES_TO_FREE_THE_GIL = 512  # NumPy holds the GIL for a scan of fewer lanes, except of one
_LONG_LANE = 8192  # a lane of this many elements is worth a call of its own


def _along(default_axis: int | None) -> ShapeRule:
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


def _meta_trace(xp: Any, array: Any, offset: int = 0, **params: Any) -> Any:
    return np.trace(array, 0 * operator.index(offset), **params)


def _diff_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    (shape,) = inputs
    if shape is None:
        return None
    axis = normalize_axis_index(params.get("axis", -1), len(shape))
    size = shape[axis]
    return shapes.with_size(shape, axis, size and max(size - params.get("n", 1), 0))


DIFF = host_op(
    np.diff,
    _diff_shape,
    per_element(1),
    "n axis",
    meta_kernel=lambda xp, a, **params: a != a if a.dtype == np.bool_ else a - a,
)


@lru_cache
def nonzero_op(ndim: int) -> Op:
    def nonzero(array: Any) -> Any:
        return np.nonzero(array) if ndim > 1 else np.nonzero(array)[0]

    return host_op(nonzero, lambda inputs, params: (None,), per_element(2), outputs=ndim)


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


def _sort_out(
    xp: Any, array: Any, out: Any, run_pieces: RunPieces | None = None, **params: Any
) -> None:
    """Sort `out` in place. It is the same array as `array`."""
    # The lanes of an array that is not dense may overlap.
    if run_pieces is not None and is_large(SORT_IN_PLACE, out) and Layout.of(out).is_dense():
        np.zeros([1] * out.ndim, out.dtype).sort(**params)  # for NumPy's errors
        if where := cut(SORT_IN_PLACE, _SPLITS["sort"], out, params):
            axis, spans = where
            run_pieces([partial(out[*[slice(None)] * axis, span].sort, **params) for span in spans])
            return
    out.sort(**params)


SORT_IN_PLACE: Op = on_gpus(
    host_op(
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


def _quantile_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    kept, fractions = shapes.reduction(inputs[:1], params), inputs[1]
    return None if kept is None or fractions is None else (*fractions, *kept)


def quantile_op(fn: Callable[..., Any]) -> Op:
    cost, params = per_element(_SORTING), "axis * method keepdims"
    return in_pieces(host_op(fn, _quantile_shape, cost, params, types_by_value=True), _REDUCING)


# Names, shape rule, nanoseconds for each element, and parameters.
_TABLE: list[tuple[str, ShapeRule, float, str]] = [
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


def _op(name: str, rule: ShapeRule, cost: float, params: str) -> Op:
    op = host_op(getattr(np, name), rule, per_element(cost), params)
    if name in _SPLITS:
        op = in_pieces(op, _SPLITS[name])
    return on_gpus(op, _GPU_KERNELS[name]) if name in _GPU_KERNELS else op


BY_NAME = {
    name: _op(name, rule, cost, params)
    for names, rule, cost, params in _TABLE
    for name in names.split()
}
TRACE = host_op(
    np.trace, _trace_shape, per_element(0.1), "offset axis1 axis2 dtype", meta_kernel=_meta_trace
)
