"""`softmax` and `log_softmax`."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.memory.layout import Layout, axis_order
from runnext.nn.definitions import along, issue, nn_op, slabs
from runnext.nn.operands import Operands
from runnext.ops import shapes
from runnext.ops.costs import per_element
from runnext.ops.float_errors import ALL_FLAGS, OVERFLOW, own_errstate
from runnext.ops.op import Op
from runnext.ops.pieces import RunPieces, run_serially
from runnext.ops.routines import LoopUse, Routine
from runnext.ops.shapes import Params

_BLOCK = 2048  # elements, which stay in the first-level cache


def softmax(x: Any, axis: int = -1) -> Any:
    """Compute `exp(x)` divided by its sum along `axis`. Large values do not overflow.

    Args:
        x: A tensor or array of real numbers.
        axis: The axis to normalize along.

    Returns:
        Floats in the shape of `x`. It is a tensor if `x` is one, and otherwise an array.

    Raises:
        TypeError: If `x` does not hold real numbers, or `axis` is not an integer.
        ValueError: If `axis` is out of range.
    """
    return _normalized(SOFTMAX, x, axis)


def log_softmax(x: Any, axis: int = -1) -> Any:
    """Compute the logarithm of `softmax`. It is accurate also where that would round to 0.

    Args:
        x: A tensor or array of real numbers.
        axis: The axis to normalize along.

    Returns:
        Floats in the shape of `x`. It is a tensor if `x` is one, and otherwise an array.

    Raises:
        TypeError: If `x` does not hold real numbers, or `axis` is not an integer.
        ValueError: If `axis` is out of range.
    """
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


def _normalize(
    xp: Any, x: Any, *, axis: int, as_log: bool, run_pieces: RunPieces = run_serially
) -> Any:
    result = xp.empty(x.shape, x.dtype)

    @own_errstate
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
    run_pieces(partial(fill, part) for part in parts or [(slice(None),)])
    return result


def _routine(as_log: bool, layouts: Sequence[Layout], params: Params) -> Routine | None:
    x = layouts[0]
    if params["axis"] != len(x.shape) - 1 or not x.is_c_contiguous() or x.dtype.char not in "fd":
        return None
    length, size = x.shape[-1], x.dtype.itemsize
    rows = prod(x.shape[:-1])
    loops = (
        LoopUse(np.maximum, "reduce", 0),
        LoopUse(np.subtract, "subtract", ALL_FLAGS - OVERFLOW),
        LoopUse(np.exp, "exp"),
        LoopUse(np.add, "reduce"),
        LoopUse(np.subtract, "subtract") if as_log else LoopUse(np.divide, "divide"),
        LoopUse(np.log, "log"),
    )
    block, strides = min(rows, max(_BLOCK // length, 1)), ((length * size,),) * 2
    nanoseconds, words = rows * (100 + length * size / 2), (length, size, as_log)
    return Routine("softmax", (rows,), (block,), strides, x.dtype, loops, words, nanoseconds)


def _op(name: str, as_log: bool) -> Op:
    kernel = partial(_normalize, as_log=as_log)
    fields = {"profile": "transcendental", "routine": partial(_routine, as_log)}
    return nn_op(name, shapes.unchanged, per_element(8), kernel, 0, **fields)


SOFTMAX = _op("softmax", as_log=False)
LOG_SOFTMAX = _op("log_softmax", as_log=True)
