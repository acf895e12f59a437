"""A worker's bounded FIFO queue and `runnext` slot."""

from collections import deque
from collections.abc import Iterator
from functools import cache
from math import gcd
from typing import Any, TypeAlias

# A list that holds a task, or a suspended runner, until someone pops it and so comes to own it.
ClaimCell: TypeAlias = list[Any]

_RANK_SEARCH = 8


class RunQueue:
    """One deque: the queue from left to right, then the slot if it is full.

    So filling the slot demotes its occupant to the tail without moving it, thieves
    reach the slot last, and "is there anything?" is a single atomic read.
    Only the owner adds or touches the right end. Anyone takes from the left.
    """

    __slots__ = ("capacity", "cells", "overflow", "overflows", "slot_full")

    def __init__(self, capacity: int, overflow: deque[ClaimCell]) -> None:
        self.capacity = capacity
        self.overflow = overflow
        self.cells: deque[ClaimCell] = deque()
        # The owner writes these. Stealing the slot leaves the flag up and the deque empty.
        self.slot_full = False
        self.overflows = 0

    def put_next(self, cell: ClaimCell) -> None:
        cells = self.cells
        if len(cells) > self.capacity:
            self._shed()
        cells.append(cell)
        self.slot_full = True

    def put(self, cell: ClaimCell) -> None:
        cells = self.cells
        if not cells:
            self.slot_full = False
        if len(cells) - self.slot_full >= self.capacity:
            self._shed()
            self.overflow.append(cell)
        elif self.slot_full:
            cells.insert(-1, cell)
        else:
            cells.append(cell)

    def put_by_rank(self, cell: ClaimCell, rank: int) -> bool:
        """Go before a task of later rank near the head, if there is one.

        Only finitely many tasks have an earlier rank than any other, so none starves.
        """
        cells = self.cells
        try:
            for index in range(min(_RANK_SEARCH, len(cells) - self.slot_full)):
                if (other := cells[index]) and other[0]._rank > rank:
                    cells.insert(index, cell)
                    break
            else:
                return False
        except IndexError:  # a thief is at work
            return False
        if len(cells) - self.slot_full > self.capacity:
            self._shed()
        return True

    def take_slot(self) -> ClaimCell | None:
        if not self.slot_full:
            return None
        self.slot_full = False
        try:
            return self.cells.pop()
        except IndexError:
            return None

    def grab(self, *, slot_too: bool) -> list[ClaimCell]:
        """For a thief: the older half of the queue, or the slot if that is all there is."""
        queued = len(self.cells) - self.slot_full
        return self._take_oldest((queued + 1) // 2 if queued > 0 else int(slot_too))

    def spill(self) -> None:
        """Move everything to the global queue."""
        self.overflow.extend(self._take_oldest(len(self.cells)))

    def drop_spent_tail(self) -> None:
        """Discard the newest cells if they are empty, so that they cause no overflow."""
        cells = self.cells
        try:
            while cells and not cells[-1]:
                cells.pop()
                self.slot_full = False
        except IndexError:  # a thief emptied it
            pass

    def _shed(self) -> None:
        self.overflow.extend(self._take_oldest(self.capacity // 2))
        self.overflows += 1

    def _take_oldest(self, count: int) -> list[ClaimCell]:
        taken = []
        try:
            for _ in range(count):
                taken.append(self.cells.popleft())
        except IndexError:
            pass
        return taken


def steal_order(count: int, choice: int) -> Iterator[int]:
    """Every index below `count` once, in an order that `choice` picks."""
    steps = _coprimes(count)
    step = steps[choice // count % len(steps)]
    return ((choice + step * visit) % count for visit in range(count))


@cache
def _coprimes(count: int) -> tuple[int, ...]:
    return tuple(step for step in range(1, count + 1) if gcd(step, count) == 1)
