"""An index that has arrays in it, split into those arrays and a key.

The arrays become an op's operands. The key is the rest of the index, and is the op's parameter.
In it a slice is a tuple, so that it can be hashed, and each array leaves POSITIONS or MASK.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from runnext.ops import shapes
from runnext.ops.shapes import Ranked
from runnext.ops.spec import Shape

Key: TypeAlias = tuple[Any, ...]

POSITIONS = "positions"
MASK = "mask"


def joined_key(key: Key, arrays: Sequence[Any]) -> Key:
    """The index as NumPy takes it, put together again from its key and arrays."""
    remaining = iter(arrays)
    return tuple(
        slice(*x) if type(x) is tuple else next(remaining) if type(x) is str else x for x in key
    )


def walk(shape: Ranked, key: Key, arrays: Sequence[Ranked]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each part of the key, the sizes of the axes that it indexes, and its array's shape."""
    if key.count(...) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    key = key if ... in key else (*key, ...)
    remaining = iter(arrays)
    own = [next(remaining) if part in (MASK, POSITIONS) else () for part in key]
    widths = [
        len(dims) if part == MASK else int(part not in (None, ...))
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


def selected(shape: Shape, key: Key, arrays: Any, counts: Sequence[int | None] = ()) -> Shape:
    """The shape of `array[key]`. `counts` says how many elements each mask picks, if known."""
    if shape is None:
        return None
    kept: list[int | None] = []
    picks: list[Shape] = []
    places, start, picked = [], 0, iter(counts)
    for place, (part, sizes, dims) in enumerate(walk(shape, key, arrays)):
        if part is None or part is ...:
            kept += sizes if part is ... else [1]
        elif type(part) is tuple:
            length = len(range(sizes[0] or 0)[slice(*part)])
            kept.append(None if sizes[0] is None else length)
        else:
            _check_pick(part, sizes, dims)
            picks.append((next(picked, None),) if part == MASK else dims)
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
    if part == MASK:
        for size, own in zip(sizes, dims, strict=True):
            if size is not None and own not in (None, 0, size):
                raise IndexError(f"a mask of size {own} does not match an axis of size {size}")
    elif type(part) is int and sizes[0] is not None and not -sizes[0] <= part < sizes[0]:
        raise IndexError(f"index {part} is out of bounds for an axis with size {sizes[0]}")


def masks_in(key: Key, arrays: Sequence[Any]) -> list[Any]:
    markers = [part for part in key if type(part) is str]
    return [array for marker, array in zip(markers, arrays, strict=True) if marker == MASK]


def hollow(shape: Sequence[int]) -> Any:
    """An array that takes no memory, on which NumPy can say what is wrong with an index."""
    return np.empty(tuple(shape), np.dtype([]))
