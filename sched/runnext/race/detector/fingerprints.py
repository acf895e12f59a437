"""Comparing values between runs without keeping them: equal values get equal fingerprints."""

import concurrent.futures
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from hashlib import blake2b
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from runnext.core.lowlevel import OUR_PACKAGES, Future
from runnext.tensor.tensor import Tensor
from runnext_devices.registry import device_of

_MAX_DEPTH = 100
_ATOMS = (str, bool, type(None))


def fingerprint(value: Any, is_left_out: Callable[[Any], bool] | None = None) -> bytes:
    """Without `is_left_out`, it waits for the values of tensors."""
    known: dict[int, tuple[Any, bytes]] = {}  # each entry keeps its id taken

    def visit(item: Any, depth: int) -> bytes:
        kind = type(item)
        if kind in _ATOMS:
            return _hash(repr(item).encode("utf-8", "surrogatepass"))
        if kind in (int, float, complex):
            return _hash((hex(item) if kind is int else repr(item + 0)).encode())
        if kind is bytes:
            return _hash(b"b", item)
        if id(item) in known or depth > _MAX_DEPTH:
            return known.get(id(item), (item, b""))[1]
        known[id(item)] = item, b""  # which is what a cycle sees
        if kind is Tensor and is_left_out is None:
            parts, is_ordered = [np.array(item)], True
        else:
            parts, is_ordered = _parts_if_any(item, is_left_out)
        marks = [visit(part, depth + 1) for part in parts]
        mark = _hash(kind.__name__.encode(), *(marks if is_ordered else sorted(marks)))
        known[id(item)] = item, mark
        return mark

    return visit(value, 0)


def outcome_of(future: concurrent.futures.Future[Any]) -> Any:
    """Its value or its error, which does not count as read."""
    is_done = future._done if isinstance(future, Future) else future.done()
    if not is_done or future.cancelled():
        return None
    error = future._exception if isinstance(future, Future) else future.exception()
    return future.result() if error is None else error


def _hash(*parts: bytes) -> bytes:
    return blake2b(b"\0".join(parts), digest_size=16).digest()


def _parts_if_any(item: Any, is_left_out: Callable[[Any], bool] | None) -> tuple[list[Any], bool]:
    """What cannot be taken apart, such as a lock or a closed file, is compared by its type."""
    try:
        is_pending = isinstance(item, concurrent.futures.Future) or device_of(item) is not None
        if is_left_out is not None and (is_pending or is_left_out(item)):
            return [], True
        if isinstance(item, Mapping):
            return list(item.items()), isinstance(item, OrderedDict)
        return _parts(item), not isinstance(item, set | frozenset)
    except Exception:
        return [], True


def _parts(item: Any) -> list[Any]:
    if isinstance(item, concurrent.futures.Future):
        return [outcome_of(item)]
    if device_of(item) is not None:
        return [item.get()]
    if isinstance(item, np.ma.MaskedArray):
        return [item.tolist()]
    if isinstance(item, np.ndarray | np.generic):
        return [repr((item.shape, item.dtype)), _elements(np.asarray(item))]
    if isinstance(item, list | tuple | set | frozenset):
        return list(item)
    if isinstance(item, BaseException):
        return [item.args]
    if isinstance(item, type | FunctionType | ModuleType):
        return [item.__name__]
    if type(item).__module__.partition(".")[0] in OUR_PACKAGES:
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in item.__reduce_ex__(4)]


def _elements(array: Any) -> Any:
    """Padding holds anything, and a NaN's sign means nothing."""
    if array.dtype.names:
        return [_elements(array[name]) for name in array.dtype.names]
    if array.dtype.hasobject:
        return array.tolist()
    if array.dtype.char in "gG":
        return [str(x) for x in array.flat]
    if array.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            array = np.where(np.isnan(array), np.nan, array + 0)
    return _hash(array.tobytes())
