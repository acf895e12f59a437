"""Elementwise functions that are not ufuncs: `where`, `clip`, `round`, `astype` and `conj`."""

from typing import Any

import numpy as np

from runnext import ops
from runnext.ops.pointwise import CLIPS, ROUND, WHERE
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.handlers import statistics
from runnext.tensor.handlers.binding import Handler, is_numeric
from runnext.tensor.handlers.helpers import Functions, handler, issue
from runnext.tensor.impl import TensorImpl

_CASTING_BY_TYPE = ("no", "equiv", "safe", "same_kind", "unsafe")


def _where(tensor: TensorImpl, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) == 1:
        return statistics.METHODS["nonzero"](tensor, args, kwargs)
    return issue(tensor, WHERE, args, kwargs) if len(args) == 3 else NOT_HANDLED


def _clip(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    array, low, high = given.pop("a"), given.pop("min", None), given.pop("max", None)
    op = CLIPS[low is not None, high is not None]
    return issue(tensor, op, [array, *(x for x in (low, high) if x is not None)], given)


def _clip_function(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    """`np.clip` takes `a_min` and `a_max`, both or neither, or else `min` and `max`."""
    named = given.keys() & {"a_min", "a_max", "min", "max"}
    if named == {"a_min", "a_max"}:
        given["min"], given["max"] = given.pop("a_min"), given.pop("a_max")
    elif not named <= {"min", "max"}:
        return NOT_HANDLED
    return _clip(tensor, given)


def _round(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    return issue(tensor, ROUND, [given.pop("a")], given)


def _astype(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    order, casting = given.get("order", "K"), given.get("casting", "unsafe")
    if given["a"] is not tensor or order not in (*"CFAK",) or casting not in _CASTING_BY_TYPE:
        return NOT_HANDLED
    dtype, copy, source = np.dtype(given["dtype"]), given.get("copy", True), tensor._dtype_now()
    if source is None and (casting != "unsafe" or not copy):
        source = tensor._final_layout().dtype
    if not (is_numeric(dtype) and is_numeric(source) and isinstance(copy, bool)):
        return NOT_HANDLED
    if source is not None:
        if not np.can_cast(source, dtype, casting):
            raise TypeError(f"cannot cast from {source} to {dtype} by the rule {casting!r}")
        if not copy and source == dtype and _is_in_order(tensor, order):
            return tensor
    params = {"dtype": dtype} if order == "K" else {"dtype": dtype, "order": order}
    return tensor._dispatcher.dispatch(BoundOp(ops.ASTYPE, [tensor], params))


def _is_in_order(tensor: TensorImpl, order: str) -> bool:
    if order == "K":
        return True
    layout = tensor._final_layout()
    return (order != "F" and layout.is_c_contiguous()) or (
        order != "C" and layout.is_f_contiguous()
    )


def _conjugate(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    dtype, op = tensor._dtype_now(), ops.ufunc_op(np.conjugate)
    if dtype is None or op is None or dtype.kind not in "biufc":
        return NOT_HANDLED
    # Unlike the ufunc, the method gives real numbers back as they are.
    return issue(tensor, op, [tensor], {}) if dtype.kind == "c" else tensor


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
