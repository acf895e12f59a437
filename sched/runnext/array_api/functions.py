"""The standard's functions that need more than a row of `table`.

Either NumPy's function differs from the standard's, or tensors have no op for it. Each is written
in terms of calls that do have ops, so it does not wait, and it stays on its device.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.array_api.creation import as_array, as_arrays, asarray, operands

__all__ = [
    "argsort",
    "broadcast_arrays",
    "clip",
    "concat",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "meshgrid",
    "moveaxis",
    "repeat",
    "reshape",
    "sort",
    "stack",
    "std",
    "take_along_axis",
    "tile",
    "tril",
    "triu",
    "unique_values",
    "unstack",
    "var",
    "vecdot",
]

Axes = int | tuple[int, ...] | None


def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """Limit each element to the range from `min` to `max`.

    The result has the dtype of `x`, unless `x` holds integers and a bound does not. If a bound
    lies beyond that dtype, the result is the nearest value that the dtype has.
    """
    (x,) = operands(x)
    result = np.clip(x, min, max)
    if result.dtype.kind in "iu" and x.dtype.kind in "iu":
        if not np.can_cast(result.dtype, x.dtype):  # the cast would wrap around
            result = np.clip(result, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return result.astype(x.dtype, copy=False)
    keeps_kind = np.can_cast(result.dtype, x.dtype, "same_kind")
    return result.astype(x.dtype, copy=False) if keeps_kind and x.dtype.kind != "b" else result


def var(
    x: Any, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False, **options: Any
) -> Any:
    """Return the variance. The divisor is the number of elements less `correction`."""
    (x,) = operands(x)
    return np.var(x, axis=axis, keepdims=keepdims, **_ddof(correction), **options)


def std(
    x: Any, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False, **options: Any
) -> Any:
    """Return the standard deviation, which is the square root of `var`."""
    (x,) = operands(x)
    return np.std(x, axis=axis, keepdims=keepdims, **_ddof(correction), **options)


def _ddof(correction: float) -> dict[str, Any]:
    """The op knows NumPy's older name for it. Leaving out a 0 lets small ops take a shortcut."""
    return {"ddof": correction} if correction else {}


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Return the running sums along `axis`. With `include_initial` they start with a 0."""
    return _scan(np.cumsum, 0, x, axis, dtype, include_initial)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Return the running products along `axis`. With `include_initial` they start with a 1."""
    return _scan(np.cumprod, 1, x, axis, dtype, include_initial)


def _scan(
    fn: Callable[..., Any], initial: int, x: Any, axis: int | None, dtype: Any, has_initial: bool
) -> Any:
    (x,) = operands(x)
    if axis is None and x.ndim > 1:
        raise ValueError("axis is required for a tensor of more than one dimension")
    result = fn(x, axis=axis, dtype=dtype)
    if not has_initial:
        return result
    shape = [*result.shape]
    shape[axis or 0] = 1
    return np.concatenate([np.full_like(result, initial, shape=shape), result], axis=axis or 0)


def diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    """Return the `n`-th differences along `axis`, after joining `prepend` and `append` to `x`."""
    parts = as_arrays(*[part for part in (prepend, x, append) if part is not None])
    x = parts[0 if prepend is None else 1]
    if len(parts) > 1:
        edge = [*x.shape]
        edge[normalize_axis_index(axis, x.ndim)] = 1
        x = np.concatenate([y if y.ndim else np.broadcast_to(y, edge) for y in parts], axis=axis)
    return x.copy() if n == 0 else np.diff(x, n=n, axis=axis)


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """Return a sorted copy. With `stable`, equal elements keep their order."""
    (x,) = operands(x)
    if not descending:
        return np.sort(x, axis=axis, stable=stable)
    return np.flip(np.sort(np.flip(x, axis), axis=axis, stable=stable), axis)


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """Return the indices that sort `x`. With `stable`, equal elements keep their order."""
    (x,) = operands(x)
    if not descending:
        return np.argsort(x, axis=axis, stable=stable)
    # Reversing before the sort as well as after it keeps equal elements in their order.
    from_the_end = np.flip(np.argsort(np.flip(x, axis), axis=axis, stable=stable), axis)
    return from_the_end.shape[axis or 0] - 1 - from_the_end


def unique_values(x: Any, /) -> Any:
    """Return the distinct elements, in ascending order. It waits for `x`, and runs on the CPU."""
    # The standard and `np.unique_values` leave the order open, but scikit-learn relies on it.
    return np.unique(*operands(x), equal_nan=False)


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    """Pick elements along `axis`, with separate `indices` for each position on the other axes."""
    x, indices = as_arrays(x, indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {indices.dtype}")
    if indices.ndim != x.ndim:
        raise ValueError(f"x has {x.ndim} dimensions, but indices has {indices.ndim}")
    axis = normalize_axis_index(axis, x.ndim)
    key = [*np.ix_(*[np.arange(0 if at == axis else size) for at, size in enumerate(x.shape)])]
    key[axis] = indices
    return x[tuple(key)]


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """Return the dot products of the vectors along `axis`. Those of `x1` are conjugated."""
    return np.vecdot(*[np.moveaxis(x, axis, -1) for x in operands(x1, x2)])


def moveaxis(x: Any, source: int | tuple[int, ...], destination: int | tuple[int, ...], /) -> Any:
    """Return a view in which the axes `source` are at the places `destination`."""
    return np.moveaxis(as_array(x), source, destination)


def reshape(x: Any, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Any:
    """Give `x` a new shape. With `copy=False`, raises `ValueError` if no view can have it."""
    x = as_array(x)
    result: Any = np.reshape(x.copy() if copy else x, shape)
    if copy is False and result._storage is not x._storage:
        raise ValueError(f"copy=False, but it takes a copy to give this tensor the shape {shape}")
    return result


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    """Join tensors along an axis that they have. With `axis=None` they are flattened first."""
    return np.concatenate(_all_arrays(arrays), axis=axis)


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    """Join tensors of one shape along a new axis."""
    # An op on 0-d operands leaves a GPU if it names an axis, so the default is left unsaid.
    return np.stack(_all_arrays(arrays), axis) if axis else np.stack(_all_arrays(arrays))


def _all_arrays(arrays: Sequence[Any]) -> tuple[Any, ...]:
    if not len(arrays):
        raise ValueError("there must be at least one array to join")
    return operands(*arrays)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    """Return a view of `x` for each position along `axis`."""
    moved = np.moveaxis(as_array(x), axis, 0)
    return tuple(moved[index, ...] for index in range(moved.shape[0]))


def broadcast_arrays(*arrays: Any) -> list[Any]:
    """Give all the tensors one shape. Those that did not have it become read-only views."""
    tensors = as_arrays(*arrays)
    shape = np.broadcast_shapes(*[x.shape for x in tensors])
    return [x if x.shape == shape else np.broadcast_to(x, shape) for x in tensors]


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Any]:
    """Return a grid of coordinates for each vector. "xy" swaps the first two axes of "ij"."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = [*range(len(arrays))]
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        reshape(x, tuple(-1 if other == axis else 1 for other in range(len(axes))))
        for x, axis in zip(as_arrays(*arrays), axes, strict=True)
    ]
    return [grid.copy() for grid in broadcast_arrays(*lines)]


def tile(x: Any, repetitions: tuple[int, ...], /) -> Any:
    """Repeat the whole of `x` along each axis, as often as `repetitions` says."""
    x, counts = as_array(x), tuple(map(operator.index, repetitions))
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = [*zip((1,) * (x.ndim - len(counts)) + counts, shape, strict=True)]
    spaced = x.reshape([each for size in shape for each in (1, size)])
    tiles = np.broadcast_to(spaced, [each for pair in pairs for each in pair]).copy()
    return tiles.reshape([count * size for count, size in pairs])


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    """Repeat each element along `axis`. It waits for `repeats` if that is a tensor."""
    x = as_array(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normalize_axis_index(axis, x.ndim)
    counts = np.array(repeats).astype(np.intp, casting="same_kind")
    return np.take(x, np.repeat(np.arange(x.shape[axis]), counts), axis=axis)


def tril(x: Any, /, *, k: int = 0) -> Any:
    """Return a copy of each matrix with zeros above diagonal `k`."""
    return _triangle(operator.le, x, k)


def triu(x: Any, /, *, k: int = 0) -> Any:
    """Return a copy of each matrix with zeros below diagonal `k`."""
    return _triangle(operator.ge, x, k)


def _triangle(keeps: Callable[[Any, Any], Any], x: Any, k: int) -> Any:
    x = as_array(x)
    if x.ndim < 2:
        raise ValueError(f"x must have at least two dimensions, not {x.ndim}")
    rows, columns = (asarray(np.arange(size), device=x.device) for size in x.shape[-2:])
    return np.where(keeps(columns - rows[:, None], k), x, x.dtype.type(0))
