"""Shape rules. Each takes its inputs' shapes, any part of which may be unknown."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import zip_longest
from math import prod
from typing import Any, TypeAlias

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runnext.ops.spec import Shape, describe_shape, merge_shapes

Params: TypeAlias = Mapping[str, Any]
Ranked: TypeAlias = tuple[int | None, ...]


def broadcast(shapes: Sequence[Shape], params: Params | None = None) -> Shape:
    result: tuple[int | None, ...] = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result or shape == result:
            result = shape
        elif shape:
            dims = []
            for a, b in zip_longest(reversed(result), reversed(shape), fillvalue=1):
                if a != b and a not in (1, None) and b not in (1, None):
                    raise ValueError(f"operands could not be broadcast together: {listed(shapes)}")
                # An unknown dimension beside 5 is 1 or 5, and the result is 5 either way.
                dims.append(b if a == 1 or (a is None and b != 1) else a)
            result = tuple(reversed(dims))
    return result


def unchanged(shapes: Sequence[Shape], params: Params) -> Shape:
    return shapes[0]


def assignment(shapes: Sequence[Shape], params: Params) -> Shape:
    """The value of `t[i] = value`, less the leading axes of size 1, which NumPy ignores."""
    shape = shapes[0]
    while shape and shape[0] == 1:
        shape = shape[1:]
    return shape


def matmul(shapes: Sequence[Shape], params: Params) -> Shape:
    left, right = shapes
    if left is None or right is None:
        return None
    return contraction(min(len(left), 2) or 1, min(len(right), 2) or 1, shapes, params)


def contraction(left_axes: int, right_axes: int, shapes: Sequence[Shape], params: Params) -> Shape:
    """A product of vectors (1 axis) or matrices (2), broadcast over the axes before them."""
    left, right = shapes
    if left is None or right is None:
        return None
    if len(left) < left_axes or len(right) < right_axes:
        raise ValueError(f"an operand of this product has too few dimensions: {listed(shapes)}")
    inner = (left[-1], right[-right_axes])
    if inner[0] != inner[1] and None not in inner:
        raise ValueError(f"the inner dimensions of this product differ: {listed(shapes)}")
    try:
        batch = broadcast([left[:-left_axes], right[:-right_axes]]) or ()
    except ValueError:
        raise ValueError(f"the batch dimensions do not broadcast: {listed(shapes)}") from None
    return (*batch, *left[-left_axes:-1], *(right[-1:] if right_axes == 2 else ()))


def reduction(shapes: Sequence[Shape], params: Params) -> Shape:
    """The shape of a reduction's result, from its parameters `axis` and `keepdims`."""
    shape, axis, keepdims = shapes[0], params.get("axis"), params.get("keepdims")
    if axis is None and not keepdims:
        return ()
    if not shape:
        return shape
    axes = range(len(shape)) if axis is None else normalize_axis_tuple(axis, len(shape))
    if keepdims:
        return tuple(1 if index in axes else size for index, size in enumerate(shape))
    return tuple(size for index, size in enumerate(shape) if index not in axes)


def concatenate(shapes: Sequence[Shape], params: Params) -> Shape:
    axis = params.get("axis", 0)
    ranked = [shape for shape in shapes if shape is not None]
    if axis is None:
        return (_total(list(map(size_of, shapes))),)
    if not ranked:
        return None
    if not ranked[0]:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, len(ranked[0]))
    try:
        others = reduce(merge_shapes, [with_size(shape, axis, None) for shape in ranked], None)
    except (ValueError, IndexError):
        raise ValueError(f"cannot concatenate along axis {axis}: {listed(shapes)}") from None
    length = _total([None if shape is None else shape[axis] for shape in shapes])
    return with_size(others or (), axis, length)


def stack(shapes: Sequence[Shape], params: Params) -> Shape:
    try:
        common = reduce(merge_shapes, shapes)
    except ValueError:
        raise ValueError(f"all arrays to stack must have one shape: {listed(shapes)}") from None
    if common is None:
        return None
    axis = normalize_axis_index(params.get("axis", 0), len(common) + 1)
    return (*common[:axis], len(shapes), *common[axis:])


def size_of(shape: Shape) -> int | None:
    return None if shape is None or None in shape else prod(size or 0 for size in shape)


def check_assignable(value: Shape, target: Shape) -> None:
    """Raise unless `value` may yet turn out to broadcast to `target`."""
    if value is None or target is None:
        return
    for ours, theirs in zip_longest(reversed(value), reversed(target), fillvalue=1):
        if ours not in (1, None, theirs) and theirs is not None:
            raise ValueError(
                f"cannot write a value of shape {describe_shape(value)} "
                f"into shape {describe_shape(target)}"
            )


def with_size(shape: Ranked, axis: int, size: int | None) -> Ranked:
    dims = list(shape)
    dims[axis] = size
    return tuple(dims)


def _total(sizes: list[int | None]) -> int | None:
    return None if None in sizes else sum(size or 0 for size in sizes)


def listed(shapes: Sequence[Shape]) -> str:
    return "shapes " + " ".join(map(describe_shape, dict.fromkeys(shapes)))
