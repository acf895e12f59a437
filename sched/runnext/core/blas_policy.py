"""When a runner asks for BLAS threads, and how many.

Tasks known to be cheap ask for nothing, so the hot path never calls a library.
"""

from time import perf_counter
from typing import TYPE_CHECKING

from runnext.core.blas import GOVERNOR
from runnext.core.blas_requests import CpuUsage, ShareRequest, ThreadRequest
from runnext.core.costs import Cost

if TYPE_CHECKING:
    from runnext.core.runner import Runner
    from runnext.core.scheduler import Scheduler

# BLAS's threads spin after their last job, so waking them for a small task slows the next ones.
LARGE_SECONDS = 0.010  # a callable whose last run took less has one thread
PROMOTION_SECONDS = 0.100  # until it has been running for this long


class BlasPolicy:
    """One executor's `blas_threads`. A method that takes a runner runs on that runner's thread."""

    __slots__ = ("_fixed", "_scheduler", "_tasks")

    def __init__(self, scheduler: "Scheduler", fixed: int | None) -> None:
        self._scheduler = scheduler
        self._fixed = fixed
        # Runners and the monitor count them. If the governor did, the monitor could be asleep
        # when a passing count lowered the limit, and nobody would raise it again.
        self._tasks = 0

    def on_waking(self, runner: "Runner") -> None:
        """On a second worker even a cheap task requests threads, as estimates can be wrong."""
        pool, worker = self._scheduler.pool, runner.worker
        is_for_waiter = worker is not None and worker.demand is not None
        is_second = not is_for_waiter and len(pool.idle) + 1 < len(pool.workers)
        runner.owes_blas = self._fixed is not None or is_second

    def before_task(self, runner: "Runner", cost: Cost) -> None:
        """Request BLAS threads. The request stays in force for the cheap tasks that follow."""
        request = runner.blas_request
        if self._fixed is not None:
            if request is None:
                self.resume(runner, ThreadRequest(self._fixed))
        elif cost.may_use_blas:
            runner.owes_blas = False
            if request is None or not runner.callers:  # run inline, it shares its waiter's
                self._ask_for_share(runner, cost)
        elif isinstance(request, ShareRequest) and not runner.callers:
            request.switch_to(None)  # an op's CPU time is not the last callable's

    def release(self, runner: "Runner") -> ThreadRequest | None:
        request, runner.blas_request = runner.blas_request, None
        runner.owes_blas = self._fixed is not None
        if isinstance(request, ShareRequest):
            request.end_run()
        if request is not None:
            GOVERNOR.drop(request)
        return request

    def release_if_last(self, runner: "Runner") -> None:
        """Before a result is announced, so that its reader finds the setting restored."""
        if not (runner.callers or self._scheduler.pool.has_work()):
            self.release(runner)

    def resume(self, runner: "Runner", request: ThreadRequest) -> None:
        runner.blas_request, runner.owes_blas = request, False
        self._tasks = self._count_tasks()
        GOVERNOR.take(request)
        if self._fixed is None:
            self._scheduler.monitor.arm()

    def needs_review(self) -> bool:
        """Whether the monitor must watch for tasks that fall asleep, wake or turn out long.

        A long task that is alone has every core whatever it does, and then the monitor may sleep.
        """
        requests = self._share_requests()
        return bool(requests) and (
            self._tasks > 1
            or perf_counter() < requests[0].small_until
            or not GOVERNOR.has_one_request_and_no_limit()
        )

    def review(self) -> None:
        if self._share_requests():
            self._tasks = self._count_tasks()
            GOVERNOR.review()

    def _share_requests(self) -> list[ShareRequest]:
        requests = [runner.blas_request for runner in self._scheduler.pool.active_runners()]
        return [request for request in requests if isinstance(request, ShareRequest)]

    def _ask_for_share(self, runner: "Runner", cost: Cost) -> None:
        request, now = runner.blas_request, perf_counter()
        if not isinstance(request, ShareRequest):
            request = ShareRequest(self._concurrent_tasks)
        if cost.blas_load is None:
            cost.blas_load = CpuUsage()
        request.switch_to(cost.blas_load)
        stays_small = now < request.small_until
        is_small = 0 < cost.last_seconds < LARGE_SECONDS
        request.small_until = now + PROMOTION_SECONDS if is_small else 0.0
        terms = (request.is_quiet(), self._count_tasks())
        # A run of small tasks does not take the governor's lock.
        if not (is_small and stays_small and terms == request.terms):
            request.terms = terms
            self.resume(runner, request)

    def _concurrent_tasks(self) -> int:
        return self._tasks

    def _count_tasks(self) -> int:
        """How many tasks run, or are about to."""
        pool = self._scheduler.pool
        return len(pool.workers) + len(pool.extras) - (0 if pool.has_work() else len(pool.idle))
