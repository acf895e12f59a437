"""Runs of a user's program, each under the next shuffle seed."""

import os
from concurrent.futures import Executor, Future
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from runnext_stress.quoting import shell_command
from runnext_stress.stress import saved
from runnext_stress.stress.display import Display
from runnext_stress.stress.program.invocation import Invocation
from runnext_stress.stress.program.process import Outcome, ProgramProcess
from runnext_stress.stress.program.signature import names_a_library, signature
from runnext_stress.stress.program.totals import ProgramTotals

_OUTPUT_SHOWN, _DUMP_SHOWN = 30, 100  # lines
_COLUMNS_SHOWN = 300


class CannotStartError(Exception):
    """Not even the first run, so the command was misused."""


class ProgramWorkload:
    def __init__(self, first: Invocation, folder: Path, display: Display) -> None:
        self.totals = ProgramTotals(first)
        self._folder = folder
        self._display = display
        self._busy: dict[Future[Outcome], ProgramProcess] = {}

    def start(self, index: int, readers: Executor) -> Future[Outcome] | None:
        settings = replace(self.totals.first, seed=self.totals.first.seed + index)
        try:
            process = ProgramProcess(settings)
        except OSError as error:
            problem = f"cannot start {settings.words[0]!r}: {error.strerror}"
            if not index:
                raise CannotStartError(problem) from None
            self.totals.problems.append(problem)
            return None
        self._busy[answer := readers.submit(process.wait)] = process
        return answer

    def finish(self, answer: Future[Outcome]) -> None:
        settings, outcome = self._busy.pop(answer).settings, answer.result()
        self.totals.rounds += 1
        if outcome.status != 0:
            self._take_failure(settings, outcome)
        elif "Traceback (most recent call last):" in outcome.output:
            self.totals.passes_with_traceback += 1

    def tick(self) -> None:
        """Each run keeps its own time."""

    def close(self) -> None:
        for process in self._busy.values():
            process.abandon()

    def _take_failure(self, settings: Invocation, outcome: Outcome) -> None:
        found = signature(outcome, settings.timeout)
        found = found._replace(title=_cut(found.title))
        kind, status = self.totals.count(found, settings), outcome.status
        failure = {
            "program": settings.words,
            "directory": os.getcwd(),
            "seed": settings.seed,
            "command": settings.command(),
            "replay": settings.replay(),
            "verdict": "hung" if status is None else "crashed" if status < 0 else "wrong",
            "status": status,
            "kind": kind.number,
            "problems": [found.title],
        }
        # Only the file holds the output, so that a long run's memory does not grow with it.
        content = {**failure, "output": outcome.output, "dump": outcome.dump}
        file = saved.try_to_save(settings.seed, content, self._folder, self._display.say)
        self.totals.failures.append({**failure, "file": file})
        if kind.count == 1:
            kind.file = file
            self._display.failure({**self.totals.failures[-1], "details": _excerpt(outcome)})
        else:
            where = "" if file is None else f", saved: {shell_command([file])}"
            self._display.say(f"FAILED again, kind {kind.number}: seed {settings.seed}{where}")


def _excerpt(outcome: Outcome) -> list[str]:
    lines = []
    for part, most in ((outcome.output, _OUTPUT_SHOWN), (_abridged(outcome.dump), _DUMP_SHOWN)):
        if len(part) > most:
            lines.append("[earlier lines are in the saved file]")
        lines += part[-most:]
    return [f"| {_cut(line)}".rstrip() for line in lines]


def _abridged(dump: list[str]) -> list[str]:
    """Under pytest, most of a stack is pytest's."""
    lines = []
    for is_library, group in groupby(dump, names_a_library):
        part = [*group]
        lines += [part[0], "  ...", part[-1]] if is_library and len(part) > 3 else part
    return lines


def _cut(line: str) -> str:
    return line if len(line) <= _COLUMNS_SHOWN else f"{line[:_COLUMNS_SHOWN]}..."
