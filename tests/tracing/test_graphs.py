"""What a trace makes of the work on a graph."""

import threading
from collections import deque

import numpy as np
import pytest

from runnext.core import native
from runnext.core.hooks import Share
from runnext.tensor.host import jobs
from runnext.tracing import log
from runnext.tracing.spans import build_timeline
from runnext.tracing.summary import summarize
from support import PATIENCE, workers_held

pytestmark = [pytest.mark.filterwarnings("default"), pytest.mark.not_in_race_mode]

CALLER, WORKER, HELPER = 101, 102, 103
PLACE = ("file", 1)


def summary_of(seconds, *events):
    fields = deque(x for event in events for x in (*event, *[0] * log.WIDTH)[: log.WIDTH])
    names = {CALLER: "caller", HELPER: "helper"}
    return summarize(
        build_timeline(log.LogSnapshot(fields, 0, seconds, True, 2, CALLER, names, [[1, 2]]))
    )


def graph_on(thread):
    """A call of 2 s on that thread, and then 8 s of tiles of which a helper takes 5."""
    call, tiles = Share("inv", PLACE, 2, 0), Share("sin", PLACE, 8, 0)
    return [
        (log.ENTER, 0, thread, "inv, sin", PLACE),
        (log.NODE, 7, thread, 0, 2, 1, (), [call]),
        (log.NODE, 7, thread, 1, 8, 8, (0,), [tiles]),
        (log.STRETCH, 7, thread, HELPER, 2, 7, [1, 2]),
        (log.JOB, 7, thread, 7, 5),
        (log.LEAVE, 7, thread, 0, [call, tiles]),
    ]


def test_a_graph_counts_each_threads_tiles_and_its_longest_chain():
    summary = summary_of(
        7,
        (log.PAUSE, 0, CALLER, (9,)),
        (log.START, 0, WORKER, 9, 1, "fused ops", None, 0),
        *graph_on(WORKER),
        (log.FINISH, 7, WORKER, 9, 0, None),
        (log.RESUME, 7, CALLER, None),
    )
    assert summary.utilisation == {"worker 0": 5 / 7, "worker 1": 5 / 7}
    assert (summary.by_op["inv"].seconds, summary.by_op["sin"].seconds) == (2, 8)
    assert {op: x for op, x in summary.critical_path.items() if x} == {"inv": 2, "sin": 1}
    assert [summary.speedup(n) for n in (1, 4, 100)] == [6 / 10, 6 / 4, 6 / 3]


def test_a_task_follows_the_graph_that_its_waiter_ran():
    summary = summary_of(
        11,
        (log.SUBMIT, 0, CALLER, 9, ()),
        (log.SUBMIT, 0, CALLER, 10, (9,)),
        (log.ADOPT, 0, CALLER, 9, "fused ops"),
        *graph_on(CALLER),
        (log.FINISH, 7, CALLER, 9, 0, None),
        (log.PAUSE, 7, CALLER, (10,)),
        (log.START, 7, WORKER, 10, 1, "next", None, 0),
        (log.FINISH, 11, WORKER, 10, 0, None),
    )
    assert sum(summary.critical_path.values()) == 3 + 4
    assert summary.utilisation == {"worker 0": 9 / 11, "worker 1": 0, "caller": 5 / 11}


def test_a_helper_is_not_shown_on_a_worker_that_has_a_task():
    tasks = [
        (log.START, 0, 200 + worker, worker + 20, worker, "task", None, 0) for worker in (1, 2)
    ]
    summary = summary_of(7, *tasks, *graph_on(CALLER))
    assert summary.utilisation == {"worker 0": 1, "worker 1": 1, "caller": 5 / 7, "helper": 5 / 7}


@pytest.mark.skipif(not native.IS_COMPILED, reason="needs the native engine")
def test_a_helpers_stretch_is_on_a_workers_track(ex, monkeypatch):
    ex._dispatcher.inline_seconds = -1
    barrier, run_unshared, inside = threading.Barrier(2), jobs.run_unshared, []

    def meet(*arguments):
        barrier.wait(PATIENCE)
        inside.append(log.clock())
        return run_unshared(*arguments)

    monkeypatch.setattr(jobs, "run_unshared", meet)
    square = ex.tensor(np.eye(3, dtype=int))  # which is left to NumPy
    with ex.trace() as trace:
        products = [square @ square for _ in range(2)]
        products[0].numpy()
    timeline = trace._timeline()
    spans = [x for track in timeline.tracks for x in track.spans if x.activity.name == "matmul"]
    assert sorted(x.track.kind for x in spans) == ["thread", "worker"]
    assert all(any(x.start < t - trace._recording.began < x.end for t in inside) for x in spans)
    assert trace.summary().by_op["matmul"].calls == len(timeline.nodes) == 2


@pytest.mark.skipif(not native.IS_COMPILED, reason="NumPy's own sum is one tile")
@pytest.mark.parametrize("alone", [False, True])
def test_a_large_sum_could_use_more_workers(single, alone):
    values = single.tensor(np.ones(1 << 21))
    with single.trace() as trace, np.errstate(all="raise" if alone else "ignore"):
        (values if alone else values + 1).sum().numpy()
    timeline = trace._timeline()
    spans = [*timeline.nodes, *[x for track in timeline.tracks for x in track.spans]]
    assert any(x.divisible for x in spans)
    assert trace.summary().by_op["sum"].calls == 1


def test_planning_is_not_the_waiters_own_code(ex):
    ex._dispatcher.inline_seconds = -1
    with workers_held(ex), ex.trace() as trace:
        (ex.tensor(np.ones(3)) + 1).numpy()
    assert {"fused ops", "add"} <= trace.summary().by_op.keys()
