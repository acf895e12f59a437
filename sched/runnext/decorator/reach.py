"""What a function can get at besides its arguments: a look at its code, and at what that names.

Deferred ops would be out of order with a plain array over the same memory, and a few things
work on a real array alone. This finds both, within bounds, without running any of the user's code.
"""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from runnext.decorator.authors import Authors
from runnext.decorator.names import NEEDY_FUNCTIONS, NEEDY_PACKAGES, names_in
from runnext.memory.layout import Array

_MAX_OBJECTS = 2000
_MAX_ITEMS = 200  # of one container
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), np.ufunc})
_MAKERS = frozenset({"__new__", "__init__", "__post_init__"})
_CACHED = type(lru_cache(print))


class Reach:
    def __init__(self, authors: Authors, roots: Iterable[Any]) -> None:
        self.arrays: list[Array] = []
        self.obstacle: str | None = None  # what its code uses that needs a real array
        self.holders: list[Any] = []  # in which it could leave a tensor behind
        self.globals: list[tuple[dict[str, Any], frozenset[str]]] = []  # likewise
        self._authors = authors
        self._seen: dict[int, Any] = {}
        self._attributes = {"__call__"}
        self._special_methods: set[Any] = set()  # which Python calls unnamed
        self._namespaces: list[tuple[Any, Any]] = []  # and the instance that each serves
        queue = deque(roots)
        while queue and len(self._seen) < _MAX_OBJECTS:
            self._visit(queue.popleft(), queue)
            if not queue:  # code found since an object was visited may name more of it
                queue += [x for x in self._named_attributes() if self._is_new(x)]

    def _is_new(self, value: Any) -> bool:
        return type(value) not in _ATOMS and id(value) not in self._seen

    def _visit(self, value: Any, queue: deque[Any]) -> None:
        if self._is_new(value):
            self._seen[id(value)] = value
            queue += self._children(value, type(value))

    def _children(self, value: Any, kind: type) -> Iterable[Any]:
        if issubclass(kind, np.ndarray):
            self.arrays.append(value)
            return _arrays_on(value)  # such as a mask
        self.obstacle = self.obstacle or _needy_name(value, kind)
        if kind is FunctionType:
            return self._named_by(value)
        if kind is CellType:
            self.holders.append(value)
            with suppress(ValueError):
                return [value.cell_contents]
            return ()
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is BuiltinFunctionType:
            return [value.__self__]
        if kind is _CACHED:
            return gc.get_referents(value)  # the function, and the results that it keeps
        if kind is partial:
            return value.func, value.args, value.keywords
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return value.fget, value.fset
        self._note_namespaces(value, kind)
        for container in (list, tuple, deque, dict):
            if issubclass(kind, container):
                self.holders.append(value)
                items = dict.values(value) if container is dict else container.__iter__(value)
                with suppress(RuntimeError):  # another thread has changed its size
                    return list(islice(items, _MAX_ITEMS))
        # What a library's methods name is not known, so every array on its object counts.
        return () if kind is ModuleType or self._own_classes(kind) else _arrays_on(value)

    def _named_by(self, fn: FunctionType) -> list[Any]:
        if not self._authors.own(fn.__globals__):
            return [fn.__dict__.get("__wrapped__")]
        names = names_in(fn.__code__)
        self.obstacle = self.obstacle or names.obstacle
        self._attributes |= names.attributes
        self.globals.append((fn.__globals__, names.globals))
        named = map(fn.__globals__.get, names.globals)
        return [*named, *(fn.__closure__ or ()), fn.__defaults__, fn.__kwdefaults__]

    def _note_namespaces(self, value: Any, kind: type) -> None:
        if kind is ModuleType:
            if self._authors.own(vars(value)):
                self._namespaces.append((vars(value), None))
        elif issubclass(kind, type):
            self._note_classes(self._own_classes(value), None)
        elif (classes := self._own_classes(kind)) or kind is SimpleNamespace:
            self.holders.append(value)
            self._namespaces.append((dict_of(value), value))
            self._note_classes(classes, value)

    def _note_classes(self, classes: list[type], instance: Any) -> None:
        for kind in classes:
            self._namespaces.append((vars(kind), instance))
            self._special_methods |= _special_methods_of(kind, is_made=instance is not None)

    def _own_classes(self, kind: type) -> list[type]:
        return list(filter(self._authors.own_class, kind.__mro__[:-1]))

    def _named_attributes(self) -> Iterator[Any]:
        yield from self._special_methods
        for namespace, instance in self._namespaces:
            for name in self._attributes.intersection(namespace):
                value = namespace.get(name)
                if type(value) is not MemberDescriptorType or instance is None:
                    yield value
                else:
                    yield slot_of(instance, value)


def _needy_name(value: Any, kind: type) -> str | None:
    """Of a function or a package that needs real arrays, under whatever name it was reached."""
    if kind is ModuleType:
        module = vars(value).get("__name__")
    elif kind in (FunctionType, BuiltinFunctionType, MethodType):
        function = value.__func__ if kind is MethodType else value
        if (name := getattr(function, "__name__", None)) in NEEDY_FUNCTIONS:
            return str(name)
        module = getattr(function, "__module__", None)
    else:
        module = (value if issubclass(kind, type) else kind).__module__
    package = str(module).partition(".")[0].lstrip("_")
    return package if package in NEEDY_PACKAGES else None


def _special_methods_of(kind: type, is_made: bool) -> set[Any]:
    return {
        value
        for name, value in vars(kind).items()
        if name.startswith("__")
        and type(value) in (FunctionType, staticmethod)
        and not (is_made and name in _MAKERS)
    }


def _arrays_on(instance: Any) -> list[Any]:
    return [x for x in list(dict_of(instance).values()) if issubclass(type(x), np.ndarray)]


def dict_of(instance: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        found = object.__getattribute__(instance, "__dict__")
        return found if type(found) is dict else {}
    return {}


def slot_of(instance: Any, slot: MemberDescriptorType) -> Any:
    with suppress(AttributeError):
        return slot.__get__(instance)
    return None
