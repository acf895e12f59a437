"""What the scheduler asks of anything that a task waits for, and the record of one wait."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from runnext.core.run_queue import Ticket
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.demand import Demand
    from runnext.core.future import Listener
    from runnext.core.scheduler import Scheduler
    from runnext.core.task import Task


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

    def _ready_ticket(self) -> Ticket | None:
        """The queued ticket that would move it on, if there is one."""

    def _label(self) -> str: ...
    def _listen(self, listener: "Listener") -> bool: ...
    def _unlisten(self, listener: "Listener") -> None: ...


@dataclass(eq=False, slots=True)
class Wait:
    tasks: "tuple[Task[Any], ...]"  # one thread's stack: each runs the next, and the last waits
    futures: Collection[Waitable]  # none if it could be waiting for anything
    needs_all: bool
    latch: Latch
    is_elsewhere: bool = False  # all the futures are other executors'
    error: BaseException | None = None  # the monitor writes it, then sets the latch
    leads_back: list[Waitable] | None = None  # the monitor writes it, then wakes the waiter
