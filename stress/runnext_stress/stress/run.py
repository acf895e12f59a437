"""Handing rounds to processes until a limit is reached, or the user has had enough."""

import signal
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from runnext_stress.stress import saved
from runnext_stress.stress.display import Display
from runnext_stress.stress.plan import Round
from runnext_stress.stress.processes import RoundProcess
from runnext_stress.stress.tally import Tally

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Campaign:
    """No round starts once any limit is reached. At least one of the first three is set."""

    runs: int | None
    seconds: float | None
    tasks: int | None
    max_failures: int
    max_growth: int | None
    first: Round
    seeds_vary: bool  # else every round is the first again
    processes: int
    folder: Path

    def fraction_done(self, tally: Tally, rounds: int) -> float:
        parts = (rounds, self.runs), (tally.seconds(), self.seconds), (tally.tasks, self.tasks)
        return min(1, max(done / limit for done, limit in parts if limit is not None))

    def next_round(self, tally: Tally, begun: int) -> Round | None:
        is_over = self.fraction_done(tally, begun) >= 1 or len(tally.failures) >= self.max_failures
        if begun and is_over:
            return None
        return replace(self.first, seed=self.first.seed + begun) if self.seeds_vary else self.first


def run(campaign: Campaign, display: Display) -> Tally:
    tally = Tally(campaign.first)
    with _stop_requests() as stop_requests, display:
        _play_rounds(campaign, tally, display, stop_requests)
    tally.was_interrupted = bool(stop_requests)
    tally.judge(seeds_vary=campaign.seeds_vary, max_growth=campaign.max_growth)
    return tally


def _play_rounds(campaign: Campaign, tally: Tally, display: Display, stop: list[int]) -> None:
    begun = 0
    idle: list[RoundProcess] = []
    busy: dict[Future[bytes], RoundProcess] = {}
    # The standard pool, as the scheduler under test must not be able to hang its own judge.
    with ThreadPoolExecutor(campaign.processes) as readers, ExitStack() as cleanup:
        while not stop:
            while len(busy) < campaign.processes and (plan := campaign.next_round(tally, begun)):
                if not idle:
                    idle.append(RoundProcess())
                    cleanup.callback(idle[-1].close)
                process = idle.pop()
                process.begin(plan)
                busy[readers.submit(process.read_answer)] = process
                begun += 1
            if not busy:
                return
            for answer in wait(busy, _TICK_SECONDS, FIRST_COMPLETED).done:
                process = busy.pop(answer)
                _take_result(process, answer.result(), campaign.folder, tally, display)
                if process.is_usable:
                    idle.append(process)
                else:
                    process.close()
            for process in busy.values():
                process.kill_if_overdue()
            display.progress(tally, campaign.fraction_done(tally, tally.rounds))


def _take_result(
    process: RoundProcess, answer: bytes, folder: Path, tally: Tally, display: Display
) -> None:
    result = process.result(answer)
    tally.add(result, process.pid)
    if not result.problems:
        if result.details:
            display.say(f"round {process.plan.seed} printed:", result.details.rstrip())
        return
    failure = {**saved.describe(process.plan, result), "file": None}
    try:
        failure["file"] = str(saved.save(process.plan, result, folder))
    except OSError as error:
        display.say(f"cannot save the next failure: {error}")
    tally.failures.append(failure)
    display.failure(failure)


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM only leave a note, so they cannot cut short a start or a clean-up."""
    requests: list[int] = []
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda number, frame: requests.append(number))
                restore.callback(signal.signal, number, before)
        yield requests
