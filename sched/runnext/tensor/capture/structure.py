"""Arrays in containers: finding them, matching others to them, and replacing them."""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runnext.tensor.tensor import Tensor
from runnext_devices.registry import device_of

_LONGEST_TEXT = 60
_MISSING = object()


class Fixed(NamedTuple):
    """A value that is neither an array nor a container."""

    value: Any


class Container(NamedTuple):
    model: Any  # a copy that holds None, or the type of a list or a tuple
    keys: tuple[Any, ...] | None
    items: tuple["Structure", ...]


Structure: TypeAlias = int | Fixed | Container  # a number stands for that one of the arrays


class Mismatch(Exception):
    """Its arguments are the way to a place, what was found there, and what was expected."""


def take_apart(value: Any, path: str, on_array: Callable[[str, Any], int]) -> Structure:
    """The structure of `value`. `on_array` gets each array with its path, and numbers it."""
    if isinstance(value, np.ndarray | Tensor) or device_of(value) is not None:
        return on_array(path, value)
    if isinstance(value, list | tuple):
        items = [take_apart(x, f"{path}[{at}]", on_array) for at, x in enumerate(value)]
        return Container(type(value), None, tuple(items))
    if (named := _named_parts(value)) is None:
        return Fixed(copy(value) if isinstance(value, set | bytearray | deque) else value)
    items = [take_apart(x, path + _way_to(value, key), on_array) for key, x in named.items()]
    model = dict(value) if isinstance(value, Mapping) and not isinstance(value, dict) else value
    return Container(_filled(model, dict.fromkeys(named)), tuple(named), tuple(items))


def put_together(structure: Structure, arrays: Sequence[Any]) -> Any:
    """The inverse of `take_apart`, with these arrays."""
    if isinstance(structure, int):
        return arrays[structure]
    if isinstance(structure, Fixed):
        return structure.value
    model, keys, parts = structure
    items = [arrays[x] if type(x) is int else put_together(x, arrays) for x in parts]
    if keys is None:
        return getattr(model, "_make", model)(items)
    return _filled(model, dict(zip(keys, items, strict=True)))


def match(structure: Structure, value: Any, arrays: list[Any]) -> None:
    """Add what stands in the arrays' places to `arrays`, or raise `Mismatch`."""
    if isinstance(structure, int):
        arrays.append(value)
        return
    if isinstance(structure, Fixed):
        if not is_same(structure.value, value):
            raise Mismatch("", _shortened(value), _shortened(structure.value))
        return
    model, keys, parts = structure
    if keys is None:
        if type(value) is not model or len(value) != len(parts):
            raise Mismatch("", _kind_of(value), f"a {model.__name__} of {len(parts)}")
        named = value
    else:
        named = _named_parts(value)
        is_alike = (
            isinstance(value, Mapping) if isinstance(model, dict) else type(value) is type(model)
        )
        if not is_alike or named.keys() != {*keys}:
            raise Mismatch("", _kind_of(value), _kind_of(model))
        if tuple(named) != keys:  # the function may have gone through them in turn
            raise Mismatch("", f"in the order {_shortened([*named])}", _shortened([*keys]))
    for key, part in zip(keys or range(len(parts)), parts, strict=True):
        try:
            match(part, named[key], arrays)
        except Mismatch as error:
            path, *rest = error.args
            raise Mismatch(_way_to(value, key) + path, *rest) from None


def is_same(a: Any, b: Any) -> bool:
    """Whether no op could tell them apart, as one can 0.0 and -0.0, or 1 and 1.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float | complex | np.inexact):
        return repr(a) == repr(b)
    equal = a == b
    return isinstance(equal, bool | np.bool_) and bool(equal)


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's attributes. It still equals itself after an assignment, so they are watched."""
    is_instance = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    if not is_instance or isinstance(value, type | ModuleType):
        return {}
    slots = [
        name
        for cls in type(value).__mro__
        for name, x in vars(cls).items()
        if "__slots__" in vars(cls) and type(x) is MemberDescriptorType and hasattr(value, name)
    ]
    return {name: getattr(value, name) for name in slots} | dict(getattr(value, "__dict__", {}))


def still_has(value: Any, name: str, earlier: Any) -> bool:
    now = getattr(value, name, _MISSING)
    return now is earlier or (np.isscalar(earlier) and is_same(now, earlier))


def fixed_values(structure: Structure) -> list[Any]:
    if isinstance(structure, Container):
        return [x for item in structure.items for x in fixed_values(item)]
    return [structure.value] if isinstance(structure, Fixed) else []


def _named_parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    names = [x.name for x in dataclasses.fields(value) if hasattr(value, x.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _filled(model: Any, named: dict[Any, Any]) -> Any:
    if type(model) is dict:
        return named
    made = copy(model)
    for key, item in named.items():
        if isinstance(made, dict):
            made[key] = item
        else:
            object.__setattr__(made, key, item)  # it may be frozen
    return made


def _way_to(container: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(container, list | tuple | Mapping) else f".{key}"


def _kind_of(value: Any) -> str:
    name = type(value).__name__
    if isinstance(value, list | tuple):
        return f"a {name} of {len(value)}"
    named = _named_parts(value)
    return f"a {name}" if named is None else f"a {name} with {_shortened([*named])}"


def _shortened(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."
