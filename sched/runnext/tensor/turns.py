"""One user's function at a time on each device.

They share a stream, so more would gain nothing, and each would hold a thread and its
arguments' memory. A function that waits gives up its turn, and goes on without one.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from runnext.core.future import Future
from runnext.core.hooks import Gate
from runnext.core.task import Task
from runnext_devices.device import Device
from runnext_devices.platform import Platform


class TakesTurns:
    """The callable of a task that the gate holds back."""

    device: Device
    turn: "Turn"  # set by the gate


class TurnGate:
    def __init__(self, platform: Platform, other_tasks: Gate | None) -> None:
        self._other_tasks = other_tasks
        self.lock = platform.reentrant_lock()
        # Guarded by the lock, as is each turn's `start`. The turn is that of the head.
        self._lines: defaultdict[Device, deque[Turn]] = defaultdict(deque)

    def admit(self, task: Task[Any], release: Callable[[Task[Any]], None]) -> bool:
        call = task._fn
        if not isinstance(call, TakesTurns):
            return self._other_tasks is None or self._other_tasks.admit(task, release)
        with self.lock:
            line = self._lines[call.device]
            turn = call.turn = Turn(self, line, lambda: release(task))
            line.append(turn)
            is_first = len(line) == 1
        if not task._listen(turn):
            turn.end()
        return is_first


class Turn:
    def __init__(self, gate: TurnGate, line: "deque[Turn]", start: Callable[[], None]) -> None:
        self._gate = gate
        self._line = line
        self.start: Callable[[], None] | None = start  # None once it is over

    def end(self) -> None:
        """May be repeated, and may come before the turn has begun."""
        line = self._line
        with self._gate.lock:
            self.start = None
            if not line or line[0] is not self:
                return
            while line and line[0].start is None:
                line.popleft()
            start_next = line[0].start if line else None
        if start_next is not None:
            start_next()

    def _on_done(self, future: Future[Any]) -> None:
        self.end()
