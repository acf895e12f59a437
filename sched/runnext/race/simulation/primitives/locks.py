"""Probes on the locks and the queue that are written in C.

Conditions, events, semaphores, barriers, the other queues and standard futures are built on
these, and so take part with their own code unchanged.
"""

import _thread
import queue
import sys
import threading
from functools import partial
from types import BuiltinMethodType, FrameType
from typing import Any

from runnext.race.platform import calling
from runnext.race.simulation.primitives import patches
from runnext.race.simulation.primitives.patches import Method, calling_run, intercept

_UNMANAGED_WAIT = 0.05  # seconds
_LOCK: Any = _thread.LockType
_RLOCK: Any = _thread.RLock
_acquire_rlock, _release_rlock = _RLOCK.acquire, _RLOCK.release
_is_locked, _is_owned = _LOCK.locked, _RLOCK._is_owned
_release_save, _acquire_restore = _RLOCK._release_save, _RLOCK._acquire_restore
_get, _is_empty = queue.SimpleQueue.get, queue.SimpleQueue.empty
_is_set = threading.Event.is_set
_probes: dict[tuple[type, str], Method] = {}


def _is_free(lock: Any) -> bool:
    """It may be called on any thread, including the one that owns a reentrant lock."""
    if isinstance(lock, _LOCK):
        return not _is_locked(lock)
    if _is_owned(lock) or not _acquire_rlock(lock, False):
        return False
    _release_rlock(lock)
    return True


def _role(frame: FrameType) -> str:
    """Who is using a lock.

    "own" is a condition itself, "inner" another standard primitive, and "caller" any other code.
    """
    while frame.f_globals is vars(threading) and frame.f_back is not None:
        if frame.f_code.co_name not in ("__enter__", "__exit__"):
            return "own" if frame.f_code.co_qualname.startswith("Condition.") else "inner"
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return "inner" if module == "queue" or module.startswith("concurrent.futures") else "caller"


def _acquiring(usual: Method) -> Method:
    def acquire(lock: Any, blocking: bool = True, timeout: float = -1) -> bool:
        if (run := calling_run()) is None:
            return bool(usual(lock, blocking, timeout))
        waits, frame = run.waits, sys._getframe(1)
        if not waits.switches or not (timeout == -1 or (blocking and timeout >= 0)):
            if is_taken := bool(usual(lock, blocking, timeout)):  # which refuses a bad timeout
                waits.follow(lock)
            return is_taken
        if (role := _role(frame)) != "own" or frame.f_code.co_name == "_acquire_restore":
            waits.before(frame, lock)
        is_taken = usual(lock, False)
        if not is_taken and blocking and role != "own" and waits.is_held_outside(lock):
            # A real wait takes no step, so the schedule does not depend on that thread.
            is_taken = usual(lock, True, _UNMANAGED_WAIT)
            run.expects_unmanaged |= not is_taken
        if not is_taken:
            if not blocking:
                return False
            take, limit = partial(usual, lock, False), None if timeout < 0 else timeout
            if not waits.block(lock, take, partial(_is_free, lock), limit):
                return False
        waits.follow(lock)
        if role != "own":
            waits.hold(lock, frame, is_inner=role == "inner")
        elif frame.f_code.co_name == "wait":
            waits.waiters.add(lock)
        elif frame.f_code.co_name == "_acquire_restore":
            _hold_again(lock, frame)
        return True

    return acquire


def _hold_again(lock: Any, frame: FrameType) -> None:
    """As a condition's wait ends."""
    while frame.f_back and frame.f_code.co_qualname.startswith("Condition."):
        frame = frame.f_back
    if (run := calling_run()) is not None:
        run.waits.hold(lock, frame, is_inner=_role(frame) == "inner")


def _releasing(usual: Method) -> Method:
    def release(lock: Any, *error: object) -> None:
        if (run := calling_run()) is None:
            usual(lock)
            return
        waits, frame = run.waits, sys._getframe(1)
        waits.publish(lock)
        if waits.switches and frame.f_code.co_qualname == "Condition.notify":
            run.expects_unmanaged |= lock not in waits.waiters  # it wakes one, who may answer
        usual(lock)
        if isinstance(lock, _LOCK) or not _is_owned(lock):
            waits.holdings.pop(lock, None)
        if waits.switches and _role(frame) != "own":
            waits.after(frame)

    return release


def _save(lock: Any) -> Any:
    if (run := calling_run()) is not None:
        run.waits.publish(lock)
        run.waits.holdings.pop(lock, None)
    return _release_save(lock)


def _restore(lock: Any, state: Any) -> None:
    run = calling_run()
    if run is not None and run.waits.switches:
        run.waits.before(sys._getframe(1), lock)
        take = partial(_acquire_rlock, lock, False)
        run.waits.block(lock, take, partial(_is_free, lock), None)
        _release_rlock(lock)
    _acquire_restore(lock, state)
    if run is not None:
        run.waits.follow(lock)
        _hold_again(lock, sys._getframe(1))


def _asking(usual: Method) -> Method:
    def ask(subject: Any) -> Any:
        if (run := calling_run()) is None:
            return usual(subject)
        run.waits.before(sys._getframe(1), subject)
        answer = usual(subject)
        run.waits.follow(subject)
        return answer

    return ask


def _ask_event(event: Any) -> bool:
    """`Event.is_set` reads its flag without its lock, so it needs a probe of its own."""
    if (run := calling_run()) is None or sys._getframe(1).f_code.co_qualname.startswith("Thread."):
        return _is_set(event)
    run.waits.before(sys._getframe(1), lock := event._cond._lock)
    if is_set := _is_set(event):
        run.waits.follow(lock)
    return is_set


def _putting(usual: Method) -> Method:
    def put(box: Any, *args: Any, **kwargs: Any) -> None:
        if (run := calling_run()) is not None:
            run.waits.before(sys._getframe(1), box)
            run.waits.publish(box)
        usual(box, *args, **kwargs)
        if run is not None:
            run.waits.after(sys._getframe(1))

    return put


def _getting(may_block: bool) -> Method:
    def get(box: Any, block: bool = may_block, timeout: float | None = None) -> Any:
        if (run := calling_run()) is None:
            return _get(box, block, timeout)
        run.waits.before(sys._getframe(1), box)
        items: list[Any] = []

        def take() -> bool:
            try:
                items.append(_get(box, False))
            except queue.Empty:
                return False
            return True

        if not (run.waits.switches and block) or (timeout is not None and timeout < 0):
            items.append(_get(box, block, timeout))
        elif not run.waits.block(box, take, lambda: not _is_empty(box), timeout):
            raise queue.Empty
        run.waits.follow(box)
        return items.pop()

    return get


class _Bound:
    """Hides a method of its lock that a condition has kept for itself since it was made."""

    def __init__(self, name: str) -> None:
        self._name, self._default = name, vars(threading.Condition).get(name)

    def __get__(self, condition: Any, kind: type | None = None) -> Any:
        method = None if condition is None else vars(condition).get(self._name)
        if method is None:
            if self._default is None:
                raise AttributeError(self._name)
            return self._default.__get__(condition, kind)
        lock = method.__self__ if isinstance(method, BuiltinMethodType) else None
        base = next((base for base in (_LOCK, _RLOCK) if isinstance(lock, base)), object)
        if (probe := _probes.get((base, self._name))) is None:
            return method
        if calling.managed is None:
            patches.used_outside.add(lock)
            return method
        return probe.__get__(lock)

    def __set__(self, condition: Any, method: Method) -> None:
        vars(condition)[self._name] = method


def _register() -> None:
    for kind in (_LOCK, _RLOCK):
        acquire, release = _acquiring(kind.acquire), _releasing(kind.release)
        _probes.update({(kind, name): acquire for name in ("acquire", "__enter__")})
        _probes.update({(kind, name): release for name in ("release", "__exit__")})
    _probes[_RLOCK, "_release_save"], _probes[_RLOCK, "_acquire_restore"] = _save, _restore
    _probes[_LOCK, "locked"] = _asking(_is_locked)
    for name in ("put", "put_nowait"):
        _probes[queue.SimpleQueue, name] = _putting(vars(queue.SimpleQueue)[name])
    for name in ("empty", "qsize"):
        _probes[queue.SimpleQueue, name] = _asking(vars(queue.SimpleQueue)[name])
    _probes[queue.SimpleQueue, "get"] = _getting(True)
    _probes[queue.SimpleQueue, "get_nowait"] = _getting(False)
    _probes[threading.Event, "is_set"] = _ask_event
    for (kind, name), probe in _probes.items():
        intercept(kind, name, probe)
    for name in ("acquire", "release", "_release_save", "_acquire_restore"):
        patches.add(threading.Condition, name, _Bound(name))


_register()
