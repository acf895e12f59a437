"""Random jobs with timers and timeouts, which several submitters give to a group with a limit."""

import concurrent.futures
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import runnext
from runnext_stress.stress.settings import Fault, Round
from runnext_stress.stress.task_runs import InjectedError
from runnext_stress.stress.trial import DELAYS, Payload, Status, Trial, without_awaiting

_ACTS = ("return", "return", "timer", "nest")
_STUCK = ("hang", "hang in a child")  # only a timeout or a cancellation ends these
_MAX_JOBS = 40


@dataclass(slots=True)
class LimitedJob:
    number: int
    act: str = "return"
    awaits: bool = False
    timeout: float | None = None


@dataclass(frozen=True)
class Jobs:
    jobs: list[LimitedJob]
    limit: int | None = None  # with none there is no group, so a timeout stops no other job
    submitters: int = 1  # the first is the block itself, and the others are `async def` tasks


def generate(rng: random.Random, settings: Round) -> Jobs:
    count = rng.randint(1, min(settings.size // 10 + 1, _MAX_JOBS))
    jobs = [LimitedJob(x, rng.choice(_ACTS), rng.random() < 0.5) for x in range(count)]
    limit = rng.choice((None, 1, 2, 3, 8))
    if Fault.TIMEOUTS in settings.faults:
        for job in jobs:
            if rng.random() < (0.02 if limit else 0.6):
                job.act, job.timeout = rng.choice(_ACTS + _STUCK), rng.choice(DELAYS)
    if Fault.ERRORS in settings.faults and rng.random() < 0.25:
        rng.choice(jobs).act = "raise"
    if Fault.CANCELLATIONS in settings.faults and limit and rng.random() < 0.3:
        # Those that hang leave room for the one that cancels.
        canceller, *hanging = rng.sample(jobs, min(rng.randint(1, limit), count))
        canceller.act = "cancel"
        for job in hanging:
            job.act = rng.choice(_STUCK)
    return Jobs(jobs, limit, rng.randint(1, 3))


class JobsTrial(Trial):
    kind = "jobs"

    def __init__(self, executor: runnext.Executor, program: Jobs) -> None:
        super().__init__(executor)
        self._program = program
        self._submitter: Any = None
        self._futures: dict[int, runnext.Future[Payload]] = {}
        self._unfinished: dict[runnext.Future[Payload], None] = {}
        self._started: list[int] = []
        self._running: set[int] = set()
        self._statuses: dict[int, str] = {}

    def play(self) -> None:
        jobs, limit, count = self._program.jobs, self._program.limit, self._program.submitters
        with self.group(limit is not None, limit) as self._submitter:
            submitters = [
                self.executor.submit(self._submit_all, jobs[x::count], True)
                for x in range(1, count)
            ]
            try:
                without_awaiting(self._submit_all(jobs[::count], False))
            finally:  # a group takes no tasks once its block has ended
                self.executor.gather(submitters).result()
        futures, self._futures = self._futures, {}
        self._unfinished.clear()
        concurrent.futures.wait(futures.values())
        for number, future in futures.items():
            status = self._statuses[number] = Status.of_task(future)
            if status == Status.DONE and future.result().number != number:
                self.problems.append(f"job {number} gave a wrong result")
            if status == Status.TIMED_OUT:
                self.events.append(Fault.TIMEOUTS)
        if limit is not None:
            self.expect_errors_of(futures.values())

    def check(self) -> Iterator[str]:
        yield from super().check()
        jobs, runs = self._program.jobs, Counter(self._started)
        is_told = self._program.limit is not None and (
            not {Status.FAILED, Status.TIMED_OUT}.isdisjoint(self._statuses.values())
            or any(job.act == "cancel" and runs[job.number] for job in jobs)
        )
        for job in jobs:
            is_allowed: dict[str, bool] = {
                Status.DONE: job.act not in ("raise", *_STUCK),
                Status.FAILED: job.act == "raise",
                Status.TIMED_OUT: job.timeout is not None,
                Status.CANCELLED: is_told,
            }
            if not is_allowed.get(status := self._statuses.get(job.number, Status.CANCELLED)):
                yield f"job {job.number} ended with {status} for no reason"
            if runs[job.number] > 1:
                yield f"job {job.number} ran {runs[job.number]} times"

    async def _submit_all(self, jobs: list[LimitedJob], awaits: bool) -> None:
        for job in jobs:
            submitter, began = self._submitter.options(timeout=job.timeout), self.clock()
            body = self._work if job.awaits else self._block
            future = await submitter.asubmit(body, job) if awaits else submitter.submit(body, job)
            self._futures[job.number] = future
            future.add_done_callback(partial(self._check_end, job, began))
            if self._program.limit is not None:
                self._check_limit(future, self._program.limit)

    def _check_limit(self, future: runnext.Future[Payload], limit: int) -> None:
        """A future that is unfinished after the list was copied was unfinished at that moment."""
        self.events.append("limited_tasks")
        self._unfinished[future] = None
        count = 0
        for each in [*self._unfinished]:
            if each._done:  # in race mode, `done()` would let the job end first
                self._unfinished.pop(each, None)
            else:
                count += 1
        if count > limit:
            self.problems.append(f"{count} jobs were unfinished, with a limit of {limit}")

    def _check_end(self, job: LimitedJob, began: float, future: Any) -> None:
        if job.number in self._running:
            self.problems.append(f"the future of job {job.number} was done while it ran")
        if Status.of_task(future) == Status.TIMED_OUT and self.clock() < began + (job.timeout or 0):
            self.problems.append(f"job {job.number} timed out early")

    def _block(self, job: LimitedJob) -> Payload:
        return without_awaiting(self._work(job))

    async def _work(self, job: LimitedJob) -> Payload:
        self._started.append(job.number)
        self._running.add(job.number)
        try:
            if job.act == "hang":
                await self.silent.areceive() if job.awaits else self.silent.receive()
            elif (future := self._act(job)) is not None:
                await future if job.awaits else future.result()
            return self.payload(job.number)
        finally:
            self._running.discard(job.number)

    def _act(self, job: LimitedJob) -> Any:
        """Gives a future to wait for, if there is one."""
        if job.act == "raise":
            self.events.append(Fault.ERRORS)
            raise InjectedError(job.number)
        if job.act == "cancel":
            self.events.append(Fault.CANCELLATIONS)
            return self._submitter.cancel()
        if job.act == "timer":
            return self.timer(DELAYS[job.number % 3])
        if job.act == "nest":  # which hangs if the limit holds up the group's own work
            return self._submitter.submit(int)
        return self.executor.submit(self.silent.areceive) if job.act in _STUCK else None
