"""Comparing values between runs without keeping them: equal values get equal fingerprints."""

import concurrent.futures
from collections.abc import Callable, Iterator, Mapping
from hashlib import blake2b
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from runnext.tensor.tensor import Tensor
from runnext_devices.registry import device_of

_MAX_DEPTH = 60
_ATOMS = (str, bytes, bool, type(None))


def fingerprint(value: Any, is_left_out: Callable[[Any], bool] | None = None) -> bytes:
    """Without `is_left_out`, it waits for the values of futures and tensors."""
    open_ids: set[int] = set()

    def is_skipped(item: Any) -> bool:
        return is_left_out is not None and (_is_pending(item) or is_left_out(item))

    def visit(item: Any) -> bytes:
        if type(item) in _ATOMS:
            parts = [repr(item).encode("utf-8", "surrogatepass")]
        elif type(item) in (int, float, complex):
            parts = [(hex(item) if type(item) is int else repr(item + 0)).encode()]
        elif id(item) in open_ids or len(open_ids) > _MAX_DEPTH or is_skipped(item):
            parts = []
        else:
            open_ids.add(id(item))
            parts = [type(item).__name__.encode(), *_parts(item, visit)]
            open_ids.remove(id(item))
        return blake2b(b"\0".join(parts), digest_size=16).digest()

    return visit(value)


def _is_pending(item: Any) -> bool:
    return isinstance(item, Tensor | concurrent.futures.Future) or device_of(item) is not None


def _parts(item: Any, visit: Callable[[Any], bytes]) -> list[bytes]:
    if isinstance(item, concurrent.futures.Future):
        return [] if item.cancelled() else [visit(item.result())]
    if isinstance(item, Tensor):
        return [visit(np.array(item))]
    if device_of(item) is not None:
        return [visit(item.get())]
    if isinstance(item, np.ma.MaskedArray):
        return [visit(item.tolist())]
    if isinstance(item, np.ndarray | np.generic):
        return [repr((item.shape, item.dtype)).encode(), _elements(np.asarray(item), visit)]
    if isinstance(item, Mapping):
        return sorted(visit(key) + visit(value) for key, value in item.items())
    if isinstance(item, set | frozenset):
        return sorted(map(visit, item))
    if isinstance(item, list | tuple):
        return list(map(visit, item))
    if isinstance(item, BaseException):
        return [visit(item.args)]
    if isinstance(item, type | FunctionType | ModuleType):
        return [visit(item.__name__)]
    if type(item).__module__.partition(".")[0] in ("runnext", "runnext_devices"):
        return []
    try:
        state = item.__reduce_ex__(4)
    except Exception:
        return []  # what cannot be pickled is compared by its type
    return [visit(list(part) if isinstance(part, Iterator) else part) for part in state]


def _elements(array: Any, visit: Callable[[Any], bytes]) -> bytes:
    """Padding holds anything, and a NaN's sign means nothing."""
    if array.dtype.names:
        return b"".join([visit(array[name]) for name in array.dtype.names])
    if array.dtype.hasobject:
        return visit(array.tolist())
    if array.dtype.char in "gG":
        return visit([str(x) for x in array.flat])
    if array.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            array = np.where(np.isnan(array), np.nan, array + 0)
    return blake2b(array.tobytes()).digest()
