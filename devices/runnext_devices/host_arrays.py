"""Host arrays as the source or the destination of a transfer."""

from collections.abc import Iterator
from math import gcd
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# A subclass that overrides one of these means more than its elements.
_MEANINGFUL = ("__array_ufunc__", "__array_function__", "__array_wrap__", "__getitem__", "__mul__")


def require_plain_elements(array: Array) -> None:
    kind = type(array)
    if kind not in (np.ndarray, np.memmap, np.recarray) and any(
        getattr(kind, name) is not getattr(np.ndarray, name) for name in _MEANINGFUL
    ):
        raise TypeError(
            f"runnext would lose what makes a {kind.__name__} more than its elements; "
            "pass np.asarray(x) if the elements are all you need"
        )


def as_words(array: Array) -> memoryview:
    """The same memory, of any dtype and strides, as unsigned integers."""
    word = np.dtype(f"u{gcd(array.itemsize, 8)}")
    return np.asarray(array)[..., None].view(word).data


def pieces(array: Array, limit: int) -> Iterator[Array]:
    """Views of at most `limit` bytes, which cover `array` in C order."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if array.nbytes <= limit:
        if array.size:
            yield array
    elif (rows := limit // (array.nbytes // len(array))) > 0:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from pieces(row, limit)
