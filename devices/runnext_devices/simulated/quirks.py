"""Where CuPy's answer is not NumPy's, or is undefined, the simulator's is not NumPy's either."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runnext_devices.host_arrays import Array


def getitem(array: Array, indices: Sequence[Array]) -> Any:
    return array[_wrapped(array, indices)]


def setitem(array: Array, indices: Sequence[Array], value: Any) -> None:
    """Of several writes to one place, the first wins."""
    picks = np.broadcast_arrays(*_wrapped(array, indices))
    rest = array.shape[len(picks) :]
    rows = np.broadcast_to(value, picks[0].shape + rest).reshape(picks[0].size, *rest)
    array[tuple(x.ravel()[::-1] for x in picks)] = rows[::-1]


def take(a: Array, indices: Any, axis: int | None = None, out: Array | None = None) -> Any:
    return np.take(a, indices, axis, out, mode="wrap")


def argsort(a: Array, axis: int | None = -1, kind: str | None = None) -> Any:
    """A vector gets a radix sort, which puts a NaN first if its sign is set."""
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    if a.ndim == 1 and a.dtype.kind == "f":
        return np.lexsort((a, ~(np.isnan(a) & np.signbit(a))))
    return np.argsort(a, axis, "stable")


def sort(a: Array, axis: int | None = -1, kind: str | None = None) -> Any:
    order = argsort(a, axis, kind)
    return a.ravel()[order] if axis is None else np.take_along_axis(a, order, axis)


def irfft(a: Array, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    """An imaginary part at either end of the spectrum, where a real signal has none, shows."""
    signal = np.fft.irfft(a, n, axis, norm)
    points = signal.shape[axis]
    ends = [0] if points % 2 or points // 2 >= a.shape[axis] else [0, points // 2]
    return signal + np.abs(a.imag.take(ends, axis)).sum(axis, signal.dtype, keepdims=True)


def _wrapped(array: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
    pairs = zip(indices, array.shape[: len(indices)], strict=True)
    return tuple(index.astype(np.intp) % (size or 1) for index, size in pairs)


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.take: take,
    np.sort: sort,
    np.argsort: argsort,
    np.fft.irfft: irfft,
}
