"""`quantize` and `dequantize`: a real number is `(integer - zero_point) * scale`."""

from typing import Any, NamedTuple

import numpy as np

from runnext.nn.definitions import issue
from runnext.nn.operands import Operands, checked_int
from runnext.ops import shapes
from runnext.ops.costs import per_element
from runnext.ops.op import ELEMENTWISE, Op
from runnext.tensor.impl import TensorImpl

_LEAST_BITS, _MOST_BITS = 2, 8
_LEAST_RANGE = 1e-6


class Quantized(NamedTuple):
    """Integers, and the numbers that turn them back into `(values - zero_point) * scale`."""

    values: Any
    scale: Any
    zero_point: Any


def quantize(
    x: Any,
    low: Any = None,
    high: Any = None,
    *,
    bits: int = 8,
    signed: bool = False,
    narrow_range: bool = False,
) -> Quantized:
    """Round real numbers to small integers that span the range from `low` to `high`.

    The range is first widened to include 0, which is always represented exactly. So the range from
    10 to 11 becomes that from 0 to 11. Values outside it are clipped, and NaN is treated as 0.

    Args:
        x: A tensor or array of real numbers.
        low: The start of the range. It is broadcast to `x`, so each channel can have its own. By
            default it is the least finite value of `x`.
        high: The end of the range, likewise. By default it is the greatest finite value.
        bits: The width of the integers, from 2 to 8. Each takes one byte whatever the width.
        signed: Give `int8` and not `uint8`.
        narrow_range: Leave out the lowest integer, such as -128.

    Returns:
        The named tuple `(values, scale, zero_point)`, as `dequantize` takes it. Its items are
        tensors if an operand is one, and otherwise arrays or scalars.

    Raises:
        TypeError: If an operand does not hold real numbers, or `bits` is not an integer.
        ValueError: If `bits` is out of range, or a bound does not broadcast to `x`. Also if bounds
            that are not tensors are not finite, or `low` is above `high`.
    """
    if not _LEAST_BITS <= (bits := checked_int("bits", bits, 0)) <= _MOST_BITS:
        raise ValueError(f"bits must be from {_LEAST_BITS} to {_MOST_BITS}, not {bits}")
    first = -(1 << bits - 1) if signed else 0
    least, greatest = first + bool(narrow_range), first + (1 << bits) - 1
    bounds = {name: bound for name, bound in (("low", low), ("high", high)) if bound is not None}
    operands = Operands("quantize", x=x, **bounds)
    x, *given = operands.require_reals()
    _require_fit("quantize", x, dict(zip(bounds, given, strict=True)))
    _check_range(bounds)
    x = x.astype(np.result_type(x.dtype, np.float32), copy=False)
    extremes = x if x.size else np.zeros_like(x, shape=1)
    if len(bounds) < 2:
        extremes = np.where(np.isfinite(extremes), extremes, 0)
    low = given[0] if "low" in bounds else extremes.min()
    high = given[-1] if "high" in bounds else extremes.max()
    low, high = np.minimum(low.astype(np.float64), 0), np.maximum(high.astype(np.float64), 0)
    width = high - low
    scale = np.maximum(width, _LEAST_RANGE) / (greatest - least)
    low = np.minimum(low, low + (width - _LEAST_RANGE) / 2)
    ideal = np.clip(least - low / scale, least, greatest)
    zero_point = np.trunc(ideal + np.copysign(0.5, ideal)).astype(np.int8 if signed else np.uint8)
    scale = scale.astype(x.dtype)
    values = issue(QUANTIZE, x, scale, zero_point, least=least, greatest=greatest)
    return Quantized(*map(operands.deliver, (values, scale, zero_point)))


def dequantize(values: Any, scale: Any, zero_point: Any = 0) -> Any:
    """Turn quantized integers back into floats: `(values - zero_point) * scale`.

    Args:
        values: A tensor or array of integers.
        scale: The size of one step. It is broadcast to `values`.
        zero_point: The integer that stands for 0. It is broadcast to `values`.

    Returns:
        Floats in the dtype of `scale`, or in float32 if `scale` is a Python number or holds
        integers. It is a tensor if an operand is one, and otherwise an array.

    Raises:
        TypeError: If `values` or `zero_point` does not hold integers, or `scale` is not real.
        ValueError: If `scale` or `zero_point` does not broadcast to `values`.
    """
    if type(scale) in (int, float):
        scale = np.float32(scale)
    operands = Operands("dequantize", values=values, scale=scale, zero_point=zero_point)
    values, scale, zero_point = operands.in_native_order()
    for name, tensor in (("values", values), ("zero_point", zero_point)):
        if tensor.dtype.kind not in "iu":
            raise TypeError(f"dequantize needs integers, but {name} is {tensor.dtype}")
    _require_fit("dequantize", values, {"scale": scale, "zero_point": zero_point})
    if scale.dtype.kind != "f":
        scale = scale.astype(np.float32)
    return operands.deliver(issue(DEQUANTIZE, values, scale, zero_point))


def _require_fit(op_name: str, values: Any, others: dict[str, Any]) -> None:
    for name, other in others.items():
        sizes = zip(reversed(other.shape), reversed(values.shape), strict=False)
        if other.ndim > values.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
            raise ValueError(
                f"{op_name}: {name} has shape {other.shape}, "
                f"which does not broadcast to {values.shape}"
            )


def _check_range(bounds: dict[str, Any]) -> None:
    """Bounds that are tensors would have to be waited for."""
    known = {name: bound for name, bound in bounds.items() if not isinstance(bound, TensorImpl)}
    for name, bound in known.items():
        if not np.isfinite(bound).all():
            raise ValueError(f"quantize: {name} must be finite, not {bound!r}")
    if len(known) == 2 and np.greater(known["low"], known["high"]).any():
        raise ValueError(f"quantize: low is above high: {known['low']!r} and {known['high']!r}")


def _quantize(xp: Any, x: Any, scale: Any, zero_point: Any, *, least: int, greatest: int) -> Any:
    steps = xp.rint(xp.where(x == x, x, 0) / scale) + zero_point
    return xp.minimum(xp.maximum(steps, least), greatest).astype(zero_point.dtype)


def _dequantize(xp: Any, values: Any, scale: Any, zero_point: Any) -> Any:
    exact = np.result_type(values.dtype, scale.dtype, np.float32)
    steps = values.astype(exact) - zero_point.astype(exact)
    return (steps * scale).astype(scale.dtype, copy=False)


QUANTIZE = Op("quantize", shapes.broadcast, per_element(3), _quantize, pattern=ELEMENTWISE)
DEQUANTIZE = Op("dequantize", shapes.broadcast, per_element(2), _dequantize, pattern=ELEMENTWISE)
