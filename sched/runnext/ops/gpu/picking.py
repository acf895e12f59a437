"""Reading and writing through index arrays and masks.

CuPy wraps an index that is out of bounds, and lets any of several writes to one place win.
These kernels give NumPy's behaviour instead. Only one that is called with `checks` waits for the
stream. `counts` says how many elements each mask picks.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from runnext.ops import shapes
from runnext.ops.gpu.arrays import along_one_axis, as_array, cast, filled, moved
from runnext.ops.gpu.sorting import order_of
from runnext.ops.keys import MASK, POSITIONS, Key, hollow, joined_key, masks_in, selected, walk
from runnext.ops.op import Dims
from runnext.ops.spec import Shape


class _Selection(NamedTuple):
    view: Any  # with the axes that arrays pick from in front
    picks: tuple[Any, ...]  # a new vector for each of those, all of one length and within bounds
    together: Dims  # the shape that they were flattened from
    start: int  # where NumPy puts those axes

    @property
    def rest(self) -> Dims:
        return tuple(self.view.shape[len(self.picks) :])

    @property
    def shape(self) -> Dims:
        return (*self.rest[: self.start], *self.together, *self.rest[self.start :])


def gather(
    xp: Any, array: Any, *arrays: Any, key: Key, counts: Dims = (), checks: bool = False
) -> Any:
    indices = [as_array(xp, x) for x in arrays]
    if checks and _is_any_outside(array.shape, key, indices):
        hollow(array.shape)[_on_host(key, indices)]
    return _read(xp, _select(xp, array, key, indices, counts))


def take(
    xp: Any, array: Any, indices: Any, axis: Any = None, mode: str = "raise", checks: bool = False
) -> Any:
    source, indices = as_array(xp, array), cast(as_array(xp, indices), np.intp)
    flat, along = along_one_axis(source, axis)
    key = (*[(None, None, None)] * along, POSITIONS)
    if mode == "clip":
        indices = xp.minimum(xp.maximum(indices, 0), flat.shape[along] - 1)
    elif checks and _is_any_outside(flat.shape, key, [indices]):
        np.take(hollow(source.shape), indices.get(), axis, mode=mode)  # type: ignore[call-overload]
    return _read(xp, _select(xp, flat, key, [indices], ()))


def is_a_fill(key: Key, value_shape: Shape) -> bool:
    """One value through one mask, which cannot fail and needs no count."""
    is_one = value_shape is not None and all(size == 1 for size in value_shape)
    return is_one and key.count(MASK) == 1 and POSITIONS not in key


def scatter(
    xp: Any,
    target: Any,
    value: Any,
    *arrays: Any,
    key: Key,
    out: Any,
    counts: Dims = (),
    checks: bool = False,
) -> None:
    indices = [as_array(xp, x) for x in arrays]
    value = value.astype(out.dtype)  # a copy, as it may overlap `out`
    if is_a_fill(key, value.shape):
        (mask,) = indices
        view, _ = _picked_first(out, key, indices)
        if mask.size:
            spread = mask.copy().reshape(mask.shape + (1,) * (view.ndim - mask.ndim))
            xp.copyto(view, value.reshape(()), where=spread)
        return
    if checks:
        counts = _checked_counts(out.shape, key, indices, value.shape)
    selection = _select(xp, out, key, indices, counts)
    if not prod(selection.shape):
        return
    rows = _row_for_each(xp, value, selection)
    if POSITIONS in key and len(rows) > 1:
        # If every write to a place brings the last value, it does not matter which wins.
        places = _places(selection)
        order = order_of(xp, places)
        rows = rows[order[xp.searchsorted(places[order], places, side="right") - 1]]
    selection.view[selection.picks] = rows


def added_at(xp: Any, values: Any, *arrays: Any, shape: Dims, key: Key, counts: Dims) -> Any:
    """`add.at` on zeros, for a good index. Atomic sums would round differently in each run."""
    total = filled(xp, shape, values.dtype, 0)
    selection = _select(xp, total, key, [as_array(xp, x) for x in arrays], counts)
    if not prod(selection.shape):
        return total
    rows = _row_for_each(xp, values, selection)
    if POSITIONS in key:
        places, count = _places(selection), prod(selection.together)
        order = order_of(xp, places)
        ranked = places[order]
        rows = xp.broadcast_to(rows, (count, *selection.rest))[order]
        # Running sums within each run of equal places, over twice the distance in each step.
        for distance in (1 << step for step in range((count - 1).bit_length())):
            is_same = ranked[distance:] == ranked[:-distance]
            is_same = is_same.reshape((count - distance,) + (1,) * len(selection.rest))
            rows[distance:] += xp.where(is_same, rows[:-distance], rows.dtype.type(0))
        rows = rows[xp.searchsorted(ranked, places, side="right") - 1]
    selection.view[selection.picks] = rows
    return total


def _is_any_outside(shape: Dims, key: Key, indices: Sequence[Any]) -> bool:
    parts = [x for x in walk(shape, key, [x.shape for x in indices]) if type(x[0]) is str]
    verdict = None
    for (part, sizes, _), array in zip(parts, indices, strict=True):
        if part == POSITIONS and array.size:
            positions = cast(array, np.intp)
            is_outside = ((positions < -sizes[0]) | (positions >= sizes[0])).any()
            verdict = is_outside if verdict is None else verdict | is_outside
    return bool(verdict)


def _checked_counts(shape: Dims, key: Key, indices: Sequence[Any], value_shape: Dims) -> Dims:
    """Raises what NumPy's assignment would."""
    counts = tuple(int(mask.sum()) for mask in masks_in(key, indices))
    try:
        picked = selected(shape, key, [x.shape for x in indices], counts)
        shapes.check_assignable(value_shape, picked)
        is_suspect = _is_any_outside(shape, key, indices)
    except (ValueError, IndexError):
        is_suspect = True
    if is_suspect:
        hollow(shape)[_on_host(key, indices)] = hollow(value_shape)
    return counts


def _on_host(key: Key, indices: Sequence[Any]) -> Key:
    """Fetch an index that looks wrong, so that NumPy decides and raises its own error."""
    return joined_key(key, [x.get() for x in indices])


def _picked_first(array: Any, key: Key, indices: Sequence[Any]) -> tuple[Any, int]:
    """A view with all but the arrays applied, and where NumPy puts the axes that those make."""
    basic: list[Any] = []
    picked: list[int] = []
    places, start, ndim = [], 0, 0
    for place, (part, sizes, _) in enumerate(walk(array.shape, key, [x.shape for x in indices])):
        if type(part) in (int, str):  # beside an array, a number counts as one
            places.append(place)
            start = ndim - len(picked)
        if type(part) is int:
            basic.append(part)
            continue
        if type(part) is tuple:
            axes: list[Any] = [slice(*part)]
        elif part is ... or sizes:
            axes = [slice(None)] * len(sizes)
        else:  # a new axis, or a mask of no dimensions, which picks from one
            axes = [None]
        if type(part) is str:
            picked += range(ndim, ndim + len(axes))
        basic += axes
        ndim += len(axes)
    are_adjacent = places[-1] - places[0] < len(places)
    return moved(array[tuple(basic)], picked, 0), start if are_adjacent else 0


def _select(xp: Any, array: Any, key: Key, indices: Sequence[Any], counts: Dims) -> _Selection:
    view, start = _picked_first(array, key, indices)
    picks, remaining = [], iter(counts)
    for index in indices:
        if index.dtype == np.bool_:
            picks += _nonzero(xp, index, next(remaining))
        else:
            picks.append(cast(index, np.intp) % (view.shape[len(picks)] or 1))
    together = np.broadcast_shapes(*(x.shape for x in picks))
    flat = tuple(xp.broadcast_to(x, together).reshape((prod(together),)) for x in picks)
    return _Selection(view, flat, together, start)


def _nonzero(xp: Any, mask: Any, count: int) -> list[Any]:
    """Unlike CuPy's own, this does not wait to learn the count."""
    if not count:
        return [xp.empty((0,), np.intp)] * (mask.ndim or 1)
    ordinals = xp.cumsum(filled(xp, (count,), np.intp, 1))
    positions = xp.searchsorted(xp.cumsum(mask.reshape((mask.size,))), ordinals)
    inner: list[Any] = []
    for size in mask.shape[:0:-1]:
        inner.insert(0, positions % size)
        positions = positions // size
    return [positions, *inner]


def _places(selection: _Selection) -> Any:
    """One number for each pick, which is the same for picks of the same elements."""
    places = selection.picks[0]
    for size, pick in zip(selection.view.shape[1:], selection.picks[1:], strict=False):
        places = places * size + pick
    return places


def _read(xp: Any, selection: _Selection) -> Any:
    view, picks, together, start = selection
    if not prod(selection.shape):
        return xp.empty(selection.shape, view.dtype)
    return moved(view[picks].reshape(together + selection.rest), range(len(together)), start)


def _row_for_each(xp: Any, value: Any, selection: _Selection) -> Any:
    """What each pick is given, along the first axis. That has one element if all get the same."""
    shape, rank = selection.shape, len(selection.together)
    sizes = ((1,) * len(shape) + value.shape)[value.ndim :]
    value = moved(value.reshape(sizes), range(selection.start, selection.start + rank), 0)
    rest = value.shape[rank:]
    if prod(value.shape[:rank]) == 1:
        return value.reshape((1, *rest))
    spread = xp.broadcast_to(value, selection.together + rest)
    return spread.reshape((prod(selection.together), *rest))
