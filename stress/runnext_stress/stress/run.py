"""Starts rounds until a limit is reached or the user interrupts."""

from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from runnext_stress.signals import stop_requests
from runnext_stress.stress.display import Display
from runnext_stress.stress.totals import Totals

_TICK_SECONDS = 0.1


class Workload(Protocol):
    """What is repeated: a round of random graphs, or a run of a program. One thread calls it."""

    @property
    def totals(self) -> Totals: ...

    def start(self, index: int, readers: Executor) -> Future[Any] | None:
        """Gives the wait for the round's end, or else adds a problem to the totals."""

    def finish(self, answer: Future[Any]) -> None:
        """Counts and reports a round that has ended."""

    def tick(self) -> None:
        """Called often, to end what is overdue."""

    def close(self) -> None:
        """Ends the rounds under way, and with them the waits."""


@dataclass(frozen=True)
class Limits:
    """No round starts once any of the first five is reached. One of the first four is set."""

    runs: int | None
    seconds: float | None
    tasks: int | None
    tasks_and_nodes: int | None
    max_failures: int
    processes: int

    def fraction_done(self, totals: Totals, rounds: int) -> float:
        parts = (
            (rounds, self.runs),
            (totals.seconds(), self.seconds),
            (totals.tasks, self.tasks),
            (totals.tasks + totals.engine_nodes, self.tasks_and_nodes),
        )
        return min(1, max(done / limit for done, limit in parts if limit is not None))

    def allow_another(self, totals: Totals, begun: int) -> bool:
        has_failed = totals.problems or len(totals.failures) >= self.max_failures
        return not begun or not (has_failed or self.fraction_done(totals, begun) >= 1)


def run(workload: Workload, limits: Limits, display: Display) -> None:
    with stop_requests() as stop, display:
        _play_rounds(workload, limits, display, stop)
    workload.totals.was_interrupted = bool(stop)


def _play_rounds(workload: Workload, limits: Limits, display: Display, stop: list[int]) -> None:
    totals, begun = workload.totals, 0
    busy: set[Future[Any]] = set()
    # The standard pool, as the scheduler under test must not be able to hang this loop.
    with ThreadPoolExecutor(limits.processes) as readers, closing(workload):
        while not stop:
            while len(busy) < limits.processes and limits.allow_another(totals, begun):
                if (answer := workload.start(begun, readers)) is not None:
                    busy.add(answer)
                begun += 1
            if not busy:
                return
            done, busy = wait(busy, _TICK_SECONDS, FIRST_COMPLETED)
            for answer in done:
                workload.finish(answer)
            workload.tick()
            display.progress(totals, limits.fraction_done(totals, totals.rounds))
