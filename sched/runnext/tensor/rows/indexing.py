"""Reading and writing through integer arrays and masks, and `take`.

An index is checked on a device only if the host could not see that it is good. Such an
op has a row of its own, since it holds up the ops that follow.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.tensor import shapes
from runnext.tensor.calls import Handler, as_operand, is_numeric
from runnext.tensor.handle import Handle
from runnext.tensor.inference import dtype_of, shape_of
from runnext.tensor.keys import (
    MASK,
    POSITIONS,
    Key,
    hollow,
    joined_key,
    masks_in,
    selected,
    split_key,
    walk,
)
from runnext.tensor.library import picking
from runnext.tensor.ops import Dims, Op
from runnext.tensor.record import NO_ROW, OpRecord
from runnext.tensor.rows.building import (
    Functions,
    dense,
    handler,
    host_row,
    is_for_a_gpu,
    issue,
    on_gpus,
)
from runnext.tensor.shapes import Params
from runnext.tensor.spec import Shape
from runnext_devices.awaiting import in_event_loop

_SECONDS_EACH = 4e-9


def gather(tensor: Handle, parts: Key) -> Any:
    split = split_key(parts)
    if split is None or not is_numeric(tensor._dtype_now()):
        return NO_ROW
    key, arrays = split
    if _are_numbers(key, arrays) and not _picks_one(key, tensor._shape_now()):
        if not is_for_a_gpu([tensor]):
            return NO_ROW  # a view, and only the values say of what
        if all(isinstance(x, Handle) and x._final_layout().scalar for x in arrays):
            return cast("Any", tensor)[_as_basic(tensor, key, arrays)]
    operands = [tensor, *arrays]
    row, params = _GATHER_ON_HOST if MASK in key else _CHECKED_GATHER, {"key": key}
    if is_for_a_gpu(operands) and (counts := counts_of(tensor, key, arrays)) is not None:
        is_good = _are_known_to_fit(tensor, key, arrays)
        row, params = _GATHER if is_good else _CHECKED_GATHER, {"key": key, "counts": counts}
    return tensor._dispatcher.dispatch(OpRecord(row, operands, params))


def scatter(tensor: Handle, parts: Key, value: Any) -> Any:
    split, layout = split_key(parts), tensor._final_layout()
    if split is None or layout.scalar or not is_numeric(layout.dtype):
        return NO_ROW
    key, arrays = split
    if _are_numbers(key, arrays) and not isinstance(value, int | float) and np.ndim(value):
        if not is_for_a_gpu([tensor]):
            return NO_ROW  # one element takes a sequence by rules of its own
        cast("Any", tensor)[_as_basic(tensor, key, arrays)] = value
        return None
    if isinstance(value, int | float | complex | np.generic) or type(value) in (list, tuple):
        value = np.array(value, layout.dtype)
    if (value := as_operand(value)) is NO_ROW or _would_fail(layout.shape, key, arrays, value):
        return NO_ROW
    row, params = _CHECKED_SCATTER, {"key": key}
    if is_for_a_gpu([tensor]):
        if picking.is_a_fill(key, shape_of(value)):
            row = _SCATTER
        elif not any(isinstance(x, Handle) for x in arrays):
            counts = counts_of(tensor, key, arrays) or ()
            if _are_known_to_fit(tensor, key, arrays):
                row, params = _SCATTER, {"key": key, "counts": counts}
    return tensor._dispatcher.dispatch(OpRecord(row, [tensor, value, *arrays], params, [tensor]))


def counts_of(tensor: Handle, key: Key, arrays: list[Any]) -> tuple[int, ...] | None:
    """How many elements each mask picks. None if that takes a wait, and this thread must not."""
    masks = masks_in(key, arrays)
    if in_event_loop() and any(isinstance(mask, Handle) for mask in masks):
        return None
    _settle(tensor, masks)
    return tuple(int(np.sum(mask)) for mask in masks)


def _settle(tensor: Handle, arrays: Sequence[Any]) -> None:
    for array in arrays:
        if isinstance(array, np.ndarray):
            tensor._dispatcher.settle(array, to_write=False)


def _are_known_to_fit(tensor: Handle, key: Key, arrays: list[Any]) -> bool:
    """Whether the positions are all plain arrays, and within bounds."""
    _settle(tensor, arrays)
    dims: list[Any] = list(map(shape_of, arrays))
    parts = [x for x in walk(tensor._final_layout().shape, key, dims) if type(x[0]) is str]
    return all(
        part == MASK or (not isinstance(array, Handle) and _is_within(array, sizes[0]))
        for (part, sizes, _), array in zip(parts, arrays, strict=True)
    )


def _are_numbers(key: Key, arrays: list[Any]) -> bool:
    return MASK not in key and not any(map(shape_of, arrays))


def _as_basic(tensor: Handle, key: Key, numbers: list[Any]) -> Key:
    """Fetches the numbers, so that the tensor can stay where it is."""
    values = [np.array(number)[()] for number in numbers]
    hollow(tensor._final_layout().shape)[joined_key(key, values)]  # for its errors
    return joined_key(key, list(map(int, values)))


def _picks_one(key: Key, shape: Shape) -> bool:
    is_whole = shape is not None and len(key) == len(shape)
    return is_whole and all(type(part) is int or part == POSITIONS for part in key)


def _would_fail(shape: Dims, key: Key, arrays: list[Any], value: Any) -> bool:
    """A write that fails later spoils its tensor, so a plain index is looked at now."""
    dims: list[Any] = list(map(shape_of, arrays))
    remaining, counts = iter(arrays), []
    for part, sizes, _ in walk(shape, key, dims):
        array: Any = next(remaining) if part in (MASK, POSITIONS) else None
        is_plain = isinstance(array, np.ndarray | np.generic)
        if part == MASK:
            counts.append(int(np.count_nonzero(array)) if is_plain else None)
        elif is_plain and not _is_within(array, sizes[0]):
            return True
    if not any(count is not None for count in counts):
        return False
    try:
        shapes.check_assignable(shape_of(value), selected(shape, key, dims, counts))
    except (ValueError, IndexError):
        return True
    return False


def _is_within(positions: Any, size: int) -> bool:
    if not positions.size or positions.dtype.kind not in "iu":
        return True
    return -size <= int(positions.min()) and int(positions.max()) < size


def _scatter_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    target, value, *arrays = inputs
    picked = selected(target, params["key"], arrays)
    if params["key"] == (MASK,) and len(picked or ()) == 1 < len(value or ()):
        raise TypeError("a value assigned through a mask must have 0 or 1 dimensions")
    shapes.check_assignable(value, picked)
    return target


def _harmless(key: Key, arrays: Sequence[Any], counts: Dims = ()) -> Key:
    """An index of the same form that fits miniatures. One pick broadcasts with any others."""
    parts, remaining = [], iter(counts)
    for part in joined_key(key, arrays):
        if type(part) in (int, slice):
            part = 0 if type(part) is int else slice(None)
        elif dtype_of(part) == np.bool_:
            part = np.arange(part.size).reshape(part.shape) < min(next(remaining, 1), 2)
        parts.append(part)
    return tuple(parts)


def _write(xp: Any, target: Any, value: Any, *arrays: Any, key: Key, out: Any, **_: Any) -> None:
    out[joined_key(key, arrays)] = value


def _rehearse_write(xp: Any, target: Any, value: Any, *arrays: Any, key: Key, **given: Any) -> None:
    given["out"][_harmless(key, arrays)] = np.zeros((), value.dtype)


def _checking(row: Op, kernel: Any) -> Op:
    return on_gpus(row, partial(kernel, checks=True), checks_values=True)


def _reading_cost(inputs: Sequence[Dims], result: Dims) -> float:
    return _SECONDS_EACH * max(map(prod, (*inputs[1:], result)))


def _writing_cost(inputs: Sequence[Dims], result: Dims) -> float:
    """As if each position stood for a whole row, short of writing all that there is."""
    given = max(map(prod, inputs[1:]))
    return _SECONDS_EACH * max(given, min(given * prod(result[1:]), prod(result)))


def _gather_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    return selected(inputs[0], params["key"], inputs[1:], params.get("counts", ()))


# A device is told what it will produce, so there a mask needs its count.
_GATHER_ON_HOST = Op(
    "getitem",
    _gather_shape,
    _reading_cost,
    lambda xp, array, *arrays, key, **_: dense(array[joined_key(key, arrays)]),
    on_devices=False,
    rehearsal=lambda xp, array, *arrays, key, counts=(): array[_harmless(key, arrays, counts)],
)
_GATHER = on_gpus(_GATHER_ON_HOST, picking.gather)
_CHECKED_GATHER = _checking(_GATHER_ON_HOST, picking.gather)

_WRITE = Op(
    "setitem",
    _scatter_shape,
    _writing_cost,
    _write,
    rehearsal=_rehearse_write,
    fits_by_value=True,
    minds_overlap=True,
)
_SCATTER = on_gpus(_WRITE, picking.scatter)
_CHECKED_SCATTER = _checking(_WRITE, picking.scatter)


def _take_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    shape, picks = inputs
    if params.get("axis") is None:
        return picks
    if shape is None or picks is None:
        return None
    axis = normalize_axis_index(params["axis"], len(shape) or 1)
    return (*shape[:axis], *picks, *shape[axis + 1 :])


_TAKE_ON_HOST = host_row(
    np.take,
    _take_shape,
    _reading_cost,
    "axis mode",
    rehearsal=lambda xp, array, picks, **params: np.take(array, np.zeros_like(picks), **params),
)
_TAKE = on_gpus(_TAKE_ON_HOST, picking.take)
_CHECKED_TAKE = _checking(_TAKE_ON_HOST, picking.take)


def _take(tensor: Handle, given: dict[str, Any]) -> Any:
    array, indices = given.pop("a"), given.pop("indices")
    picks = as_operand(indices)
    if not isinstance(indices, Handle | np.ndarray) and np.asarray(picks).dtype.kind != "i":
        return NO_ROW  # NumPy converts such Python values, where it would refuse their array
    if given.get("out") is not None:
        return NO_ROW
    is_good = given.get("mode") in ("wrap", "clip") or _takes_within(
        array, picks, given.get("axis")
    )
    return issue(tensor, _TAKE if is_good else _CHECKED_TAKE, [array, picks], given)


def _takes_within(array: Any, picks: Any, axis: Any) -> bool:
    if not is_for_a_gpu([array]) or not isinstance(picks, np.ndarray | np.integer | int):
        return False
    shape = array._final_layout().shape
    if axis is not None and not (type(axis) is int and -len(shape) <= axis < len(shape)):
        return False
    _settle(array, [picks])
    picks, size = np.asarray(picks), prod(shape) if axis is None else shape[axis]
    return picks.dtype.kind in "iu" and _is_within(picks, size)


METHODS: dict[str, Handler] = {"take": handler("a indices | axis out mode", _take)}
FUNCTIONS: Functions = {np.take: METHODS["take"]}
