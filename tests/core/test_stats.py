"""Failures, cancellations and time spent queued."""

import pytest

import runnext
from runnext.core.load import Counters
from runnext_devices.sync.platform import Platform
from support import executor, fail, until, until_cancelled, workers_held


def endings(ex):
    stats = ex.stats()
    return stats.failures, stats.cancellations


def test_failures_include_those_shared_with_an_input(ex):
    ex.submit(abs, ex.submit(fail, KeyError())).exception()
    ex.submit(int).result()
    assert endings(ex) == (2, 0)
    assert "in all: tasks_run 2, failures 2, cancellations 0, queued_seconds" in str(ex.stats())


def test_a_cancellation_counts_once_and_so_do_its_dependants(ex):
    first = ex.submit(abs, runnext.Future())
    dependant = ex.submit(abs, first)
    assert first.cancel()
    assert first.cancel()
    until(dependant.done)
    assert endings(ex) == (0, 2)


def test_a_running_task_that_stops_when_told_counts_as_cancelled(ex):
    with ex.group() as group:
        until(group.submit(until_cancelled).running)
        group.cancel()
    assert endings(ex) == (0, 1)


@pytest.mark.exact_order
@pytest.mark.parametrize(("tasks", "cancelled", "calls"), [(3, 0, 0), (900, 600, 0), (0, 0, 500)])
def test_time_queued_adds_up_the_wait_of_every_task(tasks, cancelled, calls, monkeypatch):
    """The clock stands still, but for one jump of ten seconds."""
    platform, now, samples = Platform(), [0.0], []
    platform.clock = lambda: now[0]
    with executor(1, platform=platform) as ex, workers_held(ex):
        for future in [ex.submit(int) for _ in range(tasks)][:cancelled]:
            future.cancel()
        ex.map(abs, range(calls))
        sample = Counters.sample_queues
        monkeypatch.setattr(Counters, "sample_queues", lambda *x: samples.append(sample(*x)))
        until(lambda: len(samples) > 1)  # the monitor is up, and stays so while work is queued
        now[0] = 10.0
        until(lambda: ex.stats().queued_seconds)
        seconds = ex.stats().queued_seconds
    assert seconds == pytest.approx(10 * (tasks - cancelled + calls), rel=0.1)
