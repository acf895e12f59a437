"""Many calls of one function, which share a few tasks.

A *batch* holds calls of a `map`. A few *carriers* stand for it in the queues. A carrier is a task
that learns its call only as it starts, when it queues a successor and claims the oldest. If the
calls are short it goes on to claim more, one at a time, for a *stretch*. Its last call ends as
any task does, so an error, a coroutine or a slow call needs nothing of its own.

Why a call that blocks strands no other
---------------------------------------
Nobody claims a call ahead of running it, and a carrier queues its successor before it claims any.
So `width` carriers have yet to claim, or one for each unclaimed call if those are fewer. No more
than `width` workers take tasks at once, and a successor goes to the head of the global queue. So
when a worker gets past the batch to a later task, each call that is left has a worker about to
claim it. Calls start in order, as separate tasks would.

Giving each worker a part of the input would not do. If calls meet in pairs, two workers that
begin at calls 0 and 50 wait for ever.

Why a stretch ends early
------------------------
A stretch reads the clock after each call. It also ends for a task that is ready to resume, a task
in the `runnext` slot, a cancellation or a waiting reader, since the worker would have turned to
each of those between two tasks.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from types import CodeType, CoroutineType
from typing import TYPE_CHECKING, Any
from weakref import ref

from runnext.core.contexts import context_copier, unshared
from runnext.core.costs import Cost
from runnext.core.current import current
from runnext.core.future import CANCELLED, DONE, Future, settled
from runnext.core.task import Task

if TYPE_CHECKING:
    from runnext.core.runner import Runner
    from runnext.core.scheduler import Scheduler
    from runnext.core.scope import Scope

MAX_CALLS = 4096  # in one batch, so that workers begin while a long input is being read
STRETCH_SECONDS = 250e-6  # well below the monitor's period, so that the worker never looks stuck

NO_VALUE = object()

_PATIENCE = 2 * STRETCH_SECONDS  # of a reader that lets a stretch end by itself
# A call's index is the number of calls after it, so the oldest is at the end of every list.
_INDICES = [*range(MAX_CALLS)]
_NO_CALL = -1
_NO_CALL_YET = (DONE,)  # as a carrier's inputs, which makes its runner call `_take_inputs`


def has_short_calls(scheduler: "Scheduler", cost: Cost) -> bool:
    """Whether a stretch is likely to run several calls. One long call does not rule that out."""
    return cost.seconds <= scheduler.costly_seconds or cost.last_seconds < STRETCH_SECONDS / 2


class _Nowhere:
    """Takes the values of a map that nobody can read."""

    def __setitem__(self, index: int, value: object) -> None:
        pass


_NOWHERE = _Nowhere()


class Batch:
    """The workers' side. It holds the results weakly, so a map that is dropped keeps none."""

    __slots__ = (
        "carriers",
        "cost",
        "dropped",
        "error",
        "is_nested",
        "is_unary",
        "items",
        "pool",
        "results",
        "scheduler",
        "turn",
        "unclaimed",
        "wanted",
        "width",
    )

    def __init__(
        self,
        scheduler: "Scheduler",
        cost: Cost,
        items: list[Any],
        is_unary: bool,
        results: "Results",
    ) -> None:
        self.scheduler, self.pool = scheduler, scheduler.pool
        self.cost = cost
        self.width = scheduler.settings.io_workers
        self.is_nested = (runner := current.runner) is not None and runner.scheduler is scheduler
        self.is_unary = is_unary  # an item is then the argument, and not a tuple of them
        self.items = items[::-1]  # whoever claims a call clears its item
        self.unclaimed = _INDICES[: len(items)]  # whoever pops an index owns that call
        self.carriers: dict[Carrier, None] = {}  # unfinished; anyone adds and removes
        self.results = ref(results)
        # Calls that will never run, and why. Whoever drops any writes the reason first.
        self.dropped: list[int] = []
        self.error: BaseException = CANCELLED
        # The reader writes these and then looks for its call's outcome. Whoever stores an
        # outcome then reads these. So one of them sees the other.
        self.turn: _Turn | None = None
        self.wanted = _NO_CALL  # the stretch that runs this call ends with it

    def submit(
        self,
        fn: Callable[..., Any],
        name: str,
        scope: "Scope | None",
        line: tuple[CodeType, int],
    ) -> None:
        try:
            self.scheduler.batches[self] = None
            for _ in range(min(self.width, len(self.items))):
                Carrier(self, fn, name, line).submit(scope)
        except BaseException:
            self.cancel()
            raise

    def backlog(self) -> int:
        """The unclaimed calls that have no cell of their own in a queue."""
        return max(len(self.unclaimed) - self.width, 0)

    def cancel(self) -> None:
        self.drop(CANCELLED)
        self.retire()

    def drop(self, error: BaseException) -> None:
        """End the unclaimed calls. Any thread may call this, and repeat it after Ctrl-C."""
        if self.unclaimed:
            self.error = error
            taken: list[int] = []
            try:
                with suppress(IndexError):  # in C, so that Ctrl-C cannot lose one
                    taken.extend(iter(self.unclaimed.pop, _NO_CALL))
            finally:
                self.dropped += taken
            self.scheduler.counters.add(error, len(taken))
            for index in taken:
                self.items[index] = None
        self.scheduler.batches.pop(self, None)
        self.wake_reader()

    def retire(self) -> None:
        """Cancel the unstarted carriers once no call is left, or a group would wait for them."""
        self.scheduler.batches.pop(self, None)
        for carrier in [*self.carriers]:
            if carrier._cell:
                carrier.cancel()

    def wake_reader(self) -> None:
        """Wake the reader if the call that it waits for has an outcome."""
        turn = self.turn
        if turn is not None and (results := self.results()) and results.has(turn.index):
            turn._settle_unstarted(None)

    def _on_done(self, carrier: Any) -> None:
        self.carriers.pop(carrier, None)
        if carrier._exception is not None and not carrier.has_call():
            self.drop(carrier._exception)  # what has stopped it would stop every call
        elif self.turn is not None:
            self.wake_reader()


class Carrier(Task[Any]):
    """A task that runs one or more calls of a batch, and learns which only as it starts."""

    __slots__ = ("_batch", "index")

    def __init__(self, batch: Batch, fn: Any, name: str | None, line: tuple[CodeType, int]) -> None:
        self.index = _NO_CALL  # of the call that it is on; its own thread writes it
        Task.__init__(self, batch.scheduler, fn, (), None, batch.cost)
        self._name = name
        self._code, self._offset = line
        self._inputs, self._unchecked = _NO_CALL_YET, ()
        self._batch = batch  # until it starts
        self._listeners = [batch]

    def has_call(self) -> bool:
        return self.index != _NO_CALL

    def submit(self, scope: "Scope | None") -> None:
        try:
            self._batch.carriers[self] = None
            if scope is not None:
                scope.enrol(self)
            self._scheduler.submit(self)
            if scope is not None:
                scope.confirm(self)
        except BaseException:
            self._scheduler.retract(self)
            raise

    def _take_inputs(self) -> bool:
        """Claim a call. False if none is left."""
        batch, self._inputs = self._batch, ()
        del self._batch
        if len(batch.unclaimed) > batch.width:
            self._queue_successor(batch)
        try:
            self.index = index = batch.unclaimed.pop()
        except IndexError:
            return False
        if index == 0:
            batch.retire()
        scheduler = self._scheduler
        if index > 0 and has_short_calls(scheduler, self._cost) and scheduler.observer is None:
            self._fn, self._args = Carrier._run_stretch, (self, batch, self._fn)
        else:
            item, batch.items[index] = batch.items[index], None
            self._args = (item,) if batch.is_unary else item
            self._stand_for_call(batch)
        return True

    def _queue_successor(self, batch: Batch) -> None:
        scheduler, cost = self._scheduler, self._cost
        successor = Carrier(batch, self._fn, self._name, (self._code, self._offset))
        context: Context | None = self._context
        successor._context = None if context is None else unshared(context.copy())
        successor._scope = scope = self._scope
        batch.carriers[successor] = None
        if scope is not None:
            scope.watch(successor)
        successor._is_ready = True
        if batch.is_nested:  # a task's own tasks keep no order, and must not starve the others
            scheduler.enqueue(successor._cell, cost)
        else:
            batch.pool.global_queue.appendleft(successor._cell)
            batch.pool.notify(urgent=cost.seconds > scheduler.costly_seconds)

    def _stand_for_call(self, batch: Batch) -> None:
        """From here on, the outcome of its present call is its own."""
        if (results := batch.results()) is not None:
            results.tasks[self.index] = self

    def _run_stretch(self, batch: Batch, fn: Callable[..., Any]) -> Any:
        """Run calls for as long as the worker would have gone straight on to the next."""
        runner = current.runner
        assert runner is not None
        worker, clock, resuming = runner.worker, self._scheduler.clock, batch.pool.resuming
        assert worker is not None
        index, scope, new_context = self.index, self._scope, context_copier()
        items, is_unary, pop_index = batch.items, batch.is_unary, batch.unclaimed.pop
        values: Any = getattr(batch.results(), "values", _NOWHERE)
        began, ran_before = clock(), worker.tasks_run
        deadline = began + STRETCH_SECONDS
        try:
            while True:
                context = new_context()
                if is_unary:
                    result = context.run(fn, items[index])
                else:
                    result = context.run(fn, *items[index])
                items[index] = None
                if type(result) is CoroutineType:
                    self._context = context
                    return result
                if (
                    clock() > deadline
                    or batch.wanted == index
                    or resuming
                    or worker.queue.slot_full
                    or runner.worker is not worker
                    or not worker.next_review
                    or (scope is not None and scope.cancelled)
                ):
                    return result
                try:
                    self.index = following = pop_index()
                except IndexError:
                    return result
                worker.tasks_run += 1
                values[index] = result
                result = None
                if batch.wanted == index:
                    batch.wake_reader()
                index = following
        finally:
            items[index] = None
            if runner.worker is worker:
                self._account(runner, worker.tasks_run - ran_before + 1, clock() - began)
            self._end_stretch(batch)
            del self, batch, fn, scope, items, pop_index, values  # a traceback holds this frame
            context = result = None  # type: ignore[assignment]

    def _account(self, runner: "Runner", calls: int, seconds: float) -> None:
        """Learn the cost of a call. The runner would learn that of the whole stretch."""
        worker, cost, costly = runner.worker, self._cost, self._scheduler.costly_seconds
        assert worker is not None
        cost.learn(max(seconds - runner.waited, 0.0) / calls, costly)
        runner.waited, self._cost = 0.0, Cost(cost.seconds)
        worker.ticks += calls - 1
        if cost.seconds > costly:
            worker.last_costly_tick = worker.ticks

    def _end_stretch(self, batch: Batch) -> None:
        self._stand_for_call(batch)
        if self.index == 0:
            batch.retire()
            # Spent cells look like work, for which the runner would keep its BLAS request.
            queue = batch.pool.global_queue
            if len(queue) <= batch.width and not any(queue.copy()):
                batch.pool.drop_spent_head()


class Results:
    """The reader's side of a batch. Carriers add outcomes, and the reader takes them in order."""

    __slots__ = ("__weakref__", "batch", "tasks", "values")

    def __init__(
        self, scheduler: "Scheduler", cost: Cost, items: list[Any], *, is_unary: bool
    ) -> None:
        self.values: list[Any] = [NO_VALUE] * len(items)  # of calls within a stretch; next is last
        self.tasks: dict[int, Future[Any]] = {}  # of the others, which may still be running
        self.batch = Batch(scheduler, cost, items, is_unary, self)

    def take_future(self, timeout: float | None) -> Future[Any] | None:
        """Wait for the next call to have a future, or a value. None if it is a value."""
        index = len(self.values) - 1
        if index not in self.tasks:
            self._wait_for(index, timeout)
            if self.values[index] is not NO_VALUE:
                return None
        self.values.pop()
        return self.tasks.pop(index, None) or settled(self.batch.error)

    def close(self, *, has_failed: bool) -> None:
        """Cancel what has not started. A failure that was raised stands for the rest in the log."""
        self.batch.cancel()
        for task in [*self.tasks.values()] if has_failed else ():
            if task._done:
                task._error()
        self.tasks.clear()
        self.values[:] = [NO_VALUE] * len(self.values)  # a stretch may be about to store one

    def has(self, index: int) -> bool:
        """Whether that call has an outcome or a future. Any thread may ask."""
        if index in self.tasks or index in self.batch.dropped:
            return True
        try:
            return self.values[index] is not NO_VALUE
        except IndexError:  # it has been read
            return True

    def _wait_for(self, index: int, timeout: float | None) -> None:
        batch = self.batch
        if batch.pool is not batch.scheduler.pool:
            batch.error = RuntimeError("the task was unfinished when the process forked")
            return
        if self._would_chase() and (timeout is None or timeout > _PATIENCE):
            with suppress(TimeoutError):
                self._sleep(index, _PATIENCE, ends_stretch=False)
            timeout = None if timeout is None else timeout - _PATIENCE
        self._sleep(index, timeout, ends_stretch=True)

    def _would_chase(self) -> bool:
        """A reader that keeps up with short calls would end every stretch, and be woken for it."""
        return current.runner is None and has_short_calls(self.batch.scheduler, self.batch.cost)

    def _sleep(self, index: int, timeout: float | None, *, ends_stretch: bool) -> None:
        if self.has(index):
            return
        batch = self.batch
        try:
            batch.turn = turn = _Turn(batch, index)
            if ends_stretch:
                batch.wanted = index
            if not self.has(index):
                turn._wait(timeout)
        finally:
            batch.wanted, batch.turn = _NO_CALL, None


class _Turn(Future[None]):
    """What the reader waits on while a call has no future. A hand-off or a search goes through."""

    def __init__(self, batch: Batch, index: int) -> None:
        super().__init__()
        self._scheduler = batch.scheduler
        self._carriers = batch.carriers
        self.index = index

    def _label(self) -> str:
        return "map"

    def _prerequisites(self) -> list[Carrier]:
        """The carrier that is on the call. Any other would claim it, as it is the oldest."""
        carriers = [*self._carriers]
        on_it = [carrier for carrier in carriers if carrier.index == self.index]
        return on_it or [carrier for carrier in carriers if carrier._ready_cell()][-1:]
