"""`logsumexp`. SciPy's converts a tensor to an array, so a tape cannot follow it."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from runnext.nn.definitions import issue, nn_op
from runnext.nn.operands import Operands
from runnext.ops import shapes
from runnext.ops.costs import per_element
from runnext.ops.float_errors import own_errstate
from runnext.ops.gpu.arrays import filled
from runnext.ops.op import Dims
from runnext.ops.pieces import RunPieces, run_serially


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    """Compute `log(sum(b * exp(a)))` without overflow, as `scipy.special.logsumexp` does.

    Unlike SciPy's function, this is a single op whose gradient does not overflow either.

    Args:
        a: A tensor or array of real numbers.
        axis: The axis or tuple of axes to sum over. By default it is all of them.
        b: Weights, which are broadcast against `a`. A value whose weight is 0 has no effect, even
            if it is infinite or NaN.
        keepdims: Keep the summed axes in the result, with size 1.

    Returns:
        Floats: a tensor if `a` or `b` is one, and otherwise an array or a scalar. An empty sum
        gives minus infinity, and a negative one gives NaN.

    Raises:
        TypeError: If `a` or `b` does not hold real numbers.
        ValueError: If their shapes do not broadcast, or an axis is out of range or repeated.
    """
    is_number = type(b) in (int, float)  # which has no say in the dtype
    operands = Operands("logsumexp", a=a, **({} if b is None or is_number else {"b": b}))
    arrays = operands.floats()
    if is_number:
        arrays.append(np.full_like(arrays[0], b, shape=()))
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    arrays = [np.broadcast_to(x[...], shape or (1,)) for x in arrays]
    ndim = arrays[0].ndim
    axes = normalize_axis_tuple(range(ndim) if axis is None else axis, ndim, "axis")
    result = issue(LOGSUMEXP if b is None else WEIGHTED, *arrays, axis=axes, keepdims=True)
    result = result if keepdims else result.squeeze(axes)
    return operands.deliver_float(result if result.ndim else result[()])


@own_errstate
def _log_sum(
    xp: Any, a: Any, *weights: Any, axis: Dims, keepdims: bool, run_pieces: RunPieces = run_serially
) -> Any:
    if not a.size:
        shape = [1 if at in axis else size for at, size in enumerate(a.shape)]
        return filled(xp, shape, a.dtype, -np.inf)
    with np.errstate(all="ignore"):  # an infinite or NaN result is the answer, as in SciPy
        for b in weights:
            a = xp.where(b == 0, -np.inf, a)
        largest = a.max(axis, keepdims=True)
        shift = xp.where(xp.isfinite(largest), largest, 0)
        terms = xp.exp(a - shift)
        for b in weights:
            terms = terms * b
        # The largest terms are summed apart, so that `log1p` keeps what the small ones add.
        is_largest = a == shift
        head = xp.where(is_largest, terms, 0).sum(axis, keepdims=True)
        rest = xp.where(is_largest, 0, terms).sum(axis, keepdims=True)
        logs = xp.where(
            head > xp.abs(rest), xp.log(head) + xp.log1p(rest / head), xp.log(head + rest)
        )
        return (logs + shift).copy("C")


LOGSUMEXP, WEIGHTED = (
    nn_op(name, shapes.reduction, per_element(12), _log_sum, profile="transcendental")
    for name in ("logsumexp", "weighted_logsumexp")
)
