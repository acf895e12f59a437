"""The standard's extension for linear algebra."""

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from runnext.array_api.creation import as_array, operands
from runnext.array_api.functions import Axes, vecdot
from runnext.array_api.table import LINALG, MAIN_FUNCTIONS, define

_members = define(LINALG, __name__)
_members |= {name: MAIN_FUNCTIONS[name] for name in ("matmul", "matrix_transpose", "tensordot")}
globals().update(_members)

__all__ = ["diagonal", "matrix_norm", "matrix_power", "outer", "pinv", "svdvals", "trace"]
__all__ += ["vecdot", "vector_norm"]
__all__ += sorted(_members)


def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    """Return a read-only view of a diagonal of each matrix."""
    return np.diagonal(as_array(x), offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """Return the sum of a diagonal of each matrix."""
    return np.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def outer(x1: Any, x2: Any, /) -> Any:
    """Return the outer product of two vectors."""
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError(f"outer takes two vectors, not shapes {np.shape(x1)} and {np.shape(x2)}")
    return np.outer(*operands(x1, x2))


def pinv(x: Any, /, *, rtol: Any = None) -> Any:
    """Return the pseudo-inverse of each matrix. Integers are taken as float64."""
    x = as_array(x)
    # NumPy takes the default tolerance from the dtype, and fails for one that has no precision.
    return np.linalg.pinv(x.astype(float) if x.dtype.kind in "biu" else x, rtol=rtol)


def svdvals(x: Any, /) -> Any:
    """Return the singular values of each matrix, largest first."""
    return np.linalg.svd(as_array(x), compute_uv=False)


def matrix_power(x: Any, n: int, /) -> Any:
    """Raise each matrix to the power `n`. It waits for `x`, and runs on the CPU."""
    return np.linalg.matrix_power(as_array(x), n)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """Return the norm of each matrix."""
    return np.linalg.norm(as_array(x), ord=ord, axis=(-2, -1), keepdims=keepdims)


def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Any:
    """Return the norm of the elements along `axis`, which may be several axes or all of them."""
    x = as_array(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return np.linalg.norm(x, ord=ord, axis=axes[0], keepdims=keepdims)
    others = [at for at in range(x.ndim) if at not in axes]
    shape = [*(x.shape[at] for at in others), prod(x.shape[at] for at in axes)]
    norms = np.linalg.norm(x.transpose([*others, *axes]).reshape(shape), ord=ord, axis=-1)
    kept = [1 if at in axes else size for at, size in enumerate(x.shape)]
    return as_array(norms).reshape(kept) if keepdims else norms


if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
