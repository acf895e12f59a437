"""`softmax` and `log_softmax`."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.memory.layout import axis_order
from runnext.nn.operands import Operands
from runnext.nn.rows import along, issue, row, slabs
from runnext.tensor import shapes
from runnext.tensor.ops import Op
from runnext.tensor.rows.building import per_element
from runnext.tensor.sharing import Share, in_turn


def softmax(x: Any, axis: int = -1) -> Any:
    """`exp(x)` over its sum along `axis`, with no overflow."""
    return _normalized(SOFTMAX, x, axis)


def log_softmax(x: Any, axis: int = -1) -> Any:
    """The logarithm of `softmax`, accurate also where that would round to 0."""
    return _normalized(LOG_SOFTMAX, x, axis)


def _normalized(op: Op, x: Any, axis: int) -> Any:
    operands = Operands(op.name, x=x)
    (x,) = operands.floats()
    if not hasattr(axis, "__index__"):
        raise TypeError(f"{op.name}: axis must be an integer, not {axis!r}")
    axis = normalize_axis_index(axis, x.ndim, op.name)
    order = axis_order(x._final_layout().strides)  # which the result keeps
    result = issue(op, x.transpose(order), axis=order.index(axis))
    return operands.deliver_float(result.transpose([*map(order.index, range(x.ndim))]))


def _normalize(xp: Any, x: Any, *, axis: int, as_log: bool, share: Share = in_turn) -> Any:
    result = xp.empty(x.shape, x.dtype)

    def fill(part: tuple[slice, ...]) -> None:
        source, target = x[part], result[part]
        with np.errstate(over="ignore"):  # to minus infinity, whose exponential is right
            xp.subtract(source, source.max(axis, keepdims=True), out=target)
        if as_log:
            xp.subtract(target, xp.log(xp.exp(target).sum(axis, keepdims=True)), out=target)
        else:
            xp.divide(xp.exp(target, out=target), target.sum(axis, keepdims=True), out=target)

    if not result.size:
        return result
    others = [other for other, size in enumerate(x.shape) if other != axis and size > 1]
    parts = [along(cut, part) for cut in others[:1] for part in slabs(xp, x.shape[cut], x.size)]
    share(partial(fill, part) for part in parts or [(slice(None),)])
    return result


def _row(name: str, as_log: bool) -> Op:
    kernel = partial(_normalize, as_log=as_log)
    return row(name, shapes.unchanged, per_element(8), kernel, profile="transcendental")


SOFTMAX = _row("softmax", as_log=False)
LOG_SOFTMAX = _row("log_softmax", as_log=True)
