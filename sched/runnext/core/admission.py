"""Reasons to hold a task whose inputs are ready. An executor with none pays nothing for them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from runnext.core.run_queue import ClaimCell

if TYPE_CHECKING:
    from runnext.core.runner import Runner
    from runnext.core.scheduler import Scheduler
    from runnext.core.task import Task
    from runnext.core.worker import Worker

NextTask: TypeAlias = "Callable[[Runner, Worker], Task[Any] | None]"


class AdmissionPolicy:
    """It can hold a task before it is queued, or as a worker is about to start it.

    A scheduler has any number of them. Each method's default holds nothing.
    """

    is_holding = False  # tasks that `review` will release, so the monitor stays awake
    keeps_threads = False  # after shutdown, until it calls `Scheduler.retire_threads` again
    has_given_up = False  # its tasks may never end, so shutdown does not wait for them

    def attach(self, scheduler: "Scheduler") -> None:
        """Before any task. Again in a forked child, where it forgets the tasks that it held."""

    def on_submit(self, task: "Task[Any]") -> None:
        """Before anything else hears of the task."""

    def admit(self, task: "Task[Any]", cell: ClaimCell) -> bool | None:
        """For a ready task, or the next step of an `async def` one. None asks the next policy.

        After False, call `Scheduler.release(task, cell)`, from any thread.
        """
        return None

    def guard(self, next_task: NextTask) -> NextTask:
        """Wrap the way in which a worker claims its next task. The first policy is innermost."""
        return next_task

    def held(self) -> "list[Task[Any]]":
        """Those that its guard has set aside, so that a shutdown can cancel them."""
        return []

    def review(self) -> bool:
        """On the monitor's thread, every few milliseconds while it holds. True if it stepped in."""
        return False

    def on_end(self) -> None:
        """A shutdown has nothing more to wait for. That shutdown raises whatever this does."""
