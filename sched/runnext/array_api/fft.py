"""The standard's extension for Fourier transforms."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from runnext.array_api.creation import DeviceLike, from_numpy
from runnext.array_api.table import FFT, define
from runnext.tensor.tensor import Tensor

_members = define(FFT, __name__)
globals().update(_members)

__all__ = ["fftfreq", "rfftfreq"]
__all__ += sorted(_members)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Return the frequencies of the results of `fft`, for `n` samples that are `d` apart."""
    return from_numpy(_frequencies, device, n, d, of=np.fft.fftfreq, dtype=dtype)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Return the frequencies of the results of `rfft`, for `n` samples that are `d` apart."""
    return from_numpy(_frequencies, device, n, d, of=np.fft.rfftfreq, dtype=dtype)


def _frequencies(n: int, d: float, of: Callable[..., Any], dtype: Any) -> Any:
    if np.dtype(dtype).kind != "f":
        raise ValueError(f"dtype must be a real floating-point type, not {np.dtype(dtype)}")
    return of(n, d).astype(dtype, copy=False)


if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
