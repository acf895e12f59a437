"""The standard's functions that are NumPy's function of the same name, by their signatures.

Called on a tensor, NumPy's function goes to the op table, so it is lazy, fused, differentiable and
captured just as it is anywhere else. What a row adds is the standard's parameters and defaults.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from runnext.array_api.creation import as_array, operands

# The parameters before the `/` are the arrays. The others are passed on by name.
# `options` are NumPy's further keywords, which xarray passes to any namespace.
MAIN = {
    "x, /": """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1
        floor imag isfinite isinf isnan log log10 log1p log2 logical_not matrix_transpose negative
        nonzero positive real reciprocal round sign signbit sin sinh sqrt square tan tanh trunc
        unique_all unique_counts unique_inverse""",
    "x1, x2, /": """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift
        bitwise_xor copysign divide equal floor_divide greater greater_equal hypot less less_equal
        logaddexp logical_and logical_or logical_xor matmul maximum minimum multiply nextafter
        not_equal pow remainder subtract""",
    "x, /, *, axis=None, keepdims=False, **options": """all any argmax argmin count_nonzero max
        mean min""",
    "x, /, *, axis=None, dtype=None, keepdims=False, **options": "prod sum",
    "x, /, shape": "broadcast_to",
    "x, /, axes": "permute_dims",
    "x, /, axis": "squeeze",
    "x, /, axis=0": "expand_dims",
    "x, /, *, axis=None": "flip",
    "x, /, shift, *, axis=None": "roll",
    "x, indices, /, *, axis=None": "take",
    "x1, x2, /, *, axes=2": "tensordot",
    "x1, x2, /, *, side='left', sorter=None": "searchsorted",
    "condition, x1, x2, /": "where",
}
LINALG = {
    "x, /": "det eigh eigvalsh inv slogdet",
    "x, /, *, upper=False": "cholesky",
    "x, /, *, rtol=None": "matrix_rank",
    "x, /, *, mode='reduced'": "qr",
    "x, /, *, full_matrices=True": "svd",
    "x1, x2, /": "solve",
    "x1, x2, /, *, axis=-1": "cross",
}
FFT = {
    "x, /, *, n=None, axis=-1, norm='backward'": "fft hfft ifft ihfft irfft rfft",
    "x, /, *, s=None, axes=None, norm='backward'": "fftn ifftn irfftn rfftn",
    "x, /, *, axes=None": "fftshift ifftshift",
}

# A scalar has no views, so these would wait for its value. They take a 0-d copy of it instead.
_VIEWS = frozenset({"broadcast_to", "expand_dims", "flip", "permute_dims", "squeeze"})


def define(rows: dict[str, str], module: str) -> dict[str, Callable[..., Any]]:
    """The functions of one table, for the module of that name."""
    return {
        name: _function(name, signature, module)
        for signature, names in rows.items()
        for name in names.split()
    }


def _function(name: str, signature: str, module: str) -> Callable[..., Any]:
    """It is compiled from text, as a dataclass's methods are, so Python itself checks each call."""
    path = [*module.split(".")[2:], name]
    arrays, _, rest = signature.partition(", /")
    keywords = [part.partition("=")[0] for part in rest.split(", ") if part not in ("", "*")]
    first = f"as_array({arrays})" if name in _VIEWS else f"*operands({arrays})"
    arguments = ", ".join([first, *(x if x == "**options" else f"{x}={x}" for x in keywords)])
    target = reduce(getattr, path, np)
    scope: dict[str, Any] = {"target": target, "as_array": as_array, "operands": operands}
    scope["__name__"] = module
    exec(f"def {name}({signature}): return target({arguments})", scope)
    function: Callable[..., Any] = scope[name]
    function.__doc__ = f"The standard's `{name}`, which is `numpy.{'.'.join(path)}` on tensors."
    return function


MAIN_FUNCTIONS = define(MAIN, "runnext.array_api")  # `linalg` has three of them too
