"""What the scheduler asks of anything that a task waits for, and the record of one wait."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from runnext.core.run_queue import ClaimCell
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.demand import Demand
    from runnext.core.future import Listener
    from runnext.core.scheduler import Scheduler
    from runnext.core.task import Task

_MAX_NAMES = 6


class Waitable(Protocol):
    """With these, a wait can run what it needs first, and be searched for a cycle.

    Any thread may ask at any time. `Future` has defaults, for one that anybody might set.
    """

    _done: bool
    _is_bare: bool  # if it has no scheduler: whether any task might be what sets it
    _demand: "Demand | None"  # of a wait that needs it; that wait's worker writes it

    @property
    def _scheduler(self) -> "Scheduler | None":
        """The one whose tasks finish it, if that is known."""

    def _prerequisites(self) -> "Iterable[Waitable]":
        """It cannot go on before all of these are done."""

    def _ready_cell(self) -> ClaimCell | None:
        """The queued cell that would move it on, if there is one."""

    def _label(self) -> str: ...
    def _describe_wait(self) -> str: ...
    def _listen(self, listener: "Listener") -> bool: ...
    def _unlisten(self, listener: "Listener") -> None: ...


@dataclass(eq=False, slots=True)
class Wait:
    tasks: "tuple[Task[Any], ...]"  # one thread's stack: each runs the next, and the last waits
    futures: Collection[Waitable]  # none if it could be waiting for anything
    needs_all: bool
    latch: Latch
    is_endless: bool = False  # its thread sleeps until the latch is set
    is_elsewhere: bool = False  # all the futures are other executors'
    error: BaseException | None = None  # the monitor writes it, then sets the latch
    leads_back: list[Waitable] | None = None  # the monitor writes it, then wakes the waiter

    def label(self) -> str:
        """What it waits for, as the words that follow "waits". It takes no lock."""
        futures = [future for future in [*self.futures] if not future._done]
        if not futures:
            return self.latch.describe()
        parts = [future._describe_wait() for future in futures[:_MAX_NAMES]]
        if len(futures) > _MAX_NAMES:
            parts.append(f"for {len(futures) - _MAX_NAMES:,} more")
        return (", and " if self.needs_all else ", or ").join(parts)


def waits_of(scheduler: "Scheduler") -> list[Wait]:
    """Of every task that is suspended, parked or inside `blocking()`. It takes no lock."""
    on_threads = [runner.suspender.wait for runner in scheduler.pool.runners.copy()]
    return [*dict.fromkeys(filter(None, (*scheduler.waits, *on_threads)))]
