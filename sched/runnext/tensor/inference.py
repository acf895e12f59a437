"""An op's result dtypes and memory order, learnt by running its kernel on miniatures.

A miniature has its operand's dtype, rank, order of strides and contiguity, and at most
two elements along each axis. So errors of type come from NumPy itself, at the call.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runnext.memory.layout import Array, Layout, axis_order
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord, run_kernel
from runnext.tensor.spec import Shape, TensorSpec, is_known


def shape_of(operand: Any) -> Shape:
    return operand._shape_now() if isinstance(operand, Handle) else getattr(operand, "shape", ())


def dtype_of(operand: Any) -> np.dtype[Any] | None:
    """None for a Python number too."""
    return operand._dtype_now() if isinstance(operand, Handle) else getattr(operand, "dtype", None)


def infer(record: OpRecord, shape: Shape) -> list[Layout | TensorSpec]:
    """A layout for each new result, or a spec if that is all that can be known yet."""
    op, operands = record.op, record.operands
    layouts = [x._layout_now() if isinstance(x, Handle) else x for x in operands]
    shapes: Sequence[Any] = [shape] * op.outputs
    if op.all_shapes is not None:
        shapes = op.all_shapes(list(map(shape_of, record.inputs)), record.params)
    has_layouts = not any(layout is None for layout in layouts)
    if has_layouts and all(map(is_known, shapes)):
        exact, miniatures = not op.orders_by_size, list(map(miniature_of, layouts))
    else:
        exact, miniatures = False, list(map(_single_element, operands))
        if any(miniature is None for miniature in miniatures):
            return [] if record.outs else list(map(TensorSpec, shapes))
    count = len(record.inputs)
    if op.rehearsal is not None:
        op = replace(op, kernel=op.rehearsal)
    elif record.outs and not op.broadcasts_to_out:  # a join's result outgrows a miniature
        small: Any = op.shape([np.shape(x) for x in miniatures[:count]], record.params)
        miniatures[count:] = [np.zeros(small, out.dtype) for out in miniatures[count:]]
    # `ddof` would exceed a miniature's size, and changes no dtype.
    params = {name: value for name, value in record.params.items() if name != "ddof"}
    with np.errstate(all="ignore"):
        samples = run_kernel(op, np, miniatures[:count], params, miniatures[count:])
    if not exact:
        return list(map(TensorSpec, shapes, [sample.dtype for sample in samples]))
    return list(map(_scaled_up, samples, shapes))


def miniature_of(operand: Any) -> Any:
    if not isinstance(operand, Layout | np.ndarray):
        return operand
    shape = [min(size, 2) for size in operand.shape]
    if len(shape) < 2:
        miniature = np.zeros(shape, operand.dtype)
        return miniature[()] if getattr(operand, "scalar", False) else miniature
    # `pad` and order "A" keep Fortran order only where it has no gaps. A gap also saves an
    # axis of one element from a tie with the next, as an empty axis is saved by its size.
    real, itemsize = Layout(operand.shape, operand.dtype, operand.strides), operand.dtype.itemsize
    gap = 0 if real.is_c_contiguous() or real.is_f_contiguous() else itemsize
    strides, extent = [0] * len(shape), itemsize + gap
    for axis in reversed(axis_order(operand.strides)):
        # NumPy ignores broadcast axes when it orders a result.
        strides[axis] = extent if operand.strides[axis] else 0
        extent = extent * (shape[axis] or 2) + gap
    return np.ndarray(shape, operand.dtype, bytearray(extent), 0, strides)


def _single_element(operand: Any) -> Any:
    if isinstance(operand, Handle):
        shape, dtype = operand._shape_now(), operand._dtype_now()
        return None if shape is None or dtype is None else np.zeros([1] * len(shape), dtype)
    if isinstance(operand, np.ndarray):
        return np.zeros([1] * operand.ndim, operand.dtype)
    return operand


def _scaled_up(sample: Array | np.generic, shape: tuple[int, ...]) -> Layout:
    if isinstance(sample, np.generic):
        return Layout((), sample.dtype, (), writeable=False, scalar=True)
    if 0 in shape:
        return Layout(shape, sample.dtype, (0,) * len(shape))  # as NumPy allocates them
    order = None if sample.flags.c_contiguous else axis_order(sample.strides)
    return Layout.dense(shape, sample.dtype, order)
