"""The ways to extend the core without slowing it: each is None when off."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from runnext.core.future import Future
from runnext.core.task import Task
from runnext_devices.sync.awaiting import Completion

SourceLine: TypeAlias = tuple[str, int]


class Observer(Protocol):
    """Hears of each step on the thread that takes it. Must not raise or wait."""

    def submit(self, task: Task[Any]) -> None:
        """It will not start before its `_inputs` are done."""

    def start(self, task: Task[Any], worker: int) -> None:
        """Once per task, or once per step of an `async def` task."""

    def finish(self, task: Task[Any]) -> None:
        """Once per task, started or not, and per event of a device, before dependants hear."""

    def steal(self, thief: int, victim: int, count: int) -> None: ...


class Share(NamedTuple):
    """One op's part in something that was timed."""

    name: str
    place: SourceLine
    seconds: float
    nbytes: int
    calls: int = 1  # 0 if the op goes on in a later pass
    estimate: float = 0.0  # the seconds of one call, by the op table; 0 if it is not known


class TimedNode(NamedTuple):
    """A node of a job on the native engine."""

    seconds: float  # of all its tiles
    tiles: int
    after: tuple[int, ...]  # the earlier nodes that it follows
    shares: Sequence[Share]


class Tracer(Protocol):
    """Hears, on the same terms, what a trace needs beyond the steps of tasks."""

    def link(self, task: Task[Any], serial: Hashable, inputs: Iterable[Hashable]) -> None:
        """Before the submit of a task whose inputs are no futures: its number, and theirs.

        It follows those alone, whichever task happens to submit it.
        """

    def recruit(self, helper: Task[Any]) -> None:
        """Before the submit of a task that takes a part of this thread's op."""

    def adopt(self, task: Task[Any]) -> None:
        """This thread runs a task in place of waiting for it, until that finishes or parks."""

    def park(self, task: Task[Any], awaited: Collection[Future[Any]]) -> None:
        """A step of an `async def` task ends, or an adopted task is given back."""

    def wait(
        self, awaited: Collection[Future[Any]], sleep: Callable[..., object], *args: Any
    ) -> None:
        """Call `sleep(*args)`. With no futures, it could be waiting for anything."""

    def resume(self, *, on_worker: bool = True) -> None:
        """This thread goes on, on the worker that it holds now."""

    def enter(self, name: str, place: SourceLine | None = None) -> None:
        """This thread begins an op, by default for the line that it is on."""

    def leave(self, result: object = None, shares: Sequence[Share] = ()) -> None: ...

    def call(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` between `enter` and `leave`."""

    def call_op(self, name: str, estimate: float, fn: Callable[..., Any], /, *args: Any) -> Any:
        """Likewise, for an op that should take so many seconds."""

    def note_replay(self, name: str) -> None:
        """This thread's line calls a captured graph."""

    def describe(self, place: SourceLine, result: object, estimate: float) -> None:
        """The running task is an op from this line, which should take so many seconds."""

    def divide(self, seconds: float, pieces: int) -> None:
        """This thread has just spent that long on pieces that could all have run at once."""

    def ran_job(
        self, nodes: Sequence[TimedNode], stretches: Sequence[tuple[int, float, float]]
    ) -> None:
        """This thread's op was a job, for which these threads were busy, by `perf_counter`."""

    def fall_back(self, name: str, nbytes: int) -> None:
        """An op from this thread's line leaves its device for the CPU, with this many bytes."""

    def issue(
        self, stream: str, name: str, nbytes: int, inputs: Collection[Future[Any]] = ()
    ) -> Callable[[Completion], None]:
        """Before work goes to a device. Call the result with whatever tells of its end."""
