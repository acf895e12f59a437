"""One user's function at a time on each of an executor's devices.

They share a stream, so more would gain nothing, and each would hold a thread and its
arguments' memory. A function that waits gives up its turn, and goes on without one.
Of those that are ready the first submitted goes first, so a result, which cannot be
evicted, is consumed before many more are made.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from typing import Any
from weakref import WeakKeyDictionary

from runnext.core.lowlevel import DONE, AdmissionPolicy, ClaimCell, Future, Scheduler, Task
from runnext_devices.device import Device


class GatedCall:
    """The callable of a task that the gate holds back."""

    device: Device
    rank: int  # unique, and rising with each submit
    turn: "Turn"  # set by the gate


@dataclass(slots=True)
class _Line:
    """Guarded by the gate's lock, as is each turn's `start`."""

    holder: "Turn | None" = None
    waiting: list[tuple[int, "Turn"]] = field(default_factory=list)  # a heap
    last_to_return: Future[None] = DONE  # done when that function's task is


class DeviceGate(AdmissionPolicy):
    def attach(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.lock = scheduler.platform.reentrant_lock()
        # Weak, as a failed device holds its errors, whose frames may hold the executor.
        self._lines: WeakKeyDictionary[Device, _Line] = WeakKeyDictionary()

    def admit(self, task: Task[Any], cell: ClaimCell) -> bool | None:
        call, *_ = task._call()
        if not isinstance(call, GatedCall):
            return None
        with self.lock:
            line = self._lines.setdefault(call.device, _Line())
            turn = call.turn = Turn(self, line, partial(self._scheduler.release, task, cell))
            is_first = line.holder is None
            if is_first:
                line.holder = turn
            else:
                heappush(line.waiting, (call.rank, turn))
        if not task._listen(turn):
            turn._on_done(task)
        return is_first


class Turn:
    """One call's right to use its device, which it waits for, holds and then passes on."""

    def __init__(self, gate: DeviceGate, line: _Line, start: Callable[[], None]) -> None:
        self._gate = gate
        self._line = line
        self._task_done: Future[None] = Future()
        self.start: Callable[[], None] | None = start  # None once it is over

    async def pass_on(self) -> None:
        """Call once the function returns. The next may overlap its kernels, but no older ones."""
        with self._gate.lock:
            earlier, self._line.last_to_return = self._line.last_to_return, self._task_done
        await earlier
        self.end()

    def end(self) -> None:
        """May be repeated, and may come before the turn has begun."""
        line, start_next = self._line, None
        with self._gate.lock:
            self.start = None
            if line.holder is not self:
                return
            line.holder = None
            while line.waiting and start_next is None:
                _, turn = heappop(line.waiting)
                start_next = turn.start
                line.holder = None if start_next is None else turn
        if start_next is not None:
            start_next()

    def _on_done(self, future: Future[Any]) -> None:
        self.end()
        self._task_done._settle_unstarted(None)
