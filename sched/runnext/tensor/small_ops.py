"""The fast path for ops on small tensors that have their values: a direct call of NumPy.

It builds no `BoundOp` and looks up no `OpMeta`. Each function either does what the dispatcher would
do inline, or does nothing and returns NOT_HANDLED.
"""

from collections.abc import Callable
from functools import partial
from operator import getitem, setitem
from typing import Any

import numpy as np

from runnext import ops
from runnext.ops.products import SMALL_PRODUCT
from runnext.tensor import access
from runnext.tensor.bound_op import NOT_HANDLED
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.impl import LAZY_STORAGE, OpenGraph, TensorImpl
from runnext_devices.cpu import HOST

_SMALL = 4096  # elements, which even a transcendental function gets through in `INLINE_SECONDS`
_TINY = 1024  # elements; up to this many, joining a graph never pays
_HARDWARE_TYPES = frozenset("?fd" + np.typecodes["AllInteger"])
_SCALARS = frozenset({float, int, bool, *[np.dtype(code).type for code in _HARDWARE_TYPES]})
_INTEGERS = frozenset({int, np.intp})
_BASIC = frozenset({slice, int, type(None)})
_REDUCTION_KEYWORDS = frozenset({"axis", "keepdims"})
_UFUNCS = frozenset(
    x for x in vars(np).values() if isinstance(x, np.ufunc) and x.nout == 1 and not x.signature
)
_SECONDS_EACH = {x: op.cost((), ()) for x in _UFUNCS if (op := ops.ufunc_op(x))} | {
    fn: op.cost((), ()) for fn, op in ops.OPERATORS.items()
}


def ready(tensor: TensorImpl) -> Any:
    """Its value, if that is on the host and nothing is about to change or record it."""
    if RECORDINGS and recording_here():
        return None
    cached_in = tensor._cached_in
    if cached_in is LAZY_STORAGE:
        return tensor._cached
    if isinstance(cached_in, OpenGraph):
        return None
    storage = tensor._storage
    if storage.history.writes or storage.tapes:
        return None
    replica = storage.replicas.get(HOST)
    if replica is cached_in:
        return None if replica is None else tensor._cached
    layout = tensor._layout or storage.layout
    if (
        replica is None
        or replica.arrival is not None
        or layout is None
        or layout.dtype.char not in _HARDWARE_TYPES
        or tensor._device is not HOST
        or not tensor._dispatcher.has_small_op_path
    ):
        return None
    tensor._cached = value = access.value_in(tensor, replica.buffer)
    tensor._cached_in = replica
    return value


def binary(fn: Callable[[Any, Any], Any], tensor: TensorImpl, other: Any, reflected: bool) -> Any:
    a = ready(tensor)
    if a is None or (a.size > _TINY and _is_for_a_graph(fn, tensor, a.size)):
        return NOT_HANDLED
    if (b := _beside(tensor, a, other)) is None:
        return NOT_HANDLED
    return (
        tensor._dispatcher.run_inline(fn, b, a)
        if reflected
        else tensor._dispatcher.run_inline(fn, a, b)
    )


def ufunc_call(ufunc: np.ufunc, tensor: TensorImpl, inputs: tuple[Any, ...]) -> Any:
    if ufunc not in _UFUNCS:
        return NOT_HANDLED
    if len(inputs) == 1:
        a = ready(tensor)
        if a is None or (a.size > _TINY and _is_for_a_graph(ufunc, tensor, a.size)):
            return NOT_HANDLED
        return tensor._dispatcher.run_inline(ufunc, a)
    reflected = inputs[0] is not tensor
    return binary(ufunc, tensor, inputs[0 if reflected else 1], reflected)


def in_place(op: ops.Op, tensor: TensorImpl, other: Any) -> Any:
    a = ready(tensor)
    if type(a) is not np.ndarray or a.size > _SMALL:
        return NOT_HANDLED
    # NumPy refuses an operand that would make the result larger than its target.
    b = ready(other) if type(other) is type(tensor) else _beside(tensor, a, other)
    if b is None or not _begin_write(tensor):
        return NOT_HANDLED
    fn: Any = op.ufunc
    return tensor._dispatcher.write_inline(tensor, op, fn, a, b, a)


def matmul(tensor: TensorImpl, other: Any) -> Any:
    a, b = ready(tensor), ready(other) if isinstance(other, TensorImpl) else None
    if a is None or b is None or not a.ndim == b.ndim == 2 or max(a.size, b.size) > _SMALL:
        return NOT_HANDLED
    if a.size * b.shape[1] > SMALL_PRODUCT or a.shape[0] * b.shape[1] > _SMALL:
        return NOT_HANDLED
    is_blas = a.dtype.kind == b.dtype.kind == "f"
    return tensor._dispatcher.run_inline(np.matmul, a, b) if is_blas else NOT_HANDLED


def reduction(name: str, tensor: TensorImpl, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    a = ready(tensor)
    if type(a) is not np.ndarray or not 0 < a.size <= _SMALL or len(args) > 1:
        return NOT_HANDLED
    if not kwargs:
        return tensor._dispatcher.run_inline(getattr(a, name), *args)
    if kwargs.keys() <= _REDUCTION_KEYWORDS:
        return tensor._dispatcher.run_inline(partial(getattr(a, name), **kwargs), *args)
    return NOT_HANDLED


def get_item(tensor: TensorImpl, key: Any) -> Any:
    if type(key) is not slice and (a := _holding_element(tensor, key)) is not None:
        return tensor._dispatcher.run_inline(getitem, a, key)
    if type(key) in _BASIC or (type(key) is tuple and _BASIC.issuperset(map(type, key))):
        a, layout = ready(tensor), tensor._layout
        if type(a) is np.ndarray and a.ndim and layout is not None and layout.writeable:
            view = a[key]
            if type(view) is np.ndarray and view.size:
                return tensor._fresh_view(view)
    return NOT_HANDLED


def set_element(tensor: TensorImpl, key: Any, value: Any) -> Any:
    a = _holding_element(tensor, key) if type(value) in _SCALARS else None
    if a is None or not _begin_write(tensor):
        return NOT_HANDLED
    return tensor._dispatcher.write_inline(tensor, ops.ASSIGN, setitem, a, key, value)


def _is_for_a_graph(fn: Any, tensor: TensorImpl, size: int) -> bool:
    """Whether the op is large enough, or one of enough ops in a row, for `dispatch` to decide."""
    recorder = tensor._dispatcher.recorder
    return size > _SMALL or (
        recorder is not None and recorder.would_pay(size * _SECONDS_EACH.get(fn, 0.0))
    )


def _holding_element(tensor: TensorImpl, key: Any) -> Any:
    """The tensor's value, if it is `ready` and `key` picks a single element of it."""
    if type(key) in _INTEGERS:
        rank = 1
    elif type(key) is tuple and key and _INTEGERS.issuperset(map(type, key)):
        rank = len(key)
    else:
        return None
    a = ready(tensor)
    return a if a is not None and a.ndim == rank else None


def _beside(tensor: TensorImpl, a: Any, other: Any) -> Any:
    """The value of a second operand with which the result is no larger than an operand."""
    kind = type(other)
    if kind in _SCALARS:
        return other
    if isinstance(other, TensorImpl):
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
        tensor._dispatcher.synchronize(b, to_write=False)
    return b


def _begin_write(tensor: TensorImpl) -> bool:
    """Count a write to a `ready` tensor.

    Returns False if the write has to go through `dispatch`.
    """
    replica = tensor._cached_in
    if replica is LAZY_STORAGE:
        return True
    storage, layout = tensor._storage, tensor._layout
    if storage.history.reads or storage.exports or replica is None or layout is None:
        return False
    if not layout.writeable:
        return False
    storage.note_write(HOST, replica)
    return True
