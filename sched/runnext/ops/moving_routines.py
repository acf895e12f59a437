"""The routines of ops that only move elements: joins, and indexing by arrays of positions.

A block is some rows of the result. A position that is out of bounds is reported to Python, which
repeats that one pick to raise NumPy's own error.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.memory import views
from runnext.memory.layout import Layout, axis_order
from runnext.ops.keys import MASK, POSITIONS, Key, hollow, joined_key, selected, walk
from runnext.ops.op import Dims
from runnext.ops.routines import Routine
from runnext.ops.shapes import Params

_BLOCK_BYTES = 1 << 16
_NANOSECONDS_A_BYTE, _NANOSECONDS_A_PART, _NANOSECONDS_A_PICK = 0.08, 30, 2


def join(name: str, layouts: Sequence[Layout], params: Params) -> Routine | None:
    """For `concatenate`, `stack`, `hstack` and `vstack`."""
    *parts, result = layouts
    rank = len(result.shape)
    axis = params.get("axis", int(name == "hstack" and rank > 1))
    if axis is None or not _have_one_dtype(layouts):
        return None
    axis = normalize_axis_index(axis, rank)
    order = axis_order(result.strides)
    words = [result.dtype.itemsize, order.index(axis)]
    for part in parts:
        new_axes = [slice(None)] * axis * (name == "stack") + [None] * (rank - len(part.shape))
        whole = views.permute(views.index(part, (*new_axes, ...)), tuple(order))
        words += whole.shape[words[1]], *whole.strides
    shape, _, steps, *_ = views.permute(result, tuple(order))
    strides = (*[(0,) * rank] * len(parts), steps)
    nanoseconds = _NANOSECONDS_A_BYTE * result.nbytes + _NANOSECONDS_A_PART * len(parts)
    block = _block(shape, result.dtype)
    return Routine("join", shape, block, strides, result.dtype, (), tuple(words), nanoseconds)


def gather(layouts: Sequence[Layout], params: Params) -> Routine | None:
    key, shape = params["key"], layouts[0].shape
    return _gather(layouts, key, lambda arrays: hollow(shape)[joined_key(key, arrays)])


def take(layouts: Sequence[Layout], params: Params) -> Routine | None:
    """Along the first axis, where each pick's elements lie together in the result."""
    shape, axis = layouts[0].shape, params.get("axis")
    is_first = axis in (0, -len(shape)) or (axis is None and len(shape) == 1)
    if not (shape and is_first) or params.get("mode", "raise") != "raise":
        return None
    return _gather(layouts, (POSITIONS,), lambda arrays: hollow(shape).take(arrays[0], axis))


def _gather(
    layouts: Sequence[Layout], key: Key, pick: Callable[[list[Any]], object]
) -> Routine | None:
    """`pick` makes the op's own NumPy call with other positions, to raise its error."""
    source, *indices, result = layouts
    if MASK in key or not _have_one_dtype([source, result]) or not all(map(_is_plain, indices)):
        return None
    picks = np.broadcast_shapes(*[x.shape for x in indices])
    start = (selected(source.shape, key, [(None,)] * len(indices)) or ()).index(None)
    kept = views.index(source, joined_key(key, [0] * len(indices)))
    kept_axes = [*range(start), *range(start + len(picks), len(result.shape))]
    order = axis_order([result.strides[axis] for axis in kept_axes])
    axes = (*range(start, start + len(picks)), *[kept_axes[at] for at in order])
    shape, _, steps, *_ = views.permute(result, axes)
    strides = (
        (0,) * len(picks) + tuple(kept.strides[at] for at in order),
        *[views.broadcast(x, picks).strides + (0,) * len(order) for x in indices],
        steps,
    )
    words = [result.dtype.itemsize, kept.offset - source.offset, len(picks)]
    for index, axis in zip(indices, _picked_axes(source.shape, key, indices), strict=True):
        words += index.dtype.itemsize, prod(index.shape), source.shape[axis], source.strides[axis]
    nanoseconds = _NANOSECONDS_A_BYTE * result.nbytes + _NANOSECONDS_A_PICK * prod(picks)
    block, fail = _block(shape, result.dtype), partial(_pick_outside, pick, len(indices))
    return Routine(
        "gather", shape, block, strides, result.dtype, (), tuple(words), nanoseconds, fail=fail
    )


def _is_plain(positions: Layout) -> bool:
    """Whether the routine reads these positions in the order in which NumPy checks them."""
    is_signed = positions.dtype in (np.int32, np.intp)
    return is_signed and bool(positions.shape) and positions.is_c_contiguous()


def _picked_axes(shape: Dims, key: Key, indices: Sequence[Layout]) -> list[int]:
    axes, axis = [], 0
    for part, sizes, _ in walk(shape, key, [x.shape for x in indices]):
        axes += [axis] * (part == POSITIONS)
        axis += len(sizes)
    return axes


def _pick_outside(pick: Callable[[list[Any]], object], count: int, at: int, position: int) -> None:
    pick([np.array([position if index == at else 0]) for index in range(count)])


def _have_one_dtype(layouts: Sequence[Layout]) -> bool:
    return all(x.dtype == layouts[0].dtype and x.dtype.kind in "biufc" for x in layouts)


def _block(shape: Dims, dtype: np.dtype[Any]) -> Dims:
    room, block = _BLOCK_BYTES // dtype.itemsize, []
    for size in reversed(shape):
        block.append(min(size, room))
        room //= block[-1]
    return tuple(block[::-1])
