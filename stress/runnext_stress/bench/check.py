"""Whether a contender's answer is NumPy's."""

from typing import Any

import numpy as np


def agrees(expected: Any, got: Any) -> bool:
    """In type, shape and dtype, and in two thirds of a float's digits: sums may be reordered."""
    if type(got) is not type(expected):
        return False
    if isinstance(expected, tuple):
        return len(got) == len(expected) and all(map(agrees, expected, got))
    expected, got = np.asarray(expected), np.asarray(got)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(got, expected)
    tolerance = np.finfo(expected.dtype).eps ** (2 / 3) * np.abs(expected).max()
    return bool(np.abs(got - expected).max() <= tolerance)
