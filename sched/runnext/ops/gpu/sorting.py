"""`sort`, `argsort` and `median`. Every kind of sort is the stable one."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from runnext.ops.gpu.arrays import along_one_axis, as_rows, cast, filled, from_rows

_SCRATCH_MARGIN = 1.125


def sort(xp: Any, array: Any, axis: Any = -1, out: Any = None, **kind: Any) -> Any:
    values, axis = along_one_axis(array, axis)
    if not values.size:
        return xp.empty(values.shape, values.dtype)
    result = from_rows(_sorted(xp, as_rows(values, [axis])), values.shape, axis)
    if out is not None:
        out[...] = result
    return result


def argsort(xp: Any, array: Any, axis: Any = -1, **kind: Any) -> Any:
    values, axis = along_one_axis(array, axis)
    if not values.size:
        return xp.empty(values.shape, np.intp)
    return from_rows(order_of(xp, as_rows(values, [axis])), values.shape, axis)


def median(xp: Any, array: Any, axis: Any = None, keepdims: Any = False) -> Any:
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim)
    sizes = [(1 if x in axes else size, x in axes) for x, size in enumerate(array.shape)]
    shape = tuple(size for size, is_reduced in sizes if keepdims or not is_reduced)
    dtype = np.result_type(array.dtype, 1.0)
    if not array.size:
        return filled(xp, shape, dtype, np.nan)
    rows = _sorted(xp, as_rows(array, axes))
    half, is_odd = divmod(rows.shape[-1], 2)
    working = np.promote_types(dtype, np.float32)
    middle = rows[..., half].astype(working)
    if not is_odd:
        middle = (cast(rows[..., half - 1], working) + middle) / 2
    middle = cast(middle, dtype)
    if array.dtype.kind in "fc":
        middle = xp.where(xp.isnan(rows[..., -1]), rows[..., -1], middle)
    return middle.reshape(shape)


def order_of(xp: Any, rows: Any) -> Any:
    """The stable `argsort` along the last axis."""
    if rows.dtype.kind != "c":
        keys = _keys(xp, rows)
        _make_room(xp, keys, np.dtype(np.intp).itemsize)
        return xp.argsort(keys, axis=-1, kind="stable")
    # Sort by the least significant key first. NumPy's most significant is which parts are NaN.
    nans = cast(xp.isnan(rows.real), np.int32) * 2 + xp.isnan(rows.imag)
    order = order_of(xp, rows.imag)
    for key in (rows.real, nans):
        order = xp.take_along_axis(order, order_of(xp, xp.take_along_axis(key, order, -1)), -1)
    return order


def _sorted(xp: Any, rows: Any) -> Any:
    if rows.dtype.kind == "c":
        return xp.take_along_axis(rows, order_of(xp, rows), -1)
    keys = _keys(xp, rows)
    _make_room(xp, keys, 0)
    return cast(xp.sort(keys, axis=-1, kind="stable"), rows.dtype)


def _keys(xp: Any, rows: Any) -> Any:
    """The same values, in a form that Thrust orders as NumPy does."""
    if rows.dtype.kind != "f":
        return cast(rows, np.promote_types(rows.dtype, np.int8 if rows.dtype.kind == "i" else "u1"))
    wide = cast(rows, np.promote_types(rows.dtype, np.float32))
    # A radix sort puts a NaN first if its sign is set, as that of 0 / 0 is on x86.
    return xp.where(xp.isnan(wide), wide.dtype.type(np.nan), wide)


def _make_room(xp: Any, keys: Any, payload: int) -> None:
    """Thrust allocates in a callback that cannot raise, so a lack of memory has to show first."""
    row_number = np.dtype(np.intp).itemsize if keys.ndim > 1 else 0
    twice = 2 * keys.size * (keys.itemsize + payload + row_number)
    xp.empty(int(twice * _SCRATCH_MARGIN), np.uint8)
