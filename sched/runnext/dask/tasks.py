"""What the executor's scheduler sees of a graph: its steps, and the future of its end."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dask.utils import key_split

from runnext.core.lowlevel import Cost, Future, Scheduler, Task, unshared

if TYPE_CHECKING:
    from runnext.dask.run import GraphRun

START_NODE = -1  # stands for a task, in the step that launches the first ones


class _DummyListener:
    def _on_done(self, future: Future[Any]) -> None:
        pass


# A worker announces only a task that has listeners.
_DUMMY_LISTENERS: list[Any] = [_DummyListener()]


class NodeTask(Task[object]):
    """A step: it runs one task of a graph. Only the run that made it hears of its end."""

    __slots__ = ("_run", "_task")

    def __init__(self, run: "GraphRun", fn: Callable[[int], object], task: int, cost: Cost) -> None:
        Task.__init__(self, run.scheduler, fn, (task,), None, cost)
        self._run, self._task = run, task
        self._listeners = _DUMMY_LISTENERS
        self._scope = run.scope
        self._context = None if run.context is None else unshared(run.context.copy())

    def _runs_users_code(self) -> bool:
        return True

    def _label(self) -> str:
        return "get" if self._task == START_NODE else key_split(self._run.graph.keys[self._task])

    def _announce(self) -> None:
        self._run.on_step_done(self)


class CompletionFuture(Future[None]):
    """What the caller waits for."""

    def __init__(self, scheduler: Scheduler, steps: set[NodeTask]) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._steps = steps

    def _label(self) -> str:
        return "runnext.dask.get"

    def _prerequisites(self) -> set[NodeTask]:
        return self._steps.copy()

    def need(self, step: NodeTask) -> None:
        """Called after its submit. If the caller of `get` is a task, its worker may run it."""
        if (demand := self._demand) is not None:
            demand.add(step)

    def arrive(self) -> None:
        """May be repeated, by any thread."""
        self._done = True
        for listener in [*self._listeners]:
            listener._on_done(self)
