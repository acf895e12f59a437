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
    return issue(tensor, PAD, operands, {**given, "pad_width": as_tuples(given["pad_width"])})


FUNCTIONS: Functions = {
    np.pad: handler("array pad_width | mode * constant_values reflect_type", _pad),
    np.roll: handler_of(ROLL, sequences="shift axis"),
}
