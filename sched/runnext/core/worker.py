"""A worker is a permit to run tasks, with its own queue. It is Go's P, and not a thread."""

from collections import deque
from typing import TYPE_CHECKING

from runnext.core.run_queue import ClaimCell, RunQueue

if TYPE_CHECKING:
    from runnext.core.demand import Demand


class Worker:
    """Only the runner that holds a worker writes to it; anyone may read."""

    __slots__ = (
        "demand",
        "handoffs",
        "index",
        "last_costly_tick",
        "next_review",
        "others_ticks",
        "parks",
        "queue",
        "slice_end",
        "slot_hits",
        "steals",
        "tasks_run",
        "ticks",
    )

    is_restricted = False
    serves_demands = True

    def __init__(self, index: int, queue: RunQueue) -> None:
        self.index = index
        self.queue = queue
        self.ticks = 0  # how often it has looked for a task
        self.demand: Demand | None = None  # of the waiter that it works for
        self.next_review = 0  # the tick at which it leaves the fast path; anyone may zero it
        self.last_costly_tick = 0
        self.others_ticks = 0  # of the other workers with cheap tasks, at the last review
        self.slice_end = 0.0  # when the current chain of slot tasks must end; 0 outside one
        self.tasks_run = 0
        self.slot_hits = 0
        self.steals = 0
        self.parks = 0
        self.handoffs = 0


class ExtraWorker(Worker):
    """A temporary worker beyond `max_workers`. It ends when it is recalled or becomes idle.

    The monitor adds one when work is queued and the running tasks only sleep. `stats().loans`
    counts them.
    """

    __slots__ = ("recalled", "single_use")

    def __init__(self, overflow: deque[ClaimCell], *, single_use: bool = True) -> None:
        super().__init__(-1, _PassThrough(0, overflow))
        self.single_use = single_use
        self.recalled = False  # the monitor may write this too


class RestrictedWorker(ExtraWorker):
    """An extra worker that resumes tasks and runs runnext's own, but starts none of the user's."""

    __slots__ = ()

    is_restricted = True
    serves_demands = False


class DemandWorker(RestrictedWorker):
    """A restricted worker that also starts what one waiter needs, as a last resort."""

    __slots__ = ()

    serves_demands = True


class _PassThrough(RunQueue):
    """Nobody steals from an extra worker, so its tasks go straight to the global queue."""

    __slots__ = ()

    def put(self, cell: ClaimCell) -> None:
        self.overflow.append(cell)

    put_next = put
