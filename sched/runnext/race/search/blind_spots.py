"""What the runs of a search could not see, which is reported when the search passes."""

from runnext.core.lowlevel import line_text, printable
from runnext.race.search.attempts import Attempt
from runnext.race.simulation.lines.preemption import ALL_VISITS
from runnext.race.switching import Switching

_SHOWN = 3
_COARSER = {
    "sync": "With switch='sync', the lines between two locks, queues or sleeps were one step.",
    "tasks": "With switch='tasks', a task was one step from each submit or wait to the next.",
}


class BlindSpots:
    def __init__(self, switching: Switching) -> None:
        self._switching = switching
        self._libraries: set[str] = set()
        self._lines: set[tuple[str, int]] = set()
        self._threads: set[str] = set()
        self._unused = set(switching.include)

    def learn(self, attempt: Attempt) -> None:
        self._libraries |= attempt.coverage.libraries
        self._lines |= attempt.coverage.sampled_lines
        self._threads |= attempt.coverage.unmanaged_names
        self._unused -= attempt.coverage.included

    def sentences(self) -> list[str]:
        sentences = [_COARSER[self._switching.switch]] if self._switching.switch != "lines" else []
        if self._libraries:
            sentences.append(
                f"Tasks shared objects of {_some(sorted(self._libraries))}, where each call was "
                "one step. To switch inside a library's Python code, name it in include."
            )
        if self._lines:
            lines = _some([line_text(*line) for line in sorted(self._lines)])
            sentences.append(
                f"After a task had been through {lines} {ALL_VISITS} times, "
                "it seldom switched there."
            )
        if self._threads:
            threads = _some(sorted(self._threads))
            sentences.append(
                f"These threads ran outside the schedule, at their own pace: {threads}."
            )
        if self._unused:
            sentences.append(
                f"No Python code of {_some(sorted(self._unused))} ran, though included."
            )
        return sentences


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(map(printable, names[:_SHOWN])) + more
