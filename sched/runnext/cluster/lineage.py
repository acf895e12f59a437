"""What Dask's scheduler keeps so that it can make a value again: every task behind it.

A loop would add to that for ever. So a value is *reviewed* when its chain of tasks has grown
long, and if much of that is kept for it alone, one task that holds its bytes takes their place.
"""

import weakref
from collections.abc import Sequence

_FIRST_REVIEW = 32  # tasks in a chain; a review costs about as much as three
_RECORD_BYTES = 8 << 10  # roughly what the scheduler needs for a task, apart from its payload
# Bytes freed for each one that is fetched, so that a large value seldom travels.
_WORTHWHILE = 2


class Lineage:
    """One task, and those that it was made from. It holds no data."""

    __slots__ = ("depth", "inputs", "nbytes", "review_at", "value")

    def __init__(self, value: object, payload_bytes: int, inputs: Sequence["Lineage"]) -> None:
        self.value = weakref.ref(value)
        self.nbytes = _RECORD_BYTES + payload_bytes
        self.inputs = tuple(inputs)
        self.depth: int = 1 + max((x.depth for x in inputs), default=0)
        self.review_at: int = max((x.review_at for x in inputs), default=_FIRST_REVIEW)

    def is_due(self) -> bool:
        return self.depth >= self.review_at

    def review(self, value_bytes: int) -> bool:
        """Whether to replace it. If not, the next review is at twice the depth."""
        self.review_at = 2 * self.depth
        seen, unvisited, dropped = {self}, [self], 0
        while unvisited:
            task = unvisited.pop()
            if task.value() is None:
                dropped += task.nbytes
            new = set(task.inputs) - seen
            seen |= new
            unvisited += new
        return dropped > _WORTHWHILE * value_bytes
