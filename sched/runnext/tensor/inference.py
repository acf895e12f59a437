"""An op's result dtypes and memory order, learnt by running its kernel on miniatures.

A miniature has its operand's dtype, rank and order of strides, and at most two
elements along each axis. So errors of type come from NumPy itself, at the call.
"""

from typing import Any

import numpy as np

from runnext.memory.layout import Array, Layout, axis_order
from runnext.tensor.handle import Handle
from runnext.tensor.record import OpRecord, run_kernel
from runnext.tensor.spec import Shape, TensorSpec


def infer(record: OpRecord, shape: Shape) -> list[Layout | TensorSpec]:
    """A layout for each new result, or a spec if an input's layout is not known yet."""
    operands = record.operands
    layouts = [x._layout_now() if isinstance(x, Handle) else x for x in operands]
    exact = not any(layout is None for layout in layouts)
    if exact and shape is not None and None not in shape:
        miniatures = [_miniature(layout) for layout in layouts]
    else:
        exact = False
        miniatures = [_single_element(x) for x in operands]
        if any(miniature is None for miniature in miniatures):
            return [] if record.outs else [TensorSpec(shape)] * record.op.outputs
    count = len(record.inputs)
    if record.outs and not record.op.broadcasts_to_out:  # a join's result outgrows a miniature
        small: Any = record.op.shape([np.shape(x) for x in miniatures[:count]], record.params)
        miniatures[count:] = [np.zeros(small, out.dtype) for out in miniatures[count:]]
    # `ddof` would exceed a miniature's size, and changes no dtype.
    params = {name: value for name, value in record.params.items() if name != "ddof"}
    with np.errstate(all="ignore"):
        samples = run_kernel(record.op, np, miniatures[:count], params, miniatures[count:])
    if not exact:
        return [TensorSpec(shape, sample.dtype) for sample in samples]
    return [_scaled_up(sample, shape) for sample in samples]  # type: ignore[arg-type]


def _miniature(operand: Any) -> Any:
    if not isinstance(operand, Layout | np.ndarray):
        return operand
    shape = [min(size, 2) for size in operand.shape]
    if len(shape) < 2:
        miniature = np.zeros(shape, operand.dtype)
        return miniature[()] if getattr(operand, "scalar", False) else miniature
    roomy = tuple(size or 2 for size in shape)  # so that an empty axis ties with no other
    dense = Layout.dense(roomy, operand.dtype, axis_order(operand.strides))
    # NumPy ignores broadcast axes when it orders a result.
    strides = [
        ours if theirs else 0 for ours, theirs in zip(dense.strides, operand.strides, strict=True)
    ]
    return np.ndarray(shape, operand.dtype, bytearray(dense.nbytes), 0, strides)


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
