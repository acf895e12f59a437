"""Guesses, from the names in a line, which objects it is about to touch.

The guess only steers the search. A failure still needs an exception, a deadlock or a different
result. None of the user's code is run to find out.
"""

import sys
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import count
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from runnext.core.lowlevel import OUR_PACKAGES
from runnext.race.actors import Touch
from runnext.race.simulation.code_origin import is_installed
from runnext.race.simulation.lines.points import AttributePath, PathUse, VariableScope

_IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None), range, tuple, frozenset})
_READERS = frozenset({"get", "items", "keys", "values", "copy", "count", "index"})
_MAX_HELD = 64
_MISSING = object()


class Objects:
    """Numbers objects in the order in which a run meets them, as addresses differ between runs."""

    def __init__(self) -> None:
        self.libraries: dict[int, str] = {}  # the package of each whose method was called
        self._serials = count()
        self._numbers: dict[int, int] = {}  # by id
        self._references: dict[int, object] = {}  # weak ones, by id
        self._held: dict[int, object] = {}  # lists and the like, which take no weak reference

    def number(self, item: object) -> int:
        key = id(item)
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = next(self._serials)
            try:
                self._references[key] = weakref.ref(item, partial(self._numbers.pop, key))
            except TypeError:
                self._held[key] = item
                if len(self._held) > _MAX_HELD:
                    self._let_go(next(iter(self._held)))
        return number

    def touched(self, frame: FrameType, paths: list[AttributePath]) -> list[Touch]:
        variables = frame.f_locals
        # Before the line runs, so that the program does not see anything live longer.
        for key in [key for key in self._held if sys.getrefcount(self._held[key]) <= 2]:
            self._let_go(key)
        touches: list[Touch] = []
        for path in paths:
            name = path.names[0]
            item = (frame.f_globals if path.scope is VariableScope.GLOBAL else variables).get(name)
            if (
                path.scope is not VariableScope.LOCAL
            ):  # a cell cannot be had, so its name stands for it
                touches.append((-1, name, path.use is PathUse.STORE and len(path.names) == 1))
            touches += self._along(item, path)
        return touches

    def clear(self) -> None:
        self._held.clear()
        self._references.clear()

    def _along(self, item: Any, path: AttributePath) -> Iterator[Touch]:
        for place, name in enumerate(path.names[1:], 2):
            if type(item) in _IMMUTABLE or _package(item) in OUR_PACKAGES:
                return
            owner, item = item, _attribute(item, name)
            is_stored = path.use is PathUse.STORE and place == len(path.names)
            yield (number := self.number(owner)), name, is_stored
            if not is_stored and _is_routine(item):
                if type(item) is not FunctionType or is_installed(item.__code__.co_filename):
                    self.libraries[number] = _package(owner)  # or its own lines will tell
                    yield number, "", name not in _READERS
                return
        if path.use is PathUse.STORE or type(item) in _IMMUTABLE or _package(item) in OUR_PACKAGES:
            return
        if type(item) in (MethodType, BuiltinFunctionType):  # as after `from random import seed`
            if not isinstance(item.__self__, ModuleType | None):
                yield self.number(item.__self__), "", item.__name__ not in _READERS
        elif not issubclass(type(item), type | FunctionType):
            yield self.number(item), "", path.use is PathUse.STORE_ITEM

    def _let_go(self, key: int) -> None:
        del self._numbers[key], self._held[key]


def _is_routine(item: object) -> bool:
    return callable(item) and not issubclass(type(item), type)


def _package(item: object) -> str:
    module = vars(item).get("__name__") if type(item) is ModuleType else type(item).__module__
    return str(module).partition(".")[0]


def _attribute(item: object, name: str) -> Any:
    kind = type(item)
    if kind.__dictoffset__ and not issubclass(kind, type):
        found = object.__getattribute__(item, "__dict__").get(name, _MISSING)
        if found is not _MISSING:
            return found
    for base in item.__mro__ if issubclass(kind, type) else kind.__mro__:  # type: ignore[attr-defined]
        if (found := vars(base).get(name, _MISSING)) is not _MISSING:
            if type(found) is MemberDescriptorType and not issubclass(kind, type):
                try:
                    return found.__get__(item)
                except AttributeError:
                    return None
            return None if type(found) is property else found
    return None
