"""Elementwise functions that are not ufuncs: `where`, `clip`, `round`, `astype` and `conj`."""

from dataclasses import replace
from typing import Any

import numpy as np

from runnext.tensor import ops, shapes
from runnext.tensor.calls import Handler, is_numeric
from runnext.tensor.handle import Handle
from runnext.tensor.inference import dtype_of
from runnext.tensor.ops import ELEMENTWISE, Op
from runnext.tensor.record import NO_ROW, OpRecord
from runnext.tensor.rows import statistics
from runnext.tensor.rows.building import Functions, handler, host_row, issue, per_element

_CASTING_BY_TYPE = ("no", "equiv", "safe", "same_kind", "unsafe")
_INTEGERS = np.zeros(1, int)
_ROUNDING_COPIES = _INTEGERS.round() is not _INTEGERS  # since NumPy 2.4

_WHERE = Op(
    "where",
    shapes.broadcast,
    per_element(2),
    lambda xp, *arrays: xp.where(*arrays),
    pattern=ELEMENTWISE,
)


def _where(tensor: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) == 1:
        return statistics.METHODS["nonzero"](tensor, args, kwargs)
    return issue(tensor, _WHERE, args, kwargs) if len(args) == 3 else NO_ROW


def _clip_row(has_low: bool, has_high: bool) -> Op:
    def kernel(xp: Any, array: Any, *bounds: Any, **params: Any) -> Any:
        low, high = bounds[0] if has_low else None, bounds[-1] if has_high else None
        if xp is np:
            return np.clip(array, low, high, **params)
        # CuPy's own `clip` ignores a bound that is NaN.
        if not has_high:
            return xp.maximum(array, low, **params)
        return xp.minimum(xp.maximum(array, low) if has_low else array, high, **params)

    row = Op("clip", shapes.broadcast, per_element(1), kernel, broadcasts_to_out=True)
    name = (("positive", "minimum"), ("maximum", "clip"))[has_low][has_high]
    return replace(row, pattern=ELEMENTWISE, computed_as=name, on_devices=has_low or has_high)


_CLIPS = {(low, high): _clip_row(low, high) for low in (False, True) for high in (False, True)}


def _clip(tensor: Handle, given: dict[str, Any]) -> Any:
    array, low, high = given.pop("a"), given.pop("min", None), given.pop("max", None)
    row = _CLIPS[low is not None, high is not None]
    return issue(tensor, row, [array, *(x for x in (low, high) if x is not None)], given)


def _clip_function(tensor: Handle, given: dict[str, Any]) -> Any:
    """The bounds have two pairs of names, and the older pair goes together."""
    named = given.keys() & {"a_min", "a_max", "min", "max"}
    if named == {"a_min", "a_max"}:
        given["min"], given["max"] = given.pop("a_min"), given.pop("a_max")
    elif not named <= {"min", "max"}:
        return NO_ROW
    return _clip(tensor, given)


_ROUND = host_row(np.round, shapes.unchanged, per_element(2), "decimals", pattern=ELEMENTWISE)


def _round(tensor: Handle, given: dict[str, Any]) -> Any:
    array = given.pop("a")
    if not _ROUNDING_COPIES and ((dtype := dtype_of(array)) is None or dtype.kind in "iu"):
        return NO_ROW
    return issue(tensor, _ROUND, [array], given)


def _astype(tensor: Handle, given: dict[str, Any]) -> Any:
    order, casting = given.get("order", "K"), given.get("casting", "unsafe")
    if given["a"] is not tensor or order not in (*"CFAK",) or casting not in _CASTING_BY_TYPE:
        return NO_ROW
    dtype, copy, source = np.dtype(given["dtype"]), given.get("copy", True), tensor._dtype_now()
    if source is None and (casting != "unsafe" or not copy):
        source = tensor._final_layout().dtype
    if not (is_numeric(dtype) and is_numeric(source) and isinstance(copy, bool)):
        return NO_ROW
    if source is not None:
        if not np.can_cast(source, dtype, casting):
            raise TypeError(f"cannot cast from {source} to {dtype} by the rule {casting!r}")
        if not copy and source == dtype and _is_in_order(tensor, order):
            return tensor
    params = {"dtype": dtype} if order == "K" else {"dtype": dtype, "order": order}
    return tensor._dispatcher.dispatch(OpRecord(ops.ASTYPE, [tensor], params))


def _is_in_order(tensor: Handle, order: str) -> bool:
    if order == "K":
        return True
    layout = tensor._final_layout()
    return (order != "F" and layout.is_c_contiguous()) or (
        order != "C" and layout.is_f_contiguous()
    )


def _conjugate(tensor: Handle, given: dict[str, Any]) -> Any:
    dtype, row = tensor._dtype_now(), ops.ufunc_row(np.conjugate)
    if dtype is None or row is None or dtype.kind not in "biufc":
        return NO_ROW
    # Unlike the ufunc, the method gives real numbers back as they are.
    return issue(tensor, row, [tensor], {}) if dtype.kind == "c" else tensor


METHODS: dict[str, Handler] = {
    "clip": handler("a | min max out", _clip),
    "round": handler("a | decimals out", _round),
    "astype": handler("a dtype | order casting subok copy", _astype),
    "conj": handler("a |", _conjugate),
    "conjugate": handler("a |", _conjugate),
}
FUNCTIONS: Functions = {
    np.where: _where,
    np.clip: handler("a | a_min a_max out * min max", _clip_function),
    np.round: METHODS["round"],
    np.around: METHODS["round"],
    np.astype: METHODS["astype"],
}
