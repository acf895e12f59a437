"""`conv2d`, and the two convolutions that its gradients are."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod
from typing import Any

import numpy as np

from runnext.nn import patches
from runnext.nn.definitions import issue, nn_op
from runnext.nn.native_kernels import with_routine
from runnext.nn.operands import ImageLayout, Operands, checked_int
from runnext.nn.windows import Slide, Window, window_over
from runnext.ops.op import Dims
from runnext.ops.shapes import Params
from runnext_devices.cpu import HOST

_PER_CALL = 30e-6
_PER_MULTIPLY_ADD = 0.1e-9
_PER_ELEMENT = 2e-9


def conv2d(
    x: Any,
    filters: Any,
    *,
    stride: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "NHWC",
) -> Any:
    """Slide `filters` over images, and sum the products at each position.

    The filters are not flipped, as in other neural-network libraries. There is no bias: add one to
    the result.

    Args:
        x: Images, as a tensor or an array of four dimensions.
        filters: With `"NHWC"`, of shape (height, width, inputs / groups, outputs). With `"NCHW"`,
            of shape (outputs, inputs / groups, height, width).
        stride: The step between positions, as a number or a pair for height and width.
        padding: `"VALID"` for none. `"SAME"` for enough to give `ceil(length / stride)` outputs,
            with an odd cell at the end. Or a number of cells, a pair for height and width, or
            `((top, bottom), (left, right))`.
        dilation: The step between the cells that a filter reads, as a number or a pair.
        groups: Split the input and output channels into this many groups that are convolved apart.
        layout: `"NHWC"` or `"NCHW"`, the order of the axes of `x` and of the result.

    Returns:
        Images of floats, with one channel for each filter. It is a tensor if `x` or `filters` is
        one, and otherwise an array.

    Raises:
        TypeError: If an operand does not hold real numbers, or a size is not an integer.
        ValueError: If the shapes do not fit each other or `groups`, if the filters are larger than
            the padded images, or if an option is out of range.
    """
    order, groups = ImageLayout("conv2d", layout), checked_int("groups", groups)
    operands = Operands("conv2d", x=x, filters=filters)
    x, filters = operands.in_native_order()
    filters = filters.astype(operands.working_type(), copy=False)  # and `x` tile by tile
    images = order.to_nhwc(x)
    height, width, depth, channels = _measure(x, filters, images.shape[3], groups, order.name)
    window = window_over("conv2d", images.shape[1:3], (height, width), stride, dilation, padding)
    if order.name == "NHWC":
        matrix = filters.reshape(height * width * depth, channels)
    else:  # if this takes a copy, each filter is only rearranged within itself
        matrix = filters.transpose(0, 2, 3, 1).reshape(channels, height * width * depth).T
    result = issue(CONVOLVE, images, matrix, window=window, groups=groups)
    return operands.deliver_float(order.from_nhwc(result))


def _measure(x: Any, filters: Any, inputs: int, groups: int, layout: str) -> Dims:
    """The filters' height, width, inputs and outputs."""
    spelling = "HWIO" if layout == "NHWC" else "OIHW"
    given = f"x is {x.shape} as {layout}, and filters is {filters.shape} as {spelling}"
    if filters.ndim != 4:
        raise ValueError(f"conv2d needs filters of 4 dimensions: {given}")
    height, width, depth, channels = (filters.shape[spelling.index(axis)] for axis in "HWIO")
    if depth * groups != inputs:
        times = "" if groups == 1 else f" in each of {groups} groups"
        raise ValueError(
            f"conv2d: x has {inputs} channels, but the filters take {depth}{times}: {given}"
        )
    if channels % groups:
        raise ValueError(f"conv2d: {channels} output channels make no {groups} groups: {given}")
    if not height or not width:
        raise ValueError(f"conv2d: the filters' height and width must be at least 1: {given}")
    return height, width, depth, channels


def images_gradient(grad: Any, filters: Any, shape: Dims, window: Window, groups: int) -> Any:
    """The gradient of the images, from that of the outputs.

    With a stride, it is one convolution for each *phase*, which is a set of cells a stride apart.
    A single convolution would mostly multiply zeros.
    """
    (down, across), (depth, channels) = window, filters.shape
    inputs, per_group = depth // (down.taps * across.taps), channels // groups
    turned = filters.reshape(down.taps, across.taps, inputs, groups, per_group)
    turned = turned.transpose(3, 2, 0, 1, 4)
    result = (
        None if down.stride == across.stride == 1 else np.zeros_like(grad, None, "C", shape=shape)
    )
    for (rows, i, back_down), (columns, j, back_across) in product(
        _phases(down, shape[1]), _phases(across, shape[2])
    ):
        taps = back_down.taps * back_across.taps
        matrix = turned[:, :, i, j].reshape(shape[3], taps * per_group).T
        part = issue(CONVOLVE, grad, matrix, window=(back_down, back_across), groups=groups)
        if result is None:
            return part
        result[:, rows, columns] = part
    return np.zeros_like(grad, shape=shape) if result is None else result


def filters_gradient(images: Any, grad: Any, window: Window, groups: int) -> Any:
    """The gradient of the filters, as a sum of parts ("lanes") that workers can make at once."""
    depth, lanes = _depth(images.shape, window, groups), 1
    if grad._device is HOST:
        lanes = patches.lanes_for(grad.shape, depth, groups, grad.dtype.itemsize)
    parts = issue(CORRELATE, images, grad, window=window, groups=groups, lanes=lanes)
    return parts.sum(0) if lanes > 1 else parts.reshape(depth, grad.shape[3])


def _depth(images: Dims, window: Window, groups: int) -> int:
    return window[0].taps * window[1].taps * images[3] // groups


def _phases(slide: Slide, size: int) -> Iterator[tuple[slice, slice, Slide]]:
    """For each phase: its cells, the taps that meet them in reverse, and those taps' path."""
    common = gcd(slide.stride, slide.dilation)
    step = slide.stride // common
    for last in range(max(0, slide.taps - step), slide.taps):
        first_output, first_cell = divmod(last * slide.dilation - slide.before, slide.stride)
        if cells := len(range(first_cell, size, slide.stride)):
            back = Slide(last // step + 1, 1, slide.dilation // common, first_output, cells)
            yield slice(first_cell, None, slide.stride), slice(last, None, -step), back


def _outputs_shape(inputs: Sequence[Dims], params: Params) -> Dims:
    (images, filters), (down, across) = inputs, params["window"]
    return images[0], down.outputs, across.outputs, filters[1]


def _parts_shape(inputs: Sequence[Dims], params: Params) -> Dims:
    images, outputs = inputs
    return params["lanes"], _depth(images, params["window"], params["groups"]), outputs[3]


def _cost(images: Dims, filters: Dims, outputs: Dims) -> float:
    moved = prod(images) + prod(outputs)
    return _PER_CALL + _PER_MULTIPLY_ADD * prod(outputs) * filters[0] + _PER_ELEMENT * moved


_CONVOLVE = nn_op(
    "conv2d",
    _outputs_shape,
    lambda inputs, result: _cost(inputs[0], inputs[1], result),
    patches.convolve,
    typed_by=1,
    profile="product",
)
_CORRELATE = nn_op(
    "conv2d_filter_gradient",
    _parts_shape,
    lambda inputs, result: _cost(inputs[0], result[1:], inputs[1]),
    patches.correlate,
    typed_by=1,
    profile="product",
)
CONVOLVE = with_routine(_CONVOLVE, patches.convolve_routine)
CORRELATE = with_routine(_CORRELATE, patches.correlate_routine)
