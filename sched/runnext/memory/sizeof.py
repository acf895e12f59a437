"""About how much memory a result holds, found in bounded time and with none of the user's code."""

import gc
import mmap
import sys
from collections.abc import Container
from contextlib import suppress
from itertools import islice
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from runnext.core.lowlevel import Dependency
from runnext.memory.layout import Array

SIZEABLE = 4096  # bytes; a smaller result is not worth following
TINY_TYPES = frozenset({type(None), bool, int, float, complex, np.float64, np.float32, np.int64})

_FLAT_TYPES = frozenset({str, bytes, bytearray})
# These are shared with the rest of the program, and lead into it.
_NOT_DATA = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, FrameType, Dependency)
_base_of, _nbytes_of = (vars(np.ndarray)[name].__get__ for name in ("base", "nbytes"))
_MAX_OBJECTS = 300
_MANY_REFERENCES = 16  # to a part, which then belongs to the program, as a client or a logger does
_SAMPLE = 64  # of a longer container's items, which stand for the rest


def size_of(value: Any) -> int:
    if type(value) is np.ndarray and value.base is None and not value.dtype.hasobject:
        return value.nbytes
    arrays, rest = weigh(value)
    return rest + sum(size for _, size in arrays)


def weigh(value: Any, counted: Container[int] = ()) -> tuple[list[tuple[Array, int]], int]:
    """Its sizeable arrays, less those whose ids are `counted`, and the bytes of all else."""
    arrays, rest, seen = [], 0.0, set()
    frontier = [(value, 1.0)]  # each with how many items it stands for
    for item, weight in islice(frontier, _MAX_OBJECTS):
        kind = type(item)
        if kind in TINY_TYPES:
            rest += weight * sys.getsizeof(item)
        elif id(item) in seen or id(item) in counted or issubclass(kind, _NOT_DATA):
            continue
        elif item is value or issubclass(kind, np.ndarray) or not _is_common(item):
            seen.add(id(item))
            size, parts, count = _open(item, kind)
            if size >= SIZEABLE and weight == 1 and issubclass(kind, np.ndarray):
                arrays.append((item, size))
            else:
                rest += weight * size
            if parts and len(frontier) < _MAX_OBJECTS:
                share = weight * count / len(parts)
                frontier += [(part, share) for part in parts]
    return arrays, int(rest)


def _open(item: Any, kind: type) -> tuple[int, list[Any], int]:
    """Its own size, a sample of its parts, and how many parts it has."""
    if kind in _FLAT_TYPES:
        return sys.getsizeof(item), [], 0
    if issubclass(kind, np.ndarray):
        array = item if kind is np.ndarray else np.ndarray.view(item, np.ndarray)
        if array.dtype == object and array.size:
            return array.nbytes, list(array.flat[:: _stride(array.size)]), array.size
        return _own_bytes(array), [], 0
    if kind is list or kind is tuple:
        return sys.getsizeof(item), list(item[:: _stride(len(item))]), len(item)
    if kind is dict:
        with suppress(RuntimeError):  # another thread is changing it
            stride = _stride(len(item))
            return sys.getsizeof(item), list(islice(item.values(), 0, None, stride)), len(item)
    for base in kind.__mro__:  # the arrays of CuPy, PyTorch and Arrow, and `memoryview`
        if type(getter := vars(base).get("nbytes")) is GetSetDescriptorType:
            with suppress(Exception):
                return int(getter.__get__(item)), [], 0
    parts = gc.get_referents(item)
    is_sized_in_c = type(kind.__sizeof__) is MethodDescriptorType
    size = sys.getsizeof(item, 0) if is_sized_in_c else kind.__basicsize__
    return size, parts[:: _stride(len(parts))], len(parts)


def _is_common(part: object) -> bool:
    return sys.getrefcount(part) > _MANY_REFERENCES


def _stride(count: int) -> int:
    return -(-count // _SAMPLE) or 1


def _own_bytes(array: Array) -> int:
    """A broadcast holds only what it repeats, and the system can drop the pages of a file."""
    size = array.nbytes
    base: Any = array.base
    while issubclass(type(base), np.ndarray):
        size, base = min(size, _nbytes_of(base)), _base_of(base)
    return 0 if type(base) is mmap.mmap else size
