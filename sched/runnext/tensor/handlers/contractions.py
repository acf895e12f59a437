"""Calls of `dot`, `outer`, `tensordot` and `einsum`."""

from typing import Any

import numpy as np

from runnext.memory import views
from runnext.ops.contractions import (
    DOT,
    EINSUM,
    MATRIX_DOT,
    OPTIMIZED_EINSUM,
    OUTER,
    TENSORDOT,
    einsum_labels,
    einsum_shape,
)
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers.binding import Handler, as_operand
from runnext.tensor.handlers.helpers import Functions, handler, handler_of, is_for_a_gpu, issue
from runnext.tensor.impl import TensorImpl
from runnext.tensor.inference import dtype_of, shape_of


def _dot(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    operands = [as_operand(given["a"]), as_operand(given["b"])]
    if given.get("out") is not None or any(x is NOT_HANDLED for x in operands):
        return NOT_HANDLED
    are_matrices = all(len(shape_of(x) or ()) in (1, 2) for x in operands)
    return issue(tensor, MATRIX_DOT if are_matrices else DOT, operands, {})


def _einsum(tensor: TensorImpl, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) < 2 or type(args[0]) is not str or kwargs.get("out") is not None:
        return NOT_HANDLED
    subscripts, *operands = args
    if len(operands) == 1:
        if operands[0] is not tensor or (shape := tensor._shape_now()) is None:
            return NOT_HANDLED
        (term,), wanted = einsum_labels(subscripts, (len(shape),))
        if set(term) == set(wanted):  # nothing is summed, so the result is a view
            if kwargs or not wanted:
                return NOT_HANDLED
            layout = tensor._final_layout()
            einsum_shape([layout.shape], {"subscripts": subscripts})
            return tensor._view(views.relabel(layout, term, wanted))
    op = EINSUM if kwargs.get("optimize", False) is False else OPTIMIZED_EINSUM
    if op is OPTIMIZED_EINSUM and len(operands) > 2 and len(set(map(dtype_of, operands))) > 1:
        return NOT_HANDLED  # promotion in pairs depends on the path, and that on the sizes
    # The order of contractions cannot affect the layout if `order` is given, or on a GPU.
    if kwargs.get("order") in ("C", "F") or is_for_a_gpu(operands):
        op = EINSUM
    return issue(tensor, op, operands, {**kwargs, "subscripts": subscripts})


METHODS: dict[str, Handler] = {"dot": handler("a b | out", _dot)}
FUNCTIONS: Functions = {
    np.dot: METHODS["dot"],
    np.outer: handler_of(OUTER, "a b"),
    np.tensordot: handler_of(TENSORDOT, "a b", sequences="axes"),
    np.einsum: _einsum,
}
