"""The dtypes and the memory order of an op's results, learnt from dummy operands.

The op's own kernel runs on tiny arrays with the operands' dtypes and order of axes. So the answer
is NumPy's by construction, and errors of type come from NumPy itself, at the call. An op that such
dummies would upset has a meta kernel, which runs in the kernel's place.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from runnext.memory.layout import Array, Layout, axis_order
from runnext.ops.dummies import dummy_of
from runnext.ops.float_errors import own_errstate
from runnext.ops.op import run_kernel
from runnext.ops.spec import Shape, TensorSpec, is_known
from runnext.ops.special_errors import special_errstate
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.impl import TensorImpl


def shape_of(operand: Any) -> Shape:
    return (
        operand._shape_now() if isinstance(operand, TensorImpl) else getattr(operand, "shape", ())
    )


def dtype_of(operand: Any) -> np.dtype[Any] | None:
    """None for a Python number too."""
    return (
        operand._dtype_now() if isinstance(operand, TensorImpl) else getattr(operand, "dtype", None)
    )


@own_errstate
def infer(bound: BoundOp, shape: Shape) -> list[Layout | TensorSpec]:
    """A layout for each new result, or a spec if that is all that can be known yet."""
    op, operands = bound.op, bound.operands
    layouts = [x._layout_now() if isinstance(x, TensorImpl) else x for x in operands]
    shapes: Sequence[Any] = [shape] * op.outputs
    if op.all_shapes is not None:
        shapes = op.all_shapes(list(map(shape_of, bound.inputs)), bound.params)
    has_layouts = not any(layout is None for layout in layouts)
    if has_layouts and all(map(is_known, shapes)):
        exact, dummies = not op.orders_by_size, list(map(dummy_of, layouts))
    else:
        exact, dummies = False, list(map(_single_element, operands))
        if any(dummy is None for dummy in dummies):
            return [] if bound.outs else list(map(TensorSpec, shapes))
    count = len(bound.inputs)
    if op.meta_kernel is not None:
        op = replace(op, kernel=op.meta_kernel)
    elif bound.outs and not op.broadcasts_to_out:  # a join's result outgrows a dummy
        small: Any = op.shape([np.shape(x) for x in dummies[:count]], bound.params)
        dummies[count:] = [np.zeros(small, out.dtype) for out in dummies[count:]]
    # `ddof` would exceed a dummy's size, and changes no dtype.
    params = {name: value for name, value in bound.params.items() if name != "ddof"}
    with np.errstate(all="ignore"), nullcontext() if op.in_numpy else special_errstate():
        samples = run_kernel(op, np, dummies[:count], params, dummies[count:])
    if not exact:
        return list(map(TensorSpec, shapes, [sample.dtype for sample in samples]))
    return list(map(_scaled_up, samples, shapes))


def _single_element(operand: Any) -> Any:
    if isinstance(operand, TensorImpl):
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
