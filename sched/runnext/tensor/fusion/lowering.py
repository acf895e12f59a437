"""From an entry to the steps that compute it."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from runnext.memory.layout import Layout, axis_order
from runnext.tensor import ops
from runnext.tensor.fusion import kernels
from runnext.tensor.fusion.entries import Entry, Part, new_part
from runnext.tensor.fusion.steps import Step, coincide, may_overlap
from runnext.tensor.fusion.tiling import is_large

_UFUNC_OF: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
# Their terms can be taken in any order.
_EXACT = frozenset(
    {np.minimum, np.maximum, np.fmin, np.fmax, np.logical_or, np.logical_and, np.logical_xor}
    | {np.bitwise_and, np.bitwise_or, np.bitwise_xor}
)


def lower(entry: Entry) -> list[Step]:
    if entry.op.pattern == ops.ELEMENTWISE:
        return _elementwise(entry)
    operand = entry.inputs[0]
    steps = _reduction(entry, operand) if is_large(operand.layout.shape) else None
    return steps or [Step(entry, kernels.whole(entry), entry.inputs, entry.output, ())]


def _elementwise(entry: Entry) -> list[Step]:
    kernel, given = kernels.elementwise(entry)
    target = entry.output.layout
    axes, rank = _long_axes(target), len(target.shape)
    output = _arranged(entry.output, axes, rank)
    shape = output.layout.shape
    steps, inputs = [], []
    for x in given:
        if type(x) is Part:
            x = _arranged(x, axes, rank) if x.layout.shape else x
            if entry.is_write and may_overlap(x, output) and not coincide(x, output):
                # NumPy acts as if it had copied such an input first.
                copy = _dense(x.layout.shape, x.layout.dtype)
                steps.append(Step(entry, kernels.assign, [x], copy, x.layout.shape))
                x = copy
        inputs.append(x)
    return [*steps, Step(entry, kernel, inputs, output, shape)]


def _reduction(entry: Entry, operand: Part) -> list[Step] | None:
    """None if it must run whole."""
    op, source = entry.op, operand.layout
    rank, axis = len(source.shape), entry.params.get("axis", 0 if op.ufunc else None)
    gone = tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)
    axes = _long_axes(source)
    reduced = tuple(at for at, original in enumerate(axes) if original in gone)
    if not reduced:
        return None
    operand = _arranged(operand, axes, rank)
    output = _arranged(_keeping_axes(entry.output, gone, rank), axes, rank)
    dtype, ufunc = output.layout.dtype, op.ufunc or _UFUNC_OF.get(op.name)
    if ufunc in _EXACT or (ufunc is np.add and dtype != np.float16):
        return [_reduce_with(entry, ufunc, operand, output, reduced)]
    if ufunc is np.multiply and dtype.kind in "iu":  # with floats, the order decides what overflows
        return [_reduce_with(entry, ufunc, operand, output, reduced)]
    is_real = source.dtype.kind != "c" and dtype.char in "fdg"
    if op.name in ("mean", "var", "std") and is_real and entry.params.get("dtype") is None:
        return _moment(entry, operand, output, reduced)
    if op.name in ("argmin", "argmax") and len(gone) > 1:
        return None
    step = Step(entry, kernels.reduction(entry), [operand], output, operand.layout.shape, reduced)
    step.is_rigid = op.name not in ("argmin", "argmax")
    return None if step.closing else [step]


def _reduce_with(
    entry: Entry, ufunc: np.ufunc, operand: Part, output: Part, reduced: tuple[int, ...]
) -> Step:
    dtype = output.layout.dtype
    rounds = ufunc is np.add and dtype.kind in "fc"
    # A sum that NumPy has to buffer is cut where the buffer ends.
    is_rigid = rounds and (len(reduced) > 1 or operand.layout.dtype != dtype)
    given = dtype if ufunc in (np.add, np.multiply) else entry.params.get("dtype")
    kernel = partial(ufunc.reduce, dtype=given, keepdims=True)
    return Step(entry, kernel, [operand], output, operand.layout.shape, reduced, ufunc, is_rigid)


def _moment(entry: Entry, operand: Part, output: Part, reduced: tuple[int, ...]) -> list[Step]:
    """A mean, a variance or a standard deviation, by NumPy's own two-pass formula."""
    full, kept, dtype = operand.layout.shape, output.layout.shape, output.layout.dtype
    count = np.intp(prod(full) // prod(kept))
    divide = partial(np.divide, casting="unsafe")

    def average(terms: Part, divisor: Any, into: Part) -> list[Step]:
        total = _dense(kept, dtype)
        summing = _reduce_with(entry, np.add, terms, total, reduced)
        return [summing, _on_long_axes(entry, divide, [total, divisor], into)]

    if entry.op.name == "mean":
        return average(operand, count, output)
    mean, deviations, squares = _dense(kept, dtype), _dense(full, dtype), _dense(full, dtype)
    variance = _dense(kept, dtype) if entry.op.name == "std" else output
    return [
        *average(operand, count, mean),
        Step(entry, np.subtract, [operand, mean], deviations, full),
        Step(entry, np.square, [deviations], squares, full),
        *average(squares, count - entry.params.get("ddof", 0), variance),
        *([] if variance is output else [_on_long_axes(entry, np.sqrt, [variance], output)]),
    ]


def _on_long_axes(entry: Entry, kernel: kernels.Kernel, inputs: list[Any], output: Part) -> Step:
    shape = output.layout.shape
    axes = [axis for axis, size in enumerate(shape) if size > 1] or [0]
    *inputs, output = (
        _arranged(x, axes, len(shape)) if type(x) is Part else x for x in (*inputs, output)
    )
    return Step(entry, kernel, inputs, output, output.layout.shape)


def _long_axes(layout: Layout) -> list[int]:
    """Those of more than one element, the slowest first. There is always one."""
    return [axis for axis in axis_order(layout.strides) if layout.shape[axis] > 1] or [0]


def _arranged(part: Part, axes: Sequence[int], rank: int) -> Part:
    """As broadcast to `rank` axes, of which it keeps `axes` in that order."""
    layout = part.layout
    missing = rank - len(layout.shape)
    shape, strides = [], []
    for axis in axes:
        size = layout.shape[axis - missing] if axis >= missing else 1
        shape.append(size)
        strides.append(layout.strides[axis - missing] if size > 1 else 0)
    arranged = Layout(tuple(shape), layout.dtype, tuple(strides), True, False, layout.offset)
    return Part(part.block, arranged)


def _keeping_axes(result: Part, gone: tuple[int, ...], rank: int) -> Part:
    layout = result.layout
    if len(layout.shape) == rank:
        return result
    kept = zip(layout.shape, layout.strides, strict=True)
    shape, strides = zip(
        *[(1, 0) if axis in gone else next(kept) for axis in range(rank)], strict=True
    )
    return Part(result.block, layout._replace(shape=shape, strides=strides))


def _dense(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Part:
    return _arranged(new_part(Layout.dense(shape, dtype)), range(len(shape)), len(shape))
