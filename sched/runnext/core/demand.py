"""A *demand* is the set of queued tasks that one wait needs, directly or through their inputs.

The waiter's worker runs them before any other task. So it does not start an unrelated task that
could block on a lock which the waiter holds, and nested waits go depth first.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import ref

from runnext.core.current import current
from runnext.core.run_queue import ClaimCell
from runnext.core.waitable import Waitable
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler
    from runnext.core.task import Task


class Demand:
    """A lazy depth-first walk over the inputs. It is kept between waits, so its cost is linear.

    The walk marks each task that it passes, and then looks for its cell. Whoever makes a task
    ready queues it, and then reads the mark and calls `add`. So the walk misses no task.
    """

    __slots__ = (
        "_scheduler",
        "_stack",
        "_subject",
        "has_unknown",
        "is_elsewhere",
        "is_timed",
        "latch",
    )

    def __init__(self, scheduler: "Scheduler", subject: int, futures: Iterable[Waitable]) -> None:
        self._scheduler = scheduler
        self._subject = subject  # the id of what is waited on
        self.latch: Latch | None = None  # the waiter sets it for as long as it waits
        self.is_timed = False  # likewise
        self.has_unknown = False  # one of the futures is bare
        self.is_elsewhere = True  # all the futures are other executors'
        # Anyone pushes and pops. Weak, to keep no result alive.
        self._stack: list[ClaimCell | ref[Waitable]] = []
        for future in reversed([*futures]):
            if (owner := future._scheduler) is scheduler:
                self._stack.append(ref(future))
                self.is_elsewhere = False
            elif owner is None:
                self.is_elsewhere, self.has_unknown = False, True

    def can_be_reused(self, scheduler: "Scheduler", subject: int) -> bool:
        return self._scheduler is scheduler and self._subject == subject and self.latch is None

    def has_ready_task(self) -> bool:
        if (cell := self._next_cell()) is not None:
            self._stack.append(cell)
        return cell is not None

    def needs_users_task(self) -> bool:
        """Whether the next task that it would start runs the user's code."""
        if (cell := self._next_cell()) is None:
            return False
        self._stack.append(cell)
        return any(task._runs_users_code() for task in [*cell])

    def claim(self) -> "Task[Any] | None":
        while (cell := self._next_cell()) is not None:
            try:
                task: Task[Any] = cell.pop()
            except IndexError:
                continue
            return task
        return None

    def is_for(self, task: "Task[Any]") -> bool:
        """Whether the waiter waits for this very task."""
        return self._subject == id(task)

    def is_open(self) -> bool:
        return (latch := self.latch) is not None and not latch.is_set

    def add(self, future: Waitable) -> None:
        """Visit `future` too, or again. A worker that is between two tasks takes this up."""
        self._stack.append(ref(future))
        runner = current.runner
        if runner is not None and runner.scheduler is self._scheduler and runner.task is None:
            worker = runner.worker
            if worker is not None and worker.demand is None and self.is_open():
                worker.demand = self

    def _next_cell(self) -> ClaimCell | None:
        stack = self._stack
        while self.is_open():
            try:
                entry = stack.pop()
            except IndexError:
                break
            if cell := entry if isinstance(entry, list) else self._visit(entry()):
                return cell
        return None

    def _visit(self, node: Waitable | None) -> ClaimCell | None:
        if node is None or node._done or node._scheduler is not self._scheduler:
            return None
        is_new = (other := node._demand) is None or not other.is_open()
        if is_new:
            node._demand = self
        if cell := node._ready_cell():
            return cell
        if is_new:
            self._stack += map(ref, reversed([*node._prerequisites()]))
        return None
