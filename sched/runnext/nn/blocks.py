"""`space_to_depth` and its inverse. Channels run over a block's rows, columns and old channels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from runnext.nn.definitions import issue, nn_op, slabs
from runnext.nn.operands import ImageLayout, Operands, checked_int
from runnext.ops.costs import per_element
from runnext.ops.op import Dims, Op
from runnext.ops.pieces import RunPieces, run_serially
from runnext.ops.shapes import Params


def space_to_depth(x: Any, block_size: int, *, layout: str = "NHWC") -> Any:
    """Move each square block of cells into the channels of a single cell.

    The new channels run over a block's rows, then its columns, and then the old channels, as in
    ONNX's default mode.

    Args:
        x: Images, as a tensor or an array of four dimensions.
        block_size: The side of a block, in cells.
        layout: `"NHWC"` or `"NCHW"`, the order of the axes of `x` and of the result.

    Returns:
        Images whose height and width are divided by `block_size`, and whose channels are multiplied
        by its square. It is a tensor if `x` is one, and otherwise an array.

    Raises:
        TypeError: If `x` does not hold real numbers, or a size is not an integer.
        ValueError: If `x` does not have four dimensions, or `block_size` does not divide its height
            and width.
    """
    return _rearranged(SPACE_TO_DEPTH, x, block_size, layout)


def depth_to_space(x: Any, block_size: int, *, layout: str = "NHWC") -> Any:
    """Spread the channels of each cell over a square block of cells. This undoes `space_to_depth`.

    Args:
        x: Images, as a tensor or an array of four dimensions.
        block_size: The side of a block, in cells.
        layout: `"NHWC"` or `"NCHW"`, the order of the axes of `x` and of the result.

    Returns:
        Images whose height and width are multiplied by `block_size`, and whose channels are divided
        by its square. It is a tensor if `x` is one, and otherwise an array.

    Raises:
        TypeError: If `x` does not hold real numbers, or a size is not an integer.
        ValueError: If `x` does not have four dimensions, or the square of `block_size` does not
            divide its channels.
    """
    return _rearranged(DEPTH_TO_SPACE, x, block_size, layout)


def _rearranged(op: Op, x: Any, block_size: int, layout: str) -> Any:
    order, operands = ImageLayout(op.name, layout), Operands(op.name, x=x)
    images = order.to_nhwc(*operands.in_native_order())
    return operands.deliver(
        order.from_nhwc(issue(op, images, side=checked_int("block_size", block_size)))
    )


def _deep_shape(inputs: Sequence[Dims], params: Params) -> Dims:
    (count, height, width, channels), side = inputs[0], params["side"]
    if height % side or width % side:
        raise ValueError(
            f"space_to_depth: the height is {height} and the width {width}, "
            f"and block_size {side} must divide both"
        )
    return count, height // side, width // side, channels * side * side


def _wide_shape(inputs: Sequence[Dims], params: Params) -> Dims:
    (count, height, width, channels), side = inputs[0], params["side"]
    if channels % (side * side):
        raise ValueError(
            f"depth_to_space: there are {channels} channels, "
            f"and block_size {side} needs a multiple of {side * side}"
        )
    return count, height * side, width * side, channels // (side * side)


def _move(
    xp: Any, images: Any, *, side: int, to_depth: bool, run_pieces: RunPieces = run_serially
) -> Any:
    shape = (_deep_shape if to_depth else _wide_shape)([images.shape], {"side": side})
    result = xp.empty(shape, images.dtype)
    deep, wide = (result, images) if to_depth else (images, result)
    (count, rows, columns, _), channels = deep.shape, wide.shape[3]
    deep = deep.reshape(count, rows, columns, side, side, channels)
    wide = wide.reshape(count, rows, side, columns, side, channels).transpose(0, 1, 3, 2, 4, 5)
    target, source = (deep, wide) if to_depth else (wide, deep)

    def fill(part: slice) -> None:
        target[part] = source[part]

    if result.size:
        run_pieces(partial(fill, part) for part in slabs(xp, count, result.size))
    return result


SPACE_TO_DEPTH = nn_op("space_to_depth", _deep_shape, per_element(2), partial(_move, to_depth=True))
DEPTH_TO_SPACE = nn_op(
    "depth_to_space", _wide_shape, per_element(2), partial(_move, to_depth=False)
)
