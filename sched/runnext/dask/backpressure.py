"""Keeps the other workers from piling up results while one is slow."""

from bisect import bisect_left
from collections.abc import Sequence

_ALLOWANCE = 16 << 20
_RESULTS_PER_WORKER = 4


class Backpressure:
    """The sizeable results that still have a reader to start. Guarded by its run's lock.

    A result is *overdue* at a rank in the order if all its readers come earlier.
    One worker, going by the order, would have freed it by then.
    """

    def __init__(self, workers: int) -> None:
        self.bytes = 0
        self.results: dict[int, list[int]] = {}  # by task: readers to start, and the last's rank
        self._most_results = _RESULTS_PER_WORKER * workers
        self._deadlines: list[tuple[int, int]] = []  # sorted: that rank, and the task
        self._sizes: list[int] = []  # in the same order

    def add(self, task: int, size: int, readers: int, last_rank: int) -> None:
        self.bytes += size
        self.results[task] = [readers, last_rank]
        at = bisect_left(self._deadlines, (last_rank, task))
        self._deadlines.insert(at, (last_rank, task))
        self._sizes.insert(at, size)

    def note_read(self, tasks: Sequence[int]) -> None:
        """A reader of these results starts."""
        for task in tasks:
            if (result := self.results.get(task)) is not None:
                result[0] -= 1
                if not result[0]:
                    del self.results[task]
                    at = bisect_left(self._deadlines, (result[1], task))
                    del self._deadlines[at]
                    self.bytes -= self._sizes.pop(at)

    def is_too_long_at(self, rank: int) -> bool:
        if self.bytes <= _ALLOWANCE:
            return False
        overdue = self._sizes[: bisect_left(self._deadlines, (rank,))]
        total = sum(overdue)
        return total > _ALLOWANCE and total >= self._most_results * max(overdue)
