"""A task is a call to make and the future of its result, in one object.

Its submit line is kept as a code object and an offset, and is looked up only for an error or a
dump. A finished task drops its function and its arguments.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import InvalidStateError
from contextvars import Context, copy_context
from itertools import count
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from runnext.core.contexts import unshared
from runnext.core.coroutines import Parked
from runnext.core.costs import Cost
from runnext.core.failure import WatchedFailure, note_task, safe_to_raise, without_cancellations
from runnext.core.future import CANCELLED, EMPTY, Dependency, Future
from runnext.core.run_queue import ClaimCell
from runnext.core.text import label_of
from runnext.core.waitable import Waitable
from runnext_devices.device import Device

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler
    from runnext.core.scope import Scope

T = TypeVar("T")

_next_rank = count(1).__next__


class WrappedCall:
    """Stands in for a task's function, in a way that nothing else sees."""

    __slots__ = ("func", "wrapped")

    def __init__(self, fn: Any) -> None:
        self.wrapped = fn
        self.func = getattr(fn, "func", fn)  # spelled as in `partial`, to lend the task its name


class Task(Future[T]):
    __slots__ = (
        "_args",
        "_code",
        "_context",
        "_cost",
        "_fn",
        "_inputs",
        "_is_ready",
        "_kwargs",
        "_name",
        "_offset",
        "_required",
        "_scheduler",
        "_scope",
        "_unchecked",
    )

    _scheduler: "Scheduler"
    # Where it was submitted; set only if a user did. Finding the line is left until it fails.
    _code: CodeType
    _offset: int
    _unchecked: Iterable[Future[Any]]  # the inputs not yet listened to; set only if there are any
    _device: Device | None = None  # set only if it runs on one other than the CPU
    _is_internal = False  # set if it only starts or ends work elsewhere, whose name it bears
    _rank = 0  # none; see `OpTask`

    def __init__(
        self,
        scheduler: "Scheduler",
        fn: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        cost: Cost,
    ) -> None:
        # Repeats Future.__init__, to save a call per task.
        self._cell = [self]
        self._result = None
        self._exception = None
        self._done = False
        self._listeners = EMPTY

        self._scheduler = scheduler
        self._cost = cost
        self._is_ready = False  # raised as it is queued; from then on a waiter may claim it
        self._name: str | None = None
        self._scope: Scope | None = None  # of its group
        # The cell's owner drops these five when it is finished with them.
        self._fn: Any = fn
        self._args: Sequence[Any] = args
        self._kwargs = kwargs
        context = copy_context()  # if it is empty, another is made when it starts
        self._context: Any = unshared(context) if context else None
        self._inputs: tuple[Future[Any], ...] = ()

    def set_running_or_notify_cancel(self) -> bool:
        raise RuntimeError("a task is started by its executor")

    def __repr__(self) -> str:
        name = "" if self._name is None and self._fn is None else f"{self._label()!r} "
        return f"<Future {name}at {id(self):#x} {self._describe_state()}>"

    def _label(self) -> str:
        return label_of(self._fn) if self._name is None else self._name

    def _describe_wait(self) -> str:
        return f"for the task {self._label()!r}"

    def _is_users(self) -> bool:
        """Whether it came through `submit`, and is not one of our own, such as a tensor op."""
        return hasattr(self, "_code")

    def _runs_users_code(self) -> bool:
        """If so, it counts towards `max_workers`, and runs on no other task's thread."""
        return self._is_users() and not self._is_internal

    def _prerequisites(self) -> Iterable[Waitable]:
        if type(fn := self._fn) is Parked:
            return fn.futures if fn.needs_all else ()
        return self._inputs

    def _ready_cell(self) -> ClaimCell | None:
        if type(fn := self._fn) is Parked:
            return fn.cell if fn.latch.is_set else None
        return self._cell if self._is_ready else None

    def _set(self, result: Any, error: BaseException | None) -> None:
        if not self._settle_unstarted(error, result):
            raise InvalidStateError(f"already started: {self!r}")

    def _unclaim(self) -> ClaimCell:
        """Put a task that has not started back in its cell. Hold the transition lock."""
        if self._cell is EMPTY:  # it has been parked
            self._cell = []
        self._cell.append(self)
        return self._cell

    def _stand_for(self, name: str, caller: FrameType) -> None:
        """Make it a part of a user's call that runs elsewhere."""
        self._code, self._offset = caller.f_code, caller.f_lasti
        self._name, self._is_internal = name, True

    def _own_context(self) -> Context:
        """The context in which it will run."""
        if self._context is None:
            self._context = Context()
        context: Context = self._context
        return context

    def _call(self) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        """Its function and arguments, until it ends."""
        fn = self._fn
        fn = fn.wrapped if issubclass(type(fn), WrappedCall) else fn
        return fn, self._args, self._kwargs or {}

    def _has_started(self) -> bool:
        """Whether its cell stands for a later step of an `async def` task."""
        return type(self._fn) is Parked

    def _claim(self) -> bool:
        try:
            self._cell.pop()
        except IndexError:
            return False
        return True

    def _abandon(self) -> None:
        self._scheduler.counters.add_task(self)
        self._let_go()
        if (observer := self._scheduler.observer) is not None:
            observer.finish(self)

    def _let_go(self) -> None:
        self._fn = self._kwargs = self._context = None
        self._args = self._inputs = self._unchecked = ()
        self._scheduler.unblock(self)

    def _is_told_to_stop(self) -> bool:
        return self._scheduler.cancelling or (self._scope is not None and self._scope.cancelled)

    _poll_for_stop = _is_told_to_stop  # for the task's own code, whose step it ends in race mode

    def _stop_early(self) -> None:
        """Called when shutdown cancels. A subclass that cannot poll while it runs overrides it."""

    def _raised(self, error: BaseException) -> None:
        """Store the outcome of a task that ran, and ended with `error`."""
        if self._is_told_to_stop():
            if (rest := without_cancellations(error)) is None:
                if self._scope is None or (rest := self._scope.error_for(self)) is None:
                    self._exception = CANCELLED
                    return
                rest.__cause__ = error  # which shows where it had got to
            error = rest
        error, label = safe_to_raise(error), self._label()
        if self._is_users():
            note_task(error, label, self._code, self._offset)
        else:  # our own frames, which hold the tensors that will hold this error
            error.__traceback__ = None
        self._result, self._exception = WatchedFailure(error, label), error

    def _depend_on(self, inputs: tuple[Future[Any], ...], required: int) -> None:
        """Wait for all `inputs`, and share the failure of the first `required` of them."""
        self._inputs = inputs
        self._required = required
        self._unchecked = reversed(inputs)

    def _on_done(self, source: Future[Any] | None) -> None:
        """Listen to the next unfinished input, or enter a queue. `source` is None for a new task.

        One at a time, so only one thread ever advances a task and no counter is
        shared. Last first, since that one tends to finish last.
        """
        for other in self._unchecked:
            if not other._done_relaxed and other._listen(self):
                return
        scheduler = self._scheduler
        if not scheduler.policies or not self._cell or scheduler.admit(self, self._cell):
            self._is_ready = True
            scheduler.enqueue(self._cell, self._cost, source is None, self._rank)
            scheduler.blocked.pop(self, None)
            if scheduler.joiners or self._demand is not None:
                scheduler.unblock(self)

    def _on_done_again(self, source: Future[Any]) -> None:
        """Ctrl-C may have cut `_on_done` short. If it did not, the task is queued twice."""
        _InputRecheck(self)._on_done(source)

    def _become_ready(self) -> None:
        self._unchecked = ()
        self._on_done(self)

    def _take_inputs(self) -> bool:
        """Put values in the place of future arguments, or else share the first one's failure."""
        inputs = self._inputs
        self._inputs = self._unchecked = ()
        if inputs is self._args:  # all its arguments are futures
            values = []
            for source in inputs:
                if source._exception is not None:
                    self._result, self._exception = source._result, source._exception
                    return False
                values.append(source._result)
            self._args = values
            return True
        for source in inputs[: self._required]:
            if source._exception is not None:
                self._result, self._exception = source._result, source._exception
                return False
        if not self._args and not self._kwargs:
            return True
        try:
            self._args = tuple([a._value() if isinstance(a, Dependency) else a for a in self._args])
            if kwargs := self._kwargs:
                for key, argument in kwargs.items():
                    kwargs[key] = (
                        argument._value() if isinstance(argument, Dependency) else argument
                    )
        except BaseException as error:
            self._raised(error.with_traceback(None))
            return False
        return True


class _InputRecheck:
    """Goes through a task's inputs by itself, since the task's own place in them may be lost."""

    __slots__ = ("_task", "_unchecked")

    def __init__(self, task: Task[Any]) -> None:
        self._task = task
        self._unchecked = iter(task._inputs)

    def _on_done(self, source: Future[Any]) -> None:
        for other in self._unchecked:
            if other._listen(self):
                return
        self._task._become_ready()
        self._task._scheduler.repeat_wake_ups()

    def _on_done_again(self, source: Future[Any]) -> None:
        self._task._on_done_again(source)


class OpTask(Task[T]):
    """A task of runnext's own, such as a tensor op. It passes later ones near the head of a queue.

    In plain FIFO order, each value would wait for its second reader behind all the independent
    work, so every such value would be alive, and out of cache, at once. Its *rank* is its place in
    the order of creation.
    """

    __slots__ = ("_rank",)

    def __init__(
        self,
        scheduler: "Scheduler",
        name: str,
        fn: Callable[[], T],
        cost: Cost,
        needs: Sequence[Future[Any]] = (),
        follows: Sequence[Future[Any]] = (),
    ) -> None:
        """It calls `fn` after `needs` have succeeded and `follows` have ended."""
        super().__init__(scheduler, fn, (), None, cost)
        self._rank = _next_rank()
        self._name = name
        if needs or follows:
            self._depend_on((*needs, *follows), len(needs))


class InternalTask(OpTask[T]):
    """An op that only starts or ends work elsewhere, as on a device, and has its name."""

    __slots__ = ()

    _is_internal = True
