"""The thread that notices a step which does not come back to the scheduler."""

import time

from runnext.core.lowlevel import frames_by_thread
from runnext.race.findings import FailureKind, Finding
from runnext.race.platform import OwnThread
from runnext.race.simulation.schedule import Simulation, where_is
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
        # Guarded by the lock. Each simulation's progress, and the wall and CPU time of that.
        self._seen: dict[Simulation, tuple[int, float, float]] = {}
        self._is_running = False
        FORK_HANDLERS.add(self)

    def watch(self, simulation: Simulation) -> None:
        with self._lock:
            self._seen[simulation] = _readings(simulation)
            if not self._is_running:
                OwnThread(target=self._main, name="runnext-race-watchdog", daemon=True).start()
                self._is_running = True

    def forget(self, simulation: Simulation) -> None:
        with self._lock:
            self._seen.pop(simulation, None)

    def _after_fork(self) -> None:
        for simulation in self._seen:
            simulation.abandon()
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

    def _is_stuck(self, simulation: Simulation) -> bool:
        progress, since, cpu_before = self._seen[simulation]
        _, now, cpu = readings = _readings(simulation)
        if (
            progress != simulation.progress
            or not simulation.is_kept_waiting()
            or _is_debugged(simulation)
        ):
            self._seen[simulation] = readings
            return False
        is_busy = cpu - cpu_before > _STILL_CORES * (now - since)
        return now - since > simulation.timeout * (_BUSY_FACTOR if is_busy else 1)


def _readings(simulation: Simulation) -> tuple[int, float, float]:
    return simulation.progress, time.monotonic(), time.process_time()


def _is_debugged(simulation: Simulation) -> bool:
    frames = frames_by_thread().get(simulation.running.ident, ())
    return any(frame.package.startswith(_DEBUGGERS) for frame in frames)


def _report(simulation: Simulation) -> None:
    running = simulation.running
    text = (
        f"{running.actor or 'a callback or an initializer'} is blocked outside the scheduler"
        f"{where_is(running, frames_by_thread())}, or runs without end\n"
        "Race mode runs one step at a time, so nothing else can go on meanwhile. "
    )
    if simulation.waits.switches:
        text += (
            "If a thread of yours waits for a socket, a pipe or an event loop, use switch='tasks'."
        )
    else:
        text += "Wait on a future or a runnext.Event, not on a lock, a queue or a sleep."
    if simulation.is_explored:
        text += f" If the step is only slow, raise the timeout, now {simulation.timeout:g} s."
    if running.thread is not None and not running.thread.is_alive():
        text = "the thread that made the executor has ended, and race mode runs only in its waits"
    interrupt = simulation.interrupt_first if running is simulation.first else None
    if (
        interrupt is None
        and not isinstance(running.thread, OwnThread)
        and running is simulation.first
    ):
        logger.error("%s", text)  # if it stays stuck, nobody will raise the error
    # The others are set free, not aborted, since it may be waiting for one of them.
    simulation.give_up(Finding(FailureKind.STUCK, text), abort=False)
    if interrupt is not None:
        interrupt()


WATCHDOG = _Watchdog()
