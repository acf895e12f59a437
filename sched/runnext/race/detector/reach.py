"""Finds the arrays and locks that a function can reach through arguments, closures and globals."""

import _thread
import concurrent.futures
import gc
import queue
import sys
import sysconfig
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runnext.core.lowlevel import OUR_PACKAGES, Dependency
from runnext.memory.layout import Array

MAX_OBJECTS = 2000

Named: TypeAlias = Iterable[tuple[str, Any]]

_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), range, slice})
_SYNCHRONISERS = (
    *(_thread.LockType, _thread.RLock, queue.Queue, queue.SimpleQueue),
    *(threading.Condition, threading.Semaphore, threading.Event, threading.Barrier),
)
_WRAPPERS: tuple[type, ...] = (
    *(set, frozenset, type({}.values()), type({}.items()), MappingProxyType, UserDict, UserList),
    *(ChainMap, staticmethod, classmethod, property, type(lru_cache(int))),
)
_CLOSED = frozenset({*sys.stdlib_module_names, "numpy", *OUR_PACKAGES, "_pytest"})
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Reachable(NamedTuple):
    arrays: list[tuple[str, Array]]  # each with the name it was found under, if any
    synchronisers: list[object]
    seen: dict[int, Any]


def reachable_from(roots: Named) -> Reachable:
    """Breadth first, and without running any of the user's code."""
    reach, frontier = Reachable([], [], {}), deque(roots)
    while frontier:
        name, item = frontier.popleft()
        kind = type(item)
        if kind in _ATOMS or id(item) in reach.seen or issubclass(kind, Dependency):
            continue
        reach.seen[id(item)] = item
        if issubclass(kind, np.ndarray):
            array = item if kind is np.ndarray else np.ndarray.view(item, np.ndarray)
            if is_plain_data(array):
                reach.arrays.append((name, array))
            if kind is not np.ndarray:
                frontier += _attributes(name, getattr(item, "__dict__", {}))  # such as a mask
        elif issubclass(kind, _SYNCHRONISERS):
            reach.synchronisers.append(item)
        elif (room := MAX_OBJECTS - len(reach.seen) - len(frontier)) > 0:
            parts = islice(_parts(name, item), MAX_OBJECTS)
            frontier += islice((part for part in parts if type(part[1]) not in _ATOMS), room)
    return reach


def is_plain_data(array: Array) -> bool:
    return bool(array.nbytes) and not array.dtype.hasobject


def is_held(synchroniser: Any) -> bool:
    if isinstance(synchroniser, threading.Semaphore):
        return not synchroniser._value
    lock = getattr(synchroniser, "_lock", synchroniser)  # a condition has one
    if isinstance(lock, _thread.LockType):
        return lock.locked()
    return isinstance(lock, _thread.RLock) and lock._is_owned()  # type: ignore[attr-defined]


def call_roots(fn: Any, args: Iterable[Any], kwargs: dict[str, Any] | None) -> Named:
    names = fn.__code__.co_varnames[: fn.__code__.co_argcount] if type(fn) is FunctionType else ()
    positional = zip(chain(names, iter(str, None)), args, strict=False)
    return [*positional, *(kwargs or {}).items(), ("", fn)]


def _parts(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    kind = type(item)
    for container in (list, tuple, deque):
        if issubclass(kind, container):
            for index, part in enumerate(_snapshot(container.__iter__(item))):
                yield name and f"{name}[{index}]", part
    if issubclass(kind, dict):
        for key, part in _snapshot(dict.items(item)):
            yield f"{name}[{key!r}]" if name and type(key) in (str, int) else "", part
    elif kind is FunctionType:
        yield from _function_parts(item)
    elif kind is MethodType:
        yield from (("self", item.__self__), ("", item.__func__))
    elif kind is partial:
        yield from call_roots(item.func, item.args, item.keywords)
    elif kind is type(len):  # a method written in C, such as `array.fill`
        yield "", item.__self__
    elif kind is memoryview:
        with suppress(ValueError, TypeError):  # released, or of a format that NumPy lacks
            yield name, np.asarray(item)
    elif issubclass(kind, _WRAPPERS):
        yield from (("", part) for part in gc.get_referents(item))
    elif kind is concurrent.futures.Future:
        yield "", item._condition
    elif issubclass(kind, type):
        if _is_open(item):
            yield from _attributes(item.__name__, vars(item))
    elif kind is SimpleNamespace or _is_open(kind):
        yield from _instance_parts(name, item)


def _function_parts(fn: FunctionType) -> Iterator[tuple[str, Any]]:
    code = fn.__code__
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not yet bound
            pass
    defaults = reversed(fn.__defaults__ or ())
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
    yield from (fn.__kwdefaults__ or {}).items()
    if code.co_filename.startswith(_LIBRARIES) or not _is_open(fn):
        return
    names = _names_in(code)
    for name in names:
        found = fn.__globals__.get(name)
        if type(found) is type(sys):  # as in `shared.table[0] = 1`
            if _is_users_module(found):
                yield from ((f"{name}.{each}", vars(found).get(each)) for each in names)
        elif found is not None:
            yield name, found


def _instance_parts(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    try:
        yield from _attributes(name, object.__getattribute__(item, "__dict__"))
    except AttributeError:
        pass
    for kind in filter(_is_open, type(item).__mro__):
        for attribute, member in _snapshot(vars(kind).items()):
            if type(member) is MemberDescriptorType:
                try:
                    yield name and f"{name}.{attribute}", member.__get__(item)
                except AttributeError:
                    pass
        if _is_users_module(sys.modules.get(kind.__module__)):
            yield "", kind


def _attributes(name: str, attributes: Any) -> Named:
    return [(name and f"{name}.{key}", value) for key, value in _snapshot(attributes.items())]


def _snapshot(items: Iterable[Any]) -> list[Any]:
    """A thread outside the run may change the container meanwhile, which cuts it short."""
    taken: list[Any] = []
    with suppress(RuntimeError):
        taken += islice(items, MAX_OBJECTS)
    return taken


def _is_open(definition: Any) -> bool:
    """Whether to look inside it. Python's, NumPy's, pytest's and our own objects are skipped."""
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    return package == "__main__" or package not in _CLOSED


def _is_users_module(module: object) -> bool:
    if module is None:
        return True
    file, name = vars(module).get("__file__"), vars(module).get("__name__", "")
    if name == "__main__":
        return True
    return bool(file) and not str(file).startswith(_LIBRARIES) and name.split(".")[0] not in _CLOSED


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = [_names_in(constant) for constant in code.co_consts if type(constant) is CodeType]
    return tuple(dict.fromkeys(chain(code.co_names, *inner)))
