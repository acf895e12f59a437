"""Gradients of reductions and scans."""

from collections.abc import Callable
from functools import partial
from math import log, prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runnext.autodiff.rules.rule import OpCall, Rule, Rules, as_array, in_type_of
from runnext.ops.op import Dims
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.inference import shape_of


def _axes(call: OpCall, default: int | None = None) -> Dims:
    axis, ndim = call.params.get("axis", default), len(call.shape)
    return tuple(range(ndim)) if axis is None or not ndim else normalize_axis_tuple(axis, ndim)


def _kept(reduced: Any, call: OpCall, default: int | None = None) -> Any:
    """With the reduced axes put back, as by `keepdims`."""
    axes = _axes(call, default)
    shape = [1 if axis in axes else size for axis, size in enumerate(call.shape)]
    return as_array(reduced).reshape(shape)


def _count(call: OpCall) -> int:
    return prod(call.shape[axis] for axis in _axes(call))


def _sum(default: int | None, grad: Any, call: OpCall) -> Any:
    return _kept(grad, call, default)


def _extreme(default: int | None, grad: Any, a: Any, result: Any, call: OpCall) -> Any:
    """For `max` and `min`. Values that tie share the gradient equally."""
    wins = (in_type_of(result, a) == _kept(result, call, default)) | (a != a)
    winners = wins.sum(_axes(call, default), keepdims=True).astype(grad.dtype)
    return np.where(wins, _kept(grad, call, default) / winners, 0)


def _product(default: int | None, grad: Any, a: Any, call: OpCall) -> Any:
    """Each element's gradient is the product of the other elements."""
    if not a.size:
        return a
    axes, dtype = _axes(call, default), np.result_type(a.dtype, grad.dtype, np.float32)
    front = tuple(range(len(axes)))
    moved = np.moveaxis(as_array(a).astype(dtype), axes, front)
    rows = moved.reshape(prod(moved.shape[: len(axes)]), -1)
    others = _times_other_rows(as_array(grad).astype(dtype).reshape(1, -1), rows)
    return np.moveaxis(others.reshape(moved.shape), front, axes)


def _times_other_rows(first: Any, rows: Any) -> Any:
    """Up a tree of products and down again. Nothing is divided, so 0 and inf are not special.

    Exponents are kept apart, so only a result itself can overflow or underflow.
    """
    count, width = rows.shape
    if missing := (1 << (count - 1).bit_length()) - count:
        rows = np.concatenate([rows, np.broadcast_to(np.ones_like(rows[:1]), (missing, width))])
    levels = []
    powers: Any = 0
    while len(rows) > 1:
        rows, powers = (x.reshape(2, -1, width) for x in _normalized(rows, powers))
        levels.append((rows, powers))
        if rows.shape[1] == 1:  # the whole product is not needed, and could warn
            break
        rows, powers = rows[0] * rows[1], powers[0] + powers[1]
    others, powers = _normalized(first, 0)
    for halves, their_powers in reversed(levels):
        others = (others * halves[::-1]).reshape(-1, width)
        powers = (powers + their_powers[::-1]).reshape(-1, width)
    limit = 1 << 20  # beyond every float's range, and within that of a C int
    return np.ldexp(others[:count], np.clip(powers[:count], -limit, limit).astype(np.intc))


def _normalized(values: Any, powers: Any) -> tuple[Any, Any]:
    """Mantissas and exponents. It uses `ldexp`, which has a gradient in turn."""
    own = np.frexp(values)[1]
    return np.ldexp(values, -own), own.astype(np.int64) + powers


def _variance(grad: Any, a: Any, call: OpCall) -> Any:
    deviations = a - a.mean(_axes(call), keepdims=True)
    return _kept(2 * grad / (_count(call) - float(call.params.get("ddof", 0))), call) * deviations


def _over(grad: Any, result: Any) -> Any:
    """Divides by 1 where `result` is 0. The caller's other factor is 0 there."""
    return grad / np.where(result == 0, 1, result)


def _nan_mean(grad: Any, a: Any, call: OpCall) -> Any:
    counts = (a == a).sum(_axes(call), keepdims=True).astype(grad.dtype)
    return np.where(a == a, _over(_kept(grad, call), counts), 0)


def _exponents(a: Any, result: Any, call: OpCall, default: int | None = None) -> Any:
    """Each value less its log-sum, which keeps `exp` in range.

    Rounding may have dropped the sum's part from a large result, as in `-1e9 + log(4)`. So the
    terms that are made of these do not add up to 1, and have to be divided by their sum.
    """
    total = _kept(result, call, default)
    return a - np.where(total == -np.inf, 0, total)


def _log_sum(exp: Callable[..., Any], grad: Any, a: Any, result: Any, call: OpCall) -> Any:
    """A sum of nothing but minus infinity, as in a row that is masked out, gives zeros."""
    terms = exp(_exponents(a, result, call, 0))
    return _over(_kept(grad, call, 0), terms.sum(_axes(call, 0), keepdims=True)) * terms


def _weighted_log_sum(position: int, grad: Any, a: Any, b: Any, result: Any, call: OpCall) -> Any:
    """Where its weight is 0, a value has no effect even if its exponential overflows."""
    exponents = _exponents(a, result, call)
    is_finite = exponents < log(np.finfo(result.dtype).max) - 1
    terms = b * np.exp(np.where((b != 0) | is_finite, exponents, -np.inf))
    scale = _over(_kept(grad, call), terms.sum(_axes(call), keepdims=True))
    return scale * (np.exp(exponents) if position == 1 else terms)


def _spread(weights: Any, call: OpCall) -> Any:
    """Weights have the values' shape, or else just the averaged axes, in the order given."""
    shape, axes = call.shapes[0], _averaged_axes(call)
    if call.shapes[1] == shape:
        return weights
    in_order = weights.transpose(np.argsort(axes).tolist())
    return in_order.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def _gathered(grad: Any, call: OpCall) -> Any:
    """The gradient of `_spread`."""
    shape, axes = call.shapes[0], _averaged_axes(call)
    if call.shapes[1] == shape:
        return grad
    others = tuple(axis for axis in range(len(shape)) if axis not in axes)
    summed = as_array(np.broadcast_to(grad, shape).sum(others))
    return summed.transpose([sorted(axes).index(axis) for axis in axes])


def _averaged_axes(call: OpCall) -> Dims:
    return _axes(_of_values(call))


def _of_values(call: OpCall) -> OpCall:
    """The call as the first operand sees it, since the axes are that operand's."""
    return OpCall(call.params, call.shapes, call.saved)


def _per_weight(grad: Any, weights: Any, call: OpCall) -> Any:
    total = _spread(weights, call).sum(_averaged_axes(call), grad.dtype, keepdims=True)
    return _kept(grad, _of_values(call)) / total


def _average_weights(grad: Any, a: Any, b: Any, result: Any, call: OpCall) -> Any:
    return _gathered(_per_weight(grad, b, call) * (a - _kept(result, _of_values(call))), call)


def _mean(grad: Any, call: OpCall) -> Any:
    return _kept(grad / (_count(call) or 1), call)


def _scan(default: int | None, grad: Any, call: OpCall) -> Any:
    axis = call.params.get("axis", default) or 0
    return np.flip(np.cumsum(np.flip(grad, axis), axis), axis).reshape(call.shape)


def _difference(grad: Any, call: OpCall) -> Any:
    if not grad.size:
        return grad.sum()
    n, axis = call.params["n"], normalize_axis_index(call.params.get("axis", -1), grad.ndim)
    widths = [(n, n) if other == axis else (0, 0) for other in range(grad.ndim)]
    return np.diff(np.pad(grad, widths), n, axis) * (-1) ** n


def _trace(grad: Any, call: OpCall) -> Any:
    axes = call.params.get("axis1", 0), call.params.get("axis2", 1)
    rows, columns = (call.shape[axis] for axis in axes)
    on_diagonal = np.eye(rows, columns, call.params.get("offset", 0), bool)
    return np.moveaxis(np.where(on_diagonal, grad[..., None, None], 0), (-2, -1), axes)


def _is_euclidean(bound: BoundOp) -> bool:
    """The 2-norm of a matrix is another thing."""
    order, axis = bound.params.get("ord"), bound.params.get("axis")
    is_of_vectors = isinstance(axis, int) or len(shape_of(bound.inputs[0]) or ()) == 1
    return order in (None, "fro") or (order == 2 and is_of_vectors)


def _both(function: str, method: str, rule: Callable[..., Any]) -> Rules:
    """A ufunc's method takes the first axis unless told otherwise, and a function all."""
    return {function: partial(rule, None), method: partial(rule, 0)}


_ZERO = Rule(lambda grad: np.zeros_like(grad, shape=()))
# `np.average` has no op; see `fallback`. By its number of operands, these are the rules of the
# average, and then those of the sum of the weights.
AVERAGE = {
    1: [[Rule(_mean)], [_ZERO]],
    2: [
        [
            Rule(lambda grad, b, call: _per_weight(grad, b, call) * _spread(b, call)),
            Rule(_average_weights),
        ],
        [_ZERO, Rule(lambda grad, call: _gathered(_kept(grad, _of_values(call)), call))],
    ],
}

RULES: Rules = {
    **_both("sum", "add.reduce", _sum),
    **_both("prod", "multiply.reduce", _product),
    **_both("max min", "maximum.reduce minimum.reduce", _extreme),
    **_both("cumsum", "add.accumulate", _scan),
    "mean": _mean,
    "logaddexp.reduce": partial(_log_sum, np.exp),
    "logaddexp2.reduce": partial(_log_sum, np.exp2),
    "logsumexp": partial(_log_sum, np.exp),
    "weighted_logsumexp": (partial(_weighted_log_sum, 0), partial(_weighted_log_sum, 1)),
    "var": _variance,
    "std": lambda grad, a, result, call: _variance(_over(grad, result) / 2, a, call),
    "nansum": lambda grad, a, call: np.where(a == a, _kept(grad, call), 0),
    "nanmean": _nan_mean,
    "diff": _difference,
    "trace": _trace,
    "norm": Rule(
        lambda grad, a, result, call: _kept(_over(grad, result), call) * a,
        unless=lambda bound: not _is_euclidean(bound),
    ),
}
