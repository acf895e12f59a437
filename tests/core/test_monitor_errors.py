"""The threads that end hangs outlive an error of their own."""

import threading

import pytest

import runnext
from runnext.core import monitor
from runnext.core.load import Counters
from runnext.core.stalls import StallWatch
from support import PATIENCE, run_child, workers_held

pytestmark = [pytest.mark.not_in_race_mode, pytest.mark.exact_order]


def wait_for_each_other(ex, call=lambda fn: fn):
    futures, are_known = [], threading.Event()
    for other in (1, 0):
        futures.append(
            ex.submit(call(lambda other=other: are_known.wait() and futures[other].result()))
        )
    are_known.set()
    return [type(x.exception(PATIENCE)) for x in futures]


@pytest.mark.parametrize(
    ("owner", "name", "times"),
    [(monitor, "break_deadlocks", 2), (Counters, "sample_queues", 2), (StallWatch, "review", 1e9)],
)
def test_the_monitor_logs_an_error_once_and_goes_on(monkeypatch, owner, name, times):
    real, calls, logged = getattr(owner, name), [], []

    def faulty(*args):
        calls.append(1)
        if len(calls) <= times:
            raise KeyError("planted")
        return real(*args)

    monkeypatch.setattr(owner, name, faulty)
    monkeypatch.setattr(monitor, "log_aside", lambda text: logged.append(text()))
    with runnext.Executor(2) as ex:
        assert wait_for_each_other(ex) == [runnext.DeadlockError] * 2
    [text] = logged
    assert "KeyError: 'planted'" in text


def test_a_cycle_is_broken_even_if_its_tasks_have_no_names(ex):
    class Nameless:
        def __init__(self, fn):
            self.fn = fn

        def __call__(self):
            return self.fn()

        def __getattr__(self, name):
            raise (KeyError if name == "__qualname__" else AttributeError)(name)

    assert wait_for_each_other(ex, Nameless) == [runnext.DeadlockError] * 2


def test_the_search_for_an_op_reads_a_queue_that_changes(single):
    queue = single._scheduler.pool.global_queue

    class Changing(type(queue)):
        """As without the GIL, where another thread may come between two items."""

        def __iter__(self):
            for cell in super().__iter__():
                yield cell
                self.append([])

        def copy(self):
            return [*super().__iter__()]

    picker = single._scheduler.picker
    with workers_held(single):
        picker.global_queue = Changing([[]])
        try:
            assert picker.internal_cell() is None
        finally:
            picker.global_queue = queue


def test_the_watch_on_channels_outlives_an_error():
    child = run_child(
        """
        import runnext
        from runnext.core import global_deadlock
        real = global_deadlock._snapshot

        def faulty(schedulers):
            global_deadlock._snapshot = real
            raise KeyError("planted")

        global_deadlock._snapshot = faulty
        try:
            runnext.Channel().receive()
        except runnext.DeadlockError:
            print("found")
        """
    )
    assert child.stdout == "found\n"
    assert "planted" in child.stderr
