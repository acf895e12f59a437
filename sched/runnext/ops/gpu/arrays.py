"""Small steps that the kernels share."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np


def filled(xp: Any, shape: Sequence[Any], dtype: Any, value: Any) -> Any:
    array = xp.empty(tuple(shape), dtype)
    array[...] = value
    return array


def as_array(xp: Any, operand: Any) -> Any:
    """A scalar operand reaches a kernel as it is, on the host."""
    if isinstance(operand, int | float | complex | np.generic):
        return filled(xp, (), np.asarray(operand).dtype, operand)
    return operand


def cast(array: Any, dtype: Any) -> Any:
    """May be the array itself."""
    return array if array.dtype == dtype else array.astype(dtype)


def moved(array: Any, axes: Sequence[int], start: int) -> Any:
    """A view with these axes side by side from `start` on, and the others in their order."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    return array.transpose((*others[:start], *axes, *others[start:]))


def as_rows(array: Any, axes: Sequence[int]) -> Any:
    """With these axes merged into the last. A single row is a vector, which is far quicker."""
    length = prod(array.shape[axis] for axis in axes)
    last = moved(array, axes, array.ndim - len(axes))
    return last.reshape((length,) if length == array.size else (array.size // length, length))


def from_rows(rows: Any, shape: Sequence[int], axis: int) -> Any:
    """Undoes `as_rows` of one axis."""
    last = rows.reshape((*shape[:axis], *shape[axis + 1 :], shape[axis]))
    return moved(last, [len(shape) - 1], axis)


def along_one_axis(array: Any, axis: Any) -> tuple[Any, int]:
    """With no axis named, or none to name, NumPy flattens."""
    if axis is None or not array.ndim:
        return array.reshape((array.size,)), 0
    return array, int(axis) % array.ndim
