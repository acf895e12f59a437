"""Dummy operands, on which a kernel shows its results' dtypes and memory order.

A dummy has its operand's dtype, rank, order of strides and contiguity, and at most
two elements along each axis.
"""

from typing import Any

import numpy as np

from runnext.memory.layout import Layout, axis_order


def dummy_of(operand: Any) -> Any:
    if not isinstance(operand, Layout | np.ndarray):
        return operand
    shape = [min(size, 2) for size in operand.shape]
    if len(shape) < 2:
        dummy = np.zeros(shape, operand.dtype)
        return dummy[()] if getattr(operand, "scalar", False) else dummy
    # A dummy has gaps if its operand does, since `pad` and order "A" keep Fortran order only for
    # an array without gaps. A gap also keeps an axis of one element from having the same stride as
    # the next. An empty axis counts as two elements for that reason.
    real, itemsize = Layout(operand.shape, operand.dtype, operand.strides), operand.dtype.itemsize
    gap = 0 if real.is_c_contiguous() or real.is_f_contiguous() else itemsize
    strides, extent = [0] * len(shape), itemsize + gap
    for axis in reversed(axis_order(operand.strides)):
        # NumPy ignores broadcast axes when it orders a result.
        strides[axis] = extent if operand.strides[axis] else 0
        extent = extent * (shape[axis] or 2) + gap
    return np.ndarray(shape, operand.dtype, bytearray(extent), 0, strides)
