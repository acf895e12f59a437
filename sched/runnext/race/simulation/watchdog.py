"""The thread that notices a step which does not come back to the scheduler."""

import time

from runnext.core.lowlevel import frames_by_thread
from runnext.race.findings import FailureKind, Finding
from runnext.race.simulation.platform import OwnThread
from runnext.race.simulation.schedule import World, where_is
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.platform import SYSTEM

_INTERVAL = 0.05
_STILL_CORES = 0.5
_BUSY_FACTOR = 12  # a step that computes may take this much longer than one that sleeps
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd")


class _Watchdog:
    def __init__(self) -> None:
        self._lock = SYSTEM.reentrant_lock()
        # Guarded by the lock. For each world: its progress, and the wall and CPU time it was seen.
        self._seen: dict[World, tuple[int, float, float]] = {}
        self._is_running = False
        FORK_HANDLERS.add(self)

    def watch(self, world: World) -> None:
        with self._lock:
            self._seen[world] = _readings(world)
            if not self._is_running:
                OwnThread(target=self._main, name="runnext-race-watchdog", daemon=True).start()
                self._is_running = True

    def forget(self, world: World) -> None:
        with self._lock:
            self._seen.pop(world, None)

    def _after_fork(self) -> None:
        for world in self._seen:
            world.abandon()
        self._seen, self._is_running = {}, False

    def _main(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with self._lock:
                if not self._seen:
                    self._is_running = False
                    return
                stuck = list(filter(self._is_stuck, self._seen))
            while stuck:
                _report(stuck.pop())

    def _is_stuck(self, world: World) -> bool:
        progress, since, cpu_before = self._seen[world]
        _, now, cpu = readings = _readings(world)
        if progress != world.progress or not world.is_kept_waiting() or _is_debugged(world):
            self._seen[world] = readings
            return False
        is_busy = cpu - cpu_before > _STILL_CORES * (now - since)
        return now - since > world.timeout * (_BUSY_FACTOR if is_busy else 1)


def _readings(world: World) -> tuple[int, float, float]:
    return world.progress, time.monotonic(), time.process_time()


def _is_debugged(world: World) -> bool:
    frames = frames_by_thread().get(world.holder.ident, ())
    return any(frame.package.startswith(_DEBUGGERS) for frame in frames)


def _report(world: World) -> None:
    holder = world.holder
    text = (
        f"{holder.actor or 'a callback or an initializer'} is blocked outside the scheduler"
        f"{where_is(holder, frames_by_thread())}, or runs without end\n"
        "Race mode runs one step at a time, so nothing else can go on meanwhile. "
    )
    if world.waits.switches:
        text += (
            "If a thread of yours waits for a socket, a pipe or an event loop, use switch='tasks'."
        )
    else:
        text += "Wait on a future or a runnext.Event, not on a lock, a queue or a sleep."
    if world.is_explored:
        text += f" If the step is only slow, raise the timeout, now {world.timeout:g} s."
    if holder.thread is not None and not holder.thread.is_alive():
        text = "the thread that made the executor has ended, and race mode runs only in its waits"
    interrupt = world.interrupt_first if holder is world.first else None
    if interrupt is None and not isinstance(holder.thread, OwnThread) and holder is world.first:
        logger.error("%s", text)  # if it stays stuck, nobody will raise the error
    # The others are set free, not dismissed, since it may be waiting for one of them.
    world.give_up(Finding(FailureKind.STUCK, text), abort=False)
    if interrupt is not None:
        interrupt()


WATCHDOG = _Watchdog()
