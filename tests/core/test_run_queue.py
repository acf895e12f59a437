"""The invariants of Go's per-processor queue."""

import sys
import threading
from collections import deque
from math import gcd
from types import SimpleNamespace

import pytest

from runnext.core.run_queue import RunQueue, steal_order

CAPACITY = 256


def filled(count, capacity=CAPACITY):
    queue = RunQueue(capacity, deque())
    for item in range(count):
        queue.put([item])
    return queue


def items(cells):
    return [cell[0] for cell in cells]


def test_a_queue_is_fifo_up_to_its_capacity():
    for count in range(CAPACITY + 1):
        queue = filled(count)
        assert items(queue.cells) == list(range(count))
        assert not queue.overflow
        assert queue.take_slot() is None


def test_the_slot_runs_first_and_its_last_occupant_goes_to_the_tail():
    queue = filled(2)
    queue.put_next(["a"])
    queue.put([2])
    queue.put_next(["b"])
    assert queue.take_slot() == ["b"]
    assert queue.take_slot() is None
    assert items(queue.cells) == [0, 1, 2, "a"]


def test_overflow_moves_the_older_half_and_the_newcomer():
    queue = filled(CAPACITY + 1)
    assert items(queue.overflow) == [*range(128), CAPACITY]
    assert items(queue.cells) == list(range(128, CAPACITY))
    assert queue.overflows == 1


@pytest.mark.parametrize("put", [RunQueue.put, RunQueue.put_next])
def test_a_queue_never_exceeds_its_capacity_and_loses_nothing(put):
    queue = filled(0, capacity=4)
    queue.put_next([-1])
    for item in range(50):
        put(queue, [item])
        assert len(queue.cells) - queue.slot_full <= 4
    assert sorted(items([*queue.cells, *queue.overflow])) == list(range(-1, 50))


def test_a_thief_takes_the_older_half_rounded_up():
    for count in range(CAPACITY + 1):
        queue = filled(count)
        half = (count + 1) // 2
        assert items(queue.grab(slot_too=False)) == list(range(half))
        assert items(queue.cells) == list(range(half, count))


def test_the_slot_is_stolen_only_when_allowed_and_only_last():
    queue = filled(1)
    queue.put_next(["slot"])
    assert items(queue.grab(slot_too=True)) == [0]
    assert queue.grab(slot_too=False) == []
    assert items(queue.grab(slot_too=True)) == ["slot"]
    assert queue.take_slot() is None


def test_a_tail_put_after_the_slot_was_stolen_is_not_taken_for_the_slot():
    queue = filled(0)
    queue.put_next(["slot"])
    queue.grab(slot_too=True)
    queue.put([0])
    assert queue.take_slot() is None


@pytest.mark.parametrize("first", [RunQueue.put, RunQueue.put_next])
@pytest.mark.parametrize("second", [RunQueue.put, RunQueue.put_next])
def test_a_queue_that_holds_a_task_never_looks_empty(first, second):
    """Looks before every line of the owner's put and take."""
    queue = filled(0)
    first(queue, ["a"])
    seen = []

    def look(frame, event, arg):
        seen.append(bool(queue.cells))
        return look

    before = sys.gettrace()
    sys.settrace(look)
    try:
        second(queue, ["b"])
        queue.take_slot() or queue.cells.popleft()
    finally:
        sys.settrace(before)
    assert len(seen) > 5
    assert all(seen)


def test_an_owner_and_two_thieves_take_each_task_once(eager_switching):
    queue, count, finished = filled(0, capacity=4), 30_000, threading.Event()
    taken = []

    def steal():
        while not finished.is_set():
            taken.extend(queue.grab(slot_too=True))

    thieves = [threading.Thread(target=steal) for _ in range(2)]
    for thief in thieves:
        thief.start()
    for item in range(count):
        (queue.put if item % 3 else queue.put_next)([item])
        if item % 5 == 0 and (cell := queue.take_slot()):
            taken.append(cell)
    finished.set()
    for thief in thieves:
        thief.join()
    assert sorted(items([*taken, *queue.cells, *queue.overflow])) == list(range(count))


@pytest.mark.parametrize("count", range(1, 65))
def test_every_steal_order_visits_every_worker_once(count):
    coprimes = sum(gcd(step, count) == 1 for step in range(1, count + 1))
    orders = {tuple(steal_order(count, choice)) for choice in range(count * coprimes)}
    assert len(orders) == count * coprimes
    assert all(sorted(order) == list(range(count)) for order in orders)


def test_a_ranked_task_passes_only_later_ranks_and_keeps_the_bound():
    queue = RunQueue(4, deque())
    for rank in (0, 3, 9):
        queue.put([SimpleNamespace(_rank=rank)])
    queue.put_next([SimpleNamespace(_rank=20)])
    assert not queue.put_by_rank([SimpleNamespace(_rank=10)], 10)
    assert queue.put_by_rank([SimpleNamespace(_rank=5)], 5)
    assert [task._rank for task in items(queue.cells)] == [0, 3, 5, 9, 20]
    assert queue.put_by_rank([SimpleNamespace(_rank=4)], 4)
    assert [task._rank for task in items([*queue.overflow, *queue.cells])] == [0, 3, 4, 5, 9, 20]
    assert len(queue.overflow) == 2
