"""What a function can get at besides its arguments: a look at its code, and at what that names.

Deferred ops would be out of order with a plain array over the same memory, and a few things
work on a real array alone. This finds both, within bounds, without running any of the user's code.
"""

import dis
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice, pairwise
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from runnext.decorator.authors import Authors
from runnext.memory.layout import Array

_MAX_OBJECTS = 2000
_MAX_ITEMS = 200  # of one container
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), np.ufunc})
# NumPy's `shuffle` swaps the rows of anything but a real array as views, which loses some.
_READ_FROM_REAL = frozenset(
    {"shuffle", "resize", "setflags", "ctypes", "__array_interface__"}
    | {"memoryview", "bytearray", "frombuffer", "from_numpy", "cv2"}
)
_FILL_OUT = frozenset({"random", "standard_normal", "standard_exponential", "standard_gamma"})
_SET_ON_REAL = frozenset({"shape", "dtype", "strides", "writeable"})


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    obstacle: str | None


class Reach:
    def __init__(self, authors: Authors, roots: Iterable[Any]) -> None:
        self.arrays: list[Array] = []
        self.obstacle: str | None = None  # what its code uses that needs a real array
        self.holders: list[Any] = []  # in which it could leave a tensor behind
        self.globals: list[tuple[dict[str, Any], frozenset[str]]] = []  # likewise
        self._authors = authors
        self._seen: dict[int, Any] = {}
        self._attributes = {"__call__"}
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
            return ()
        if kind is FunctionType:
            return self._named_by(value)
        if kind is CellType:
            self.holders.append(value)
            with suppress(ValueError):
                return [value.cell_contents]
            return ()
        if kind is MethodType:
            return value.__func__, value.__self__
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
        return ()

    def _named_by(self, fn: FunctionType) -> list[Any]:
        if not self._authors.own(fn.__globals__):
            return [fn.__dict__.get("__wrapped__")]
        names = _names_in(fn.__code__)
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
            self._namespaces += [(vars(x), None) for x in self._own_classes(value)]
        elif (classes := self._own_classes(kind)) or kind is SimpleNamespace:
            self.holders.append(value)
            self._namespaces += [(x, value) for x in (dict_of(value), *map(vars, classes))]

    def _own_classes(self, kind: type) -> list[type]:
        return list(filter(self._authors.own_class, kind.__mro__[:-1]))

    def _named_attributes(self) -> Iterator[Any]:
        for namespace, instance in self._namespaces:
            for name in self._attributes.intersection(namespace):
                value = namespace.get(name)
                if type(value) is not MemberDescriptorType or instance is None:
                    yield value
                else:
                    yield slot_of(instance, value)


def dict_of(instance: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        found = object.__getattribute__(instance, "__dict__")
        return found if type(found) is dict else {}
    return {}


def slot_of(instance: Any, slot: MemberDescriptorType) -> Any:
    with suppress(AttributeError):
        return slot.__get__(instance)
    return None


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    found = [(x.opname, x.argval) for each in _nested(code) for x in dis.get_instructions(each)]
    global_names = frozenset(name for op, name in found if op.endswith(("_GLOBAL", "_NAME")))
    attributes = frozenset(name for op, name in found if op.endswith(("_ATTR", "_METHOD")))
    every = global_names | attributes
    obstacles = {*every & _READ_FROM_REAL}
    for (_, loaded), (op, name) in pairwise(found):
        receiver = loaded[-1] if type(loaded) is tuple and loaded else loaded  # of a double load
        if op == "STORE_ATTR" and name in _SET_ON_REAL and receiver != "self":
            obstacles.add(name)
    if "type" in global_names and "ndarray" in every:
        obstacles.add("type")
    keywords = [x for each in _nested(code) for x in each.co_consts if type(x) is tuple]
    if any("out" in x for x in keywords):
        obstacles |= every & _FILL_OUT
    return _Names(global_names, attributes, min(obstacles, default=None))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
