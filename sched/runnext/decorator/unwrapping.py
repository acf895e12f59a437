"""Putting plain arrays in place of a finished call's tensors, wherever they are held."""

from collections import deque
from contextlib import suppress
from operator import is_
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any

from runnext.decorator.dispatcher import CallDispatcher
from runnext.decorator.face import CallTensor
from runnext.decorator.reach import Reach, dict_of, slot_of

_MAX_DEPTH = 100  # a tensor that lies deeper stays one, and goes on working
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})


class Unwrapper:
    """Mutable containers are changed in place, and a tuple is rebuilt only if it must be."""

    def __init__(self, dispatcher: CallDispatcher) -> None:
        self._dispatcher = dispatcher
        self._done: dict[int, tuple[Any, Any]] = {}  # by id: the original, and what it became

    def plain(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is CallTensor:
            return value._as_plain() if value._dispatcher is self._dispatcher else value
        if kind in _ATOMS or depth > _MAX_DEPTH:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._inside(value, kind, depth + 1)
        return self._done[id(value)][1]

    def _inside(self, value: Any, kind: type, depth: int) -> Any:
        if issubclass(kind, tuple):
            items = [self.plain(x, depth) for x in value]
            return value if all(map(is_, items, value)) else tuple.__new__(kind, items)
        if issubclass(kind, dict):
            self._replace(value, dict.__setitem__, list(dict.items(value)), depth)
        elif issubclass(kind, list | deque) and not _ATOMS.issuperset(map(type, value)):
            put: Any = list.__setitem__ if issubclass(kind, list) else deque.__setitem__
            self._replace(value, put, enumerate(list(value)), depth)
        elif kind is CellType:
            with suppress(ValueError):  # it is empty
                self._replace(value, setattr, [("cell_contents", value.cell_contents)], depth)
        if not issubclass(kind, type) and (
            kind is SimpleNamespace
            or hasattr(kind, "__dataclass_fields__")
            or self._dispatcher.authors.own_class(kind)
        ):
            self._attributes(value, kind, depth)
        return value

    def _attributes(self, value: Any, kind: type, depth: int) -> None:
        self.plain(dict_of(value), depth)
        members = (x for each in kind.__mro__ for x in vars(each).values())
        slots = [(x, slot_of(value, x)) for x in members if type(x) is MemberDescriptorType]
        self._replace(value, lambda holder, slot, new: slot.__set__(holder, new), slots, depth)

    def _replace(self, holder: Any, put: Any, items: Any, depth: int) -> None:
        for key, item in items:
            if (new := self.plain(item, depth)) is not item:
                put(holder, key, new)


def unwrap_leftovers(dispatcher: CallDispatcher, reach: Reach) -> None:
    """For tensors that the function has stored, as in `self.total = x + y`."""
    for namespace, names in reach.globals:
        if dispatcher.alive:
            named = [(name, namespace.get(name)) for name in names]
            Unwrapper(dispatcher)._replace(namespace, dict.__setitem__, named, 0)
    unwrapper = Unwrapper(dispatcher)
    for holder in reach.holders:
        if dispatcher.alive:
            unwrapper.plain(holder)
