"""The NumPy functions and array methods that tensors handle without waiting for a value.

A handler takes the tensor that NumPy dispatched on, and the call's own arguments. It returns
NOT_HANDLED to leave the call to the fallback.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from runnext import ops
from runnext.ops.manipulation import JOINS, STACKS
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.handlers import (
    contractions,
    creation,
    fft,
    indexing,
    linalg,
    manipulation,
    pointwise,
    statistics,
    views,
)
from runnext.tensor.handlers.binding import Handler, try_op
from runnext.tensor.impl import TensorImpl


def _reduce(op: ops.Op, tensor: TensorImpl, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return try_op(tensor._dispatcher, op, args[:1], args[1:], kwargs) if args else NOT_HANDLED


def _join(op: ops.Op, tensor: TensorImpl, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args or type(args[0]) not in (list, tuple) or not args[0]:
        return NOT_HANDLED
    if any(isinstance(x, int | float | complex | np.generic) for x in args[0]):
        return NOT_HANDLED  # each join has its own rule for a number's dtype
    return try_op(tensor._dispatcher, op, args[0], args[1:], kwargs)


def _on_first(handle: Callable[..., Any], most_args: int, *keywords: str) -> Handler:
    """A handler for calls whose first argument is the tensor.

    It takes at most `most_args` more by position, and only these `keywords`.
    """

    def handler(tensor: TensorImpl, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or args[0] is not tensor or len(args) > most_args + 1:
            return NOT_HANDLED
        return handle(*args, **kwargs) if kwargs.keys() <= set(keywords) else NOT_HANDLED

    return handler


def _view_like(
    apply: Callable[..., Any], fn: Callable[..., Any], most_args: int, *keywords: str
) -> Handler:
    """A handler that has `apply` work out a view, from what NumPy's `fn` does to a dummy."""

    def handle(tensor: TensorImpl, /, *args: Any, **kwargs: Any) -> Any:
        return apply(tensor, lambda dummy: fn(dummy, *args, **kwargs))

    return _on_first(handle, most_args, *keywords)


_MAX_RANK = 64  # NumPy's limit
_permuting = partial(_view_like, views.permuted)
_reshaping = partial(_view_like, views.reshaped)

METHODS: dict[str, Handler] = {
    **{name: partial(_reduce, op) for name, op in ops.REDUCTIONS.items()},
    "transpose": _permuting(np.ndarray.transpose, _MAX_RANK),
    "swapaxes": _permuting(np.ndarray.swapaxes, 2),
    "reshape": _reshaping(np.ndarray.reshape, _MAX_RANK),
    "squeeze": _reshaping(np.ndarray.squeeze, 1, "axis"),
    "ravel": _on_first(views.raveled, 0),
    "flatten": _on_first(partial(views.raveled, always_copy=True), 0),
    "copy": _on_first(lambda tensor, order="C": views.copied(tensor, order), 1, "order"),
    **indexing.METHODS,
    **pointwise.METHODS,
    **statistics.METHODS,
    **views.METHODS,
    **contractions.METHODS,
}

FUNCTIONS: dict[Callable[..., Any], Handler] = {
    **{getattr(np, name): METHODS[name] for name in (*ops.REDUCTIONS, "ravel")},
    **{getattr(np, name): partial(_join, op) for name, op in JOINS.items()},
    **{getattr(np, name): partial(_join, op) for name, op in STACKS.items()},
    np.amin: METHODS["min"],
    np.amax: METHODS["max"],
    np.transpose: _permuting(np.transpose, 1, "axes"),
    np.swapaxes: _permuting(np.swapaxes, 2, "axis1", "axis2"),
    np.moveaxis: _permuting(np.moveaxis, 2, "source", "destination"),
    np.matrix_transpose: _permuting(np.matrix_transpose, 0),
    np.reshape: _reshaping(np.reshape, 1, "shape"),
    np.squeeze: _reshaping(np.squeeze, 1, "axis"),
    np.expand_dims: _reshaping(np.expand_dims, 1, "axis"),
    np.copy: _on_first(lambda tensor: views.copied(tensor[...], "K"), 0),
    np.shape: _on_first(lambda tensor: tensor.shape, 0),
    np.ndim: _on_first(lambda tensor: tensor.ndim, 0),
    np.size: _on_first(lambda tensor: tensor.size, 0),
    **indexing.FUNCTIONS,
    **pointwise.FUNCTIONS,
    **statistics.FUNCTIONS,
    **views.FUNCTIONS,
    **manipulation.FUNCTIONS,
    **creation.FUNCTIONS,
    **contractions.FUNCTIONS,
    **linalg.FUNCTIONS,
    **fft.FUNCTIONS,
}
