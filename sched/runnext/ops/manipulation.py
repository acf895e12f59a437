"""Copies with the elements in new places: joins, `pad` and `roll`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from runnext.ops import moving_routines, shapes
from runnext.ops.builders import function_op, host_op
from runnext.ops.costs import ARITHMETIC_SECONDS, per_element, per_result
from runnext.ops.op import Op, ShapeRule
from runnext.ops.shapes import Params
from runnext.ops.spec import Shape


def _join_op(name: str, shape: ShapeRule) -> Op:
    def kernel(xp: Any, *arrays: Any, **params: Any) -> Any:
        return getattr(xp, name)(arrays, **params)

    cost = per_result(ARITHMETIC_SECONDS)
    op = function_op(name, shape, cost, kernel, "axis out", "dtype casting")
    return replace(op, routine=partial(moving_routines.join, name))


JOINS = {
    "concatenate": _join_op("concatenate", shapes.concatenate),
    "stack": _join_op("stack", shapes.stack),
}


def _pad_shape(inputs: Sequence[Shape], params: Params) -> Shape:
    shape, widths = inputs[0], np.asarray(params["pad_width"])
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type")
    if widths.min() < 0:
        raise ValueError("`pad_width` cannot be negative")
    if shape is None:
        return None
    for values in inputs[1:]:
        shapes.check_assignable(values, (len(shape), 2))
    added = np.broadcast_to(widths, (len(shape), 2)).sum(axis=1).tolist()
    return tuple(None if x is None else x + more for x, more in zip(shape, added, strict=True))


def pad(array: Any, *values: Any, **params: Any) -> Any:
    """The constants are an operand, as they may be a tensor."""
    return np.pad(array, **params, **({"constant_values": values[0]} if values else {}))


def _meta_pad(xp: Any, array: Any, *values: Any, pad_width: Any, **params: Any) -> Any:
    zeros = [np.zeros((), np.asarray(x).dtype) for x in values]
    return pad(array, *zeros, pad_width=np.minimum(pad_width, 1), **params)


PAD = host_op(pad, _pad_shape, per_element(2), "pad_width mode reflect_type", meta_kernel=_meta_pad)


def _stacked(least_rank: int) -> ShapeRule:
    def rule(inputs: Sequence[Shape], params: Params) -> Shape:
        raised = [None if x is None else (1,) * (least_rank - len(x)) + x for x in inputs]
        ranks = [len(shape) for shape in raised if shape is not None]
        side_by_side = least_rank == 1 and max(ranks[:1], default=1) > 1
        return shapes.concatenate(raised, {"axis": int(side_by_side)})

    return rule


def _stack_op(name: str, least_rank: int) -> Op:
    return replace(
        _join_op(name, _stacked(least_rank)),
        keywords=frozenset({"dtype", "casting"}),
        positional=(),
    )


STACKS = {"hstack": _stack_op("hstack", 1), "vstack": _stack_op("vstack", 2)}
ROLL = host_op(np.roll, shapes.unchanged, per_element(1), "shift axis")
