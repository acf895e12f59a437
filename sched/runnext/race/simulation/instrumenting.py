"""Race mode's instrumented build: members of our own classes are swapped while any world exists.

So futures and events pay nothing when it is off.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from runnext.race.simulation.platform import calling
from runnext.race.simulation.schedule import World
from runnext_devices.sync.platform import SYSTEM

Method = Callable[..., Any]

_probes: list[tuple[object, str, object, object]] = []  # owner, name, the usual member, the probe
_users: set[World] = set()  # guarded by the lock
_lock = SYSTEM.reentrant_lock()


def swap(owner: object, name: str, probe: object) -> None:
    _probes.append((owner, name, vars(owner)[name], probe))


def install(world: World) -> None:
    with _lock:
        if not _users:
            for kind, name, _, probe in _probes:
                setattr(kind, name, probe)
        _users.add(world)


def uninstall(world: World) -> None:
    with _lock:
        _users.discard(world)
        if not _users:
            for kind, name, usual, _ in _probes:
                setattr(kind, name, usual)


def calling_world() -> World | None:
    if (member := calling.member) is None:
        return None
    world = member.baton
    is_holder = member is world.holder and not world.is_dissolved
    return world if is_holder and isinstance(world, World) else None


def around(kind: object, name: str) -> Callable[[Method], Method]:
    """In a world, `probe(world, call, *args)` runs in place of the method, and calls `call()`."""
    usual = vars(kind)[name]

    def register(probe: Method) -> Method:
        @wraps(usual)
        def method(*args: Any, **kwargs: Any) -> Any:
            if (world := calling_world()) is None:
                return usual(*args, **kwargs)
            return probe(world, partial(usual, *args, **kwargs), *args)

        swap(kind, name, method)
        return probe

    return register
