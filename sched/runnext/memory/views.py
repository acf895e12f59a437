"""NumPy's rules for views, applied to layouts."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import numpy as np

from runnext.memory.layout import Layout

_BASIC = frozenset({int, slice, type(None), type(...)})


def is_basic_index(key: tuple[Any, ...]) -> bool:
    return all(type(part) in _BASIC or isinstance(part, np.integer) for part in key)


def index(layout: Layout, key: tuple[Any, ...]) -> Layout:
    """Apply a basic index. The result is flagged `scalar` if it picks out one element."""
    ndim = len(layout.shape)
    ellipses = key.count(...)
    indexed = len(key) - ellipses - key.count(None)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > ndim:
        raise IndexError(f"too many indices: the tensor is {ndim}-dimensional, got {indexed}")
    shape: list[int] = []
    strides: list[int] = []
    offset, axis = layout.offset, 0
    for part in key if ellipses else (*key, ...):
        if part is None:
            shape.append(1)
            strides.append(0)
        elif part is ...:
            end = axis + ndim - indexed
            shape += layout.shape[axis:end]
            strides += layout.strides[axis:end]
            axis = end
        else:
            size, stride = layout.shape[axis], layout.strides[axis]
            if type(part) is slice:
                picked = range(size)[part]
                shape.append(len(picked))
                strides.append(stride * picked.step if len(picked) > 1 else stride)
                offset += stride * picked.start if picked else 0
            elif -size <= int(part) < size:
                offset += stride * (int(part) % size)
            else:
                raise IndexError(f"index {part} is out of bounds for axis {axis} with size {size}")
            axis += 1
    scalar = not shape and not ellipses
    return Layout(tuple(shape), layout.dtype, tuple(strides), layout.writeable, scalar, offset)


def permute(layout: Layout, axes: tuple[int, ...]) -> Layout:
    shape, dtype, strides, writeable, scalar, offset = layout
    shape, strides = tuple(map(shape.__getitem__, axes)), tuple(map(strides.__getitem__, axes))
    return Layout(shape, dtype, strides, writeable, scalar, offset)


def broadcast(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """`shape` must be one that it broadcasts to."""
    kept = [0 if size == 1 else x for size, x in zip(layout.shape, layout.strides, strict=True)]
    strides = (*[0] * (len(shape) - len(kept)), *kept)
    return Layout(shape, layout.dtype, strides, writeable=False, offset=layout.offset)


def relabel(layout: Layout, labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> Layout:
    """An axis for each wanted label. Axes that share a label give their diagonal."""
    groups = [[axis for axis, label in enumerate(labels) if label == x] for x in wanted]
    shape = tuple(min(layout.shape[axis] for axis in axes) for axes in groups)
    strides = tuple(sum(layout.strides[axis] for axis in axes) for axes in groups)
    return layout._replace(shape=shape, strides=strides)


def component(layout: Layout, imaginary: bool) -> Layout:
    """One half of each complex number."""
    dtype = np.empty(0, layout.dtype).real.dtype
    return layout._replace(dtype=dtype, offset=layout.offset + imaginary * dtype.itemsize)


def reshape(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """The same elements in C order under a shape of equal size, or None if that takes a copy."""
    if shape == layout.shape:
        return layout
    if prod(shape) <= 1:
        return layout._replace(shape=shape, strides=Layout.dense(shape, layout.dtype).strides)
    # Join neighbouring axes that step evenly through memory, fastest first.
    runs: list[tuple[int, int]] = []
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if size == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    # A new axis must be cut from a single run.
    strides = []
    remaining_runs = iter(runs)
    left, stride = next(remaining_runs)
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = next(remaining_runs)
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return layout._replace(shape=shape, strides=tuple(reversed(strides)))
