"""When a runner claims BLAS threads, and how many.

Tasks known to be cheap claim nothing, so the hot path never calls a library.
"""

from typing import TYPE_CHECKING

from runnext.core.blas import GOVERNOR, LARGE_SECONDS, PROMOTION_SECONDS, Claim
from runnext.core.costs import Cost

if TYPE_CHECKING:
    from runnext.core.runner import Runner
    from runnext.core.scheduler import Scheduler


class BlasPolicy:
    """One executor's `blas_threads`. `claim` and `release` run on the runner's own thread."""

    __slots__ = ("_fixed", "_had_rivals", "_scheduler")

    def __init__(self, scheduler: "Scheduler", fixed: int | None) -> None:
        self._scheduler = scheduler
        self._fixed = fixed
        self._had_rivals = False  # when shares were last worked out, under the governor's lock

    def on_waking(self, runner: "Runner") -> None:
        """A second worker is up because a task outran its estimate, or soon may."""
        pool = self._scheduler.pool
        runner.owes_blas = self._fixed is not None or len(pool.idle) + 1 < len(pool.workers)

    def claim(self, runner: "Runner", cost: Cost) -> None:
        claim = runner.blas_claim
        if self._fixed is None and not cost.may_use_blas:
            return
        runner.owes_blas = False
        if claim is not None and runner.callers:  # run inline, it shares its waiter's
            return
        threads = self._fixed or (None if cost.last_seconds >= LARGE_SECONDS else 1)
        is_new = claim is None or threads is None or claim.threads != threads
        if claim is None:
            claim = runner.blas_claim = Claim(threads, self._rivals)
        claim.threads, claim.since = threads, self._scheduler.clock()
        if is_new:
            GOVERNOR.take(claim)
        if self._fixed is None:
            self._scheduler.monitor.arm()

    def release(self, runner: "Runner") -> Claim | None:
        claim, runner.blas_claim = runner.blas_claim, None
        runner.owes_blas = self._fixed is not None
        if claim is not None:
            GOVERNOR.drop(claim)
        return claim

    def release_if_last(self, runner: "Runner") -> None:
        """Before a result is announced, so that its reader finds the setting restored."""
        if not (runner.callers or self._scheduler.pool.has_work()):
            self.release(runner)

    def resume(self, runner: "Runner", claim: Claim) -> None:
        runner.blas_claim, runner.owes_blas = claim, False
        GOVERNOR.take(claim)
        if self._fixed is None:
            self._scheduler.monitor.arm()

    def promotable(self) -> list[Claim]:
        """The claims that may yet be due more threads than they have."""
        if self._fixed is not None:
            return []
        claims = [runner.blas_claim for runner in self._scheduler.pool.active_runners()]
        return [claim for claim in claims if claim and (claim.threads or self._had_rivals)]

    def promote_long_runners(self) -> None:
        """For the monitor. A rival that held no claim has left without a word."""
        claims, now = self.promotable(), self._scheduler.clock()
        for claim in claims:
            if now - claim.since >= PROMOTION_SECONDS:
                claim.threads = None
        if any(claim.threads is None for claim in claims):
            GOVERNOR.review()

    def _rivals(self) -> int:
        pool = self._scheduler.pool
        rivals = len(pool.workers) if pool.has_work() else len(pool.workers) - len(pool.idle)
        self._had_rivals = rivals > 1
        return rivals
