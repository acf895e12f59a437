"""Swaps members of our own classes for *probes* while any simulation exists.

A probe tells the simulation what happened, such as that a future was seen to be done. A permanent
hook in `Future.result` would slow down every program, even with race mode off.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from runnext.race.platform import calling
from runnext.race.simulation.schedule import Simulation
from runnext_devices.sync.platform import SYSTEM

Method = Callable[..., Any]

_probes: list[tuple[object, str, object, object]] = []  # owner, name, the usual member, the probe
_users: set[Simulation] = set()  # guarded by the lock
_lock = SYSTEM.reentrant_lock()


def swap(owner: object, name: str, probe: object) -> None:
    _probes.append((owner, name, vars(owner)[name], probe))


def install(simulation: Simulation) -> None:
    with _lock:
        if not _users:
            for kind, name, _, probe in _probes:
                setattr(kind, name, probe)
        _users.add(simulation)


def uninstall(simulation: Simulation) -> None:
    with _lock:
        _users.discard(simulation)
        if not _users:
            for kind, name, usual, _ in _probes:
                setattr(kind, name, usual)


def calling_simulation() -> Simulation | None:
    if (managed := calling.managed) is None:
        return None
    simulation = managed.platform
    is_running = managed is simulation.running and not simulation.is_free_running
    return simulation if is_running and isinstance(simulation, Simulation) else None


def around(kind: object, name: str) -> Callable[[Method], Method]:
    """Registers `probe(simulation, call, *args)` in place of a method. `call()` runs the method."""
    usual = vars(kind)[name]

    def register(probe: Method) -> Method:
        @wraps(usual)
        def method(*args: Any, **kwargs: Any) -> Any:
            if (simulation := calling_simulation()) is None:
                return usual(*args, **kwargs)
            return probe(simulation, partial(usual, *args, **kwargs), *args)

        swap(kind, name, method)
        return probe

    return register
