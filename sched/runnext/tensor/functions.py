"""The NumPy functions and array methods that tensors handle without waiting for a value.

A handler takes the tensor that NumPy asked, and the call's own arguments. It
returns NO_ROW to leave the call to the opaque fallback.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from runnext.tensor import arranging, ops
from runnext.tensor.calls import Handler, try_row
from runnext.tensor.handle import Handle
from runnext.tensor.record import NO_ROW
from runnext.tensor.rows import (
    blanks,
    contractions,
    fft,
    indexing,
    linalg,
    moving,
    pointwise,
    statistics,
    viewing,
)


def _reduce(op: ops.Op, tensor: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return try_row(tensor._dispatcher, op, args[:1], args[1:], kwargs) if args else NO_ROW


def _join(op: ops.Op, tensor: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args or type(args[0]) not in (list, tuple) or not args[0]:
        return NO_ROW
    if any(isinstance(x, int | float | complex | np.generic) for x in args[0]):
        return NO_ROW  # each join has its own rule for a number's dtype
    return try_row(tensor._dispatcher, op, args[0], args[1:], kwargs)


def _on_first(handle: Callable[..., Any], most_args: int, *keywords: str) -> Handler:
    """Handles calls whose first argument is the tensor, and whose others are among those named."""

    def handler(tensor: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or args[0] is not tensor or len(args) > most_args + 1:
            return NO_ROW
        return handle(*args, **kwargs) if kwargs.keys() <= set(keywords) else NO_ROW

    return handler


def _through(
    apply: Callable[..., Any], fn: Callable[..., Any], most_args: int, *keywords: str
) -> Handler:
    def handle(tensor: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return apply(tensor, lambda stand_in: fn(stand_in, *args, **kwargs))

    return _on_first(handle, most_args, *keywords)


_ANY = 64  # NumPy's largest rank
_permuting = partial(_through, arranging.permuted)
_reshaping = partial(_through, arranging.reshaped)

METHODS: dict[str, Handler] = {
    **{name: partial(_reduce, op) for name, op in ops.REDUCTIONS.items()},
    "transpose": _permuting(np.ndarray.transpose, _ANY),
    "swapaxes": _permuting(np.ndarray.swapaxes, 2),
    "reshape": _reshaping(np.ndarray.reshape, _ANY),
    "squeeze": _reshaping(np.ndarray.squeeze, 1, "axis"),
    "ravel": _on_first(arranging.raveled, 0),
    "flatten": _on_first(partial(arranging.raveled, always_copy=True), 0),
    "copy": _on_first(lambda tensor, order="C": arranging.copied(tensor, order), 1, "order"),
    **indexing.METHODS,
    **pointwise.METHODS,
    **statistics.METHODS,
    **viewing.METHODS,
    **contractions.METHODS,
}

FUNCTIONS: dict[Callable[..., Any], Handler] = {
    **{getattr(np, name): METHODS[name] for name in (*ops.REDUCTIONS, "ravel")},
    **{getattr(np, name): partial(_join, op) for name, op in ops.JOINS.items()},
    **{getattr(np, name): partial(_join, op) for name, op in moving.STACKS.items()},
    np.amin: METHODS["min"],
    np.amax: METHODS["max"],
    np.transpose: _permuting(np.transpose, 1, "axes"),
    np.swapaxes: _permuting(np.swapaxes, 2, "axis1", "axis2"),
    np.moveaxis: _permuting(np.moveaxis, 2, "source", "destination"),
    np.matrix_transpose: _permuting(np.matrix_transpose, 0),
    np.reshape: _reshaping(np.reshape, 1, "shape"),
    np.squeeze: _reshaping(np.squeeze, 1, "axis"),
    np.expand_dims: _reshaping(np.expand_dims, 1, "axis"),
    np.copy: _on_first(lambda tensor: arranging.copied(tensor[...], "K"), 0),
    np.shape: _on_first(lambda tensor: tensor.shape, 0),
    np.ndim: _on_first(lambda tensor: tensor.ndim, 0),
    np.size: _on_first(lambda tensor: tensor.size, 0),
    **indexing.FUNCTIONS,
    **pointwise.FUNCTIONS,
    **statistics.FUNCTIONS,
    **viewing.FUNCTIONS,
    **moving.FUNCTIONS,
    **blanks.FUNCTIONS,
    **contractions.FUNCTIONS,
    **linalg.FUNCTIONS,
    **fft.FUNCTIONS,
}
