"""Binding a NumPy call's arguments to an op's operands and parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from runnext.ops.op import Op
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.impl import TensorImpl

if TYPE_CHECKING:
    from runnext.tensor.dispatch import Dispatcher

# Takes the tensor that NumPy dispatched on, and the arguments. Returns the result, or NOT_HANDLED.
Handler: TypeAlias = Callable[[TensorImpl, tuple[Any, ...], dict[str, Any]], Any]

_PYTHON_SCALARS = (float, int, bool, complex)
_PLAIN_ARRAYS = (np.ndarray, np.memmap)
_SIMPLE_PARAMS = (int, float, str, type, np.dtype, np.integer, np.bool_, type(None))


def is_numeric(dtype: np.dtype[Any] | None) -> bool:
    """Whether ops take this dtype. For others, such as strings, result dtypes depend on values.

    None stands for a dtype that is not known yet, and passes.
    """
    return dtype is None or dtype.kind in "fiubcmM"


def try_op(
    dispatcher: "Dispatcher",
    op: Op,
    operands: Sequence[Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Issue the op and return its result, or NOT_HANDLED if it does not cover this call.

    `args` and `kwargs` are the arguments after the operands.
    """
    inputs = list(map(as_operand, operands))
    for operand in inputs:
        if operand is NOT_HANDLED:
            return NOT_HANDLED
    if not args and not kwargs:
        return dispatcher.dispatch(BoundOp(op, inputs, {}))
    if kwargs and not args and len(kwargs) == 1 and op.broadcasts_to_out:  # the common `t += x`
        outs = kwargs.get("out")
        if type(outs) is tuple and len(outs) == 1 == op.outputs and outs[0] is inputs[0]:
            return dispatcher.dispatch(BoundOp(op, inputs, {}, outs))
    params = by_name(op.positional, args, kwargs or {})
    if params is None:
        return NOT_HANDLED
    out = params.pop("out", None)
    outs = () if out is None else out if type(out) is tuple else (out,)
    if (
        len(outs) not in (0, op.outputs)
        or not all(isinstance(x, TensorImpl | np.ndarray) and as_operand(x) is x for x in outs)
        or not params.keys() <= op.keywords
        or not all(map(_is_simple, params.values()))
        or (params.get("dtype") is not None and not is_numeric(np.dtype(params["dtype"])))
    ):
        return NOT_HANDLED
    bound = BoundOp(op, inputs, params, outs)
    if outs and not op.broadcasts_to_out and not _shapes_agree(bound):
        return NOT_HANDLED  # NumPy accepts a few such calls, and explains the rest
    return dispatcher.dispatch(bound)


def by_name(
    positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """All the arguments by name. None if there are too many or one is given twice."""
    params = dict(zip(positional, args, strict=False)) | dict(kwargs)
    return params if len(params) == len(args) + len(kwargs) else None


def as_operand(value: Any) -> Any:
    """A tensor, plain array or scalar that an op can take, or NOT_HANDLED."""
    if isinstance(value, TensorImpl):
        return value if is_numeric(value._dtype_now()) else NOT_HANDLED
    kind = type(value)
    if kind in _PYTHON_SCALARS:
        return value
    if kind in (list, tuple):
        value = np.array(value)
    elif kind in _PLAIN_ARRAYS:
        value = np.asarray(value)
    elif not isinstance(value, np.generic):
        return NOT_HANDLED  # subclasses and other libraries' arrays have rules of their own
    return value if is_numeric(value.dtype) else NOT_HANDLED


def _is_simple(value: Any) -> bool:
    """Whether a parameter cannot change between the call and the launch."""
    return _are_signed(value) if type(value) is tuple else isinstance(value, _SIMPLE_PARAMS)


def _are_signed(values: tuple[Any, ...]) -> bool:
    """Caches take `(True,)` and `(np.uint8(1),)` for `(1,)`, but NumPy may refuse them."""
    return all(
        _are_signed(x) if type(x) is tuple else type(x) is int or isinstance(x, np.signedinteger)
        for x in values
    )


def _shapes_agree(bound: BoundOp) -> bool:
    shapes = [getattr(operand, "shape", ()) for operand in bound.inputs]
    return bool(bound.op.shape(shapes, bound.params) == bound.outs[0].shape)
