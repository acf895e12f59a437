"""Keeps the other workers from loading the whole input while one task is slow.

A task waits while the results that the order would have freed by its turn are too many: more than
an allowance in bytes, and also more than a few for each worker.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Sequence

from runnext.dask.sizes import MeasuredSizes

_ALLOWANCE = 16 << 20
_RESULTS_PER_WORKER = 4


class Backpressure:
    """The large results that still have a reader to start. Guarded by its run's lock.

    A view's memory belongs to its *owner*, the task that allocated it, and its readers count as
    that task's. A result is *overdue* at a rank if all its readers come earlier in the order.
    """

    def __init__(self, workers: int, measured: MeasuredSizes) -> None:
        self.bytes = 0
        self._bytes_of, self._owners = measured.bytes, measured.owners
        self._most_results = _RESULTS_PER_WORKER * workers
        self._results: dict[int, list[int]] = {}  # by owner: readers to start, and the last's rank
        self._deadlines: list[tuple[int, int]] = []  # sorted: that rank, and the owner

    def add(self, task: int, readers: Sequence[int], ranks: Sequence[int]) -> None:
        """The task is finished, and these of its readers have not started."""
        owner = self._owners.get(task, task)
        if owner not in self._bytes_of:
            return
        count, last_rank = len(readers), max(map(ranks.__getitem__, readers))
        if (result := self._results.get(owner)) is not None:
            result[0] += count
            if last_rank <= result[1]:
                return
            count = result[0]
            self._remove(owner)
        self.bytes += self._bytes_of[owner]
        self._results[owner] = [count, last_rank]
        insort(self._deadlines, (last_rank, owner))

    def note_read(self, tasks: Sequence[int]) -> None:
        """A reader of these results starts."""
        for task in tasks:
            owner = self._owners.get(task, task)
            if (result := self._results.get(owner)) is not None:
                result[0] -= 1
                if not result[0]:
                    self._remove(owner)

    def would_free_any(self, tasks: Sequence[int]) -> bool:
        """Whether a task that reads these results would be the last reader of one of them."""
        reads = Counter(self._owners.get(task, task) for task in tasks)
        results = self._results
        return any(owner in results and results[owner][0] == reads[owner] for owner in reads)

    def has_too_many_overdue(self, rank: int) -> bool:
        """Whether too many results are overdue at this rank."""
        if self.bytes <= _ALLOWANCE:
            return False
        deadlines = self._deadlines[: bisect_left(self._deadlines, (rank,))]
        return self.are_too_many(owner for _, owner in deadlines)

    def are_too_many(self, tasks: Iterable[int]) -> bool:
        """Whether these results are more than the workers may run ahead by."""
        sizes = [self._bytes_of.get(task, 0) for task in tasks]
        total = sum(sizes)
        return total > _ALLOWANCE and total >= self._most_results * max(sizes)

    def _remove(self, owner: int) -> None:
        _, last_rank = self._results.pop(owner)
        del self._deadlines[bisect_left(self._deadlines, (last_rank, owner))]
        self.bytes -= self._bytes_of[owner]
