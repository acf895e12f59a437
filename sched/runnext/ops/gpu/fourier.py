"""The Fourier transforms, as a complex one over any axes and a real one over one more."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.ops.gpu.arrays import cast, filled

_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def transform(
    xp: Any, array: Any, kind: str, axes: Sequence[int], points: Sequence[int], norm: Any
) -> Any:
    """`kind` names a transform of one axis. `points` are the lengths of the signal on `axes`."""
    if kind == "hfft":
        conjugate = xp.conjugate(array) if array.dtype.kind == "c" else array
        return transform(xp, conjugate, "irfft", axes, points, _OPPOSITE[norm])
    if kind == "ihfft":
        return xp.conjugate(transform(xp, array, "rfft", axes, points, _OPPOSITE[norm]))
    shape = list(array.shape)
    for axis, count in zip(axes, points, strict=True):
        shape[axis] = count
    complex_type = np.result_type(array.dtype, 1j)
    if kind == "rfft":
        return _from_real(xp, _resized(xp, array, shape, np.finfo(complex_type).dtype), axes, norm)
    if kind != "irfft":
        return _complex(xp, _resized(xp, array, shape, complex_type), f"{kind}n", axes, norm)
    shape[axes[-1]] = points[-1] // 2 + 1
    spectrum = _complex(xp, _resized(xp, array, shape, complex_type), "ifftn", axes[:-1], norm)
    signal = _to_real(xp, spectrum, axes[-1], points[-1], norm)
    # Half precision survives only where no complex transform comes first.
    return cast(signal, array.dtype) if array.dtype == np.float16 and len(axes) == 1 else signal


def _resized(xp: Any, array: Any, shape: Sequence[int], dtype: Any) -> Any:
    """Cut, or padded with zeros. Always a copy, as cuFFT may overwrite its input."""
    common = tuple(slice(min(pair)) for pair in zip(shape, array.shape, strict=True))
    if array[common].shape == tuple(shape):
        return array[common].astype(dtype, order="C")
    padded = filled(xp, shape, dtype, 0)
    padded[common] = array[common]
    return padded


def _complex(xp: Any, array: Any, name: str, axes: Sequence[int], norm: Any) -> Any:
    """A transform of one point changes nothing."""
    long_axes = tuple(sorted(axis for axis in axes if array.shape[axis] > 1))
    if not long_axes or not array.size:
        return array
    return getattr(xp.fft, name)(array, axes=long_axes, norm=norm)


def _from_real(xp: Any, signal: Any, axes: Sequence[int], norm: Any) -> Any:
    last = axes[-1]
    if signal.shape[last] == 1 or not signal.size:
        half = signal[(*[slice(None)] * last, slice(signal.shape[last] // 2 + 1))]
        spectrum = half.astype(np.result_type(signal.dtype, 1j))
    else:
        spectrum = xp.fft.rfft(signal, axis=last, norm=norm)
    return _complex(xp, spectrum, "fftn", axes[:-1], norm)


def _to_real(xp: Any, spectrum: Any, axis: int, points: int, norm: Any) -> Any:
    """Writes to `spectrum`."""
    if not spectrum.size:
        shape = (*spectrum.shape[:axis], points, *spectrum.shape[axis + 1 :])
        return xp.empty(shape, np.finfo(spectrum.dtype).dtype)
    if points == 1:
        return spectrum.real.copy()
    # These frequencies of a real signal have no imaginary part. NumPy ignores one, but with cuFFT
    # the result would be undefined.
    for frequency in (0,) if points % 2 else (0, points // 2):
        spectrum.imag[(*[slice(None)] * axis, frequency)] = 0
    return xp.fft.irfft(spectrum, n=points, axis=axis, norm=norm)
