"""The standard's dtypes, and the questions that it can ask about them. None needs a value."""

from typing import Any, NamedTuple

import numpy as np

from runnext.tensor.tensor import Tensor

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

# Instances of `np.dtype`, as `Tensor.dtype` is, so that either finds the other in a dict or a set.
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        "bool",
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        *("float32", "float64", "complex64", "complex128"),
    )
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype[Any]


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: np.dtype[Any]


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor | np.ndarray) else value


def can_cast(from_: Any, to: Any, /) -> bool:
    """Tell whether a dtype, or a tensor's, can be cast to `to` under NumPy's rule "safe"."""
    return np.can_cast(_dtype_of(from_), to)


def finfo(type: Any, /) -> FloatInfo:
    """Return the limits of a floating-point dtype, or of a tensor's, as Python numbers."""
    info = np.finfo(_dtype_of(type))
    eps, most, least, normal = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, most, least, normal, info.dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """Return the limits of an integer dtype, or of a tensor's."""
    info = np.iinfo(_dtype_of(type))
    return IntegerInfo(info.bits, info.max, info.min, info.dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Tell whether `dtype` is of `kind`: a dtype, a name such as "integral", or a tuple of them."""
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """Return the dtype that an op on these tensors, dtypes and Python numbers would give."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))
