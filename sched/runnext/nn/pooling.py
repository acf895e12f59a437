"""`max_pool` and `avg_pool`. A window is pooled along one axis and then the other."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from runnext.nn import pool_routines
from runnext.nn.definitions import along, issue, nn_op, slabs
from runnext.nn.native_kernels import with_routine
from runnext.nn.operands import ImageLayout, Operands, int_pair
from runnext.nn.windows import Slide, Window, window_over
from runnext.ops import shapes
from runnext.ops.costs import per_element
from runnext.ops.gpu.arrays import filled
from runnext.ops.op import Dims, Op
from runnext.ops.pieces import RunPieces, run_serially
from runnext.ops.routines import RoutineRule
from runnext.ops.shapes import Params


def max_pool(
    x: Any, size: Any, *, stride: Any = None, padding: Any = "VALID", layout: str = "NHWC"
) -> Any:
    """Take the largest value in each window of the images, channel by channel.

    Args:
        x: Images, as a tensor or an array of four dimensions.
        size: The window's size, as a number or a pair for height and width.
        stride: The step between windows, in the same form. By default it is `size`.
        padding: `"VALID"` for none. `"SAME"` for enough to give `ceil(length / stride)` outputs,
            with an odd cell at the end. Or a number of cells, a pair for height and width, or
            `((top, bottom), (left, right))`.
        layout: `"NHWC"` or `"NCHW"`, the order of the axes of `x` and of the result.

    Returns:
        Images with one cell for each window, in the dtype of `x`. Padding is never the largest
        value. It is a tensor if `x` is one, and otherwise an array.

    Raises:
        TypeError: If `x` does not hold real numbers, or a size is not an integer.
        ValueError: If `x` does not have four dimensions, if a window is larger than the padded
            images or lies wholly in the padding, or if an option is out of range.
    """
    order, operands = ImageLayout("max_pool", layout), Operands("max_pool", x=x)
    images = order.to_nhwc(*operands.in_native_order())
    window = _window("max_pool", images, size, stride, padding)
    return operands.deliver(order.from_nhwc(issue(MAX_POOL, images, window=window)))


def avg_pool(
    x: Any,
    size: Any,
    *,
    stride: Any = None,
    padding: Any = "VALID",
    count_padding: bool = False,
    layout: str = "NHWC",
) -> Any:
    """Take the mean of each window of the images, channel by channel.

    Args:
        x: Images, as a tensor or an array of four dimensions.
        size: The window's size, as a number or a pair for height and width.
        stride: The step between windows, in the same form. By default it is `size`.
        padding: `"VALID"` for none. `"SAME"` for enough to give `ceil(length / stride)` outputs,
            with an odd cell at the end. Or a number of cells, a pair for height and width, or
            `((top, bottom), (left, right))`.
        count_padding: Count the padding as zeros. By default it is left out of the mean.
        layout: `"NHWC"` or `"NCHW"`, the order of the axes of `x` and of the result.

    Returns:
        Images of floats, with one cell for each window. It is a tensor if `x` is one, and otherwise
        an array.

    Raises:
        TypeError: If `x` does not hold real numbers, or a size is not an integer.
        ValueError: If `x` does not have four dimensions, if a window is larger than the padded
            images or lies wholly in the padding, or if an option is out of range.
    """
    order, operands = ImageLayout("avg_pool", layout), Operands("avg_pool", x=x)
    images = order.to_nhwc(*operands.floats())
    window = _window("avg_pool", images, size, stride, padding)
    down, across = (
        np.array([slide.taps]) if count_padding else _cells_in(slide, length)
        for slide, length in zip(window, images.shape[1:3], strict=True)
    )
    counts = np.outer(down, across)[..., None].astype(images.dtype)
    counts = images._dispatcher.own(counts)
    return operands.deliver_float(order.from_nhwc(issue(AVG_POOL, images, counts, window=window)))


def _window(op_name: str, images: Any, size: Any, stride: Any, padding: Any) -> Window:
    taps, image = int_pair("size", size), images.shape[1:3]
    window = window_over(op_name, image, taps, taps if stride is None else stride, 1, padding)
    for name, slide, length in zip(("height", "width"), window, image, strict=True):
        if not _cells_in(slide, length).all():
            raise ValueError(
                f"{op_name}: with padding {padding!r}, a window of {name} {slide.taps} "
                f"lies wholly outside the image, whose {name} is {length}"
            )
    return window


def _cells_in(slide: Slide, size: int) -> Any:
    """For each window along this axis, how many of its cells lie inside the image."""
    starts = np.arange(slide.outputs) * slide.stride - slide.before
    return np.clip(starts + slide.taps, 0, size) - np.clip(starts, 0, size)


def _pool(xp: Any, combine: Any, start: Any, source: Any, axis: int, slide: Slide) -> Any:
    pooled = filled(xp, shapes.with_size(source.shape, axis, slide.outputs), source.dtype, start)
    for _, outputs, cells in slide.reads(source.shape[axis]):
        target = pooled[along(axis, outputs)]
        combine(target, source[along(axis, cells)], out=target)
    return pooled


def _largest(xp: Any, source: Any, axis: int, slide: Slide) -> Any:
    return _pool(xp, xp.maximum, pool_routines.lowest(source.dtype), source, axis, slide)


def _by_images(xp: Any, run_pieces: RunPieces, model: Any, shape: Dims, compute: Any) -> Any:
    result = xp.empty(shape, model.dtype)

    def fill(images: slice) -> None:
        result[images] = compute(images)

    if result.size:
        run_pieces(
            partial(fill, part) for part in slabs(xp, shape[0], max(model.size, result.size))
        )
    return result


def _max_pool(xp: Any, images: Any, *, window: Window, run_pieces: RunPieces = run_serially) -> Any:
    def compute(part: slice) -> Any:
        return _largest(xp, _largest(xp, images[part], 1, window[0]), 2, window[1])

    return _by_images(xp, run_pieces, images, _pooled(images.shape, window), compute)


def _avg_pool(
    xp: Any, images: Any, counts: Any, *, window: Window, run_pieces: RunPieces = run_serially
) -> Any:
    def compute(part: slice) -> Any:
        sums = _pool(xp, xp.add, 0, _pool(xp, xp.add, 0, images[part], 1, window[0]), 2, window[1])
        return xp.divide(sums, counts, out=sums)

    return _by_images(xp, run_pieces, images, _pooled(images.shape, window), compute)


def _max_pool_gradient(
    xp: Any,
    grad: Any,
    images: Any,
    pooled: Any,
    *,
    window: Window,
    run_pieces: RunPieces = run_serially,
) -> Any:
    def compute(part: slice) -> Any:
        # Rows are chosen first, so that a tie goes to the first cell in reading order.
        of_rows = _largest(xp, images[part], 2, window[1])
        to_rows = _to_winners(xp, grad[part], of_rows, pooled[part], 1, window[0])
        return _to_winners(xp, to_rows, images[part], of_rows, 2, window[1])

    return _by_images(xp, run_pieces, grad, images.shape, compute)


def _to_winners(xp: Any, grad: Any, source: Any, pooled: Any, axis: int, slide: Slide) -> Any:
    """Gives each window's gradient to the first of its cells that holds its maximum."""
    result, unclaimed = filled(xp, source.shape, grad.dtype, 0), filled(xp, grad.shape, bool, True)
    for _, outputs, cells in slide.reads(source.shape[axis]):
        there, candidate = along(axis, outputs), source[along(axis, cells)]
        target, waiting = result[along(axis, cells)], unclaimed[there]
        wins = ((candidate == pooled[there]) | (candidate != candidate)) & waiting
        xp.logical_xor(waiting, wins, out=waiting)
        xp.add(target, xp.where(wins, grad[there], 0), out=target)
    return result


def _avg_pool_gradient(
    xp: Any,
    grad: Any,
    counts: Any,
    *,
    window: Window,
    image: Dims,
    run_pieces: RunPieces = run_serially,
) -> Any:
    def spread(source: Any, axis: int, slide: Slide, size: int) -> Any:
        result = filled(xp, shapes.with_size(source.shape, axis, size), source.dtype, 0)
        for _, outputs, cells in slide.reads(size):
            target = result[along(axis, cells)]
            xp.add(target, source[along(axis, outputs)], out=target)
        return result

    def compute(part: slice) -> Any:
        return spread(spread(grad[part] / counts, 2, window[1], image[1]), 1, window[0], image[0])

    return _by_images(xp, run_pieces, grad, (len(grad), *image, grad.shape[3]), compute)


def _pooled(shape: Dims, window: Window) -> Dims:
    return shape[0], window[0].outputs, window[1].outputs, shape[3]


def _pooled_shape(inputs: Sequence[Dims], params: Params) -> Dims:
    return _pooled(inputs[0], params["window"])


def _op(name: str, shape: Any, passes: int, kernel: Any, routine: RoutineRule) -> Op:
    return with_routine(nn_op(name, shape, per_element(passes), kernel), routine)


MAX_POOL = _op("max_pool", _pooled_shape, 3, _max_pool, pool_routines.maximum)
AVG_POOL = _op("avg_pool", _pooled_shape, 3, _avg_pool, pool_routines.mean)
MAX_POOL_GRADIENT = _op(
    "max_pool_gradient",
    lambda inputs, params: shapes.unchanged(inputs[1:], params),
    15,
    _max_pool_gradient,
    pool_routines.maximum_gradient,
)
AVG_POOL_GRADIENT = _op(
    "avg_pool_gradient",
    lambda inputs, params: (inputs[0][0], *params["image"], inputs[0][3]),
    3,
    _avg_pool_gradient,
    pool_routines.mean_gradient,
)
