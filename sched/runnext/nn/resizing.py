"""`resize_bilinear`, one axis at a time. Its gradient is the same op on the transposed table."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from runnext.memory.layout import Array
from runnext.nn.definitions import along, issue, nn_op, slabs
from runnext.nn.operands import ImageLayout, Operands, int_pair
from runnext.ops import shapes
from runnext.ops.costs import per_element
from runnext.ops.pieces import RunPieces, run_serially


class Stretch(NamedTuple):
    """A resize along one axis, from `old` cells to `new`."""

    axis: int
    old: int
    new: int
    align_corners: bool
    backwards: bool = False  # from `new` cells to `old`, as a gradient goes


def resize_bilinear(x: Any, size: Any, *, align_corners: bool = False, layout: str = "NHWC") -> Any:
    """Resize images by linear interpolation. They are not smoothed before they shrink.

    Args:
        x: Images, as a tensor or an array of four dimensions.
        size: The new height and width, or one number for both.
        align_corners: Make the old and new images share the centres of their corner cells. By
            default they share their outer edges.
        layout: `"NHWC"` or `"NCHW"`, the order of the axes of `x` and of the result.

    Returns:
        Images of floats, of the new size. It is a tensor if `x` is one, and otherwise an array.

    Raises:
        TypeError: If `x` does not hold real numbers, or a size is not an integer.
        ValueError: If `x` does not have four dimensions, or if an old or new height or width is 0.
    """
    order, operands = ImageLayout("resize_bilinear", layout), Operands("resize_bilinear", x=x)
    images, wanted = order.to_nhwc(*operands.floats()), int_pair("size", size)
    if 0 in images.shape[1:3]:
        raise ValueError(f"resize_bilinear: the height and width are {images.shape[1:3]}")
    result = images
    # Shrinking goes first, so that what lies between is no larger than both ends.
    for axis, new in sorted(enumerate(wanted, 1), key=lambda x: x[1] >= images.shape[x[0]]):
        if new != images.shape[axis]:
            result = stretched(result, Stretch(axis, images.shape[axis], new, bool(align_corners)))
    return operands.deliver_float(order.from_nhwc(images.copy() if result is images else result))


def stretched(images: Any, stretch: Stretch) -> Any:
    cells, weights = _table(stretch)
    if stretch.backwards:
        cells, weights = _transposed(cells, weights, stretch.old)
    weights = weights.reshape(*cells.shape, *[1] * (3 - stretch.axis)).astype(images.dtype)
    own = images._dispatcher.own
    return issue(RESIZE, images, own(cells), own(weights), stretch=stretch)


def _table(stretch: Stretch) -> tuple[Array, Array]:
    """A column for each new cell: the old cells that it is made of, and their weights."""
    _, old, new, align_corners, _ = stretch
    if align_corners:
        centres = np.arange(new) * (old - 1) / max(new - 1, 1)
    else:
        centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    below, past = np.floor(centres).astype(np.intp), centres % 1
    return np.stack([below, below + (past > 0)]), np.stack([1 - past, past])


def _transposed(cells: Array, weights: Array, old: int) -> tuple[Array, Array]:
    """A column for each old cell, for the gradient. Short ones are filled with weights of 0."""
    readers, terms = np.nonzero(weights.T)
    read = cells[terms, readers]
    order = np.argsort(read, kind="stable")
    readers, terms, read = readers[order], terms[order], read[order]
    ranks = np.arange(len(read)) - np.searchsorted(read, read)
    new_cells = np.zeros((ranks.max() + 1, old), np.intp)
    new_weights = np.zeros(new_cells.shape)
    new_cells[ranks, read], new_weights[ranks, read] = readers, weights[terms, readers]
    return new_cells, new_weights


def _resize(
    xp: Any,
    images: Any,
    cells: Any,
    weights: Any,
    *,
    stretch: Stretch,
    run_pieces: RunPieces = run_serially,
) -> Any:
    result = xp.empty(shapes.with_size(images.shape, stretch.axis, cells.shape[1]), images.dtype)

    def fill(part: tuple[slice, ...]) -> None:
        source, target = images[part], result[part]
        target[...] = 0
        for term in range(len(cells)):
            # A weight of 0 must not turn an infinity into NaN.
            taken = xp.where(weights[term] != 0, xp.take(source, cells[term], stretch.axis), 0)
            xp.add(target, xp.multiply(taken, weights[term], out=taken), out=target)

    if result.size:
        other = 3 - stretch.axis
        across = slabs(xp, images.shape[other], result.size // len(images))
        parts = product(slabs(xp, len(images), result.size), across)
        run_pieces(partial(fill, (some, *along(other - 1, cut))) for some, cut in parts)
    return result


RESIZE = nn_op(
    "resize_bilinear",
    lambda inputs, params: shapes.with_size(inputs[0], params["stretch"].axis, inputs[1][1]),
    per_element(6),
    _resize,
)
