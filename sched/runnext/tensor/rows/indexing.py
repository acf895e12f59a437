"""Reading and writing through integer arrays and masks, and `take`.

The arrays of an index are operands. The rest of it is the parameter `key`, in which
a slice is a tuple, as that can be hashed, and each array leaves a marker.
"""

import operator
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runnext.tensor import shapes
from runnext.tensor.calls import Handler, as_operand, is_numeric
from runnext.tensor.handle import Handle
from runnext.tensor.inference import dtype_of, shape_of
from runnext.tensor.ops import Dims, Op
from runnext.tensor.record import NO_ROW, OpRecord
from runnext.tensor.rows.building import Functions, dense, handler, host_row, issue
from runnext.tensor.shapes import Params, Ranked
from runnext.tensor.spec import Shape

Key: TypeAlias = tuple[Any, ...]

_POSITIONS = "positions"
_MASK = "mask"
_SECONDS_EACH = 4e-9


def gather(tensor: Handle, parts: Key) -> Any:
    split = split_key(parts)
    if split is None or not is_numeric(tensor._dtype_now()):
        return NO_ROW
    key, arrays = split
    if _are_numbers(key, arrays) and not _picks_one(key, tensor._shape_now()):
        return NO_ROW  # a view, and only the values say of what
    return tensor._dispatcher.offer(OpRecord(_GATHER, [tensor, *arrays], {"key": key}))


def scatter(tensor: Handle, parts: Key, value: Any) -> Any:
    split, layout = split_key(parts), tensor._final_layout()
    if split is None or layout.scalar or not is_numeric(layout.dtype):
        return NO_ROW
    key, arrays = split
    if _are_numbers(key, arrays) and not isinstance(value, int | float) and np.ndim(value):
        return NO_ROW  # one element takes a sequence by rules of its own
    if isinstance(value, int | float | complex | np.generic) or type(value) in (list, tuple):
        value = np.array(value, layout.dtype)
    if (value := as_operand(value)) is NO_ROW or _would_fail(layout.shape, key, arrays, value):
        return NO_ROW
    record = OpRecord(_SCATTER, [tensor, value, *arrays], {"key": key}, [tensor])
    return tensor._dispatcher.offer(record)


def split_key(parts: Key) -> tuple[Key, list[Any]] | None:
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
            key.append(_MASK if dtype.kind == "b" else _POSITIONS)
            arrays.append(array)
    return tuple(key), arrays


def _are_numbers(key: Key, arrays: list[Any]) -> bool:
    return _MASK not in key and not any(map(shape_of, arrays))


def _picks_one(key: Key, shape: Shape) -> bool:
    is_whole = shape is not None and len(key) == len(shape)
    return is_whole and all(type(part) is int or part == _POSITIONS for part in key)


def _would_fail(shape: Dims, key: Key, arrays: list[Any], value: Any) -> bool:
    """A write that fails later spoils its tensor, so a plain index is looked at now."""
    dims: list[Any] = list(map(shape_of, arrays))
    remaining, counts = iter(arrays), []
    for part, sizes, _ in _walk(shape, key, dims):
        array: Any = next(remaining) if part in (_MASK, _POSITIONS) else None
        is_plain = isinstance(array, np.ndarray | np.generic)
        if part == _MASK:
            counts.append(int(np.count_nonzero(array)) if is_plain else None)
        elif is_plain and not _is_within(array, sizes[0]):
            return True
    if not any(count is not None for count in counts):
        return False
    try:
        shapes.check_assignable(shape_of(value), _selected(shape, key, dims, counts))
    except (ValueError, IndexError):
        return True
    return False


def _is_within(positions: Any, size: int) -> bool:
    if not positions.size or positions.dtype.kind not in "iu":
        return True
    return -size <= int(positions.min()) and int(positions.max()) < size


def _walk(shape: Ranked, key: Key, arrays: Sequence[Ranked]) -> Iterator[tuple[Any, Any, Any]]:
    """Each part, the sizes of the axes that it stands for, and its shape if it is an array."""
    if key.count(...) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    key = key if ... in key else (*key, ...)
    remaining = iter(arrays)
    own = [next(remaining) if part in (_MASK, _POSITIONS) else () for part in key]
    widths = [
        len(dims) if part == _MASK else int(part not in (None, ...))
        for part, dims in zip(key, own, strict=True)
    ]
    if sum(widths) > len(shape):
        raise IndexError(
            f"too many indices: the tensor is {len(shape)}-dimensional, got {sum(widths)}"
        )
    widths[key.index(...)] = len(shape) - sum(widths)
    for part, width, dims in zip(key, widths, own, strict=True):
        yield part, shape[:width], dims
        shape = shape[width:]


def _selected(shape: Shape, key: Key, arrays: Any, counts: Sequence[int | None] = ()) -> Shape:
    """The shape of `array[key]`. `counts` says how many elements each mask picks, if known."""
    if shape is None:
        return None
    kept: list[int | None] = []
    picks: list[Shape] = []
    places, start, picked = [], 0, iter(counts)
    for place, (part, sizes, dims) in enumerate(_walk(shape, key, arrays)):
        if part is None or part is ...:
            kept += sizes if part is ... else [1]
        elif type(part) is tuple:
            length = len(range(sizes[0] or 0)[slice(*part)])
            kept.append(None if sizes[0] is None else length)
        else:
            _check_pick(part, sizes, dims)
            picks.append((next(picked, None),) if part == _MASK else dims)
            places.append(place)
            start = len(kept)
    try:
        together = shapes.broadcast(picks) or ()
    except ValueError:
        raise IndexError(f"index arrays do not broadcast: {shapes.listed(picks)}") from None
    if places[-1] - places[0] >= len(places):  # with anything between them, their axes go first
        start = 0
    return (*kept[:start], *together, *kept[start:])


def _check_pick(part: Any, sizes: Ranked, dims: Ranked) -> None:
    if part == _MASK:
        for size, own in zip(sizes, dims, strict=True):
            if size is not None and own not in (None, 0, size):
                raise IndexError(f"a mask of size {own} does not match an axis of size {size}")
    elif type(part) is int and sizes[0] is not None and not -sizes[0] <= part < sizes[0]:
        raise IndexError(f"index {part} is out of bounds for an axis with size {sizes[0]}")


def _scatter_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    target, value, *arrays = inputs
    selected = _selected(target, params["key"], arrays)
    if params["key"] == (_MASK,) and len(selected or ()) == 1 < len(value or ()):
        raise TypeError("a value assigned through a mask must have 0 or 1 dimensions")
    shapes.check_assignable(value, selected)
    return target


def joined_key(key: Key, arrays: Sequence[Any]) -> Key:
    remaining = iter(arrays)
    return tuple(
        slice(*x) if type(x) is tuple else next(remaining) if type(x) is str else x for x in key
    )


def _harmless(key: Key, arrays: Sequence[Any]) -> Key:
    """An index of the same form that fits miniatures. One pick broadcasts with any others."""
    parts = []
    for part in joined_key(key, arrays):
        if type(part) in (int, slice):
            part = 0 if type(part) is int else slice(None)
        elif dtype_of(part) == np.bool_:
            part = np.arange(part.size).reshape(part.shape) == 0
        parts.append(part)
    return tuple(parts)


def _write(xp: Any, target: Any, value: Any, *arrays: Any, key: Key, out: Any) -> None:
    out[joined_key(key, arrays)] = value


def _rehearse_write(xp: Any, target: Any, value: Any, *arrays: Any, key: Key, out: Any) -> None:
    out[_harmless(key, arrays)] = np.zeros((), value.dtype)


def _reading_cost(inputs: Sequence[Dims], result: Dims) -> float:
    return _SECONDS_EACH * max(map(prod, (*inputs[1:], result)))


def _writing_cost(inputs: Sequence[Dims], result: Dims) -> float:
    """As if each position stood for a whole row, short of writing all that there is."""
    given = max(map(prod, inputs[1:]))
    return _SECONDS_EACH * max(given, min(given * prod(result[1:]), prod(result)))


_GATHER = Op(
    "getitem",
    lambda inputs, params: _selected(inputs[0], params["key"], inputs[1:]),
    _reading_cost,
    lambda xp, array, *arrays, key: dense(array[joined_key(key, arrays)]),
    on_devices=False,  # a GPU wraps an index that is out of bounds
    rehearsal=lambda xp, array, *arrays, key: array[_harmless(key, arrays)],
)
_SCATTER = Op(
    "setitem",
    _scatter_shape,
    _writing_cost,
    _write,
    on_devices=False,
    rehearsal=_rehearse_write,
    fits_by_value=True,
)


def _take_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    shape, picks = inputs
    if params.get("axis") is None:
        return picks
    if shape is None or picks is None:
        return None
    axis = normalize_axis_index(params["axis"], len(shape) or 1)
    return (*shape[:axis], *picks, *shape[axis + 1 :])


_TAKE = host_row(
    np.take,
    _take_shape,
    _reading_cost,
    "axis mode",
    rehearsal=lambda xp, array, picks, **params: np.take(array, np.zeros_like(picks), **params),
)


def _take(tensor: Handle, given: dict[str, Any]) -> Any:
    array, indices = given.pop("a"), given.pop("indices")
    picks = as_operand(indices)
    if not isinstance(indices, Handle | np.ndarray) and np.asarray(picks).dtype.kind != "i":
        return NO_ROW  # NumPy converts such Python values, where it would refuse their array
    return NO_ROW if given.get("out") is not None else issue(tensor, _TAKE, [array, picks], given)


METHODS: dict[str, Handler] = {"take": handler("a indices | axis out mode", _take)}
FUNCTIONS: Functions = {np.take: METHODS["take"]}
