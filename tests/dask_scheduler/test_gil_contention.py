import threading

import pytest
from dask.task_spec import Task

from runnext.dask.gil_contention import GilContention, GroupCost
from support import PATIENCE


def share_in_turn(ex, alone, together):
    """Of 5,000 tasks that take these times."""
    scheduler = ex._scheduler
    trials = GilContention(scheduler, 2)
    cost, in_turn = GroupCost(trials), 0
    for _ in range(5000):
        in_turn += trials.is_serial
        cost.learn(alone if trials.is_serial else together, scheduler.costly_seconds)
        assert not trials.is_serial or trials._count == 0 or cost.seconds < scheduler.costly_seconds
    return in_turn / 5000


@pytest.mark.parametrize(
    ("alone", "together", "least", "most"),
    [(200e-6, 500e-6, 0.9, 0.99), (200e-6, 250e-6, 0.01, 0.02), (2e-3, 5e-3, 0, 0)],
)
def test_short_tasks_run_in_turn_only_if_that_is_faster(ex, alone, together, least, most):
    assert least <= share_in_turn(ex, alone, together) <= most


def test_tasks_that_run_in_turn_can_still_meet(get, monkeypatch):
    def always_in_turn(self, cost, seconds, assumed_alone):
        self._note_serial(cost, seconds)

    monkeypatch.setattr(GilContention, "note", always_in_turn)
    barrier = threading.Barrier(2)
    graph = {("x", i): Task(("x", i), int) for i in range(600)}
    graph |= {("x", i): Task(("x", i), barrier.wait, PATIENCE) for i in (600, 601)}
    assert sorted(get(graph, list(graph))[600:]) == [0, 1]
