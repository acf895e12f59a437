"""Sleeps that take no real time, and the clocks that go with them.

The user's code reads the run's virtual time, so that a loop with a deadline repeats exactly. A
primitive sees only the timeouts of its own thread that have expired, so that no sleep cuts its
wait short. A library may be waiting for the world outside, and so also sees real time pass.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from math import ceil
from types import FrameType
from typing import Any

from runnext.core.lowlevel import OUR_PACKAGES
from runnext.race.platform import Aborted, calling
from runnext.race.simulation.code_origin import Origin, origin_of
from runnext.race.simulation.primitives.patches import calling_run

_TICK = 1e-6  # from one reading to the next
_GRID = 1024  # a start that is a multiple of its inverse rounds alike in every run
_PATIENCE = 2  # sleeps of one actor at one place, after which it is taken to be polling


class Clocks:
    """The state of one run's clocks. Only the running thread writes it."""

    def __init__(self) -> None:
        self.starts: dict[object, float] = {}  # of each clock
        self.ticks = 0


class _StandIn:
    """Like the function in C that it replaces, it is pickled by name and never becomes a method."""

    def __init__(self, usual: Callable[..., Any]) -> None:
        self.usual = usual
        update_wrapper(self, usual)  # type: ignore[arg-type]

    def __reduce__(self) -> str:
        return self.usual.__name__


class _Clock(_StandIn):
    def __init__(self, usual: Callable[[], Any]) -> None:
        super().__init__(usual)
        self._unit = 10**9 if usual.__name__.endswith("_ns") else 1

    def __call__(self) -> Any:
        run, managed, usual, unit = calling_run(), calling.managed, self.usual, self._unit
        if run is None or managed is None or not run.waits.switches:
            return usual()
        origin = origin_of(sys._getframe(1), run.spec.switching.include)
        if origin is Origin.RUNNEXT:
            return usual()
        if origin is Origin.LIBRARY:
            return usual() + _in_units(run.now, unit)
        clocks = run.clocks
        if (start := clocks.starts.get(usual)) is None:
            start = clocks.starts[usual] = usual() if unit > 1 else ceil(usual() * _GRID) / _GRID
        clocks.ticks += 1
        passed = managed.waited if origin is Origin.PRIMITIVE else run.clock()
        return start + _in_units(passed + clocks.ticks * _TICK, unit)


def _in_units(seconds: float, unit: int) -> float:
    return seconds if unit == 1 else round(seconds * unit)


class _Sleep(_StandIn):
    def __call__(self, seconds: float, /) -> None:
        if calling.managed is None or not _sleep(seconds, sys._getframe(1)):
            self.usual(seconds)


def _sleep(seconds: float, frame: FrameType) -> bool:
    """Returns False if it has to be a real sleep."""
    run = calling_run()
    if run is None or not run.waits.switches or not seconds >= 0:
        return False
    origin = origin_of(frame, run.spec.switching.include)
    if origin is Origin.RUNNEXT and "sleep" in frame.f_code.co_names:  # or it is a task's function
        return False
    if (managed := calling.managed) is not None and managed.must_unwind():
        raise Aborted
    actor, preemption, end = run.running_actor(), run.preemption, run.now + seconds
    module = str(frame.f_globals.get("__name__")).partition(".")[0]
    if actor is None or module in ("subprocess", "multiprocessing", "asyncio"):
        return False  # it waits for the operating system
    if preemption.may_switch(frame):
        if preemption.visit(actor, (frame.f_code, frame.f_lasti)) > _PATIENCE:
            run.give_way(0.0, is_waiting=True, pause=seconds)
        elif origin is Origin.USER:
            preemption.before_sync(actor, frame, None)
    run.now = max(run.now, end)
    return True


_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_CLOCKS_NS = (time.time_ns, time.monotonic_ns, time.perf_counter_ns)
_STAND_INS = (_Sleep(time.sleep), *map(_Clock, (*_CLOCKS, *_CLOCKS_NS)))
_FORTH: dict[int, object] = {id(each.usual): each for each in _STAND_INS}
_BACK: dict[int, object] = {id(each): each.usual for each in _STAND_INS}
_namespaces: dict[int, dict[str, Any]] = {}  # those outside `sys.modules` that have stand-ins


def rebind(namespace: dict[str, Any]) -> None:
    """For names that were imported from `time` before the run."""
    if id(namespace) not in _namespaces:
        _namespaces[id(namespace)] = namespace
        _replace(namespace, _FORTH)


@contextmanager
def installed() -> Iterator[None]:
    try:
        for namespace in _module_namespaces(with_ours=False):
            _replace(namespace, _FORTH)
        yield
    finally:
        for namespace in (*_module_namespaces(with_ours=True), *_namespaces.values()):
            _replace(namespace, _BACK)
        _namespaces.clear()


def _module_namespaces(*, with_ours: bool) -> Iterator[dict[str, Any]]:
    for name, module in sys.modules.copy().items():
        is_wanted = with_ours or name.partition(".")[0] not in OUR_PACKAGES
        if is_wanted and issubclass(type(module), type(sys)):
            yield object.__getattribute__(module, "__dict__")  # which leaves a lazy one unloaded


def _replace(namespace: dict[str, Any], table: dict[int, object]) -> None:
    if not table.keys().isdisjoint(map(id, list(namespace.values()))):
        for name, value in namespace.copy().items():
            if id(value) in table:
                namespace[name] = table[id(value)]
