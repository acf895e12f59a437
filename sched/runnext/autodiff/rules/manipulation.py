"""Gradients of the ops that move elements: indexing, joining, padding and sorting."""

from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.autodiff.rules.rule import OpCall, Rule, Rules, as_array
from runnext.nn.definitions import along
from runnext.ops.builders import on_gpus
from runnext.ops.costs import per_element
from runnext.ops.gpu import picking
from runnext.ops.keys import joined_key
from runnext.ops.op import Dims, Op
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.handlers.helpers import is_for_a_gpu
from runnext.tensor.handlers.indexing import counts_of, split_key


def _add_at(xp: Any, values: Any, *arrays: Any, shape: Dims, key: Any, **_: Any) -> Any:
    total = np.zeros(shape, values.dtype)
    np.add.at(total, joined_key(key, arrays), values)
    return total


_ADD_AT = Op(
    "add.at",
    lambda inputs, params: params["shape"],
    per_element(10),
    _add_at,
    on_devices=False,
    meta_kernel=lambda xp, values, *arrays, **params: np.empty((), values.dtype),
)
_ADD_AT_ON_GPUS = on_gpus(_ADD_AT, picking.added_at)


def added_at(values: Any, shape: Dims, *index: Any) -> Any:
    """Zeros, and each value added where `index` would have read it."""
    parts = split_key(index)
    assert parts is not None
    key, arrays = parts
    op, operands, params = _ADD_AT, [values, *arrays], {"shape": shape, "key": key}
    if is_for_a_gpu(operands) and (counts := counts_of(values, key, arrays)) is not None:
        op, params = _ADD_AT_ON_GPUS, {**params, "counts": counts}
    return values._dispatcher.dispatch(BoundOp(op, operands, params))


def _gathered(grad: Any, others: list[Any], call: OpCall) -> Any:
    if "key" not in call.params:  # one element, copied from a view of it
        return grad
    return added_at(grad, call.shape, *joined_key(call.params["key"], others))


def _written(grad: Any, others: list[Any], call: OpCall) -> Any:
    """Operands are a value alone, or the target, the value and the arrays of an index."""
    if "key" not in call.params:
        return grad
    index = joined_key(call.params["key"], others[1:])
    if call.position == 0:
        rest = grad.copy()
        rest[index] = 0
        return rest
    picked = as_array(grad[index])
    numbers, last = np.arange(picked.size).reshape(picked.shape), np.zeros_like(grad, np.intp)
    last[index] = numbers  # of two values for one place, only the later has an effect
    return np.where(last[index] == numbers, picked, 0)


def _taken(grad: Any, b: Any, call: OpCall) -> Any:
    axis, mode = call.params.get("axis"), call.params.get("mode", "raise")
    shape = (prod(call.shape),) if axis is None or not call.shape else call.shape
    axis = normalize_axis_index(axis or 0, len(shape))
    positions = np.take(np.arange(shape[axis]), b, mode=mode)
    return added_at(grad, shape, *along(axis, positions)).reshape(call.shape)


def _from_positions(grad: Any, b: Any, call: OpCall) -> Any:
    """`b` numbers the operand's elements from 1."""
    return added_at(grad, (prod(call.shape) + 1,), b)[1:].reshape(call.shape)


def _from_joined(grad: Any, call: OpCall) -> Any:
    """`positions` has the place in the result of each element of each operand, in order."""
    start, end = call.params["starts"][call.position : call.position + 2]
    return grad.reshape(-1)[call.params["positions"][start:end]].reshape(call.shape)


def _sorted(grad: Any, a: Any, call: OpCall) -> Any:
    """Equal values keep their order, as in a stable sort."""
    axis = call.params.get("axis", -1)
    values, axis = (a.reshape(-1), 0) if axis is None else (a, axis)
    index = [*np.ix_(*map(np.arange, values.shape))]
    index[axis] = np.argsort(values, axis, stable=True)
    unsorted = np.zeros_like(grad)
    unsorted[tuple(index)] = grad
    return unsorted.reshape(call.shape)


def _share(grad: Any, call: OpCall, axis: int, length: Any) -> Any:
    """One operand's slice of a join. `length` gives its extent along `axis` from its shape."""
    if call.memo is None:
        call.memo = [0, *accumulate(map(length, call.shapes))]
    part = slice(*call.memo[call.position : call.position + 2])
    return grad[along(axis % grad.ndim, part)].reshape(call.shape)


def _concatenated(grad: Any, call: OpCall) -> Any:
    if (axis := call.params.get("axis", 0)) is None:
        return _share(grad, call, 0, prod)
    return _share(grad, call, axis, lambda shape: shape[axis])


def _side_by_side(grad: Any, call: OpCall) -> Any:
    return _share(grad, call, 1, lambda x: x[1]) if grad.ndim > 1 else _share(grad, call, 0, prod)


def _padded(grad: Any, call: OpCall) -> Any:
    mode = call.params.get("mode", "constant")
    widths = np.broadcast_to(call.params["pad_width"], (len(call.shape), 2)).tolist()
    for axis, (size, (before, after)) in enumerate(zip(call.shape, widths, strict=True)):
        if mode == "constant" or not (before or after):
            grad = grad[along(axis, slice(before, before + size))]
        else:
            positions = np.pad(np.arange(size), (before, after), mode)
            shape = (*grad.shape[:axis], size, *grad.shape[axis + 1 :])
            grad = added_at(grad, shape, *along(axis, positions))
    return grad


def _rolled(grad: Any, call: OpCall) -> Any:
    shift = call.params["shift"]
    back = tuple(-int(x) for x in shift) if type(shift) is tuple else -int(shift)
    return np.roll(grad, back, call.params.get("axis"))


# For functions with no op; see `fallback`.
FROM_POSITIONS = Rule(_from_positions)
FROM_JOINED = Rule(_from_joined)

RULES: Rules = {
    "getitem": (_gathered,),
    "setitem": (_written, _written),
    "add.at": (lambda grad, others, call: grad[joined_key(call.params["key"], others)],),
    "take": (_taken,),
    "concatenate": _concatenated,
    "stack": lambda grad, call: _share(grad, call, call.params.get("axis", 0), lambda shape: 1),
    "hstack": _side_by_side,
    "vstack": lambda grad, call: _share(grad, call, 0, lambda x: x[0] if len(x) > 1 else 1),
    "pad": (Rule(_padded, unless=lambda bound: bound.params.get("reflect_type") == "odd"),),
    "roll": _rolled,
    "sort": _sorted,
}
