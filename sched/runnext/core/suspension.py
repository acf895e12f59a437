"""How a task waits: its thread sleeps, and its worker goes on without it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from runnext.core.blas_requests import ThreadRequest
from runnext.core.deadlock import Wait
from runnext.core.future import Future
from runnext.core.run_queue import Ticket
from runnext.core.task import Task
from runnext_devices.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.runner import Runner

_MAX_PROMOTED = 8


class Suspender:
    """The waiting side of one runner. Used on that runner's thread only."""

    __slots__ = ("awaited", "blas_claim", "open_blocks", "runner", "scheduler")

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.scheduler = runner.scheduler
        self.awaited: Collection[Future[Any]] = ()  # while it sleeps; anyone may read
        self.open_blocks: set[object] = set()  # of `blocking()`; they need not nest
        self.blas_claim: ThreadRequest | None = None  # the runner's, while it has no worker

    def suspend(
        self,
        latch: Latch,
        timeout: float | None,
        futures: Collection[Future[Any]] = (),
        *,
        needs_all: bool = True,
    ) -> None:
        """Wait for `latch`, which all or any of `futures` will set. Every wait comes here."""
        if latch.is_set or (timeout is not None and timeout <= 0):
            return
        runner = self.runner
        tasks = runner.callers if runner.task is None else [*runner.callers, runner.task]
        if timeout is not None or not futures or not tasks:
            self._sleep(latch, timeout, futures)
            return
        wait = Wait(tuple(tasks), futures, needs_all, latch)
        self.scheduler.begin_wait(wait)
        try:
            self._sleep(latch, None, futures)
        finally:
            self.scheduler.end_wait(wait)
        wait.raise_if_broken()

    @contextmanager
    def blocking(self) -> Iterator[None]:
        if self.runner.is_helping():  # and so has no worker to give up
            yield
            return
        if not self.open_blocks:
            if (tracer := self.scheduler.tracer) is not None:
                tracer.resume(on_worker=False)
            self._step_aside()
        block = object()
        self.open_blocks.add(block)
        try:
            yield
        finally:
            if block in self.open_blocks:
                self.open_blocks.remove(block)
                if not self.open_blocks:
                    self.end_blocking()

    def end_blocking(self) -> None:
        """Also for a task that ends with a block still open, as in a suspended generator."""
        self.open_blocks.clear()
        self._rejoin([self.runner])
        if (tracer := self.scheduler.tracer) is not None:
            tracer.resume()

    def _sleep(self, latch: Latch, timeout: float | None, futures: Collection[Future[Any]]) -> None:
        if (tracer := self.scheduler.tracer) is None:
            self._sleep_aside(latch, timeout, futures)
        else:
            tracer.wait(futures, self._sleep_aside, latch, timeout, futures)

    def _sleep_aside(
        self, latch: Latch, timeout: float | None, futures: Collection[Future[Any]]
    ) -> None:
        runner, scheduler = self.runner, self.scheduler
        if runner.worker is None:
            latch.block(timeout)
            return
        self._promote(futures)
        self._step_aside()
        ticket: Ticket = [runner]
        latch.wake = partial(scheduler.resume, ticket)
        deadline = None if timeout is None else scheduler.clock() + timeout
        self.awaited = futures
        while not latch.is_set:
            left = None if deadline is None else deadline - scheduler.clock()
            if not runner.resume_bell.wait(left):
                break
        self.awaited = ()
        self._rejoin(ticket)

    def _promote(self, futures: Collection[Future[Any]]) -> None:
        """Let awaited tasks jump the queues, so that nested waits go depth first."""
        scheduler = self.scheduler
        if len(futures) > _MAX_PROMOTED:
            return
        for future in list(futures):
            if (
                isinstance(future, Task)
                and future._scheduler is scheduler
                and future._ticket
                and future not in scheduler.blocked
            ):
                scheduler.pool.awaited.append(future._ticket)
                return

    def _step_aside(self) -> None:
        runner, pool = self.runner, self.scheduler.pool
        worker, limit = runner.worker, self.scheduler.settings.max_threads
        assert worker is not None
        pool.suspended.add(runner)
        if len(pool.suspended) >= limit:
            pool.suspended.remove(runner)
            raise RuntimeError(
                f"cannot wait: that would leave none of max_threads={limit} threads to run tasks. "
                "Raise max_threads, pass the future as an argument, or await it in an async task"
            )
        worker.handoffs += 1
        if runner.blas_claim is not None and self.scheduler.blas is not None:
            self.blas_claim = self.scheduler.blas.release(runner)
        finder = self.scheduler.finder
        if len(pool.suspended) == 1:
            finder.restart_fair_turns()
        if not pool.resuming or finder.fair_turn_is_due() or not pool.hand_over(runner):
            pool.release(runner)
        if not pool.has_work():
            return
        if pool.idle and not pool.wake() and len(pool.runners) <= len(pool.suspended):
            self._rejoin([runner])
            raise RuntimeError("cannot wait: the system will not start another thread to run tasks")
        self.scheduler.monitor.arm()

    def _rejoin(self, ticket: Ticket) -> None:
        """Get a worker back. Whoever empties `ticket` provides it."""
        runner, pool = self.runner, self.scheduler.pool
        # A thread that was woken for the queues' fair turn must get to the worker first.
        gives_way = pool.parked and pool.has_work() and self.scheduler.finder.fair_turn_is_due()
        if ticket and not gives_way and (worker := pool.take_idle()) is not None:
            try:
                ticket.pop().worker = worker
            except IndexError:
                pool.put_idle(worker)
            if pool.has_work():  # a thread may have been woken for that worker, in vain
                pool.notify(urgent=True)
        if ticket:
            self.scheduler.resume(ticket)
        while runner.worker is None:
            runner.resume_bell.wait()
        pool.suspended.remove(runner)
        claim, self.blas_claim = self.blas_claim, None
        if claim is not None and self.scheduler.blas is not None:
            self.scheduler.blas.resume(runner, claim)
