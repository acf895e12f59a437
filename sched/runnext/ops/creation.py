"""The ops of `zeros_like`, `ones_like`, `empty_like` and `full_like`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runnext.ops import shapes
from runnext.ops.builders import host_op
from runnext.ops.costs import per_element
from runnext.ops.op import Dims, Op
from runnext.ops.shapes import Params
from runnext.ops.spec import Shape


def _shape(inputs: Sequence[Shape], params: Params) -> Shape:
    shape: Shape = params["shape"] if "shape" in params else inputs[0]
    shapes.check_assignable(inputs[-1], shape)
    return shape


def _allocate(xp: Any, value: Any, shape: Dims, dtype: Any, axes: Dims) -> Any:
    """An empty array whose axes lie in memory in the order `axes`, outermost first."""
    block = xp.empty(tuple(shape[axis] for axis in axes), dtype)
    back = tuple(map(axes.index, range(len(axes))))
    return block if back == tuple(range(len(axes))) else block.transpose(back)


def _fill(xp: Any, value: Any, **form: Any) -> Any:
    array = _allocate(xp, value, **form)
    array[...] = value
    return array


def _meta_fill(xp: Any, value: Any, shape: Dims, **form: Any) -> Any:
    return _fill(xp, np.zeros((), value.dtype), shape=tuple(min(x, 2) for x in shape), **form)


def creation_ops(fn: Callable[..., Any]) -> tuple[Op, Op]:
    """Two ops: one that is given the result's layout, and one that takes an array to imitate."""
    is_empty = fn is np.empty_like
    cost = per_element(0 if is_empty else 0.5)
    alone = Op(fn.__name__, _shape, cost, _allocate if is_empty else _fill, meta_kernel=_meta_fill)
    return alone, host_op(fn, _shape, cost, "dtype order")
