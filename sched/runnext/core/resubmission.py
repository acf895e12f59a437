"""Noticing that a wait is only for work that tasks keep resubmitting.

A *generation* is the tasks that are unfinished at one moment, and the next is taken when they have
all ended, but for any that stand still. One slow task holds up its generation, and work that
branches or runs out changes in size. What is left is a like number of tasks from the same submit
lines, time after time.
"""

from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any
from weakref import ref

from runnext.core.batch import Carrier
from runnext.core.future import Future
from runnext.core.task import Task

_REPEATS = 3
_SAMPLE = 256


class Generations:
    def __init__(self) -> None:
        self._sample: list[ref[Task[Any]]] = []  # of the latest
        self._lines: set[tuple[CodeType, int]] = set()  # of all so far
        self._size = 0  # of the first of those that are alike
        self._repeats = 0

    def is_repeating(
        self,
        unfinished: Callable[[], Iterable[Future[Any]]],
        any_moves: Callable[[list[Task[Any]]], bool],
    ) -> bool:
        """True only at a moment when a generation has just been replaced."""
        left = [task for each in self._sample if (task := each()) is not None and not task._done]
        if left and (len(left) == len(self._sample) or any_moves(left)):
            return False
        tasks = [x for x in unfinished() if isinstance(x, Task) and x._is_users()]
        if {*left}.issuperset(tasks):
            return False
        sample = [*tasks[:: len(tasks) // _SAMPLE + 1], tasks[-1]]
        lines = {(task._code, task._offset) for task in sample}
        is_map = any(type(task) is Carrier for task in sample)  # whose calls were all submitted
        if lines <= self._lines and self._size / 2 <= len(tasks) <= self._size * 2 and not is_map:
            self._repeats += 1
        else:
            self._size, self._repeats = len(tasks), 0
        self._sample = [*map(ref, sample)]
        self._lines |= lines
        return self._repeats >= _REPEATS
