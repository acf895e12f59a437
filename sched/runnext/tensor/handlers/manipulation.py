"""Calls of `pad` and `roll`."""

from typing import Any

import numpy as np

from runnext.ops.manipulation import PAD, ROLL
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers.helpers import Functions, as_tuples, handler, handler_of, issue
from runnext.tensor.impl import TensorImpl

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _pad(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    if given.get("mode", "constant") not in _PAD_MODES:
        return NOT_HANDLED
    operands = [given.pop(name) for name in ("array", "constant_values") if name in given]
    if len(operands) == 2 and operands[0] is tensor:
        operands[1] = _narrowed(operands[1], tensor._dtype_now())
    return issue(tensor, PAD, operands, {**given, "pad_width": as_tuples(given["pad_width"])})


def _narrowed(values: Any, dtype: np.dtype[Any] | None) -> Any:
    """Integers that fit take the array's dtype, so that no check is left for a kernel to make."""
    if dtype is None or dtype.kind not in "iu" or type(values) not in (list, tuple):
        return values
    array = np.array(values)
    fits = array.dtype.kind in "iu" and np.array_equal(array.astype(dtype), array)
    return array.astype(dtype) if fits else values


FUNCTIONS: Functions = {
    np.pad: handler("array pad_width | mode * constant_values reflect_type", _pad),
    np.roll: handler_of(ROLL, sequences="shift axis"),
}
