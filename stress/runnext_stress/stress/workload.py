"""Rounds of random graphs, played by processes that last until one of their rounds fails."""

from concurrent.futures import Executor, Future
from dataclasses import replace
from pathlib import Path

from runnext_stress.stress import saved
from runnext_stress.stress.display import Display
from runnext_stress.stress.processes import RoundProcess
from runnext_stress.stress.settings import Round
from runnext_stress.stress.totals import RoundTotals


class RoundWorkload:
    def __init__(self, first: Round, folder: Path, display: Display, *, seeds_vary: bool) -> None:
        self.totals = RoundTotals(first)
        self._seeds_vary = seeds_vary  # else every round is the first again
        self._folder = folder
        self._display = display
        self._idle: list[RoundProcess] = []
        self._busy: dict[Future[bytes], RoundProcess] = {}

    def start(self, index: int, readers: Executor) -> Future[bytes]:
        first = self.totals.first
        process = self._idle.pop() if self._idle else RoundProcess()
        process.begin(replace(first, seed=first.seed + index) if self._seeds_vary else first)
        self._busy[answer := readers.submit(process.read_answer)] = process
        return answer

    def finish(self, answer: Future[bytes]) -> None:
        process = self._busy[answer]
        settings, result = process.settings, process.result(answer.result())
        del self._busy[answer]
        if process.is_usable:
            self._idle.append(process)
        else:
            process.close()
        self.totals.add(result, process.pid)
        if result.problems:
            failure = saved.describe(settings, result)
            file = saved.try_to_save(settings.seed, failure, self._folder, self._display.say)
            self.totals.failures.append({**failure, "file": file})
            self._display.failure(self.totals.failures[-1])
        elif result.details:
            self._display.say(f"round {settings.seed} printed:", result.details.rstrip())

    def tick(self) -> None:
        for process in self._busy.values():
            process.kill_if_overdue()

    def close(self) -> None:
        for process in (*self._idle, *self._busy.values()):
            process.close()
