"""Progress and results as text: a live bar on a terminal, and plain lines anywhere else."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from runnext_stress.quoting import shell_command
from runnext_stress.stress.totals import Totals

_PROBLEMS_SHOWN = 5
_LOG_SECONDS = 5.0


class Display:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._logged_at = 0.0
        self._bar: Progress | None = None
        console = Console(file=stream)
        if stream.isatty() and console.is_interactive:
            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
            self._row = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def say(self, *lines: str) -> None:
        """As they are: no markup, and no wrapping, which would break a command."""
        encoding = self._stream.encoding or "utf-8"
        text = "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)
        if self._bar is None:
            print(text, file=self._stream, flush=True)
        else:
            self._bar.console.out(text, highlight=False)

    def progress(self, totals: Totals, fraction: float) -> None:
        if self._bar is not None:
            self._bar.update(self._row, completed=fraction, description=_status(totals))
            self._bar.refresh()
        elif totals.seconds() >= self._logged_at + _LOG_SECONDS:
            self._logged_at = totals.seconds()
            self.say(f"{_status(totals)} ({fraction:.0%} done)")

    def failure(self, failure: Mapping[str, Any]) -> None:
        problems = failure["problems"]
        lines = problems[:_PROBLEMS_SHOWN]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"and {len(problems) - _PROBLEMS_SHOWN} more")
        lines += [*failure["details"], f"replay: {failure['replay']}"]
        if failure["file"] is not None:
            lines.append(f"saved: {shell_command([failure['file']])}")
        self.say(f"FAILED: {failure['command']}", *(f"  {line}" for line in lines))

    def summary(self, totals: Totals) -> None:
        self.say(_status(totals), *totals.summary())
        for problem in totals.problems:
            self.say(f"FAILED: {problem}")
        verdict = totals.verdict()
        self.say(
            f"interrupted, and {verdict}" if totals.was_interrupted and totals.failures else verdict
        )


def _status(totals: Totals) -> str:
    return f"{timedelta(seconds=int(totals.seconds()))}: {totals.status()}"
