"""Indexing with integer arrays and masks, and `take`.

On a GPU, checking an index holds up later ops. So these choose the op that does not check wherever
the host can see that the index is in bounds.
"""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any, cast

import numpy as np

from runnext.ops import shapes
from runnext.ops.gpu import picking
from runnext.ops.indexing import (
    CHECKED_GATHER,
    CHECKED_SCATTER,
    CHECKED_TAKE,
    GATHER,
    GATHER_ON_HOST,
    SCATTER,
    TAKE,
)
from runnext.ops.keys import MASK, POSITIONS, Key, hollow, joined_key, masks_in, selected, walk
from runnext.ops.op import Dims
from runnext.ops.spec import Shape
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.handlers.binding import Handler, as_operand, is_numeric
from runnext.tensor.handlers.helpers import Functions, handler, is_for_a_gpu, issue
from runnext.tensor.impl import TensorImpl
from runnext.tensor.inference import dtype_of, shape_of
from runnext_devices.sync.awaiting import in_event_loop


def split_key(parts: Key) -> tuple[Key, list[Any]] | None:
    """An index as `ops.keys` has it: a key and its arrays. None if an array's form is unknown."""
    key: list[Any] = []
    arrays = []
    for part in parts:
        if part is None or part is ...:
            key.append(part)
        elif type(part) is slice:
            ends = (part.start, part.stop, part.step)
            key.append(tuple(None if x is None else operator.index(x) for x in ends))
        elif type(part) is int or isinstance(part, np.integer):
            key.append(int(part))
        else:
            array = as_operand(np.bool_(part) if type(part) is bool else part)
            dtype = dtype_of(array)
            if dtype is None or shape_of(array) is None:
                return None
            if type(part) in (list, tuple) and not array.size:
                array, dtype = array.astype(np.intp), np.dtype(np.intp)
            key.append(MASK if dtype.kind == "b" else POSITIONS)
            arrays.append(array)
    return tuple(key), arrays


def gather(tensor: TensorImpl, parts: Key) -> Any:
    split = split_key(parts)
    if split is None or not is_numeric(tensor._dtype_now()):
        return NOT_HANDLED
    key, arrays = split
    if _are_numbers(key, arrays) and not _picks_one(key, tensor._shape_now()):
        if not is_for_a_gpu([tensor]):
            return NOT_HANDLED  # it is a view, and which one depends on the values
        if all(isinstance(x, TensorImpl) and x._final_layout().scalar for x in arrays):
            return cast("Any", tensor)[_as_basic(tensor, key, arrays)]
    operands = [tensor, *arrays]
    op, params = GATHER_ON_HOST if MASK in key else CHECKED_GATHER, {"key": key}
    if is_for_a_gpu(operands) and (counts := counts_of(tensor, key, arrays)) is not None:
        is_good = _are_known_to_fit(tensor, key, arrays)
        op, params = GATHER if is_good else CHECKED_GATHER, {"key": key, "counts": counts}
    return tensor._dispatcher.dispatch(BoundOp(op, operands, params))


def scatter(tensor: TensorImpl, parts: Key, value: Any) -> Any:
    split, layout = split_key(parts), tensor._final_layout()
    if split is None or layout.scalar or not is_numeric(layout.dtype):
        return NOT_HANDLED
    key, arrays = split
    if _are_numbers(key, arrays) and not isinstance(value, int | float) and np.ndim(value):
        if not is_for_a_gpu([tensor]):
            return NOT_HANDLED  # one element takes a sequence by rules of its own
        cast("Any", tensor)[_as_basic(tensor, key, arrays)] = value
        return None
    if isinstance(value, int | float | complex | np.generic) or type(value) in (list, tuple):
        value = np.array(value, layout.dtype)
    if (value := as_operand(value)) is NOT_HANDLED or _would_fail(layout.shape, key, arrays, value):
        return NOT_HANDLED
    op, params = CHECKED_SCATTER, {"key": key}
    if is_for_a_gpu([tensor]):
        if picking.is_a_fill(key, shape_of(value)):
            op = SCATTER
        elif not any(isinstance(x, TensorImpl) for x in arrays):
            counts = counts_of(tensor, key, arrays) or ()
            if _are_known_to_fit(tensor, key, arrays):
                op, params = SCATTER, {"key": key, "counts": counts}
    return tensor._dispatcher.dispatch(BoundOp(op, [tensor, value, *arrays], params, [tensor]))


def counts_of(tensor: TensorImpl, key: Key, arrays: list[Any]) -> tuple[int, ...] | None:
    """How many elements each mask picks. None if that needs a wait, on an event loop's thread."""
    masks = masks_in(key, arrays)
    if in_event_loop() and any(isinstance(mask, TensorImpl) for mask in masks):
        return None
    _synchronize(tensor, masks)
    return tuple(int(np.sum(mask)) for mask in masks)


def _synchronize(tensor: TensorImpl, arrays: Sequence[Any]) -> None:
    for array in arrays:
        if isinstance(array, np.ndarray):
            tensor._dispatcher.synchronize(array, to_write=False)


def _are_known_to_fit(tensor: TensorImpl, key: Key, arrays: list[Any]) -> bool:
    """Whether the positions are all plain arrays, and within bounds."""
    _synchronize(tensor, arrays)
    dims: list[Any] = list(map(shape_of, arrays))
    parts = [x for x in walk(tensor._final_layout().shape, key, dims) if type(x[0]) is str]
    return all(
        part == MASK or (not isinstance(array, TensorImpl) and _is_within(array, sizes[0]))
        for (part, sizes, _), array in zip(parts, arrays, strict=True)
    )


def _are_numbers(key: Key, arrays: list[Any]) -> bool:
    """Whether every array in the index is a single position."""
    return MASK not in key and not any(map(shape_of, arrays))


def _as_basic(tensor: TensorImpl, key: Key, numbers: list[Any]) -> Key:
    """The index with Python integers for its 0-d arrays, which are fetched from their device."""
    values = [np.array(number)[()] for number in numbers]
    hollow(tensor._final_layout().shape)[joined_key(key, values)]  # for its errors
    return joined_key(key, list(map(int, values)))


def _picks_one(key: Key, shape: Shape) -> bool:
    is_whole = shape is not None and len(key) == len(shape)
    return is_whole and all(type(part) is int or part == POSITIONS for part in key)


def _would_fail(shape: Dims, key: Key, arrays: list[Any], value: Any) -> bool:
    """Whether the plain arrays of an index show that a write through it must fail.

    The fallback then raises at the call. A write that failed later would spoil the whole tensor.
    """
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


def _take(tensor: TensorImpl, given: dict[str, Any]) -> Any:
    array, indices = given.pop("a"), given.pop("indices")
    picks = as_operand(indices)
    if not isinstance(indices, TensorImpl | np.ndarray) and np.asarray(picks).dtype.kind != "i":
        return NOT_HANDLED  # NumPy converts such Python values, where it would refuse their array
    if given.get("out") is not None:
        return NOT_HANDLED
    is_good = given.get("mode") in ("wrap", "clip") or _takes_within(
        array, picks, given.get("axis")
    )
    return issue(tensor, TAKE if is_good else CHECKED_TAKE, [array, picks], given)


def _takes_within(array: Any, picks: Any, axis: Any) -> bool:
    if not is_for_a_gpu([array]) or not isinstance(picks, np.ndarray | np.integer | int):
        return False
    shape = array._final_layout().shape
    if axis is not None and not (type(axis) is int and -len(shape) <= axis < len(shape)):
        return False
    _synchronize(array, [picks])
    picks, size = np.asarray(picks), prod(shape) if axis is None else shape[axis]
    return picks.dtype.kind in "iu" and _is_within(picks, size)


METHODS: dict[str, Handler] = {"take": handler("a indices | axis out mode", _take)}
FUNCTIONS: Functions = {np.take: METHODS["take"]}
