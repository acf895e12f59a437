"""Ops on small, ready tensors, which go straight to NumPy with no record and no plan.

Each function does what `dispatch` would do by folding, or returns NO_ROW and has done nothing.
"""

from collections.abc import Callable
from functools import partial
from operator import getitem, setitem
from typing import Any

import numpy as np

from runnext.tensor import access, ops
from runnext.tensor.handle import UNSTORED, Handle
from runnext.tensor.products import SMALL_PRODUCT
from runnext.tensor.record import NO_ROW
from runnext_devices.cpu import HOST

_SMALL = 4096  # elements, which even a transcendental function gets through in the time for a fold
_HARDWARE_TYPES = frozenset("?fd" + np.typecodes["AllInteger"])
_SCALARS = frozenset({float, int, bool, *[np.dtype(code).type for code in _HARDWARE_TYPES]})
_INTEGERS = frozenset({int, np.intp})
_BASIC = frozenset({slice, int, type(None)})
_REDUCTION_KEYWORDS = frozenset({"axis", "keepdims"})
_UFUNCS = frozenset(
    x for x in vars(np).values() if isinstance(x, np.ufunc) and x.nout == 1 and not x.signature
)


def ready(tensor: Handle) -> Any:
    """Its value, if that is on the host and nothing is about to change or record it."""
    seen_in = tensor._seen_in
    if seen_in is UNSTORED:
        return tensor._seen
    storage = tensor._storage
    if storage.history.writes or storage.tapes:
        return None
    replica = storage.replicas.get(HOST)
    if replica is seen_in:
        return None if replica is None else tensor._seen
    layout = tensor._layout or storage.layout
    if (
        replica is None
        or replica.arrival is not None
        or layout is None
        or layout.dtype.char not in _HARDWARE_TYPES
        or tensor._device is not HOST
        or not tensor._dispatcher.folds_on_sight
    ):
        return None
    tensor._seen = value = access.value_in(tensor, replica.buffer)
    tensor._seen_in = replica
    return value


def binary(fn: Callable[[Any, Any], Any], tensor: Handle, other: Any, reflected: bool) -> Any:
    a = ready(tensor)
    if a is None or a.size > _SMALL or (b := _beside(tensor, a, other)) is None:
        return NO_ROW
    return tensor._dispatcher.fold(fn, b, a) if reflected else tensor._dispatcher.fold(fn, a, b)


def ufunc_call(ufunc: np.ufunc, tensor: Handle, inputs: tuple[Any, ...]) -> Any:
    if ufunc not in _UFUNCS:
        return NO_ROW
    if len(inputs) == 1:
        a = ready(tensor)
        return NO_ROW if a is None or a.size > _SMALL else tensor._dispatcher.fold(ufunc, a)
    reflected = inputs[0] is not tensor
    return binary(ufunc, tensor, inputs[0 if reflected else 1], reflected)


def in_place(op: ops.Op, tensor: Handle, other: Any) -> Any:
    a = ready(tensor)
    if type(a) is not np.ndarray or a.size > _SMALL:
        return NO_ROW
    # NumPy refuses an operand that would make the result larger than its target.
    b = ready(other) if type(other) is type(tensor) else _beside(tensor, a, other)
    if b is None or not _begin_write(tensor):
        return NO_ROW
    fn: Any = op.ufunc
    return tensor._dispatcher.fold_write(tensor, op, fn, a, b, a)


def matmul(tensor: Handle, other: Any) -> Any:
    a, b = ready(tensor), ready(other) if isinstance(other, Handle) else None
    if a is None or b is None or not a.ndim == b.ndim == 2 or max(a.size, b.size) > _SMALL:
        return NO_ROW
    if a.size * b.shape[1] > SMALL_PRODUCT or a.shape[0] * b.shape[1] > _SMALL:
        return NO_ROW
    is_blas = a.dtype.kind == b.dtype.kind == "f"
    return tensor._dispatcher.fold(np.matmul, a, b) if is_blas else NO_ROW


def reduction(name: str, tensor: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    a = ready(tensor)
    if type(a) is not np.ndarray or not 0 < a.size <= _SMALL or len(args) > 1:
        return NO_ROW
    if not kwargs:
        return tensor._dispatcher.fold(getattr(a, name), *args)
    if kwargs.keys() <= _REDUCTION_KEYWORDS:
        return tensor._dispatcher.fold(partial(getattr(a, name), **kwargs), *args)
    return NO_ROW


def get_item(tensor: Handle, key: Any) -> Any:
    if type(key) is not slice and (a := _holding_element(tensor, key)) is not None:
        return tensor._dispatcher.fold(getitem, a, key)
    if type(key) in _BASIC or (type(key) is tuple and _BASIC.issuperset(map(type, key))):
        a, layout = ready(tensor), tensor._layout
        if type(a) is np.ndarray and a.ndim and layout is not None and layout.writeable:
            view = a[key]
            if type(view) is np.ndarray and view.size:
                return tensor._fresh_view(view)
    return NO_ROW


def set_element(tensor: Handle, key: Any, value: Any) -> Any:
    a = _holding_element(tensor, key) if type(value) in _SCALARS else None
    if a is None or not _begin_write(tensor):
        return NO_ROW
    return tensor._dispatcher.fold_write(tensor, ops.ASSIGN, setitem, a, key, value)


def _holding_element(tensor: Handle, key: Any) -> Any:
    if type(key) in _INTEGERS:
        rank = 1
    elif type(key) is tuple and key and _INTEGERS.issuperset(map(type, key)):
        rank = len(key)
    else:
        return None
    a = ready(tensor)
    return a if a is not None and a.ndim == rank else None


def _beside(tensor: Handle, a: Any, other: Any) -> Any:
    """The value of a second operand with which the result is no larger than an operand."""
    kind = type(other)
    if kind in _SCALARS:
        return other
    if isinstance(other, Handle):
        b = ready(other)
        if b is None:
            return None
    elif kind is np.ndarray and other.dtype.char in _HARDWARE_TYPES and other.size <= _SMALL:
        b = other
    else:
        return None
    shape = b.shape
    if shape != a.shape and shape != a.shape[-1:] and a.size * b.size > _SMALL:
        return None
    if b is other:
        tensor._dispatcher.settle(b, to_write=False)
    return b


def _begin_write(tensor: Handle) -> bool:
    replica = tensor._seen_in
    if replica is UNSTORED:
        return True
    storage, layout = tensor._storage, tensor._layout
    if storage.history.reads or storage.claims or replica is None or layout is None:
        return False
    if not layout.writeable:
        return False
    storage.note_write(HOST, replica)
    return True
