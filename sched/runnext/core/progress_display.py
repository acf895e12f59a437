"""Drawing progress bars with rich. Only the bars' own threads call this.

On a terminal, the bars that are open share one live display, or they would overwrite each other.
A bar that ends is printed above it as an ordinary line. A file or a pipe gets only that line.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column

from runnext_devices.sync import forking
from runnext_devices.sync.platform import SYSTEM

_lock = SYSTEM.reentrant_lock()  # guards `_displays` and all that they hold
_displays: "dict[tuple[int, int], _Display]" = {}  # by the stream's id and the number of forks


@contextmanager
def shown_bar(title: str, stream: TextIO) -> Iterator[Callable[[int, int], None]]:
    """Show a bar during the block, which calls what this gives with the tasks ended and in all."""
    key = id(stream), forking.generation
    with _lock:
        display = _displays[key] = _displays.get(key) or _Display(stream)
        bar = display.progress.add_task(title and f"{title}:", total=0)
    try:
        yield partial(display.redraw, bar)
    finally:
        with _lock:
            if len(display.progress.tasks) == 1:
                del _displays[key]
            display.end(bar)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would point the program's standard output at the null device, and exit."""
        self.quiet = True


class _Display:
    def __init__(self, stream: TextIO) -> None:
        console = _Console(file=stream, stderr=True, force_jupyter=False)
        self.progress = Progress(
            # A long title wraps, or it would push the counts off the screen.
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            TaskProgressColumn(),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
        )
        # It starts no thread, and leaves `sys.stdout` and `sys.stderr` as they are.
        self._live = Live(
            self.progress,
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        console.show_cursor()  # which would stay hidden if the process were killed

    def redraw(self, bar: TaskID, ended: int, total: int) -> None:
        with _lock:
            self.progress.update(bar, completed=ended, total=total)
            self._live.refresh()

    def end(self, bar: TaskID) -> None:
        progress = self.progress
        line = progress.make_tasks_table([task for task in progress.tasks if task.id == bar])
        progress.remove_task(bar)
        if progress.tasks:
            self._live.refresh()
        else:
            self._live.stop()
        progress.console.print(line)
