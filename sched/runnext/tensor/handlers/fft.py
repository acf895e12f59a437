"""Calls of `np.fft`."""

from functools import partial
from typing import Any

import numpy as np

from runnext.ops.fft import SHIFTS, TRANSFORMS, Transform
from runnext.ops.spec import Shape
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers.helpers import Functions, as_tuples, handler, handler_of, issue
from runnext.tensor.impl import TensorImpl


def _transform(transform: Transform, tensor: TensorImpl, given: dict[str, Any]) -> Any:
    if given.pop("a") is not tensor:
        return NOT_HANDLED
    if not transform.is_single:
        given = {name: as_tuples(value) for name, value in given.items()}
        if not _is_usual(
            tensor._shape_now(), given.get("s"), given.get("axes", transform.usual_axes)
        ):
            return NOT_HANDLED
    return issue(tensor, transform.op, [tensor], given)


def _is_usual(shape: Shape, counts: Any, axes: Any) -> bool:
    """Whether the op covers these `s` and `axes`.

    With no axes NumPy returns the operand itself, and other odd forms vary between its versions.
    """
    if not shape or axes is None:
        return bool(shape) and counts is None
    if not _are_integers(axes) or len({axis % len(shape) for axis in axes}) < len(axes):
        return False
    return counts is None or (_are_integers(counts) and -1 not in counts)


def _are_integers(values: Any) -> bool:
    return type(values) is tuple and {isinstance(x, int | np.integer) for x in values} == {True}


FUNCTIONS: Functions = {
    **{x.fn: handler(f"a | {x.params}", partial(_transform, x)) for x in TRANSFORMS.values()},
    **{fn: handler_of(op, "x", "axes") for fn, op in SHIFTS.items()},
}
