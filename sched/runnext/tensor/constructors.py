"""Making tensors from arrays and from futures."""

import concurrent.futures
import weakref
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from runnext.core.costs import Cost
from runnext.core.future import Future
from runnext.core.submitter import adopt
from runnext.memory.layout import Array, Layout
from runnext.memory.plain import borrow
from runnext.tensor import access, transfers
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.handle import Handle
from runnext.tensor.spec import TensorSpec, check_against
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST

# A subclass that overrides one of these means more than its elements.
_MEANINGFUL = ("__array_ufunc__", "__array_function__", "__array_wrap__", "__getitem__", "__mul__")
_UNKNOWN_SECONDS = 1e-3

# Two borrowers of one future must be ordered before its array has an address to be found by.
_borrowed: weakref.WeakKeyDictionary[concurrent.futures.Future[Any], Tensor] = (
    weakref.WeakKeyDictionary()
)


def make_tensor(
    dispatcher: Dispatcher,
    source: Any,
    dtype: DTypeLike | None,
    copy: bool,
    spec: TensorSpec | None,
) -> Tensor:
    if spec is not None and not isinstance(spec, TensorSpec):
        raise TypeError(f"spec must be a TensorSpec, not {type(spec).__name__}")
    target = None if dtype is None else np.dtype(dtype)
    _check_dtype(target)
    tensor: Tensor
    if isinstance(source, concurrent.futures.Future):
        return _from_future(dispatcher, source, target, copy, spec or TensorSpec())
    if not isinstance(source, Tensor):
        array = _as_array(source, target, copy)
        tensor = dispatcher.own(array) if copy else dispatcher.borrow(array)
    elif copy:
        fresh = source.copy("K") if target is None else source.astype(target)
        tensor = Tensor(dispatcher, fresh._storage, fresh._device, fresh._layout or fresh._expected)
    elif target is None or target == source.dtype:
        tensor = source
    else:
        raise ValueError(f"cannot borrow a {source.dtype} tensor as {target}; use copy=True")
    if spec is not None:
        check_against(spec, tensor.shape, tensor.dtype)
    return tensor


def from_fresh(dispatcher: Dispatcher, array: Array) -> Tensor:
    _check_dtype(array.dtype)
    tensor: Tensor = dispatcher.own(array)
    return tensor


def _from_future(
    dispatcher: Dispatcher,
    future: concurrent.futures.Future[Any],
    dtype: np.dtype[Any] | None,
    copy: bool,
    spec: TensorSpec,
) -> Tensor:
    if dtype is not None and spec.dtype is not None and dtype != spec.dtype:
        raise ValueError(f"dtype={dtype} contradicts the spec {spec}")
    if not copy and (earlier := _borrowed.get(future)) is not None:
        return make_tensor(
            dispatcher, earlier, dtype, False, None if spec == TensorSpec() else spec
        )
    spec = TensorSpec(spec.shape, spec.dtype if dtype is None else dtype)
    _check_dtype(spec.dtype)
    shape: Any = spec.shape
    known: Layout | TensorSpec = spec
    if copy and shape is not None and None not in shape and spec.dtype is not None:
        known = Layout.dense(shape, spec.dtype)
    tensor: Tensor = dispatcher.pending(known, HOST)
    source = adopt(future)
    fill = partial(_fill, tensor, tensor._storage.replicas[HOST], source, dtype, copy, spec)
    if copy and source.done():  # the caller may hold the array already, and change it next
        try:
            fill()
            return tensor
        except Exception:
            pass  # the task fails alike, and the error comes at the read as it always does
    cost = Cost(_UNKNOWN_SECONDS)
    work = transfers.prepare(dispatcher.scheduler, "tensor", fill, HOST, cost, [source])
    # Recorded first, as a borrowed storage may change histories once the task has run.
    tensor._storage.history.add_write(work)
    transfers.submit(dispatcher.scheduler, work)
    if not copy:
        _borrowed[future] = tensor
    return tensor


def _fill(
    tensor: Handle,
    replica: Any,
    source: Future[Any],
    dtype: np.dtype[Any] | None,
    copy: bool,
    spec: TensorSpec,
) -> None:
    array = _as_array(source.result(), dtype, copy, "K" if tensor._layout is None else "C")
    check_against(spec, array.shape, array.dtype)
    if not copy:
        if spec.dtype is not None and array.dtype != spec.dtype:
            raise ValueError(f"cannot borrow a {array.dtype} array as {spec.dtype}; use copy=True")
        borrow(array, tensor._storage)
        return
    replica.buffer = array = np.asarray(array, spec.dtype)
    tensor._storage.layout = tensor._layout or Layout.of(array)


def _as_array(source: Any, dtype: np.dtype[Any] | None, copy: bool, order: Any = "K") -> Array:
    kind = type(source)
    if isinstance(source, np.ndarray):
        if kind not in (np.memmap, np.recarray) and any(
            getattr(kind, name) is not getattr(np.ndarray, name) for name in _MEANINGFUL
        ):
            raise TypeError(
                f"a tensor would lose what makes a {kind.__name__} more than its elements; "
                "pass np.asarray(x) if the elements are all you need"
            )
        if copy:
            access.settle_plain(source, to_write=False)
    try:
        array: Array = np.array(source, dtype, copy=copy, order=order)
    except ValueError as error:
        if copy:
            raise
        as_type = "" if dtype is None else f" as {dtype}"
        raise ValueError(f"cannot borrow this {kind.__name__}{as_type}; use copy=True") from error
    _check_dtype(array.dtype, f" (made from a {kind.__name__})")
    return array


def _check_dtype(dtype: np.dtype[Any] | None, origin: str = "") -> None:
    if dtype is not None and dtype.hasobject:
        raise TypeError(f"a tensor holds plain data, not references; got dtype {dtype}{origin}")
