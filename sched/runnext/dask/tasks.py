"""The tasks that the scheduler sees of a graph."""

from typing import TYPE_CHECKING, Any

from dask.utils import key_split

from runnext.core.future import EMPTY, Future
from runnext.core.scheduler import Scheduler
from runnext.core.task import Task

if TYPE_CHECKING:
    from runnext.dask.run import GraphRun

START_NODE = -1  # stands for a task, in the step that launches the first ones


class _DummyListener:
    def _on_done(self, future: Future[Any]) -> None:
        pass


DUMMY_LISTENERS: list[Any] = [_DummyListener()]  # a worker announces only a task that has listeners


class NodeTask(Task[None]):
    """Runs one task of a graph. Its run makes it, and is the only one to hear of its end."""

    __slots__ = ("_run", "_task")

    _run: "GraphRun"
    _task: int
    _name = None

    def _label(self) -> str:
        return "get" if self._task == START_NODE else key_split(self._run.graph.keys[self._task])

    def _announce(self) -> None:
        self._run.go_on_after(self)


class CompletionFuture(Task[None]):
    """What the caller waits for. It is a task so that the search for deadlock sees through it."""

    __slots__ = ("_steps",)

    def __init__(self, scheduler: Scheduler, steps: set[NodeTask]) -> None:
        self._ticket = EMPTY
        self._listeners = []
        self._result = self._exception = self._fn = self._scope = None
        self._done = False
        self._scheduler = scheduler
        self._name = "runnext.dask.get"
        self._steps = steps

    @property
    def _inputs(self) -> set[NodeTask]:  # type: ignore[override]
        return self._steps.copy()

    def arrive(self) -> None:
        """May be repeated, by any thread."""
        self._done = True
        for listener in [*self._listeners]:
            listener._on_done(self)
