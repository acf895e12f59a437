"""Stands between a run's threads and the methods of the standard primitives.

The methods are replaced in their classes, so it does not matter when an object was made or how
it is reached. The choice is made as a method is looked up: other threads, and runnext's own code,
get the very method that they would have got anyway.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet

from runnext.core.lowlevel import OUR_PACKAGES
from runnext.race.platform import calling

if TYPE_CHECKING:
    from runnext.race.simulation.run import Run

Method = Callable[..., Any]

_IMMUTABLE_TYPE = 1 << 8
# The rest of `threading` uses locks only to keep its list of threads.
_CONDITION_METHODS = frozenset(
    {"__enter__", "__exit__", "wait", "notify", "_is_owned", "_release_save", "_acquire_restore"}
)

used_outside: WeakSet[Any] = WeakSet()  # by a thread that is in no run
_patches: dict[type, dict[str, object]] = {}


class _ByCaller:
    """A descriptor that gives the probe to the program's code on a run's threads."""

    __slots__ = ("_is_lock", "_is_with", "_probe", "_usual")

    def __init__(self, kind: type, name: str, probe: Method) -> None:
        self._usual, self._probe = vars(kind)[name], probe
        self._is_lock = bool(kind.__flags__ & _IMMUTABLE_TYPE)  # or a queue, as only those are in C
        self._is_with = name == "__exit__"

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if (frame := sys._getframe().f_back) is None:  # a thread that runs only C
            return self._usual.__get__(instance, kind)
        managed = calling.managed
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in OUR_PACKAGES:
            if self._is_with and managed is not None:
                managed.own_locks[instance] = None
        elif not self._is_lock:
            if managed is not None:
                return self._probe.__get__(instance, kind)
        elif module != "threading" or frame.f_code.co_name in _CONDITION_METHODS:
            if managed is not None:
                return self._probe.__get__(instance, kind)
            if instance is not None:
                used_outside.add(instance)
        return self._usual.__get__(instance, kind)


def intercept(kind: type, name: str, probe: Method) -> None:
    add(kind, name, _ByCaller(kind, name, probe))


def add(kind: type, name: str, member: object) -> None:
    _patches.setdefault(kind, {})[name] = member


def calling_run() -> "Run | None":
    """The run that manages the calling thread, even if that run has ended."""
    managed = calling.managed
    return cast("Run", managed.platform) if managed and hasattr(managed.platform, "waits") else None


@contextmanager
def as_unmanaged() -> Iterator[None]:
    """Within the block, the calling thread gets the standard methods and not the probes."""
    managed, calling.managed = calling.managed, None
    try:
        yield
    finally:
        calling.managed = managed


@contextmanager
def installed() -> Iterator[None]:
    usual = {kind: {x: vars(kind).get(x) for x in names} for kind, names in _patches.items()}
    try:
        for kind, members in _patches.items():
            _update(kind, members)
        yield
    finally:
        for kind, members in usual.items():
            _update(kind, members)
        used_outside.clear()


def _update(kind: type, members: dict[str, Any]) -> None:
    """None removes a member. A type in C refuses `setattr`, so it is changed as C code would."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        (namespace,) = gc.get_referents(vars(kind))
        namespace.update(members)
        _type_modified(kind)
        return
    for name, member in members.items():
        if member is not None:
            setattr(kind, name, member)
        elif name in vars(kind):
            delattr(kind, name)


_type_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
