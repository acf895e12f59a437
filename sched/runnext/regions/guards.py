"""The guards: generated code that finds a region's operands, and checks that they are as before.

Guards run none of the user's code and change nothing, and an error in them only ends the try. So
Python can do it all again afterwards, and raise in the right place. Their lines form the body of a
loop, which a failed check breaks out of.
"""

from collections import namedtuple
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from runnext.core.lowlevel import label_of
from runnext.regions.codegen import FunctionBuilder
from runnext.regions.steps import CannotFuse, Known, SliceOf
from runnext.regions.vocabulary import NUMBERS

_FIELD = type(namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
_QUIET_DESCRIPTORS = (MemberDescriptorType, _FIELD, FunctionType, MethodDescriptorType)
_PLAIN_CLASSES: tuple[Any, ...] = (object, SimpleNamespace, tuple, list, dict)
_OF_ARRAYS = frozenset({"shape", "size", "ndim", "dtype", "T", "real", "imag"})
_MAX_ITEMS = 64


class Guards(FunctionBuilder):
    """Each method does a look-up on the present values, and adds the lines that repeat it.

    `roots` are the values of the variables that the region reads.
    """

    def __init__(self, roots: tuple[Any, ...]) -> None:
        super().__init__()
        self.roots = [Known(f"r{at}", value) for at, value in enumerate(roots)]
        self.has_numpy_scalars = False  # whose arithmetic could warn
        self._seen: dict[str, Known] = {}  # by expression
        self._checked: set[str] = set()

    def literal(self, value: Any) -> Known:
        return Known(self.constant(value), value, is_literal=True)

    def assign(self, expression: str, value: Any) -> Known:
        if expression not in self._seen:
            self._seen[expression] = known = Known(f"v{len(self._seen)}", value)
            self.lines.append(f"{known.name} = {expression}")
        return self._seen[expression]

    def check(self, condition: str) -> None:
        if condition not in self._checked:
            self._checked.add(condition)
            self.lines.append(f"if not ({condition}): break")

    def type_of(self, known: Known) -> type:
        kind = type(known.value)
        if not known.is_literal:
            self.check(f"type({known.name}) is {self._named(kind)}")
        return kind

    def identity_of(self, known: Known) -> Any:
        if self.lines and self.lines[-1].startswith(f"if not (type({known.name}) is "):
            self.lines.pop()  # the identity implies the type
        self.check(f"{known.name} is {self._named(known.value)}")
        return known.value

    def opened(self, value: Any) -> Any:
        """Unpack a real tuple or slice, so that each of its parts has its own guards."""
        if type(value) is not Known:
            if type(value) is SliceOf:
                return SliceOf(*map(self.opened, value.parts))
            return tuple(map(self.opened, value)) if type(value) is tuple else value
        kind, name, real = self.type_of(value), value.name, value.value
        if kind is slice:
            parts = ("start", "stop", "step")
            return self.opened(
                SliceOf(*[self.assign(f"{name}.{x}", getattr(real, x)) for x in parts])
            )
        if kind is not tuple or len(real) > _MAX_ITEMS:
            return value
        if value.is_literal:
            return self.opened(tuple(map(self.literal, real)))
        self.check(f"len({name}) == {len(real)}")
        return self.opened(tuple(self.assign(f"{name}[{at}]", x) for at, x in enumerate(real)))

    def attribute(self, owner: Known, name: str) -> Known:
        kind, real = self.type_of(owner), owner.value
        if kind is ModuleType:
            return self.assign(f"{owner.name}.__dict__[{self._named(name)}]", vars(real)[name])
        if kind is np.ndarray or kind in NUMBERS:
            if name not in _OF_ARRAYS:
                raise CannotFuse(f"it uses an array's attribute {name!r}")
        elif kind is type:
            if hasattr(self._in_class(self.identity_of(owner), name), "__get__") or name == "mro":
                raise CannotFuse(f"{name!r} is computed by its class")
        else:
            found = self._in_class(kind, name)
            is_plain = any(kind.__getattribute__ is x.__getattribute__ for x in _PLAIN_CLASSES)
            if not is_plain or (hasattr(found, "__get__") and found not in _QUIET_DESCRIPTORS):
                raise CannotFuse(f"{name!r} of {label_of(kind)} is computed, as a property is")
            if hasattr(kind, "__getattr__"):
                if name not in getattr(real, "__dict__", ()):
                    raise CannotFuse(f"{name!r} of {label_of(kind)} comes from __getattr__")
                call = f"object.__getattribute__({owner.name}, {self._named(name)})"
                return self.assign(call, object.__getattribute__(real, name))
        return self.assign(f"{owner.name}.{name}", getattr(real, name))

    def can_store(self, owner: Known, name: str) -> bool:
        """Whether setting that attribute only replaces a value, and runs no code."""
        kind = self.type_of(owner)
        if not any(kind.__setattr__ is x.__setattr__ for x in _PLAIN_CLASSES):
            return False
        found = self._in_class(kind, name)
        if hasattr(found, "__set__"):
            return found is MemberDescriptorType and kind.__module__ != "builtins"
        return bool(kind.__dictoffset__)

    def has_objects(self, array: Known) -> bool:
        found = self.assign(f"{array.name}.dtype.hasobject", array.value.dtype.hasobject)
        return bool(self.identity_of(found))

    def item(self, owner: Known, key: Known) -> Known:
        kind, of_key = self.type_of(owner), self.type_of(key)
        is_whole = of_key is int or issubclass(of_key, np.integer)
        if not (kind in (dict, list, tuple) and (is_whole or (kind is dict and of_key is str))):
            raise CannotFuse(f"it indexes {label_of(kind)} by {label_of(of_key)}")
        index = self._named(key.value) if key.is_literal and of_key is str else key.name
        return self.assign(f"{owner.name}[{index}]", owner.value[key.value])

    def forget_values(self) -> None:
        """Cached code must not keep the user's arrays alive."""
        for known in (*self.roots, *self._seen.values()):
            known.value = None

    def _in_class(self, kind: type, name: str) -> type:
        """The type of what the class has under that name. It is guarded, as classes can change."""
        for base in kind.__mro__[:-1]:
            fields = vars(base)
            table, key = self._named(fields, base), self._named(name)
            if name in fields:
                self.check(f"type({table}.get({key})) is {self._named(type(fields[name]))}")
                return type(fields[name])
            self.check(f"{key} not in {table}")
        return object

    def _named(self, value: Any, identity: Any = None) -> str:
        """The same name for the same object, so that a repeated check is seen to be one."""
        name = f"k{id(value)}" if identity is None else f"d{id(identity)}"
        self.names.setdefault(name, value)
        return name
